"""Writing a checkpoint anew, a piece at a time, through the same atomic save as any other."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

from tensorlift._api.progress import progress_bar
from tensorlift._api.save import DEFAULT_SHARD_BYTES
from tensorlift._api.save_plan import copy_metadata, lay_out
from tensorlift._api.saving import Saving
from tensorlift._api.selection import CASTABLE
from tensorlift._format.header import Header, HeaderForRepair
from tensorlift._format.layout import Spec
from tensorlift._frameworks import Block, Outgoing
from tensorlift._pump import IO, crc32c, extend_checksum
from tensorlift._text import listed, printable, quoted
from tensorlift._tools.destination import check_may_replace, choose_target
from tensorlift._tools.origins import Origin, StoredOrigin
from tensorlift._tools.pickle_files import find_pickles
from tensorlift._tools.pickled import PickledOrigin
from tensorlift._tools.stored import Bytes, Stored
from tensorlift._tools.values import cast, count_non_finite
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


def convert(sources: Sequence[str], destination: str, how: Conversion) -> Converted:
    with ExitStack() as held:
        origin = _origin(sources, how, held)
        target = choose_target(destination, origin.files, how.stem, how.new_variant)
        check = partial(check_may_replace, target, origin.files, how.force)
        check()
        metadata = origin.metadata(how.metadata)
        if given := {key: value for key, value in how.metadata.items() if value is not None}:
            metadata = (metadata or {}) | given
        stored_sums = {} if how.checksums is False else origin.checksums()
        checksums = how.checksums or bool(stored_sums)
        specs = {
            name: Spec(how.dtype, spec.shape) if how.dtype and spec.dtype in CASTABLE else spec
            for name, spec in origin.specs.items()
        }
        layouts = lay_out(
            specs,
            copy_metadata(metadata, target),
            target,
            for_torch=False,
            max_shard_bytes=how.max_shard_bytes,
            checksums=checksums,
        )
        order = [name for layout in layouts for name in layout.entries if specs[name].nbytes]
        feed = held.enter_context(closing(_Feed(origin, order, stored_sums)))
        tensors = {name: _Fed(feed, name, spec) for name, spec in specs.items()}
        saving = Saving(destination, target, layouts, IO(), checksums, durable=True)
        total = sum(spec.nbytes for spec in specs.values())
        with progress_bar(how.progress, "Converting", total) as report:
            if target.place:
                saving.to_path(tensors, report, check)
            else:
                saving.to_stream(tensors, report)
    if feed.overflowed:
        cause = f"values of {listed(feed.overflowed)} are too large for {how.dtype}"
        origin.notes.append(f"{printable(origin.name)}: {cause}, and became infinite")
    location = target.name.rstrip("/") + "/" if target.is_folder else target.name
    return Converted(location, len(layouts), len(specs), total, checksums, origin.notes)


def _origin(sources: Sequence[str], how: Conversion, held: ExitStack) -> Origin:
    if pickles := find_pickles(sources, how.variant, held):
        return PickledOrigin(
            pickles, how.key, held, verify=how.checksums is not False, progress=how.progress
        )
    parse = HeaderForRepair if how.repair else Header
    stored = held.enter_context(Stored(sources, how.variant, parse))
    if how.key is not None:
        raise ValueError(f"{printable(stored.name)}: --key is for pickles, and this is none.")
    return StoredOrigin(stored)


class _Feed:
    """Reads ahead in the order of the new files, and starts again where a save goes back."""

    def __init__(self, origin: Origin, order: list[str], checksums: Mapping[str, int]) -> None:
        self._origin, self._order, self._checksums = origin, order, checksums
        self._places = {name: place for place, name in enumerate(order)}
        self._reading: Generator[Iterator[Bytes], None, None] | None = None
        self._next = 0
        self.overflowed: dict[str, None] = {}

    def pieces(self, name: str, new_code: str) -> Iterator[Bytes]:
        if not self._reading or self._next != self._places[name]:
            self.close()
            self._reading = self._origin.read(self._order[self._places[name] :])
        self._next = self._places[name] + 1
        code, checksum = self._origin.specs[name].dtype, 0
        for piece in next(self._reading):
            if name in self._checksums:
                checksum = extend_checksum(checksum, crc32c(piece.data), len(piece))
            yield piece if code == new_code else self._cast(name, piece, code, new_code)
        # Otherwise the new file's sums would vouch for damaged data.
        if checksum != self._checksums.get(name, 0):
            raise ChecksumError(
                f"{printable(self._origin.file_of(name))}: the data of {quoted(name)} does not "
                "match its checksum. To convert it as it is, pass --no-checksums."
            )
        if self._next == len(self._order):
            self._origin.check_unchanged()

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
    packed = False

    def __init__(self, feed: _Feed, name: str, spec: Spec) -> None:
        self._feed, self._name, self.spec = feed, name, spec

    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        for piece in self._feed.pieces(self._name, self.spec.dtype):
            yield Block(piece, piece.ctypes.data, len(piece), scratch=True)
