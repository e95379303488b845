"""A conversion's tensors as a save takes them: read, checked and cast a piece at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

from tensorlift._cli.convert.casts import may_overflow
from tensorlift._cli.convert.edits import DTYPE_NAMES
from tensorlift._cli.convert.inputs import Input
from tensorlift._cli.raw_checkpoint import Bytes
from tensorlift._cli.values import cast, count_non_finite
from tensorlift._encodings.supply import Supply
from tensorlift._format.layout import Spec
from tensorlift._pump import IO, crc32c, extend_checksum
from tensorlift._pump.blocks import Block, NamedBlocks
from tensorlift._text import printable, quoted
from tensorlift.errors import ChecksumError


def check_packed(source: Input, names: list[str], checksums: Mapping[str, int]) -> dict[str, int]:
    """A read never shows packed bytes, so they are checked first. Returns the sums left."""
    if source.bases:
        return {}  # A delta's tensors are checked by their hashes as they are read.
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


class InputTensors(Supply):
    """`specs` and `origins` give each new name's tensor, and the name that it has in the source."""

    def __init__(
        self,
        source: Input,
        specs: Mapping[str, Spec],
        origins: Mapping[str, str],
        checksums: Mapping[str, int],
        allow_overflow: bool,
        location: str,
    ) -> None:
        super().__init__(specs, {}, IO(), location)
        self._source, self._origins, self._checksums = source, origins, checksums
        self._allow_overflow = allow_overflow
        self._reading = ExitStack()
        self.overflowed: dict[str, None] = {}

    def read(self, names: Sequence[str]) -> NamedBlocks:
        names = [name for name in names if self.specs[name].nbytes]
        tensors = self._source.read([self._origins[name] for name in names])
        self._reading.callback(tensors.close)
        for name, pieces in zip(names, tensors, strict=True):
            for piece in self._checked(self._origins[name], pieces, self.specs[name].dtype):
                yield name, Block(piece, piece.ctypes.data, len(piece), scratch=True)
        self._source.check_unchanged()

    def close(self) -> None:
        self._reading.close()

    def _checked(self, name: str, pieces: Iterator[Bytes], new_code: str) -> Iterator[Bytes]:
        code, checksum = self._source.specs[name].dtype, 0
        for piece in pieces:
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

    def _cast(self, name: str, piece: Bytes, code: str, new_code: str) -> Bytes:
        result = cast(piece, code, new_code)
        infinite = may_overflow(code, new_code) and count_non_finite(result, new_code)[1]
        if infinite and infinite > count_non_finite(piece, code)[1]:
            self.overflowed[name] = None
        return result
