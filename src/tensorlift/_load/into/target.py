"""What `load_into` fills: a module, or a mapping of tensors."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from tensorlift._frameworks import Device, TargetTensor, Tensor, UnsupportedError, is_instance
from tensorlift._load.into.wrappers import WRAPPERS, Unwrapped
from tensorlift._plan.spans import Spans
from tensorlift._text import listed

if TYPE_CHECKING:
    from tensorlift._frameworks.torch.pretrained import Pretrained


class Target:
    def __init__(self, target: Any) -> None:
        self._target = target
        self._is_module = is_instance(target, "torch", "nn.Module")
        self.module: Any = target if self._is_module else None
        self.state: dict[str, Any]
        self._replaced: dict[str, Tensor] = {}  # What the module has yet to get.
        self._copies: Collection[str] = ()
        self.optional: Collection[str] = ()  # Names that a file need not have.
        if self._is_module:
            self.look_again()
        elif isinstance(target, Mapping):
            self.state = dict(target)
        else:
            kind = type(target).__name__
            raise TypeError(f"load_into fills a module or a mapping of tensors, not {kind}")

    def look_again(self) -> None:
        """A load hook may change the module's tensors."""
        self.state, self._copies, self.optional = self._torch.state_of(self._target)
        self.state |= self._replaced
        vars(self).pop("names", None)

    @cached_property
    def names(self) -> Unwrapped:
        return Unwrapped(self.state)

    @cached_property
    def pretrained(self) -> "Pretrained | None":
        """Its rules, if it is a transformers model or a wrapper around one."""
        model = self.module
        while model is not None and len(model._modules) == 1 and model._modules.keys() <= WRAPPERS:
            (model,) = model._modules.values()
        if not is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
            return None
        from tensorlift._frameworks.torch.pretrained import Pretrained

        return Pretrained(model)

    def replace(self, names: Iterable[str], tensor: Tensor) -> None:
        """The module itself stays as it is until `install`."""
        for name in names:
            self.state[name] = self._replaced[name] = tensor

    def blank_like(self, name: str, dtype: object = None) -> Tensor:
        return self._torch.blank_like(self.state[name], dtype)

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
        if is_instance(value, "torch", "Tensor"):
            if value.is_meta and not (self._is_module or isinstance(self._target, MutableMapping)):
                raise UnsupportedError("it is on the meta device, in a mapping that cannot change")
            if value.is_meta and value._base is not None and not self._is_module:
                raise UnsupportedError("it is a view of a tensor on the meta device")
            found: TargetTensor = self._torch.describe_target(value)
            return found
        if is_instance(value, "numpy", "ndarray"):
            from tensorlift._frameworks.numpy import describe_target

            return describe_target(value)
        raise UnsupportedError(f"it is a {type(value).__name__}, not a torch tensor or NumPy array")

    def first_device(self) -> list[Device]:
        """As a list, which is empty where the first value cannot be filled."""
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
        if of_torch := [tensor for tensor in tensors if is_instance(tensor, "torch", "Tensor")]:
            self._torch.mark_changed(of_torch)

    def install(self, created: Mapping[str, Tensor]) -> None:
        """Puts new tensors in the place of those on the meta device, under all of their names."""
        for name, tensor in self._replaced.items():
            members, key = self._slots[name]
            members[key] = tensor
        if not created:
            return
        made = {
            id(self.state[name]): self._torch.in_place_of(self.state[name], data)
            for name, data in created.items()
        }
        if self.pretrained:  # init_empty_weights leaves a tie as two parameters with one storage.
            first: dict[int, Tensor] = {}
            for name, data in created.items():
                old = id(self.state[name])
                made[old] = first.setdefault(id(data), made[old])
        if not self._is_module:
            self._target.update({n: made[id(it)] for n, it in self.state.items() if id(it) in made})
            return
        self._torch.replace_members(self._target, made)

    def compute_the_rest(self, absent: Iterable[str], place: Callable[[str], Any]) -> None:
        """For what a load leaves on the meta device: buffers that are never saved, and `absent`."""
        if not self._is_module:
            return
        left = self._torch.unsaved_meta_buffers(self._target, self.state)
        left |= {name: self.state[name] for name in absent if self.state[name].is_meta}
        if left and self.pretrained:
            values, made = self.pretrained.compute(left.values()), {}
            for name, old in left.items():
                if id(old) in values:
                    data = place(name).empty_like(old).copy_(values[id(old)])
                    made[id(old)] = self._torch.in_place_of(old, data)
            self._torch.replace_members(self._target, made)
            left = {name: old for name, old in left.items() if id(old) not in made}
        if left:
            warnings.warn(
                f"The buffers {listed(left)} are never saved, and so are still on the meta device. "
                "Compute them again, or build the model with accelerate's init_empty_weights().",
                UserWarning,
                stacklevel=2,
            )

    @cached_property
    def _slots(self) -> Mapping[str, tuple[dict[str, Any], str]]:
        return dict(self._torch.slots_of(self._target))

    @cached_property
    def _torch(self) -> Any:
        from tensorlift._frameworks.torch import targets

        return targets
