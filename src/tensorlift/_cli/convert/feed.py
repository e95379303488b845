"""A conversion's tensors as a save takes them: read, checked and cast a piece at a time."""

from collections.abc import Generator, Iterator, Mapping

from tensorlift._cli.convert.casts import may_overflow
from tensorlift._cli.convert.edits import DTYPE_NAMES
from tensorlift._cli.convert.inputs import Input
from tensorlift._cli.raw_checkpoint import Bytes
from tensorlift._cli.values import cast, count_non_finite
from tensorlift._format.layout import Spec
from tensorlift._frameworks import Block, Outgoing
from tensorlift._pump import crc32c, extend_checksum
from tensorlift._text import printable, quoted
from tensorlift.errors import ChecksumError


def check_packed(source: Input, names: list[str], checksums: Mapping[str, int]) -> dict[str, int]:
    """A `Feed` never sees packed bytes, so they are checked first. Returns the sums left for it."""
    packed = [it for it in dict.fromkeys(names) if it in source.packed and it in checksums]
    for name, found in source.sum_as_stored(packed).items():
        if found != checksums[name]:
            raise _damaged(source, name)
    return {name: it for name, it in checksums.items() if name not in source.packed}


def _damaged(source: Input, name: str) -> ChecksumError:
    return ChecksumError(
        f"{printable(source.file_of(name))}: the data of {quoted(name)} does not match its "
        "checksum. To convert it as it is, pass --no-checksums."
    )


class Feed:
    """Reads ahead in the order of the new files, and starts again where a save goes back."""

    def __init__(
        self, source: Input, order: list[str], checksums: Mapping[str, int], allow_overflow: bool
    ) -> None:
        self._source, self._order, self._checksums = source, order, checksums
        self._allow_overflow = allow_overflow
        self._reading: Generator[Iterator[Bytes], None, None] | None = None
        self._next = 0
        self.overflowed: dict[str, None] = {}

    def pieces(self, name: str, new_code: str) -> Iterator[Bytes]:
        if not self._reading or self._order[self._next : self._next + 1] != [name]:
            self.close()
            self._next = self._order.index(name)
            self._reading = self._source.read(self._order[self._next :])
        self._next += 1
        code, checksum = self._source.specs[name].dtype, 0
        for piece in next(self._reading):
            if name in self._checksums:
                checksum = extend_checksum(checksum, crc32c(piece.data), len(piece))
            yield piece if code == new_code else self._cast(name, piece, code, new_code)
        # Otherwise the new file's sums would vouch for damaged data.
        if checksum != self._checksums.get(name, 0):
            raise _damaged(self._source, name)
        # After that check, since damage can look like a huge value.
        if name in self.overflowed and not self._allow_overflow:
            raise ValueError(
                f"{printable(self._source.file_of(name))}: values of {quoted(name)} are too large "
                f"for {DTYPE_NAMES[new_code][0]}, and would become infinite. Choose a wider "
                "--dtype, or pass --allow-overflow."
            )
        if self._next == len(self._order):
            self._source.check_unchanged()

    def close(self) -> None:
        if self._reading:
            self._reading.close()

    def _cast(self, name: str, piece: Bytes, code: str, new_code: str) -> Bytes:
        result = cast(piece, code, new_code)
        infinite = may_overflow(code, new_code) and count_non_finite(result, new_code)[1]
        if infinite and infinite > count_non_finite(piece, code)[1]:
            self.overflowed[name] = None
        return result


class FedTensors(Mapping[str, Outgoing]):
    """Makes each when it is asked for, since there may be a million."""

    def __init__(self, feed: Feed, specs: Mapping[str, Spec], old_names: Mapping[str, str]) -> None:
        self._feed, self._specs, self._old_names = feed, specs, old_names

    def __getitem__(self, name: str) -> Outgoing:
        return _Fed(self._feed, self._old_names[name], self._specs[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)


class _Fed(Outgoing):
    framework = "numpy"
    contiguous = False

    def __init__(self, feed: Feed, name: str, spec: Spec) -> None:
        self._feed, self._name, self.spec = feed, name, spec

    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        for piece in self._feed.pieces(self._name, self.spec.dtype):
            yield Block(piece, piece.ctypes.data, len(piece), scratch=True)
