"""Loading and saving TensorFlow tensors, by way of NumPy arrays."""

import functools
from typing import Any

import tensorflow as tf

from tensorlift._format.dtypes import CODES
from tensorlift._frameworks.borrowed import Outgoing
from tensorlift._frameworks.converted import ConvertingDevice, OutgoingConverted
from tensorlift._frameworks.device import Device


@functools.cache
def open_device(device: object) -> Device:
    """TensorFlow places new tensors itself, by `tf.device`."""
    known = [
        name for name in CODES if hasattr(tf.dtypes, name) or hasattr(tf.dtypes.experimental, name)
    ]
    return ConvertingDevice("TensorFlow's default device", known, tf.convert_to_tensor)


def borrow(tensor: Any) -> Outgoing:
    return OutgoingConverted(tensor.dtype.name, tensor.shape, tensor.numpy)
