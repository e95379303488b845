"""`Shards`: the open files of one checkpoint."""

from collections.abc import Collection, Mapping, Sequence

from tensorlift._format.one_save import check_indexed, check_listed
from tensorlift._storage.tree import Shard
from tensorlift._text import listed, printable
from tensorlift.errors import FormatError


class Shards:
    """The open files of one checkpoint."""

    def __init__(
        self, name: str, files: Sequence[Shard], repeated: Mapping[str, Shard] | None = None
    ) -> None:
        """`repeated` gives the copy that counts, for each name that several files may hold."""
        self.name = name  # For messages.
        self.files = files
        self.index: str | None = None  # The name of its index, if it was opened through one.
        self.warnings: list[str] = []
        self.holding: dict[str, Shard] = {}  # By the name of a tensor, in the order of the data.
        self._side: list[Shard] = []
        self._records_are_sound = False
        self._numbers = {shard.header: number for number, shard in enumerate(files)}
        for shard in files:
            names: Collection[str] = shard.header.entries
            if repeated:
                names = [name for name in names if repeated.get(name, shard) is shard]
            if not self.holding.keys().isdisjoint(names):
                raise self._repeated_names(shard)
            self.holding.update(dict.fromkeys(names, shard))

    def position(self, name: str) -> tuple[int, tuple[int, int]]:
        """Sorts the names of tensors into the order of the data."""
        header = self.holding[name].header
        return self._numbers[header], header.entries[name].data_offsets

    def prefer(self, side: "Shards") -> None:
        """Takes tensors from other files with the same values where those have them, and first."""
        own = {name: it for name, it in side.holding.items() if name in self.holding}
        self.holding = own | {name: it for name, it in self.holding.items() if name not in own}
        self._side += side.files
        self._numbers |= {shard.header: -1 for shard in side.files}

    def check_records(self) -> None:
        """Raises where checksums show a damaged header, or shards of different saves."""
        if self._records_are_sound:
            return
        headers = {source.name: header for source, header in self.files}
        if summed := [header.checksums for _, header in self.files if header.checksums]:
            for checksums in summed:
                checksums.check_header()
            check_indexed(self.index, headers) if self.index else check_listed(headers)
        self._records_are_sound = True

    def close(self) -> None:
        """Also closes the bases that were opened, with no recursion down a long chain."""
        files = [*self.files, *self._side]
        for shard in files:
            shard.source.close()
            files += shard.beneath()

    def _repeated_names(self, shard: Shard) -> FormatError:
        repeated = [name for name in shard.header.entries if name in self.holding]
        return FormatError(
            f"{printable(shard.source.name)}: it repeats {listed(repeated)}, already seen in "
            f"{printable(self.holding[repeated[0]].source.name)}. Files of one checkpoint hold "
            "different tensors. Pass the index that chooses between them, or load each alone."
        )
