"""TensorFlow tensors."""

import functools
from typing import Any

import tensorflow as tf

from tensorlift._format.dtypes import CODES
from tensorlift._frameworks.base import Device
from tensorlift._frameworks.converted import ConvertingDevice, OutgoingConverted
from tensorlift._frameworks.outgoing import Outgoing


@functools.cache
def open_device(device: object) -> Device:
    """TensorFlow places new tensors itself, by `tf.device`."""
    known = [
        name for name in CODES if hasattr(tf.dtypes, name) or hasattr(tf.dtypes.experimental, name)
    ]
    return ConvertingDevice("TensorFlow's default device", known, tf.convert_to_tensor)


def borrow(tensor: Any) -> Outgoing:
    return OutgoingConverted(tensor.dtype.name, tensor.shape, tensor.numpy)
