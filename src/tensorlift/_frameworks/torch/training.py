"""What saving and resuming a run must know of torch: optimizers, and where their state belongs."""

import sys
from typing import Any

import torch

from tensorlift._format.entries import Entry
from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch.dtensor import is_sharded
from tensorlift._frameworks.torch.saving import check_has_data, spec_of
from tensorlift._text import quoted

_FACTORS = ("row_var", "col_var")  # Adafactor's state, which is smaller than its parameter.


def local_device(tensor: Any) -> adapter.TorchDevice:
    return adapter.device_of(_local(tensor))


def check_can_save(tensor: Any) -> None:
    check_has_data(_local(tensor))
    spec_of(tensor.dtype, tuple(tensor.shape))


def has_backend(device: str) -> bool:
    """To use any other kind of device, torch would import a module of that name."""
    kind = device.partition(":")[0]
    return any(name in sys.modules for name in (f"torch.{kind}", f"torch_{kind}"))


def loads_in_its_own_way(module: torch.nn.Module) -> bool:
    """Whether its `load_state_dict` may do more than copy, such as refresh a cache."""
    return type(module).load_state_dict is not torch.nn.Module.load_state_dict or any(
        # torch's layers override this only to read older checkpoints.
        not part._load_from_state_dict.__module__.startswith("torch.nn.")
        or part._load_state_dict_pre_hooks
        or part._load_state_dict_post_hooks
        for part in module.modules()
    )


def has_usual_layout(saved: Any) -> bool:
    """Whether it looks like the result of `Optimizer.state_dict`."""
    if not (isinstance(saved, dict) and isinstance(saved.get("state"), dict)):
        return False
    return isinstance(groups := saved.get("param_groups"), list) and all(
        isinstance(group, dict)
        and isinstance(group.get("params"), list)
        and all(isinstance(key, int | str) for key in group["params"])
        for group in groups
    )


def is_torchs_own(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def problem_with_groups(optimizer: Any, groups: list[dict[str, Any]]) -> str | None:
    saved, own = ([len(it["params"]) for it in each] for each in (groups, optimizer.param_groups))
    if saved != own:
        return f"the checkpoint's groups have {saved} parameters, and the optimizer's have {own}"
    was, now = _parameter_names(groups), _parameter_names(optimizer.param_groups)
    if was != now and sorted(was) == sorted(now):  # Other names may be only a wrapper's.
        old, new = next(pair for pair in zip(was, now, strict=True) if pair[0] != pair[1])
        found = f"it has {quoted(new)} where the checkpoint has {quoted(old)}"
        return f"the optimizer's parameters are in another order: {found}"
    if not is_torchs_own(optimizer):
        return None
    # A blank one fills in the settings that an older torch did not save.
    blank = object.__new__(type(optimizer))
    settings = [{**group, "params": []} for group in groups]
    blank.__setstate__({"defaults": {}, "state": {}, "param_groups": settings})
    needed = optimizer.defaults.keys() - {"differentiable"}
    if lacking := sorted({name for group in settings for name in needed - group.keys()}):
        kind = type(optimizer).__name__
        return f"it is from another kind of optimizer, since {kind} also needs {lacking}"
    return None


def parameters_by_key(optimizer: Any, groups: list[dict[str, Any]]) -> dict[Any, torch.Tensor]:
    return {
        key: parameter
        for saved, own in zip(groups, optimizer.param_groups, strict=True)
        for key, parameter in zip(saved["params"], own["params"], strict=True)
    }


def fits(optimizer: Any, parameter: torch.Tensor, key: object, entry: Entry) -> bool:
    """False only where it surely does not: other optimizers keep state of any shape."""
    if not is_torchs_own(optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        return True
    return not entry.shape or key in _FACTORS or entry.shape == parameter.shape


def can_take(tensor: Any, entry: Entry) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        return False
    return (tensor.dtype, tensor.shape) == (adapter.torch_dtype(entry.dtype), entry.shape)


def laid_out_like(model: torch.Tensor, entry: Entry, from_cpu: bool) -> torch.Tensor | None:
    """A new tensor, where a plain one would not do: fused kernels need `model`'s own strides."""
    dtype, same_shape = adapter.torch_dtype(entry.dtype), entry.shape == model.shape
    if is_sharded(model) and entry.shape:
        if same_shape:
            return torch.empty_like(model, dtype=dtype)
        return model.new_empty(entry.shape, dtype=dtype)  # Replicated.
    if same_shape and not model.is_contiguous() and (model.is_cpu or not from_cpu):
        return torch.empty_like(model, dtype=dtype)
    return None


def _parameter_names(groups: list[dict[str, Any]]) -> list[str]:
    """An optimizer has them if it was made from `named_parameters()`."""
    lists = (it for group in groups if isinstance(it := group.get("param_names"), list))
    return [str(name) for names in lists for name in names]


def _local(tensor: Any) -> Any:
    return tensor._local_tensor if is_sharded(tensor) else tensor
