"""Telling a tensor that has no memory about `target.data = tensor`.

torch would give the target a null pointer. It calls only one operation on the way, which never
reaches `__torch_dispatch__`.
"""

import functools
import warnings
from typing import Any

import torch

# Plain tensors do not have this key, and so never come here.
_SUBCLASSES_FIRST = torch._C.DispatchKey.PythonTLSSnapshot


@functools.cache
def watch_data_assignments() -> object:
    """From now on, a subclass's `_becomes_data_of(target)` is called first, if it has one."""
    kernels: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that this replaces its own kernel.
        kernels.impl("_has_compatible_shallow_copy_type", _check, _SUBCLASSES_FIRST.name)
    return kernels  # The kernel stays as long as this does.


def _check(target: torch.Tensor, source: torch.Tensor) -> bool:
    if tell := getattr(type(source), "_becomes_data_of", None):
        tell(source, target)
    keys = torch._C.DispatchKeySet(_SUBCLASSES_FIRST).add(torch._C.DispatchKey.Python)
    with torch._C._ExcludeDispatchKeyGuard(keys), torch._C.DisableTorchFunction():
        return torch._has_compatible_shallow_copy_type(target, source)
