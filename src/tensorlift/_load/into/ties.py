"""Tensors that share their memory in the target, and that the file may not agree on."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tensorlift._frameworks import TargetTensor, Tensor, is_instance
from tensorlift._load.into.origins import ConvertedPair, ConvertedTensor, FromHook, Origin, Pair
from tensorlift._load.into.stored import StoredTensors
from tensorlift._load.into.target import Target
from tensorlift._plan import boxes
from tensorlift._text import quoted

_WINDOW_ITEMS = 4 << 20


class Ties:
    def __init__(self, target: Target, stored: StoredTensors) -> None:
        self._target, self._stored = target, stored
        self._agreeing: dict[tuple[Origin, Origin], bool] = {}
        self._broken: list[str] = []
        self.conflicts: list[str] = []

    def declared_twins(self) -> Iterator[tuple[str, str]]:
        """Each name that a transformers config ties, with each name that it is tied to."""
        groups: dict[str, list[str]] = {}
        for copy, origin in self._target.declared_ties.items():
            groups.setdefault(origin, [origin]).append(copy)
        for origin, names in groups.items():
            # The origin comes last, so that it wins in a dictionary.
            yield from ((name, twin) for name in names for twin in (*names, origin) if twin != name)

    def untie_differing(self, pairs: Sequence[Pair | ConvertedPair]) -> bool:
        """Whether any was untied. Those that differ and stay tied are noted in `conflicts`."""
        target, places = self._target, dict[Hashable, list[Pair | ConvertedPair]]()
        starts = Counter([pair.tensor.span.start for pair in pairs])  # Quicker than the places.
        for pair in (it for it in pairs if starts[it.tensor.span.start] > 1):
            places.setdefault(_place_of(pair.tensor), []).append(pair)
        self.conflicts, before = [], len(self._broken)
        for tied in (it for it in places.values() if len(it) > 1):
            first, *others = sorted(tied, key=lambda pair: pair.names[-1] in target.declared_ties)
            for other in (it for it in others if not self._agree(first, it)):
                kept, name = first.names[-1], other.names[-1]
                aliases = target.aliases(name) if target.pretrained else []
                if aliases and kept not in aliases:
                    target.replace(aliases, target.blank_like(name))
                    self._broken += aliases
                else:
                    self.conflicts.append(
                        f"{quoted(kept)} and {quoted(name)} are tied in the target, but differ in "
                        "the checkpoint, so one overwrites the other. Untie them, or leave one "
                        "out with rename=."
                    )
        return len(self._broken) > before

    def forget_broken(self) -> None:
        for name in self._broken:
            assert self._target.pretrained
            self._target.pretrained.forget_tie(self._target.names.bare[name])

    def _agree(self, one: Pair | ConvertedPair, other: Pair | ConvertedPair) -> bool:
        turned = one.tensor.identity != other.tensor.identity
        if turned and not _is_transpose(one.tensor, other.tensor):
            return True  # Other views that overlap are filled in the target's order.
        if one.source == other.source and not turned:
            return True
        key = (one.source, other.source)
        if not self._target.pretrained and any(isinstance(it, FromHook) for it in key):
            return True  # The hook, and not the file, makes them differ. The last wins.
        if key not in self._agreeing:
            self._agreeing[key] = self._compare(one, other, turned)
        return self._agreeing[key]

    def _compare(
        self, one: Pair | ConvertedPair, other: Pair | ConvertedPair, turned: bool
    ) -> bool:
        """Whether two stored tensors are equal in the target's dtype. Reads a window at a time."""
        framework = "torch" if is_instance(one.tensor.value, "torch", "Tensor") else "numpy"
        # All of a DTensor, so that every rank comes to the same answer.
        shape = one.tensor.part_of[0] if one.tensor.part_of else one.tensor.shape
        sliceable = all(self._is_a_box(it.source, len(shape), framework) for it in (one, other))
        for window in boxes.pieces_of(boxes.whole(shape), _WINDOW_ITEMS) if sliceable else [None]:
            first = self._values(one, window, framework)
            second = self._values(other, window[::-1] if turned and window else window, framework)
            if not _same_bits(first, second.T if turned else second):
                return False
        return True

    def _is_a_box(self, source: Origin, rank: int, framework: str) -> bool:
        if isinstance(source, ConvertedTensor):
            return False
        region = self._stored.region(source, framework)
        return len(region.box) == rank and boxes.shape_of(region.box) == region.shape

    def _values(
        self, pair: Pair | ConvertedPair, window: boxes.Box | None, framework: str
    ) -> Tensor:
        source = pair.source
        if isinstance(source, ConvertedTensor):
            return source.compute()[source.key].to(pair.tensor.value.dtype)
        if window is not None:
            selected = self._stored.region(source, framework).box
            window = tuple(it[w.start : w.stop] for it, w in zip(selected, window, strict=True))
        return self._stored.read(source, pair.tensor.dtype, window, framework)


def _place_of(tensor: TargetTensor) -> Hashable:
    return (tensor.device.name, tensor.span) if tensor.dense and tensor.span else tensor.identity


def _is_transpose(one: TargetTensor, other: TargetTensor) -> bool:
    turned = len(one.shape) == 2 and one.shape == other.shape[::-1]
    return turned and one.dtype == other.dtype and one.contiguous != other.contiguous


def _same_bits(one: Any, other: Any) -> bool:
    if not is_instance(one, "torch", "Tensor"):
        return bool(one.tobytes() == other.tobytes())
    from tensorlift._load.into.torch.targets import same_bits

    return same_bits(one, other)
