"""What the headers tell of a delta and its chain of bases."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tensorlift._cli.output import cause_of
from tensorlift._cli.raw_checkpoint import RawCheckpoint
from tensorlift._encodings.delta import DeltaEntry
from tensorlift._load.deltas.lineage import replaced
from tensorlift._storage.chain import link_of
from tensorlift._storage.shards import Shards
from tensorlift._storage.tree import Shard
from tensorlift._text import size
from tensorlift.errors import SafetensorError


@dataclass
class ShownBase:
    location: str  # Only its name, where it cannot be opened.
    state: str
    is_delta: bool = False
    stored_bytes: int | None = None


@dataclass
class Chain:
    changed: int  # These three count tensors.
    unchanged: int
    whole: int
    stored_bytes: int
    bases: list[ShownBase] = field(default_factory=list)  # From its own base on.
    fault: str | None = None

    def lines(self) -> Iterator[str]:
        tensors = f"{self.changed:,} changed, {self.unchanged:,} unchanged, {self.whole:,} whole"
        yield f"Delta: {tensors}, so the files hold {size(self.stored_bytes)}"
        for it in self.bases:
            facts = ["a delta"] * it.is_delta
            facts += [size(it.stored_bytes)] if it.stored_bytes is not None else []
            yield f"  on {it.location}: {', '.join([*facts, _STATES[it.state]])}"


_STATES = {
    "same": "as it was",
    "unproven": "not sealed as it was, so only `verify` can tell whether it fits",
    "replaced": "replaced",
    "missing": "missing",
    "unreadable": "unreadable",
}


def chain_of(stored: RawCheckpoint) -> Chain | None:
    """As far as it can be followed. None for a checkpoint that is no delta."""
    link = stored.link
    if not link:
        return None
    states = Counter(it.state for name in stored.checkpoint if (it := stored.delta_of(name)))
    nbytes = sum(it.stored_nbytes for it in stored.checkpoint.values())
    chain = Chain(states["changed"], states["unchanged"], states["whole"], nbytes)
    files = stored.shards
    while link:
        try:
            base = link.base
        except (OSError, SafetensorError) as error:
            state = "missing" if isinstance(error, FileNotFoundError) else "unreadable"
            chain.bases.append(ShownBase(link.record.name, state))
            chain.fault = chain.fault or cause_of(error)
            break
        state = "same" if link.base_is_the_same else "unproven"
        if state == "unproven" and (name := _misfit(files, base)):
            state = "replaced"
            chain.fault = chain.fault or str(replaced(link, base.name, name))
        link, files = link_of(base), base.files
        nbytes = sum(it.header.entries[name].stored_nbytes for name, it in base.holding.items())
        chain.bases.append(ShownBase(base.name, state, link is not None, nbytes))
    return chain


def _misfit(files: Sequence[Shard], base: Shards) -> str | None:
    """A tensor that the delta needs, and that the base's headers show it to lack."""
    for name, entry in (it for shard in files for it in shard.header.entries.items()):
        if not isinstance(entry, DeltaEntry) or entry.delta.before is None:
            continue
        below = base.holding[name].header.entries[name] if name in base.holding else None
        if not below or (below.dtype, below.shape) != (entry.dtype, entry.shape):
            return name
        if isinstance(below, DeltaEntry) and below.delta.after != entry.delta.before:
            return name
    return None
