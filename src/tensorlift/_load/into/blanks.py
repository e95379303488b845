"""What a module on the meta device needs besides its stored values: ties, dtypes and buffers."""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

from tensorlift._frameworks import PLACING_ERRORS, Tensor, UnsupportedError, cannot_place
from tensorlift._load.into.target import Target
from tensorlift._load.into.unsaved import DeviceOf, computed, give, refusal, unsaved
from tensorlift._text import printable, quoted
from tensorlift.errors import MismatchError


class Blanks:
    """Empty tensors for those of a module that are on the meta device, for a caller to fill.

    The module stays as it is until `install`.
    """

    def __init__(self, module: Any, place: DeviceOf, location: str) -> None:
        self._target = target = Target(module)
        self._place = place
        self._before = target.members()
        plan_as_pretrained(target)
        self._unsaved = unsaved(target, place)
        self._values = computed(target, self._unsaved)
        # Sentences on why the module would not work after the load.
        self.problems = refusal([name for name in self._unsaved if name not in self._values])
        self.problems += kept_elsewhere(target)
        self._data = allocate_blanks(target, target.on_meta(), place, location)
        self.state = target.state | {
            name: target.torch.sharded_like(target.state[name], data)
            for name, data in self._data.items()
        }
        self._real = {id(it): self.state[n] for n, it in self._before.items() if n in self._data}
        self.replaced: dict[int, Tensor] = {}  # By the id of a tensor that left the module.

    def real(self, tensor: Tensor) -> Tensor:
        """The blank for a tensor on the meta device. Any other stands for itself."""
        return self._real.get(id(tensor), tensor)

    def install(self, missing: Collection[str] = ()) -> None:
        """The names in `missing` stay on the meta device."""
        target = self._target
        target.install({name: it for name, it in self._data.items() if name not in missing})
        now = target.members()
        self.replaced = {id(it): now[n] for n, it in self._before.items() if now[n] is not it}
        give(target, self._unsaved, self._values, self._place)


def plan_as_pretrained(target: Target) -> None:
    """Gives transformers models the ties and dtypes that building them on the meta device loses.

    DTensors stay as they are, since FSDP has already grouped them by identity and dtype.
    """
    if not target.models:
        return
    state, names = target.state, target.names
    for copy, origin in target.declared_ties.items():
        own, theirs = state[copy], state[origin]
        both_blank = all(map(target.torch.is_plain_meta, (own, theirs)))
        if own is not theirs and both_blank and own.shape == theirs.shape:
            target.replace(target.aliases(copy), theirs)
    for prefix, model in target.models.items():
        on_meta = (names.bare[name] for name, it in state.items() if target.torch.is_plain_meta(it))
        inside = [name.removeprefix(prefix) for name in on_meta if name.startswith(prefix)]
        for name, dtype in model.dtypes(inside).items() if inside else ():
            old = state[names.real[prefix + name]]
            if old.dtype != dtype and old.is_floating_point():
                target.change_dtype(old, dtype)


def kept_elsewhere(target: Target) -> list[str]:
    """A problem, where the module is on the meta device since another library holds its weights."""
    if not (target.on_meta() and target.torch.is_offloaded_by_accelerate(target.module)):
        return []
    return [
        "accelerate has offloaded its weights, and would go on using its own copies. Load the "
        "model before you offload it."
    ]


def allocate_blanks(
    target: Target, names: Iterable[str], place: DeviceOf, location: str
) -> dict[str, Tensor]:
    """A new tensor for each name. Tied names share one, and a DTensor gets this rank's part."""
    shared: dict[Hashable, Tensor] = {}
    blanks = {}
    for name in names:
        try:
            found = target.describe(name)
        except UnsupportedError as error:
            raise MismatchError(f"{printable(location)}: {quoted(name)}: {error}.") from None
        if found.identity not in shared:
            shared[found.identity] = allocate_like(found.value, name, place(name), location)
        blanks[name] = shared[found.identity]
    return blanks


def allocate_like(tensor: Tensor, name: str, device: Any, location: str) -> Tensor:
    try:
        return device.empty_like(tensor)
    except PLACING_ERRORS as error:
        raise cannot_place(location, name, device, error) from error
