"""Moving many buffers with calls that take one, and a temporary file that has a name."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

# Moves bytes between a descriptor and one buffer, at an offset, and returns how many.
Transfer: TypeAlias = Callable[[int, memoryview, int], int]

_MOST_BYTES = 1 << 30  # Both systems count the bytes of one call in 32 bits.
# Up to this size, one call and a copy cost less than a call for each buffer.
_MERGED_BYTES = 256 << 10


def scatter(read: Transfer, descriptor: int, targets: Sequence[memoryview], offset: int) -> int:
    """`preadv`, out of one read."""
    if len(small := _leading_small(targets)) < 2:
        return read(descriptor, targets[0][:_MOST_BYTES], offset)
    merged = memoryview(bytearray(sum(map(len, small))))
    nbytes = read(descriptor, merged, offset)
    rest = merged[:nbytes]
    for target in small:
        piece, rest = rest[: len(target)], rest[len(target) :]
        target[: len(piece)] = piece
    return nbytes


def gather(write: Transfer, descriptor: int, sources: Sequence[memoryview], offset: int) -> int:
    """`pwritev`, out of one write."""
    if len(small := _leading_small(sources)) < 2:
        return write(descriptor, sources[0][:_MOST_BYTES], offset)
    return write(descriptor, memoryview(bytearray().join(small)), offset)


def _leading_small(buffers: Sequence[memoryview]) -> Sequence[memoryview]:
    total = 0
    for count, buffer in enumerate(buffers):
        if (total := total + len(buffer)) > _MERGED_BYTES:
            return buffers[:count]
    return buffers


@contextlib.contextmanager
def temporary_file() -> Iterator[tuple[int, str]]:
    """A descriptor to write to, and a path to read from. Only Linux has one for a nameless file."""
    with (
        tempfile.TemporaryDirectory(prefix="tensorlift-", ignore_cleanup_errors=True) as folder,
        open(path := os.path.join(folder, "file"), "xb") as file,
    ):
        yield file.fileno(), path
