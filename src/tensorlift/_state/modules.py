"""Resuming a module, with the result of its `load_state_dict`.

Its tensors are filled in place. Only a part whose load hooks may change what it loads gets new
tensors, and only then, or for a value that is no tensor of its own, is `load_state_dict` called.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch

from tensorlift._format.dtypes import DTYPES
from tensorlift._frameworks import Device, Tensor
from tensorlift._load.into.blanks import Blanks
from tensorlift._load.into.torch import hooks, targets
from tensorlift._load.into.torch.backup import Backup
from tensorlift._load.into.wrappers import Unwrapped
from tensorlift._state import quantized
from tensorlift._state.format import KeyPath, dotted
from tensorlift._state.resumed import remember_places
from tensorlift._state.stored import StoredDense
from tensorlift._state.values import TreeValues
from tensorlift._text import listed, printable
from tensorlift.errors import MismatchError

# Under these names, two wrappers hold a module. Their `state_dict` leaves them out.
_RECOMPUTING, _FSDP = "_checkpoint_wrapped_module", "_fsdp_wrapped_module"


class _Survey:
    """One walk over a module's parts. Each part is known by the prefix of its names."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.members: dict[int, Tensor] = {}
        self.quantized: dict[str, Any] = {}
        before, after = [], []
        self.has_post_hooks = False  # Including those of wrappers, which change no value.
        for path, part in module.named_modules(remove_duplicate=False):
            for members in (part._parameters, part._buffers):
                for it in members.values():
                    self.members[id(it)] = it
            prefix = f"{path}.".replace(f"{_RECOMPUTING}.", "") if path else ""
            if quantized.is_layer(part):
                self.quantized[prefix] = part
            elif _may_change_values(part):
                before.append(prefix.replace(f"{_FSDP}.", ""))
            if part._load_state_dict_post_hooks:
                self.has_post_hooks = True
                after += [prefix] if hooks.post_hooks(part) else []
        self.members.pop(id(None), None)
        self.has_own_method = hooks.loads_everything(module)
        self.changing = ("",) if self.has_own_method else tuple(before)
        self.hooked = (*self.changing, *after)


def _may_change_values(part: torch.nn.Module) -> bool:
    # The first FSDP's state is made of copies, which only its hooks can put back.
    if part._load_state_dict_pre_hooks and (hooks.pre_hooks(part) or _FSDP in part._modules):
        return True
    load = getattr(part._load_from_state_dict, "__func__", None)
    # torch's layers override this only to read older checkpoints.
    return not getattr(load, "__module__", "").startswith("torch.nn.")


class ModuleLoad:
    def __init__(
        self, values: TreeValues, saved: dict[Any, Any], module: Any, path: KeyPath, strict: bool
    ) -> None:
        self._values, self._module, self._path, self._strict = values, module, path, strict
        self._saved = saved
        self._survey = survey = _Survey(module)
        self._own = own = module.state_dict(keep_vars=True)
        self._copies: Collection[str] = ()  # Filling these would not reach the module.
        if not all(id(it) in survey.members for it in own.values()):
            own, self._copies, _ = targets.state_of(module)
        self._names = _in_module(saved, own)  # The module's name for each saved key.
        self._blanks: Blanks | None = None
        self._state: Any = OrderedDict()  # For `load_state_dict`.
        self._handed: set[str] = set()  # The names that only `load_state_dict` will fill.
        self.replaced: dict[int, Tensor] = {}

        self._missing = own.keys() - self._names.values()
        unexpected = [key for key, name in self._names.items() if name not in own]
        doubts = [*self._missing, *(self._names[it] for it in unexpected), *self._reshaped()]
        self._on_trial = any(str(name).startswith(survey.hooked) for name in doubts)
        if strict and not self._on_trial:
            if self._missing:
                values.problem(path, f"the checkpoint lacks {listed(sorted(self._missing))}")
            if unexpected:
                values.problem(path, f"the module has no {listed(list(map(str, unexpected)))}")
        if any(it.is_meta for it in survey.members.values()):
            self._blanks = Blanks(module, self._device_for, values.location)
            own = self._blanks.state
            for problem in self._blanks.problems:
                values.problem(path, problem)
        self._pair(own)

    def by_place(self) -> dict[str, Tensor]:
        """The module's tensors, by their places in the saved tree."""
        prefix, own = f"{dotted(self._path)}." if self._path else "", self._own
        return {f"{prefix}{key}": own[name] for key, name in self._names.items() if name in own}

    @property
    def stored_dtypes(self) -> dict[int, str]:
        """The dtype that each of the module's tensors is stored in, by the tensor's id."""
        return {
            id(self._own[name]): DTYPES[stored.entry.dtype].name or ""
            for key, name in self._names.items()
            if name in self._own and type(stored := self._saved[key]) is StoredDense
        }

    def moved(self) -> list[tuple[str, Tensor]]:
        """The parameters that the checkpoint has in another position."""
        own = {n: it for n, it in self._own.items() if isinstance(it, torch.nn.Parameter)}
        then = [name for name in self._names.values() if name in own]
        now = [name for name in own if name not in self._missing]
        return [(new, own[new]) for old, new in zip(then, now, strict=True) if old != new]

    def remember(self) -> None:
        """Notes where its tensors stood, for an optimizer that is loaded later."""
        places = self.by_place()
        if self.replaced:
            places = {place: self.replaced.get(id(it), it) for place, it in places.items()}
        remember_places(self._module, places)

    def real(self, tensor: Tensor) -> Tensor:
        return self._blanks.real(tensor) if self._blanks else tensor

    def try_hooks(self, undoing: ExitStack) -> None:
        """Where names or shapes differ, only running the hooks tells whether they mend that."""
        if not self._on_trial:
            return None
        self._install(missing=())
        undoing.callback(Backup(self._module.modules()).restore)
        try:
            lacking, extra = self._load_state_dict()
        except (AssertionError, LookupError, RuntimeError, ValueError) as error:
            return self._values.problem(self._path, printable(" ".join(str(error).split())))
        # What was made for a module on the meta device must not stay empty.
        if (self._strict or self._blanks) and lacking:
            self._values.problem(self._path, f"the checkpoint lacks {listed(lacking)}")
        if self._strict and extra:
            self._values.problem(self._path, f"the module has no {listed(extra)}")

    def _pair(self, own: dict[str, Any]) -> None:
        values, saved, state, survey = self._values, self._saved, self._state, self._survey
        # The saved versions of its parts are filed under the saved names.
        renamed = any(key != name for key, name in self._names.items())
        state._metadata = getattr(self._own if renamed else saved, "_metadata", None)
        scales = quantized.Scales(values, survey.quantized, own)
        changing = ("",) if self._on_trial else survey.changing
        for key, name in self._names.items():
            where = (*self._path, key)
            if name in scales:
                scales.pair(name, saved[key], where)
            elif name not in own and not self._on_trial:
                continue
            elif changing and str(name).startswith(changing):
                state[name] = values.private(saved[key], where, own.get(name))
                self._handed.add(name)
            elif name in self._copies or not isinstance(own[name], torch.Tensor):
                state[name] = self._copy(saved[key], name, where)
                self._handed.add(name)
            else:
                state[name] = values.existing(saved[key], own[name], where)
        if not self._on_trial:
            values.handovers.append((self._path, self._finish))

    def _copy(self, saved: Any, name: str, path: KeyPath) -> Any:
        """A new value for extra state, or for what a hook of `state_dict` has made."""
        values, current = self._values, self._own[name]
        if name.rpartition(".")[2] == "_extra_state":
            return values.new(saved, path, current, for_object=True)
        if self._strict and not name.startswith(self._survey.hooked):
            if name not in targets.slots_of(self._module):
                values.problem(path, "the module saves it, but has no way to load it")
            elif type(saved) is StoredDense and saved.entry.shape != current.shape:
                shapes = f"{list(saved.entry.shape)}, and the module has {list(current.shape)}"
                values.problem(path, f"the checkpoint gives shape {shapes}")
        return values.private(saved, path, current)

    def _reshaped(self) -> Iterator[str]:
        """The names under a hook whose shapes differ."""
        for key, name in self._names.items() if self._survey.changing else ():
            saved, own = self._saved[key], self._own.get(name)
            if not (isinstance(own, torch.Tensor) and name.startswith(self._survey.changing)):
                continue
            is_lazy = torch.nn.parameter.is_lazy(own)
            if is_lazy or (type(saved) is StoredDense and saved.entry.shape != own.shape):
                yield name

    def _device_for(self, name: str) -> Device:
        """Where a meta tensor goes. One that was not saved goes with the first that was."""
        if self._values.device:
            return self._values.device
        saved = self._saved.get(self._keys.get(name))
        if type(saved) is not StoredDense:
            saved = next((it for it in self._saved.values() if type(it) is StoredDense), None)
        return self._values.saved_device((saved and saved.device) or "cpu", (*self._path, name))

    @cached_property
    def _keys(self) -> dict[str, Any]:
        return {name: key for key, name in self._names.items()}

    def _install(self, missing: Collection[str]) -> None:
        if self._blanks:
            self._blanks.install(missing)
            self.replaced = self._blanks.replaced

    def _finish(self) -> None:
        if self._blanks:
            filled = {id(self._blanks.state[it]) for it in self._state}
            self._install([it for it in self._missing if id(self._blanks.state[it]) not in filled])
        if not (self._handed or self._survey.hooked or self._survey.has_post_hooks):
            return
        lacking, extra = self._load_state_dict()
        left = [*(extra if self._strict else ()), *(lacking if self._blanks else ())]
        if lost := sorted(self._handed.intersection(left)):
            location = printable(self._values.location)
            raise MismatchError(f"{location}: the module did not load {listed(lost)}.")

    def _load_state_dict(self) -> tuple[Sequence[str], Sequence[str]]:
        """The missing and the unexpected names. torch does not copy a tensor onto itself."""
        if self._survey.has_own_method and self._strict:
            keys = self._module.load_state_dict(self._state)
        else:
            keys = self._module.load_state_dict(self._state, strict=False)
        return (keys[0], keys[1]) if isinstance(keys, tuple) else ((), ())


def _in_module(saved: Collection[Any], own: Collection[str]) -> dict[Any, Any]:
    """The module's name for each saved name. Either may have been compiled or wrapped."""
    if all(it in own for it in saved):
        return {it: it for it in saved}
    wrapped = Unwrapped(own)
    # A name that the module does not have yet belongs under the wrappers at its top too.
    first = next(iter(own), "")
    top = (
        first.removesuffix(wrapped.bare[first])
        if own and first.endswith(wrapped.bare[first])
        else ""
    )
    bare = {it: wrapped.strip(it) for it in saved if isinstance(it, str)}
    names = {key: wrapped.real.get(it, top + it) for key, it in bare.items()}
    return names if len(set(names.values())) == len(saved) else {it: it for it in saved}
