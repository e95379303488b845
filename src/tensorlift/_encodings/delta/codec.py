"""Hashing tensors, and finding and applying changes, between addresses that the caller keeps alive.

The work is that of native/delta/, or without the native module that of its twin in NumPy.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from msgspec import Struct
from msgspec.structs import astuple

from tensorlift._encodings.delta.record import ChangeBlock, word_bytes
from tensorlift._encodings.encoding import codec_threads
from tensorlift._format.dtypes import item_bytes
from tensorlift._os.machine import cpus_beyond_binding
from tensorlift._pump import IO, DriverStream
from tensorlift._pump.compiled import NATIVE_PROBLEM, Failure, _native
from tensorlift._pump.failures import public_error
from tensorlift._pump.table import Verb
from tensorlift._text import printable, quoted
from tensorlift.errors import FormatError, TransferError

_BLOCK_WORDS = 1 << 22


class WordView(NamedTuple):
    """Where some words of a tensor lie in memory, each at an address of its own.

    A dimension is a count, a step in the tensor's word indices, and a stride in words of memory.
    They may come in any order, but each step must exceed all that the smaller steps span, as in any
    slice of a tensor. Six may remain once neighbours are joined and counts of 1 are dropped.
    """

    address: int  # On a GPU, a multiple of the width.
    width: int  # The bytes of a word.
    first: int  # The index of the word at the address.
    dimensions: Sequence[tuple[int, int, int]]

    @classmethod
    def of_bytes(cls, address: int, dtype: str, nbytes: int, offset: int = 0) -> "WordView":
        """So many of a tensor's bytes, from `offset` on. Both are whole words."""
        width = word_bytes(dtype)
        return cls(address, width, offset // width, ((nbytes // width, 1, 1),))

    @classmethod
    def of_part(
        cls,
        address: int,
        dtype: str,
        shape: Sequence[int],
        part: Sequence[range],
        strides: Sequence[int],
    ) -> "WordView":
        """A rising range of each dimension, held with these strides. All count in items."""
        width = word_bytes(dtype)
        per_item = step = item_bytes(dtype) // width
        first, dimensions = 0, [(per_item, 1, 1)]
        for size, taken, stride in zip(shape[::-1], part[::-1], strides[::-1], strict=True):
            first += taken.start * step
            dimensions.append((len(taken), taken.step * step, stride * per_item))
            step *= size
        return cls(address, width, first, dimensions)

    @property
    def words(self) -> int:
        return math.prod([count for count, _, _ in self.dimensions])

    @property
    def end(self) -> int:
        """The index after that of its last word."""
        span = sum([(count - 1) * step for count, step, _ in self.dimensions])
        return self.first + (span + 1 if self.words else 0)


class Changes(Struct, gc=False):
    """Some of a tensor's blocks, which lie end to end at any address."""

    file: str
    tensor_name: str
    source: int
    blocks: Sequence[ChangeBlock]


class ViewPair(NamedTuple):
    """Two views of the same words, which differ only in their addresses and strides."""

    tensor_name: str
    before: WordView
    after: WordView
    # By default half of the words. Up to there, the blocks are smaller than all but tiny tensors.
    most_changes: int | None = None


class Found(NamedTuple):
    before: int  # The hashes of the two views.
    after: int
    changes: int
    blocks: list[ChangeBlock] | None  # None where there are too many changes.
    content: bytes  # The blocks, end to end.


def add_hashes(hashes: Iterable[int]) -> int:
    """The hash of a whole from those of its parts, or that of a view from what was added to it."""
    return sum(hashes) % (1 << 64)


class DeltaCodec:
    """Works on the stream `gpu`, behind what is queued there, or else on the CPU.

    All addresses are on that device. A call waits for its work, and releases the GIL meanwhile.
    `file` is for messages.
    """

    def __init__(self, io: IO, gpu: DriverStream | None = None) -> None:
        ordinal, stream = gpu or (-1, 0)
        self._where = (ordinal, stream, codec_threads(io), cpus_beyond_binding())
        self._calls = _native
        if NATIVE_PROBLEM and not TYPE_CHECKING:
            from tensorlift._encodings.delta import numpy_codec

            self._calls = numpy_codec

    @staticmethod
    @functools.cache
    def runs_on(gpu: int) -> bool:
        """For a GPU whose driver we call. Loads the kernel, and warns once where that fails."""
        try:
            _native.load_delta_kernel(gpu)
        except Failure as failure:
            message = f"tensorlift cannot work on deltas on this GPU ({failure.args[1]})."
            warnings.warn(f"{message} The CPU does so instead.", RuntimeWarning, stacklevel=2)
            return False
        return True

    def hash(self, file: str, views: Sequence[WordView], verb: Verb = "load") -> list[int]:
        with _explaining(verb, file):
            return self._calls.hash_views(self._where, views)

    def apply(self, steps: Sequence[Sequence[tuple[Changes, WordView]]]) -> list[list[int]]:
        """Applies those changes that fall in their views. Returns what each adds to its hash.

        The steps run in order, and the work of one step side by side, so it must change no word
        twice. A damaged block stays in bounds, but may leave wrong values, and may not be noticed.
        """
        rows = [
            [(it.source, list(map(astuple, it.blocks)), view) for it, view in step]
            for step in steps
        ]
        with _explaining("load", next((step[0][0].file for step in steps if step), "")):
            added = self._calls.apply_steps(self._where, rows)
        for step, results in zip(steps, added, strict=True):
            if None in results:
                changes, _ = step[results.index(None)]
                raise FormatError(damaged_changes(changes.file, changes.tensor_name))
        return cast(list[list[int]], added)

    @staticmethod
    def scratch_bytes(words: int, comparisons: int) -> int:
        """Enough for `find` on so many words in all: 68 MiB at most, and 1 byte for 120 words."""
        return 17 * min(words, _BLOCK_WORDS) + words // 120 + 32 * comparisons + 65536

    def find(self, file: str, work: Sequence[ViewPair], scratch: int, capacity: int) -> list[Found]:
        """The results are in host memory. `scratch` is a multiple of 16."""
        limits = [
            it.after.words // 2 if it.most_changes is None else it.most_changes for it in work
        ]
        rows = [(it.before, it.after, most) for it, most in zip(work, limits, strict=True)]
        with _explaining("save", file):
            results = self._calls.find_changes(self._where, rows, scratch, capacity)
        found = []
        for it, most, result in zip(work, limits, results, strict=True):
            if result is None:
                raise TransferError(
                    f"{printable(file)}: cannot save tensor {quoted(it.tensor_name)}: its values "
                    "changed while they were being compared."
                )
            before, after, changes, blocks, content = result
            kept = None if changes > most else [ChangeBlock(*it) for it in blocks]
            found.append(Found(before, after, changes, kept, content))
        return found


def damaged_changes(file: str, tensor_name: str) -> str:
    return (
        f"{printable(file)}: the changes to {quoted(tensor_name)} are damaged. Download or copy "
        "the file again."
    )


@contextlib.contextmanager
def _explaining(verb: Verb, file: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise public_error(failure, verb, file, "its tensors") from None
