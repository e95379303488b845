"""Resuming an optimizer: each parameter gets its own state, as stored, where the parameter lies."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tensorlift._format.dtypes import DTYPES
from tensorlift._frameworks import UnsupportedError
from tensorlift._load.into.wrappers import Unwrapped
from tensorlift._state import tensors
from tensorlift._state.format import KeyPath
from tensorlift._state.parameters import Parameters
from tensorlift._state.stored import StoredDense, StoredSubclass
from tensorlift._state.uncast import keeping_state_uncast, optimizers_in
from tensorlift._state.values import TreeValues, items_of, mapped
from tensorlift._text import quoted

_FACTORS = ("row_var", "col_var")  # Adafactor's state, which is smaller than its parameter.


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


def pair(
    values: TreeValues,
    saved: dict[str, Any],
    optimizer: Any,
    path: KeyPath,
    known: Parameters,
    record: Sequence[Sequence[str]] | None,
) -> None:
    """`record` is what the save noted of each parameter."""
    groups, own = saved["param_groups"], [it["params"] for it in optimizer.param_groups]
    keys = [key for group in groups for key in group["params"]]
    record = record if record and len(record) == len(keys) and all(record) else ()
    try:
        _check_groups(optimizer, groups)
        orders = known.order(own, record)
        new_keys = _reorder(saved, orders, optimizer)
        _check_names(groups, optimizer.param_groups)
    except UnsupportedError as error:
        return values.problem(path, str(error))
    parameters = dict(zip(keys, (it for group in own for it in group), strict=True))
    dtypes = {new_keys.get(key, key): row[0] for key, row in zip(keys, record, strict=False)}
    state = _State(values, optimizer, known)

    def of_parameter(key: Any, its: Any) -> Any:
        where = (*path, "state", key)
        if (parameter := parameters.get(key)) is None or not isinstance(its, dict):
            return values.new(its, where, for_object=True)
        return state.pair(its, parameter, dtypes.get(key) or known.stored_dtype(parameter), where)

    current = {"param_groups": [{**it, "params": None} for it in optimizer.param_groups]}
    for key, it in saved.items():
        if key == "state":
            mapped(it, of_parameter)
        else:
            saved[key] = values.new(it, (*path, key), current.get(key), for_object=True)
    values.handovers.append((path, lambda: _hand_over(optimizer, saved, known)))


class _State:
    """Gives the tensors of one parameter's state their places."""

    def __init__(self, values: TreeValues, optimizer: Any, known: Parameters) -> None:
        self._values, self._optimizer, self._known = values, optimizer, known
        # Other optimizers keep state of any shape.
        self._has_known_shapes = is_torchs_own(optimizer) and not _is_flat(optimizer)

    def pair(self, saved: dict[Any, Any], parameter: Any, was: str | None, path: KeyPath) -> Any:
        """`was` is the dtype that the parameter had at the save."""
        values, current = self._values, self._optimizer.state.get(parameter, {})
        if torch.nn.parameter.is_lazy(parameter):
            return values.new(saved, path, for_object=True)
        model = self._known.real(parameter)
        # If the parameter's dtype has changed, state that had its old dtype gets the new one.
        recast = was if model.is_floating_point() and was != tensors.dtype_name(model) else None
        device, is_usual = tensors.local_device(model), tensors.is_plain_block(model)
        for key, it in saved.items():
            where = (*path, key)
            if isinstance(it, StoredSubclass):
                saved[key] = self._subclass(it, model, key, current.get(key), where)
            elif type(it) is not StoredDense or it.device is None:
                saved[key] = values.beside(model, it, where)
            elif (
                self._has_known_shapes
                and key not in _FACTORS
                and it.entry.shape not in ((), model.shape)
            ):
                shapes = f"{list(it.entry.shape)}, and its parameter has {list(model.shape)}"
                values.problem(where, f"the checkpoint gives shape {shapes}")
            elif recast and _goes_with(model, key, it, recast):
                saved[key] = values.beside(model, it, where, model.dtype)
            elif key in current and tensors.can_take(current[key], it.entry):
                saved[key] = values.existing(it, current[key], where)
            elif is_usual:
                saved[key] = values.allocate(it, device, where)
            else:
                saved[key] = values.beside(model, it, where)
        return saved

    def _subclass(self, saved: Any, parameter: Any, key: Any, current: Any, path: KeyPath) -> Any:
        for optimizer in optimizers_in(self._optimizer) if current is None else ():
            if hasattr(optimizer, "_new_buffer"):  # torchao's optimizers make their state with it.
                current = optimizer._new_buffer(parameter, key == "exp_avg")
        return self._values.existing(saved, current, path)


def _goes_with(parameter: torch.Tensor, key: Any, saved: StoredDense, was: str) -> bool:
    """Counters are scalars, and keep their precision."""
    is_counter = key == "step" or (not saved.entry.shape and parameter.dim() > 0)
    return DTYPES[saved.entry.dtype].name == was and not is_counter


def _hand_over(optimizer: Any, state: dict[str, Any], known: Parameters) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = map(known.successor, group["params"])
    with keeping_state_uncast(optimizer):
        optimizer.load_state_dict(state)
    if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
        return
    # Its own method may cast as torch's does, with no hook to prevent it.
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=False):
        for key, parameter in zip(saved["params"], group["params"], strict=False):
            now = optimizer.state.get(parameter, {})
            for name, given in items_of(state["state"].get(key)).items():
                if _was_cast(given, now.get(name), parameter):
                    now[name] = given.to(now[name].device)


def _was_cast(given: Any, now: Any, parameter: torch.Tensor) -> bool:
    if not (torch.is_tensor(given) and torch.is_tensor(now)):
        return False
    return bool(given.dtype != now.dtype == parameter.dtype and given.shape == now.shape)


def _is_flat(optimizer: Any) -> bool:
    """Whether it keeps one state for all parameters, end to end."""
    return isinstance(optimizer, torch.optim.LBFGS)


def _check_groups(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    saved, own = ([len(it["params"]) for it in each] for each in (groups, optimizer.param_groups))
    if saved != own:
        cause = f"the checkpoint's groups have {saved} parameters, and the optimizer's have {own}"
        raise UnsupportedError(cause)
    if not is_torchs_own(optimizer):
        return
    # A blank one fills in the settings that an older torch did not save.
    blank = object.__new__(type(optimizer))
    settings = [{**group, "params": []} for group in groups]
    blank.__setstate__({"defaults": {}, "state": {}, "param_groups": settings})
    needed = optimizer.defaults.keys() - {"differentiable"}
    if lacking := sorted({name for group in settings for name in needed - group.keys()}):
        kind = type(optimizer).__name__
        cause = f"it is from another kind of optimizer, since {kind} also needs {lacking}"
        raise UnsupportedError(cause)


def _reorder(saved: dict[str, Any], orders: list[list[int]], optimizer: Any) -> dict[Any, Any]:
    """Numbers the saved state as the optimizer would now. Returns the new key for each old one."""
    new_keys: dict[Any, Any] = {}
    for group, order in zip(saved["param_groups"], orders, strict=True):
        if order == sorted(order):
            continue
        lists = {name for name, it in group.items() if type(it) is list and len(it) == len(order)}
        others = lists - {"params", "param_names", "betas"} or saved.keys() - {
            "state",
            "param_groups",
        }
        if others or _is_flat(optimizer):
            raise UnsupportedError(
                "its parameters are in another order, and it keeps state that is not filed by "
                "parameter. Define the layers in the old order"
            )
        new_keys |= {
            old: group["params"][at] for old, at in zip(group["params"], order, strict=True)
        }
        if "param_names" in lists:
            group["param_names"] = [
                it for _, it in sorted(zip(order, group["param_names"], strict=True))
            ]
    if new_keys:
        saved["state"] = {new_keys.get(key, key): it for key, it in saved["state"].items()}
    return new_keys


def _check_names(saved: Sequence[Mapping[str, Any]], own: Sequence[Mapping[str, Any]]) -> None:
    was, now = _parameter_names(saved), _parameter_names(own)
    if was != now and sorted(was) == sorted(now):  # Other names may be only a wrapper's.
        old, new = next(pair for pair in zip(was, now, strict=True) if pair[0] != pair[1])
        found = f"it has {quoted(new)} where the checkpoint has {quoted(old)}"
        raise UnsupportedError(f"the optimizer's parameters are in another order: {found}")


def _parameter_names(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """An optimizer has them if it was made from `named_parameters()`."""
    lists = (it for group in groups if isinstance(it := group.get("param_names"), list))
    names = [str(name) for names in lists for name in names]
    bare = Unwrapped(names).bare
    return [bare[name] for name in names]
