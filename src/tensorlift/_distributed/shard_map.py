"""`ShardMap`: which rank holds which part of each tensor of a distributed save."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from tensorlift._distributed.copies import differing_copies
from tensorlift._distributed.group import Ranks
from tensorlift._format.dtypes import item_bytes
from tensorlift._format.layout import Spec
from tensorlift._format.state import STATE_KEY
from tensorlift._frameworks import UnsupportedError, state_of
from tensorlift._frameworks.torch.dtensor import is_sharded, local_part
from tensorlift._frameworks.torch.saving import spec_of
from tensorlift._plan import boxes
from tensorlift._plan.boxes import Box
from tensorlift._save.older_weights import outside_tensorlift
from tensorlift._save.plan import borrow_tensor, check_names, find_ties, refusal
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import MismatchError


class ShardMap:
    """A name need not be on every rank. Of a plain tensor, the first rank's copy is saved."""

    def __init__(
        self, ranks: Ranks, tensors: Any, location: str, metadata: Mapping[str, str]
    ) -> None:
        self._location = location
        values, twins = state_of(tensors)
        check_names(values, location)
        self.own: dict[str, torch.Tensor] = {}
        described = {name: self._describe(name, value) for name, value in values.items()}
        outgoing = {name: borrow_tensor(name, it, location) for name, it in self.own.items()}
        self.specs: dict[str, Spec] = {}
        self.holders: dict[str, dict[Box, list[int]]] = {}
        self.ties: dict[str, str] = {}
        copies: Counter[str] = Counter()
        for rank, (theirs, ties) in enumerate(
            ranks.gather([described, find_ties(outgoing, twins, metadata)])
        ):
            # A tie counts only where both names are taken from this rank.
            self.ties |= {
                a: b for a, b in ties.items() if a not in self.specs and b not in self.specs
            }
            for name, (code, shape, sharded, edges) in theirs.items():
                self._note(rank, name, Spec(code, tuple(shape)), sharded, edges)
                copies[name] += not sharded
        if STATE_KEY not in metadata:  # A state's copies were compared when its trees were merged.
            repeated = {name: it for name, it in values.items() if copies[name] > 1}
            self._check_copies(ranks, repeated, [tensors] * isinstance(tensors, torch.nn.Module))
        self.specs = {name: spec for name, spec in self.specs.items() if name not in self.ties}
        for name, spec in self.specs.items():
            held = sum(map(boxes.items_in, self.holders[name]))
            if held * item_bytes(spec.dtype) != spec.nbytes:
                raise self._mismatch(name, "the ranks of the group do not hold it exactly once")
        # What this rank may have to send.
        self.held = {
            name: outgoing[name]
            for name in self.specs
            if any(ranks.rank in it for it in self.holders[name].values())
        }

    def _check_copies(
        self, ranks: Ranks, copies: Mapping[str, Any], modules: list[torch.nn.Module]
    ) -> None:
        """Only one is saved, so two stages or experts under one name would lose the other."""
        buffers = set()
        for it in differing_copies(ranks, copies, modules, self._location):
            if not it.is_buffer:
                raise self._mismatch(
                    it.name,
                    f"ranks {it.first_rank} and {it.rank} hold different values for it. Give each "
                    "its own name, make it a DTensor, or pass it on only one rank",
                )
            buffers.add(it.name)
        if buffers:
            warnings.warn(
                f"{printable(self._location)}: the ranks hold different values for the buffers "
                f"{listed(sorted(buffers))}, and only the first rank's are saved. "
                "distributed.save_state keeps each rank's.",
                stacklevel=outside_tensorlift(),
            )

    def _describe(self, name: str, value: Any) -> list[Any]:
        try:
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"it is a {type(value).__name__}, not a torch tensor")
            sharded = is_sharded(value)
            local, box = local_part(value) if sharded else (value, boxes.whole(value.shape))
            spec = spec_of(value.dtype, tuple(value.shape))
        except (UnsupportedError, TypeError) as error:
            raise refusal(self._location, name, error) from None
        self.own[name] = local.detach()
        return [*spec, sharded, [(it.start, it.stop) for it in box]]

    def _note(
        self, rank: int, name: str, spec: Spec, sharded: bool, edges: list[list[int]]
    ) -> None:
        if self.specs.setdefault(name, spec) != spec:
            raise self._mismatch(name, f"rank {rank} has another shape or dtype for it")
        holders = self.holders.setdefault(name, {})
        box = tuple(range(*it) for it in edges)
        if boxes.items_in(box) and (sharded or not holders):
            holders.setdefault(box, []).append(rank)

    def _mismatch(self, name: str, cause: str) -> MismatchError:
        return MismatchError(f"{printable(self._location)}: cannot save {quoted(name)}: {cause}.")
