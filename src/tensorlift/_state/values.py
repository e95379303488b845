"""`TreeValues`: making a saved tree's values anew, or giving them existing places to fill."""

import enum
from collections.abc import Callable, Mapping
from typing import Any

from tensorlift._frameworks import (
    PLACING_ERRORS,
    Device,
    Tensor,
    cannot_place,
    device_for,
    is_instance,
)
from tensorlift._state.format import KeyPath, spelled
from tensorlift._state.reading import Reading
from tensorlift._state.stored import (
    Deferred,
    OfOtherRanks,
    StoredDense,
    StoredGenerator,
    StoredMember,
    StoredSparse,
    StoredSubclass,
)
from tensorlift._text import printable, quoted
from tensorlift.errors import FormatError, MismatchError, TransferError

_MOST_PROBLEMS_SHOWN = 20
_KINDS: dict[type, str] = {
    StoredDense: "tensor",
    StoredSparse: "sparse tensor",
    StoredSubclass: "tensor subclass",
    StoredGenerator: "Generator",
    StoredMember: "str",
}


class TreeValues:
    """Gives each saved value its place, and notes the faults. It reads and overwrites nothing."""

    def __init__(self, reading: Reading, location: str, device: object) -> None:
        self.location, self._reading = location, reading
        self.device = None if device is None else device_for(location, "torch", device)
        self._devices: dict[str | None, Device] = {}  # By the device that a tensor was saved from.
        self._made: dict[tuple[str, Device], Tensor] = {}
        self._generators: dict[str, Any] = {}
        self._problems: list[str] = []
        self._assemblies: list[tuple[KeyPath, Callable[[], object]]] = []
        self.handovers: list[tuple[KeyPath, Callable[[], object]]] = []  # Run once all is filled.

    def new(
        self, saved: Any, path: KeyPath, current: Any = None, *, for_object: bool = False
    ) -> Any:
        """The value with new tensors. `current` says which are DTensors or subclasses."""
        if type(saved) is StoredDense and current is None:
            return self.allocate(saved, self.device, path)
        if isinstance(saved, Deferred):
            return self._new_leaf(saved, path, current, self.device, for_object)
        if not isinstance(saved, dict | list | tuple):
            return saved
        inside = items_of(current).get
        return mapped(
            saved, lambda key, it: self.new(it, (*path, key), inside(key), for_object=for_object)
        )

    def beside(self, model: Tensor, saved: Any, path: KeyPath, dtype: Any = None) -> Any:
        """The value with new tensors, which have the device and the layout of `model`."""
        from tensorlift._state import tensors

        if not isinstance(saved, Deferred):
            return mapped(saved, lambda key, it: self.beside(model, it, (*path, key)))
        if type(saved) is StoredDense and saved.device is not None:
            made = tensors.laid_out_like(model, saved.entry, saved.device == "cpu", dtype)
            if made is not None:
                self._reading.shaped.append((saved, made))
                return made
        return self._new_leaf(saved, path, None, tensors.local_device(model), for_object=True)

    def existing(self, saved: Any, target: Any, path: KeyPath) -> Any:
        """Notes that an existing tensor, array or generator is to be filled, and returns it."""
        if type(saved) is StoredDense and not is_instance(target, "torch", "Generator"):
            self._reading.existing.append((saved, target))
        elif isinstance(saved, StoredSubclass | OfOtherRanks):
            self._subclass(saved, target, path, self._reading.existing)
        elif isinstance(saved, StoredSparse) and is_instance(target, "torch", "Tensor"):
            self._existing_sparse(saved, target, path)
        elif isinstance(saved, StoredGenerator) and is_instance(target, "torch", "Generator"):
            if saved.device.partition(":")[0] != target.device.type:
                self.problem(path, f"the checkpoint's generator is for {quoted(saved.device)}")
            else:
                made = self._generator(saved, str(target.device), path)
                self.handovers.append((path, lambda: target.set_state(made.get_state())))
        else:
            self.differs(saved, target, path)
        return target

    def allocate(self, saved: StoredDense, accelerator: Device | None, path: KeyPath) -> Tensor:
        """Tied tensors that go to one device stay one tensor."""
        on_host = saved.device is None or saved.device == "cpu"
        device = (None if on_host else accelerator) or self.saved_device(saved.device, path)
        if (tensor := self._made.get((saved.name, device))) is None:
            tensor = self._made[saved.name, device] = self._allocate_on(device, saved)
        return tensor

    def private(self, saved: Any, path: KeyPath, current: Any) -> Any:
        """A value that a hook may change: tied to nothing, and in host memory unless sharded."""
        from tensorlift._frameworks.torch.dtensor import is_sharded

        if type(saved) is not StoredDense or saved.device is None or is_sharded(current):
            return self.new(saved, path, current, for_object=True)
        return self._allocate_on(self.saved_device("cpu", path), saved)

    def saved_device(self, name: str | None, path: KeyPath) -> Device:
        if name not in self._devices:
            self._devices[name] = self._open(name, path)
        return self._devices[name]

    def once_filled(self, path: KeyPath, assembly: Callable[[], object]) -> None:
        """Puts off work until the new tensors have their values. It must overwrite nothing."""
        self._assemblies.append((path, assembly))

    def assemble(self) -> None:
        for path, assembly in self._assemblies:
            try:
                assembly()
            except (RuntimeError, TypeError, ValueError) as error:
                cause = printable(str(error).partition("\n")[0]).removesuffix(".")
                raise FormatError(
                    f"{printable(self.location)}: cannot read {spelled(path)}: {cause}."
                ) from None

    def differs(self, saved: Any, into: Any, path: KeyPath) -> None:
        found = _KINDS.get(type(saved), type(saved).__name__)
        self.problem(path, f"the checkpoint's {found} cannot fill a {type(into).__name__}")

    def problem(self, path: KeyPath, cause: str) -> None:
        self._problems.append(f"{spelled(path)}: {cause.removesuffix('.')}.")

    def raise_problems(self) -> None:
        if problems := self._problems:
            lines = [f"{printable(self.location)}: it does not fit into=, which is unchanged."]
            lines += problems[:_MOST_PROBLEMS_SHOWN]
            if (more := len(problems) - _MOST_PROBLEMS_SHOWN) > 0:
                lines.append(f"There are {more:,} more.")
            raise MismatchError("\n  ".join(lines))

    def _allocate_on(self, device: Device, saved: StoredDense) -> Tensor:
        try:
            tensor, address, _ = device.allocate(saved.entry)
        except PLACING_ERRORS as error:
            raise cannot_place(self.location, saved.name, device, error) from error
        if device.kind != "meta":
            self._reading.new.append((saved, tensor, device, address))
        return tensor

    def _new_leaf(
        self, saved: Any, path: KeyPath, current: Any, accelerator: Device | None, for_object: bool
    ) -> Any:
        if isinstance(saved, StoredMember):
            is_its_kind = isinstance(current, enum.Enum) and type(current).__name__ == saved.kind
            members: Any = type(current) if is_its_kind else ()
            return next((it for it in members if it == saved.value), saved.value)
        if type(saved) is StoredDense:
            if is_instance(current, "torch", "Tensor"):
                from tensorlift._frameworks.torch.dtensor import is_sharded

                if is_sharded(current):
                    return self.beside(current, saved, path)
            return self.allocate(saved, accelerator, path)
        if isinstance(saved, StoredSparse):
            return self._sparse(saved, accelerator, path)
        if isinstance(saved, StoredGenerator):
            if saved.device == "cpu":
                return self._generator(saved, "cpu", path)
            name = (accelerator or self.saved_device(saved.device, path)).name
            if name.partition(":")[0] == saved.device.partition(":")[0]:
                return self._generator(saved, name, path)
            return self.allocate(saved.state, None, path)  # It means nothing to another device.
        if not for_object:
            return self.new(saved.parts if type(saved) is StoredSubclass else saved.values, path)
        from tensorlift._state import tensors

        if tensors.is_subclass(tensors.local_tensor(current)):
            current = tensors.blank_subclass(current)
        self._subclass(saved, current, path, self._reading.shaped)
        return current

    def _subclass(
        self, saved: Any, target: Any, path: KeyPath, places: list[tuple[StoredDense, Tensor]]
    ) -> None:
        """Its class is the target's. A file never chooses one."""
        from tensorlift._state import tensors

        if isinstance(saved, OfOtherRanks):
            cause = "each rank saved its own part of it, so it needs the same number of ranks"
            return self.problem(path, cause)
        target = tensors.local_tensor(target) if saved.of_a_shard else target
        found = f"the checkpoint has a {printable(saved.description[:300])}"
        if not tensors.is_subclass(target):
            return self.problem(
                path,
                f"{found}, and into= has no such tensor to fill. Make one first; for an "
                "optimizer's state, by taking a step",
            )
        own, parts = tensors.describe_subclass(target), tensors.parts_of(target)
        if own != saved.description or parts.keys() != saved.parts.keys():
            return self.problem(path, f"{found}, and into= has a {printable(own[:300])}")
        for name, part in saved.parts.items():
            if isinstance(part, StoredSubclass):
                self._subclass(part, parts[name], (*path, name), places)
            elif type(part) is StoredDense and tensors.can_take(parts[name], part.entry):
                places.append((part, parts[name]))
            else:
                self.problem((*path, name), "the checkpoint gives it another shape or dtype")

    def _sparse(self, saved: StoredSparse, accelerator: Device | None, path: KeyPath) -> Tensor:
        import torch

        from tensorlift._state.tensors import sparse_from

        parts = [self.allocate(it, accelerator, path) for it in saved.parts]
        tensor = torch.empty(0, device="cpu")  # It can be made only of filled parts.

        def assemble() -> None:
            made = sparse_from(saved.layout, saved.shape, saved.coalesced, parts)
            torch.utils.swap_tensors(tensor, made)  # type: ignore[no-untyped-call]

        self.once_filled(path, assemble)
        return tensor

    def _existing_sparse(self, saved: StoredSparse, target: Tensor, path: KeyPath) -> None:
        from tensorlift._state import tensors

        if problem := tensors.problem_with_sparse(target, saved):
            return self.problem(path, problem)
        made = self._sparse(saved, tensors.local_device(target), path)
        self.handovers.append((path, lambda: tensors.copy_sparse(target, made)))

    def _generator(self, saved: StoredGenerator, device: str, path: KeyPath) -> Any:
        import torch

        if (made := self._generators.get(saved.state.name)) is None:
            made = self._generators[saved.state.name] = torch.Generator(device)
            state = self.allocate(saved.state, None, path)
            self.once_filled(path, lambda: made.set_state(state))
        return made

    def _open(self, name: str | None, path: KeyPath) -> Device:
        if name is None or name == "cpu":
            return device_for(self.location, "torch" if name else "numpy", None)
        from tensorlift._state.tensors import has_backend

        cause = None
        try:
            if has_backend(name):
                return device_for(self.location, "torch", name)
        except TransferError as error:
            cause = error
        raise MismatchError(
            f"{printable(self.location)}: {spelled(path)} was saved from {quoted(name)}, which "
            'this process cannot use. Choose another place, such as device="cpu".'
        ) from cause


def mapped(tree: Any, function: Callable[[Any, Any], Any]) -> Any:
    """A container of the same kind, with `function(key, item)` as its items. A leaf stays."""
    if isinstance(tree, dict):
        for key, item in tree.items():
            tree[key] = function(key, item)  # The parsed tree is ours to change.
    elif type(tree) in (list, tuple):
        return type(tree)([function(at, item) for at, item in enumerate(tree)])
    return tree


def items_of(tree: Any) -> Mapping[Any, Any]:
    if tree is None:
        return {}
    if isinstance(tree, Mapping):
        return tree
    return dict(enumerate(tree)) if isinstance(tree, list | tuple) else {}
