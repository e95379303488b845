"""Turning a saved tree back into a state, in four steps.

1. One walk pairs the tree with `into`, finds the mismatches, and gives each tensor a place: one
   that exists already, or a new one on the device where it will stay.
2. The new tensors are filled. A module whose fit only its load hooks can tell is tried.
3. The existing tensors are filled, once their shapes are checked. Until then, `into` is unchanged.
4. The objects get their `load_state_dict`.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from tensorlift._format.entries import Entry
from tensorlift._frameworks import UnsupportedError, is_instance
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._progress import Progress
from tensorlift._state.format import KeyPath, Rank, spelled
from tensorlift._state.parse import Saved, parse_tree
from tensorlift._state.random_state import RandomState, state_for_rank
from tensorlift._state.reading import Reading
from tensorlift._state.stored import OfOtherRanks, StoredDense
from tensorlift._state.values import TreeValues, items_of, mapped
from tensorlift._text import listed, printable
from tensorlift.errors import MismatchError

if TYPE_CHECKING:
    from tensorlift._state.modules import ModuleLoad
    from tensorlift._state.parameters import Parameters


def restore(
    checkpoint: Checkpoint,
    *,
    select: Iterable[Any] | None = None,
    into: Any = None,
    device: object = None,
    strict: bool = True,
    verify: bool | None = None,
    progress: Progress = False,
    rank: Rank | None = None,
    sharded: bool = True,
) -> Any:
    """`sharded=False` says that `into` has no DTensor, so its objects need not be asked."""
    checkpoint._check_records(verify)
    location = checkpoint._shards.name
    saved = parse_tree(checkpoint, location, rank or _rank_in_the_world())
    if select is not None:
        into = _select(saved.tree, into, select, location)
    reading = Reading(checkpoint, strict=strict, verify=verify)
    values = TreeValues(reading, location, device)
    pairing = _Pairing(saved, values, strict, sharded and bool(_rank_in_the_world()))
    state = pairing.pair_all(into)
    values.raise_problems()
    with reading.showing(progress), ExitStack() as undoing:
        reading.fill_new()
        values.assemble()
        values.raise_problems()
        for module in pairing.modules:
            module.try_hooks(undoing)
        values.raise_problems()
        reading.fill_existing()
        undoing.pop_all()
    for path, handover in values.handovers:
        try:
            handover()
        except Exception as error:
            error.add_note(f"It was loading {spelled(path)}. The rest of into= is partly loaded.")
            raise
    for module in pairing.modules:
        module.remember()
    return state


def _select(saved: Any, into: Any, select: Iterable[Any], location: str) -> Any:
    """Takes the other keys out of the saved tree, and returns `into` without them."""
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
        return {key: it for key, it in into.items() if key in keys}
    return into


class _Pairing:
    def __init__(self, saved: Saved, values: TreeValues, strict: bool, sharded: bool) -> None:
        self._saved, self._values = saved, values
        self._strict, self._sharded = strict, sharded
        self._objects: list[tuple[Any, Any, KeyPath]] = []
        self._tensors: list[tuple[KeyPath, Any]] = []  # Those that `into` holds outside of modules.
        self.modules: list[ModuleLoad] = []

    def pair_all(self, into: Any) -> Any:
        state = self._pair(self._saved.tree, into, ())
        # They come last, since the modules say which parameter is which, and where it will lie.
        for saved, target, path in self._objects:
            if self._is_merged(saved):
                self._values.problem(
                    path,
                    "the ranks saved different dicts here, and these were merged. Save each "
                    "rank's own under a key that holds the rank",
                )
            elif isinstance(target, RandomState):
                self._random_state(saved, target, path)
            elif not self._optimizer(saved, target, path):
                self._object(saved, target, path)
        return state

    def _pair(self, saved: Any, into: Any, path: KeyPath) -> Any:
        """What the caller gets for this part of the tree."""
        if _is_filled_in_place(into):
            self._tensors.append((path, into))
            return self._values.existing(saved, into, path)
        if not _has_targets(into, path):
            return self._values.new(saved, path, into)
        if is_instance(into, "torch", "nn.Module"):
            from tensorlift._state.modules import ModuleLoad

            if isinstance(saved, dict):
                self.modules.append(ModuleLoad(self._values, saved, into, path, self._strict))
            else:
                self._values.differs(saved, into, path)
        elif hasattr(into, "load_state_dict"):
            self._objects.append((saved, into, path))
        else:
            return self._container(saved, into, path)
        return into

    def _container(self, saved: Any, into: Any, path: KeyPath) -> Any:
        if not isinstance(saved, dict if isinstance(into, Mapping) else list | tuple):
            return self._values.differs(saved, into, path)
        targets, present = items_of(into), items_of(saved)
        for key, it in targets.items():
            if key not in present and _has_targets(it, (*path, key)):
                self._values.problem((*path, key), "the checkpoint does not have it")
        return mapped(saved, lambda key, it: self._pair(it, targets.get(key), (*path, key)))

    def _optimizer(self, saved: Any, target: Any, path: KeyPath) -> bool:
        """Pairs an optimizer. False for another object, or one whose state has its own layout."""
        if not is_instance(target, "torch", "optim.Optimizer"):
            return False
        from tensorlift._state import optimizers

        if optimizers.has_usual_layout(saved):
            record = self._saved.parameters.get(id(saved))
            optimizers.pair(self._values, saved, target, path, self._parameters, record)
        elif optimizers.is_torchs_own(target):
            self._values.differs(saved, target, path)
        else:
            return False
        return True

    def _random_state(self, saved: Any, target: RandomState, path: KeyPath) -> None:
        if not isinstance(saved, dict | OfOtherRanks):
            return self._values.differs(saved, target, path)
        state, rank = self._values.new(saved, path), self._saved.rank

        def hand_over() -> None:
            if isinstance(saved, OfOtherRanks):
                return target.load_state_dict(state_for_rank(state, rank.number if rank else 0))
            target.load_state_dict(state)

        self._values.handovers.append((path, hand_over))

    def _object(self, saved: Any, target: Any, path: KeyPath) -> None:
        try:
            if self.modules:
                self._parameters.check_positions_hold(_numbered_entries(saved))
        except UnsupportedError as error:
            return self._values.problem(path, str(error))
        current = None
        # Only the object can say how its tensors are sharded, and of which classes its values are.
        if (self._saved.needs_classes or self._sharded) and hasattr(target, "state_dict"):
            current = target.state_dict()
        state = self._values.new(saved, path, current, for_object=True)
        self._values.handovers.append((path, lambda: _hand_over(target, state)))

    @cached_property
    def _parameters(self) -> "Parameters":
        from tensorlift._state.parameters import Parameters

        return Parameters(self.modules, self._tensors)

    def _is_merged(self, saved: Any) -> bool:
        if not (merged := self._saved.merged):
            return False
        return id(saved) in merged or any(map(self._is_merged, items_of(saved).values()))


def _numbered_entries(saved: Any, numbered: bool = False) -> Iterator[Entry]:
    """The entries of the tensors that an object files by number, as an average of weights may."""
    if numbered and isinstance(saved, StoredDense):
        yield saved.entry
    for key, it in items_of(saved).items():
        yield from _numbered_entries(it, numbered or isinstance(key, int))


def _hand_over(target: Any, state: Any) -> None:
    if "torch" not in sys.modules:
        target.load_state_dict(state)
        return
    from tensorlift._state.uncast import keeping_state_uncast

    with keeping_state_uncast(target):
        target.load_state_dict(state)


def _is_filled_in_place(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor", "Generator") or is_instance(
        value, "numpy", "ndarray"
    )


def _has_targets(into: Any, path: KeyPath) -> bool:
    """Whether this part of `into` holds anything to fill. Its plain values are passed over."""
    if into is None or isinstance(into, int | float | str | bytes | range | PurePath):
        return False
    if _is_filled_in_place(into) or hasattr(into, "load_state_dict"):
        return True
    if isinstance(into, Mapping | list | tuple):
        return any(_has_targets(it, (*path, key)) for key, it in items_of(into).items())
    if is_instance(into, "numpy", "generic") or is_instance(into, "torch", "dtype", "device"):
        return False
    kind = printable(type(into).__name__)
    raise TypeError(f"into= cannot fill {spelled(path)}: a {kind} has no load_state_dict")


def _rank_in_the_world() -> Rank | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    return None
