"""Writing a checkpoint anew, a piece at a time, through the same atomic save as any other."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

from tensorlift._cli.convert.destination import check_may_replace, choose_destination
from tensorlift._cli.convert.find_pickles import find_pickles
from tensorlift._cli.convert.inputs import Input, SafetensorsInput
from tensorlift._cli.convert.pickle_input import PickleInput
from tensorlift._cli.raw_checkpoint import Bytes, RawCheckpoint
from tensorlift._cli.values import cast, count_non_finite
from tensorlift._format.dtypes import CASTABLE
from tensorlift._format.header import Header, HeaderForRepair
from tensorlift._format.layout import Spec
from tensorlift._frameworks import Block, Outgoing
from tensorlift._progress import progress_bar
from tensorlift._pump import IO, crc32c, extend_checksum
from tensorlift._save.plan import DEFAULT_SHARD_BYTES, SavePlan, copy_metadata, lay_out
from tensorlift._save.run import run_save
from tensorlift._storage.local.sink import LocalDestination
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import ChecksumError


@dataclass(frozen=True, kw_only=True)
class Conversion:
    variant: str | None = None
    key: str | None = None
    repair: bool = False
    dtype: str | None = None  # A header's code.
    metadata: Mapping[str, str | None] = field(default_factory=dict)  # None drops a key.
    checksums: bool | None = None  # None keeps them where the source has any.
    max_shard_bytes: int = DEFAULT_SHARD_BYTES
    stem: str | None = None
    new_variant: str | None = None
    force: bool = False
    progress: bool = False


@dataclass
class Converted:
    location: str
    files: int
    tensors: int
    bytes: int
    checksums: bool
    notes: list[str]


def convert(sources: Sequence[str], location: str, how: Conversion) -> Converted:
    with ExitStack() as held:
        source = _open_input(sources, how, held)
        destination = choose_destination(location, source.files, how.stem, how.new_variant)
        check = partial(check_may_replace, destination, source.files, how.force)
        check()
        metadata = source.metadata(how.metadata)
        if given := {key: value for key, value in how.metadata.items() if value is not None}:
            metadata = (metadata or {}) | given
        stored_sums = {} if how.checksums is False else source.checksums()
        checksums = how.checksums or bool(stored_sums)
        specs = {
            name: Spec(how.dtype, spec.shape) if how.dtype and spec.dtype in CASTABLE else spec
            for name, spec in source.specs.items()
        }
        layouts = lay_out(
            specs,
            copy_metadata(metadata, destination.name),
            destination,
            for_torch=False,
            max_shard_bytes=how.max_shard_bytes,
            checksums=checksums,
        )
        order = [name for layout in layouts for name in layout.entries if specs[name].nbytes]
        feed = held.enter_context(closing(_Feed(source, order, stored_sums)))
        tensors = {name: _Fed(feed, name, spec) for name, spec in specs.items()}
        plan = SavePlan(destination, layouts, IO(), checksums, durable=True)
        with progress_bar(how.progress, "Converting", plan.nbytes) as report:
            # A bucket has no lock, and may hold the new files before the commit.
            run_save(
                plan, tensors, report, check if isinstance(destination, LocalDestination) else None
            )
    if feed.overflowed:
        cause = f"values of {listed(feed.overflowed)} are too large for {how.dtype}"
        source.notes.append(f"{printable(source.name)}: {cause}, and became infinite")
    name = destination.name.rstrip("/") + "/" if destination.naming else destination.name
    return Converted(name, len(layouts), len(specs), plan.nbytes, checksums, source.notes)


def _open_input(sources: Sequence[str], how: Conversion, held: ExitStack) -> Input:
    if pickles := find_pickles(sources, how.variant, held):
        return PickleInput(
            pickles, how.key, held, verify=how.checksums is not False, progress=how.progress
        )
    parse = HeaderForRepair if how.repair else Header
    stored = held.enter_context(RawCheckpoint(sources, how.variant, parse))
    if how.key is not None:
        raise ValueError(f"{printable(stored.name)}: --key is for pickles, and this is none.")
    return SafetensorsInput(stored)


class _Feed:
    """Reads ahead in the order of the new files, and starts again where a save goes back."""

    def __init__(self, source: Input, order: list[str], checksums: Mapping[str, int]) -> None:
        self._source, self._order, self._checksums = source, order, checksums
        self._places = {name: place for place, name in enumerate(order)}
        self._reading: Generator[Iterator[Bytes], None, None] | None = None
        self._next = 0
        self.overflowed: dict[str, None] = {}

    def pieces(self, name: str, new_code: str) -> Iterator[Bytes]:
        if not self._reading or self._next != self._places[name]:
            self.close()
            self._reading = self._source.read(self._order[self._places[name] :])
        self._next = self._places[name] + 1
        code, checksum = self._source.specs[name].dtype, 0
        for piece in next(self._reading):
            if name in self._checksums:
                checksum = extend_checksum(checksum, crc32c(piece.data), len(piece))
            yield piece if code == new_code else self._cast(name, piece, code, new_code)
        # Otherwise the new file's sums would vouch for damaged data.
        if checksum != self._checksums.get(name, 0):
            raise ChecksumError(
                f"{printable(self._source.file_of(name))}: the data of {quoted(name)} does not "
                "match its checksum. To convert it as it is, pass --no-checksums."
            )
        if self._next == len(self._order):
            self._source.check_unchanged()

    def close(self) -> None:
        if self._reading:
            self._reading.close()

    def _cast(self, name: str, piece: Bytes, code: str, new_code: str) -> Bytes:
        result = cast(piece, code, new_code)
        infinite = count_non_finite(result, new_code)[1]
        if infinite and infinite > count_non_finite(piece, code)[1]:
            self.overflowed[name] = None
        return result


class _Fed(Outgoing):
    framework = "numpy"
    contiguous = False

    def __init__(self, feed: _Feed, name: str, spec: Spec) -> None:
        self._feed, self._name, self.spec = feed, name, spec

    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        for piece in self._feed.pieces(self._name, self.spec.dtype):
            yield Block(piece, piece.ctypes.data, len(piece), scratch=True)
