"""The torch tensors that safetensors refuses to save, in its words, which callers match on."""

from collections.abc import Mapping
from typing import Any

import torch

from tensorlift._compat.arguments import not_contiguous
from tensorlift._compat.files import borrow_each
from tensorlift._compat.raw import MISALIGNED
from tensorlift._compat.shared_tensors import find_shared_tensors
from tensorlift._format.dtypes import CODES
from tensorlift._frameworks import Outgoing
from tensorlift._frameworks.torch.saving import OutgoingTensor
from tensorlift._text import quoted
from tensorlift.errors import SafetensorError, _both

_DTYPES = {getattr(torch, name, None): code for name, code in CODES.items()}


def outgoing(tensors: Any) -> dict[str, Outgoing]:
    check_values(tensors)
    if shared := [names for names in find_shared_tensors(tensors) if len(names) > 1]:
        lines = (
            "",
            "Some tensors share memory, this will lead to duplicate memory on disk and potential "
            f"differences when loading them again: {shared}.",
            "A potential way to correctly save your model is to use `save_model`.",
            "More information at https://huggingface.co/docs/safetensors/torch_shared_tensors",
            "",
        )
        raise RuntimeError(("\n" + " " * 12).join(lines))
    check_contiguous(tensors)
    return borrow_each(tensors, OutgoingTensor)


def check_values(tensors: Any) -> None:
    if not isinstance(tensors, dict):
        raise ValueError(f"Expected a dict of [str, torch.Tensor] but received {type(tensors)}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(
                f"Key `{name}` is invalid, expected torch.Tensor but received {type(tensor)}"
            )
    if sparse := [name for name, tensor in tensors.items() if tensor.layout != torch.strided]:
        raise ValueError(
            f"You are trying to save a sparse tensors: `{sparse}` which this library does not "
            "support. You can make it a dense tensor before saving with `.to_dense()` but be aware "
            "this might make a much larger file than needed."
        )
    for name, tensor in tensors.items():
        code = _DTYPES.get(tensor.dtype)
        if code is None:
            cause = f"safetensors has no dtype for {tensor.dtype}"
            raise _both(SafetensorError, KeyError)(f"cannot save {quoted(str(name))}: {cause}")
        if code == "F4" and not tensor.dim():
            raise SafetensorError(MISALIGNED)
        if tensor.is_meta:
            raise _both(SafetensorError, NotImplementedError)(
                f"Cannot copy out of meta tensor; no data! It is named {quoted(str(name))}."
            )


def check_contiguous(tensors: Mapping[str, torch.Tensor], advice: str = "") -> None:
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ValueError(not_contiguous(name) + advice)
