"""Turning a saved tree back into a state, in three steps.

1. One walk pairs the tree with `into`, finds the mismatches, and gives each tensor a place: one
   that exists already, or a new one on the device where it will stay.
2. One `load_into` checks the shapes and fills all of those places.
3. The objects get their `load_state_dict`.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from tensorlift._frameworks import (
    PLACING_ERRORS,
    Device,
    Tensor,
    cannot_place,
    device_for,
    is_instance,
)
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._load.into.wrappers import Unwrapped
from tensorlift._progress import Progress
from tensorlift._state.format import Path, spelled
from tensorlift._state.parse import Stored, parse_tree
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import MismatchError, TransferError

_MOST_PROBLEMS_SHOWN = 20


def restore(
    checkpoint: Checkpoint,
    *,
    select: Iterable[Any] | None,
    into: Any,
    device: object,
    verify: bool | None,
    progress: Progress,
) -> Any:
    checkpoint._check_records(verify)
    location = checkpoint._shards.name
    saved = parse_tree(checkpoint, location)
    if select is not None:
        saved, into = _selected(saved, into, select, location)
    pairing = _Pairing(location, device)
    state = pairing.pair(saved, into, ())
    if problems := pairing.problems:
        lines = [f"{printable(location)}: it does not fit into=, which is unchanged."]
        lines += problems[:_MOST_PROBLEMS_SHOWN]
        if (more := len(problems) - _MOST_PROBLEMS_SHOWN) > 0:
            lines.append(f"There are {more:,} more.")
        raise MismatchError("\n  ".join(lines))
    names = pairing.names_of_places
    checkpoint.load_into(
        pairing.places, select=list(names), rename=names, verify=verify, progress=progress
    )
    for path, target, its_state in pairing.handovers:
        try:
            target.load_state_dict(its_state)
        except Exception as error:
            error.add_note(f"It was loading {spelled(path)}. The rest of into= is partly loaded.")
            raise
    return state


def _selected(saved: Any, into: Any, select: Iterable[Any], location: str) -> tuple[Any, Any]:
    keys = dict.fromkeys([select] if isinstance(select, str) else select)
    if not isinstance(saved, dict):
        raise MismatchError(f"{printable(location)}: select= needs a state that is a dict.")
    if absent := [str(key) for key in keys if key not in saved]:
        raise MismatchError(
            f"{printable(location)}: its state has no key {listed(absent)}. It has "
            f"{listed([str(key) for key in saved])}."
        )
    for key in [key for key in saved if key not in keys]:
        del saved[key]
    if isinstance(into, Mapping):
        into = {key: it for key, it in into.items() if key in keys}
    return saved, into


class _Pairing:
    def __init__(self, location: str, device: object) -> None:
        self._location = location
        self._device = None if device is None else device_for(location, "torch", device)
        self._made: dict[tuple[str, Device], Tensor] = {}
        self.problems: list[str] = []
        self.places: dict[str, Tensor] = {}
        # For each tensor in the files, one of its places. `load_into` finds the others as ties.
        self.names_of_places: dict[str, str] = {}
        self.handovers: list[tuple[Path, Any, Any]] = []

    def pair(self, saved: Any, into: Any, path: Path) -> Any:
        """What the caller gets for this part of the tree."""
        if not _has_targets(into, path):
            return self._new(saved, path)
        if _is_tensor(into):
            self._existing(saved, into, path)
        elif is_instance(into, "torch", "nn.Module"):
            self._module(saved, into, path)
        elif is_instance(into, "torch", "optim.Optimizer"):
            self._optimizer(saved, into, path)
        elif hasattr(into, "load_state_dict"):
            self._object(saved, into, path)
        else:
            return self._container(saved, into, path)
        return into

    def _container(self, saved: Any, into: Any, path: Path) -> Any:
        is_dict = isinstance(into, Mapping)
        if not isinstance(saved, dict if is_dict else list | tuple):
            return self._differs(saved, into, path)
        targets, present = _items(into), _items(saved)
        for key, it in targets.items():
            if key not in present and _has_targets(it, (*path, key)):
                self._problem((*path, key), "the checkpoint does not have it")
        return _mapped(saved, lambda key, it: self.pair(it, targets.get(key), (*path, key)))

    def _module(self, saved: Any, module: Any, path: Path) -> None:
        from tensorlift._frameworks.torch import targets, training

        if not isinstance(saved, dict):
            return self._differs(saved, module, path)
        own, copies, _ = targets.state_of(module)
        names = _in_module(saved, own)
        if missing := sorted(own.keys() - names.values()):
            self._problem(path, f"the checkpoint lacks {listed(missing)}")
        if unexpected := [str(key) for key, name in names.items() if name not in own]:
            self._problem(path, f"the module has no {listed(unexpected)}")
        in_place = {name for name, it in own.items() if _is_tensor(it) and name not in copies}
        if any(getattr(own[name], "is_meta", False) for name in in_place):
            self._problem(path, "it is on the meta device; call its to_empty first")
        if missing or unexpected:
            return None
        its_state: Any = OrderedDict()
        # The saved versions of its parts are filed under the saved names.
        renamed = any(key != name for key, name in names.items())
        its_state._metadata = getattr(own if renamed else saved, "_metadata", None)
        for key, name in names.items():
            if name in in_place:
                its_state[name] = self._existing(saved[key], own[name], (*path, key))
            else:
                its_state[name] = self._new(saved[key], (*path, key), own[name])
        # torch does not copy a tensor onto itself, so only the rest costs anything.
        if len(in_place) < len(own) or training.loads_in_its_own_way(module):
            self.handovers.append((path, module, its_state))

    def _optimizer(self, saved: Any, optimizer: Any, path: Path) -> None:
        from tensorlift._frameworks.torch import training

        if not training.has_usual_layout(saved):
            if training.is_torchs_own(optimizer):
                return self._differs(saved, optimizer, path)
            return self._object(saved, optimizer, path)
        if problem := training.problem_with_groups(optimizer, saved["param_groups"]):
            return self._problem(path, problem)
        parameters = training.parameters_by_key(optimizer, saved["param_groups"])

        def of_parameter(number: Any, values: Any) -> Any:
            where = (*path, "state", number)
            if (parameter := parameters.get(number)) is None or not isinstance(values, dict):
                return self._new(values, where)
            current = optimizer.state.get(parameter, {})

            def one(key: Any, value: Any) -> Any:
                if isinstance(value, Stored) and value.device is not None:
                    if not training.fits(optimizer, parameter, key, value.entry):
                        shapes = f"{list(value.entry.shape)}, and its parameter has"
                        cause = f"the checkpoint gives shape {shapes} {list(parameter.shape)}"
                        return self._problem((*where, key), cause)
                    if training.can_take(current.get(key), value.entry):
                        return self._existing(value, current[key], (*where, key))
                return self._beside(parameter, value, (*where, key))

            return _mapped(values, one)

        def part(key: Any, value: Any) -> Any:
            if key == "state":
                return _mapped(value, of_parameter)
            return self._new(value, (*path, key))

        self.handovers.append((path, optimizer, _mapped(saved, part)))

    def _object(self, saved: Any, target: Any, path: Path) -> None:
        current = None
        if _has_process_group() and hasattr(target, "state_dict"):
            current = target.state_dict()  # Only this can say how its tensors are sharded.
        self.handovers.append((path, target, self._new(saved, path, current)))

    def _existing(self, saved: Any, tensor: Tensor, path: Path) -> Tensor:
        if not isinstance(saved, Stored):
            return self._differs(saved, tensor, path)
        self.places[saved.own_name] = tensor
        if saved.own_name == saved.name or saved.name not in self.names_of_places:
            self.names_of_places[saved.name] = saved.own_name
        return tensor

    def _new(self, saved: Any, path: Path, current: Any = None) -> Any:
        """With new tensors. They are DTensors where `current` has such in their places."""
        if not isinstance(saved, Stored):
            inside = _items(current)
            return _mapped(saved, lambda key, it: self._new(it, (*path, key), inside.get(key)))
        if is_instance(current, "torch", "Tensor"):
            from tensorlift._frameworks.torch.dtensor import is_sharded

            if is_sharded(current):
                return self._beside(current, saved, path)
        return self._allocate(saved, self._device, path)

    def _beside(self, model: Tensor, saved: Any, path: Path) -> Any:
        """With new tensors that lie where `model` does, and as it does."""
        from tensorlift._frameworks.torch import training

        if not isinstance(saved, Stored):
            return _mapped(saved, lambda key, it: self._beside(model, it, (*path, key)))
        if saved.device is not None:
            made = training.laid_out_like(model, saved.entry, from_cpu=saved.device == "cpu")
            if made is not None:
                return self._existing(saved, made, path)
        return self._allocate(saved, training.local_device(model), path)

    def _allocate(self, saved: Stored, accelerator: Device | None, path: Path) -> Tensor:
        if saved.device in (None, "cpu"):
            device = device_for(self._location, "torch" if saved.device else "numpy", None)
        else:
            device = accelerator or self._saved_device(str(saved.device), path)
        if (saved.name, device) not in self._made:
            try:
                tensor = self._made[saved.name, device] = device.allocate(saved.entry)[0]
            except PLACING_ERRORS as error:
                raise cannot_place(self._location, saved.name, device, error) from error
            if device.kind != "meta":
                self._existing(saved, tensor, path)
        return self._made[saved.name, device]

    def _saved_device(self, name: str, path: Path) -> Device:
        from tensorlift._frameworks.torch.training import has_backend

        cause = None
        try:
            if has_backend(name):
                return device_for(self._location, "torch", name)
        except TransferError as error:
            cause = error
        raise MismatchError(
            f"{printable(self._location)}: {spelled(path)} was saved from {quoted(name)}, which "
            'this process cannot use. Choose another place, such as device="cpu".'
        ) from cause

    def _differs(self, saved: Any, into: Any, path: Path) -> None:
        found = "tensor" if isinstance(saved, Stored) else type(saved).__name__
        self._problem(path, f"the checkpoint's {found} cannot fill a {type(into).__name__}")

    def _problem(self, path: Path, cause: str) -> None:
        self.problems.append(f"{spelled(path)}: {cause}.")


def _in_module(saved: Collection[Any], own: Collection[str]) -> dict[Any, Any]:
    """Each saved name in the module, of which either may have been compiled or wrapped."""
    wrapped = Unwrapped(own)
    names = {it: wrapped.real.get(wrapped.strip(it), it) for it in saved if isinstance(it, str)}
    return names if len(set(names.values())) == len(saved) else {it: it for it in saved}


def _mapped(tree: Any, function: Callable[[Any, Any], Any]) -> Any:
    """A container of the same kind, with `function(key, item)` as its items. A leaf stays."""
    if isinstance(tree, dict):
        for key, item in tree.items():
            tree[key] = function(key, item)  # The parsed tree is ours to change.
    elif type(tree) in (list, tuple):
        return type(tree)(function(at, item) for at, item in enumerate(tree))
    return tree


def _items(tree: Any) -> Mapping[Any, Any]:
    if isinstance(tree, Mapping):
        return tree
    return dict(enumerate(tree)) if isinstance(tree, list | tuple) else {}


def _is_tensor(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor") or is_instance(value, "numpy", "ndarray")


def _has_targets(into: Any, path: Path) -> bool:
    """Whether this part of `into` holds anything to fill. Its plain values are passed over."""
    if into is None or isinstance(into, int | float | str | bytes):
        return False
    if _is_tensor(into) or hasattr(into, "load_state_dict"):
        return True
    if isinstance(into, Mapping | list | tuple):
        return any(_has_targets(it, (*path, key)) for key, it in _items(into).items())
    if is_instance(into, "numpy", "generic") or is_instance(into, "torch", "dtype", "device"):
        return False
    kind = printable(type(into).__name__)
    raise TypeError(f"into= cannot fill {spelled(path)}: a {kind} has no load_state_dict")


def _has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())
