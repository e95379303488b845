"""What `load_into` fills: a module, or a mapping of tensors."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from tensorlift._frameworks import Device, TargetTensor, Tensor, UnsupportedError, is_instance
from tensorlift._load.into.wrappers import Unwrapped
from tensorlift._plan.spans import Spans

if TYPE_CHECKING:
    from tensorlift._load.into.torch.pretrained import Pretrained


class Target:
    def __init__(self, target: Any) -> None:
        self._target = target
        self._is_module = is_instance(target, "torch", "nn.Module")
        self.module: Any = target if self._is_module else None
        self.state: dict[str, Any]
        self._replaced: dict[str, Tensor] = {}  # What the module has yet to get.
        self._originals: dict[int, Tensor] = {}  # By the id of what `change_dtype` made of them.
        self._copies: Collection[str] = ()
        self._undo: list[Callable[[], object]] | None = None
        # A target that has no torch tensors must not import torch.
        self._tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
        self.optional: Collection[str] = ()  # Names that a file need not have.
        if self._is_module:
            self.look_again()
        elif isinstance(target, Mapping):
            self.state = dict(target)
        else:
            kind = type(target).__name__
            raise TypeError(f"load_into fills a module or a mapping of tensors, not {kind}")

    def look_again(self, raw: tuple[str, ...] = ()) -> None:
        """A load hook may change the module's tensors.

        Under the prefixes in `raw` it takes the tensors themselves, whatever `state_dict` says.
        """
        self.state, self._copies, self.optional = self.torch.state_of(self._target)
        if raw:
            members = self.torch.raw_state(self._target)
            members = {name: it for name, it in members.items() if name.startswith(raw)}
            kept = (name for name in self.state if name in members or not name.startswith(raw))
            self.state = {name: self.state[name] for name in kept} | members
            self._copies = {name for name in self._copies if name not in members}
        self.state |= self._replaced
        self._originals = {}
        for name in ("names", "_slots"):
            vars(self).pop(name, None)

    @contextlib.contextmanager
    def undoing_on_error(self) -> Iterator[None]:
        """What was on the meta device then goes back there."""
        self._undo = []
        try:
            yield
        except BaseException:
            for undo in reversed(self._undo):
                undo()
            raise
        finally:
            self._undo = None

    def on_error(self, undo: Callable[[], object]) -> None:
        if self._undo is not None:
            self._undo.append(undo)

    @cached_property
    def names(self) -> Unwrapped:
        return Unwrapped(self.state)

    @cached_property
    def models(self) -> dict[str, "Pretrained"]:
        """The outermost transformers models in it, by the bare prefix of their names."""
        if self.module is None or "transformers.modeling_utils" not in sys.modules:
            return {}
        from tensorlift._load.into.torch.pretrained import Pretrained, outermost_models

        return {
            self.names.strip(path): Pretrained(it) for path, it in outermost_models(self.module)
        }

    @cached_property
    def pretrained(self) -> "Pretrained | None":
        """Its rules for names, if it is a transformers model or a wrapper around one."""
        return self.models.get("")

    @cached_property
    def declared_ties(self) -> dict[str, str]:
        """What the configs of its transformers models tie: from copy to origin."""
        return {
            self.names.real[prefix + copy]: self.names.real[prefix + origin]
            for prefix, model in self.models.items()
            for copy, origin in model.ties().items()
            if {prefix + copy, prefix + origin} <= self.names.real.keys()
        }

    def members(self) -> dict[str, Tensor]:
        """The parameters and buffers that the module holds at this moment."""
        slots = self.torch.slots_of(self.module).items()
        return {name: held[key] for name, (held, key) in slots if held[key] is not None}

    def held(self, name: str) -> Tensor:
        """What the module has under this name, to which `replace` and `change_dtype` do nothing."""
        members, key = self._slots.get(name, ({}, ""))
        return members[key] if key else self.state[name]

    def on_meta(self) -> list[str]:
        return [name for name, it in self.state.items() if getattr(it, "is_meta", False)]

    def replace(self, names: Iterable[str], tensor: Tensor) -> None:
        """The module itself stays as it is until `install`."""
        for name in names:
            self.state[name] = self._replaced[name] = tensor

    def change_dtype(self, old: Tensor, dtype: object) -> None:
        """Changes a meta tensor's dtype under all of its names. The module sees it at `install`."""
        new = self.torch.blank_like(old, dtype)
        self._originals[id(new)] = old
        self.state.update({name: new for name, it in self.state.items() if it is old})

    def blank_like(self, name: str) -> Tensor:
        return self.torch.blank_like(self.state[name])

    def aliases(self, name: str) -> list[str]:
        """The names that cannot be untied from it, since one submodule has them all."""
        slots = {name: (id(members), key) for name, (members, key) in self._slots.items()}
        return [it for it in self.state if it in slots and slots[it] == slots.get(name)]

    def describe(self, name: str) -> TargetTensor:
        """Raises UnsupportedError for what cannot be filled."""
        value = self.state[name]
        if name in self._copies:
            raise UnsupportedError(
                "the module's state_dict makes a copy of it; use load_state_dict"
            )
        if isinstance(value, self._tensor_type):
            found: TargetTensor = self.torch.describe_target(value)
            if found.device.kind == "meta" and not self._is_module:
                if not isinstance(self._target, MutableMapping):
                    raise UnsupportedError(
                        "it is on the meta device, in a mapping that cannot change"
                    )
                if value._base is not None:
                    raise UnsupportedError("it is a view of a tensor on the meta device")
            return found
        if is_instance(value, "numpy", "ndarray"):
            from tensorlift._frameworks.numpy import describe_target

            return describe_target(value)
        raise UnsupportedError(f"it is a {type(value).__name__}, not a torch tensor or NumPy array")

    def first_device(self) -> list[Device]:
        """The first tensor's device in a list, which is empty if that cannot be filled."""
        with contextlib.suppress(UnsupportedError):
            return [self.describe(name).device for name in islice(self.state, 1)]
        return []

    def sharing_memory(self, names: Collection[str]) -> list[str]:
        """These names, and all others that may have some of their bytes."""
        spans = {}
        for name in self.state if names else ():
            with contextlib.suppress(UnsupportedError):
                found = self.describe(name)
                spans[name] = (found.device.name, found.span)
        hit = Spans(spans[name] for name in names)
        given = set(names)
        return [name for name, span in spans.items() if name in given or hit.overlaps(*span)]

    def mark_changed(self, tensors: Iterable[Tensor]) -> None:
        if of_torch := [tensor for tensor in tensors if isinstance(tensor, self._tensor_type)]:
            self.torch.mark_changed(of_torch)

    def install(self, created: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Gives the tensors on the meta device their data, under all of their names.

        Returns the pairs with which `exchange` takes that back.
        """
        for name, tensor in self._replaced.items():
            members, key = self._slots[name]
            members[key] = self._originals.get(id(tensor), tensor)
        self._replaced = {}
        made: dict[int, tuple[Tensor, Tensor]] = {}
        first: dict[int, Tensor] = {}
        for name, data in created.items():
            old = self.state[name]
            new = self.torch.in_place_of(old, data)
            if self.models:  # init_empty_weights leaves a tie as two parameters with one storage.
                new = first.setdefault(id(data), new)
            made.setdefault(id(old), (self._originals.get(id(old), old), new))
        if made and not self._is_module:
            changed = {name: made[id(it)][1] for name, it in self.state.items() if id(it) in made}
            self._target.update(changed)
            return []
        return self.exchange(made.values())

    def exchange(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """The module gets the second of each pair for the first. Returns the pairs that undo it."""
        if not (pairs := list(pairs)):
            return []
        exchange = self.torch.exchange_members
        undo: list[tuple[Tensor, Tensor]] = exchange(self.module, pairs)
        self.on_error(lambda: exchange(self.module, undo))
        return list(undo)

    @cached_property
    def _slots(self) -> Mapping[str, tuple[dict[str, Any], str]]:
        return dict(self.torch.slots_of(self._target))

    @cached_property
    def torch(self) -> Any:
        from tensorlift._load.into.torch import targets

        return targets
