"""Whether to read each file from the page cache, into it, or past it."""

from collections.abc import Sequence

from tensorlift._pump import IO, Access
from tensorlift._pump.machine import available_memory
from tensorlift._storage.remote.source import RemoteSource
from tensorlift._storage.source import Source

# Filling all of the available memory would push out the start of the same checkpoint.
_USABLE_SHARE = 0.9


def choose_access(
    reads: Sequence[tuple[Source | RemoteSource, int]], io: IO, *, tensors_in_host_memory: bool
) -> list[Access]:
    """One choice for each pair of a file and the bytes that will be read from it."""
    if io.cache == "bypass":
        return [_past_cache(source) for source, _ in reads]

    shares = [
        source.file.cached_share() if isinstance(source, Source) else 1 for source, _ in reads
    ]
    if all(share == 1 for share in shares):
        return [Access.BUFFERED] * len(reads)
    needed = sum(size for _, size in reads) * (2 if tensors_in_host_memory else 1)
    keep = io.cache == "keep" or needed <= available_memory() * _USABLE_SHARE

    def choose(source: Source | RemoteSource, share: float | None) -> Access:
        # Where the kernel does not say, as on tmpfs and FUSE, plain reads are the safe guess.
        if share is None or share == 1:
            return Access.BUFFERED
        if keep:
            return Access.FILL_CACHE
        return Access.BUFFERED if share > 0.5 else _past_cache(source)

    return [choose(source, share) for (source, _), share in zip(reads, shares, strict=True)]


def _past_cache(source: Source | RemoteSource) -> Access:
    return (
        Access.DIRECT
        if isinstance(source, Source) and source.file.supports_direct()
        else Access.BUFFERED
    )
