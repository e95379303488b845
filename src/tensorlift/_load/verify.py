"""Comparing what a load read with the checksums that its files keep."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import closing

from tensorlift._format.checksums import LIKELY_CAUSES
from tensorlift._load.plan import LoadPlan
from tensorlift._load.reads import Read
from tensorlift._pump import Copy, CopyTable, address_of, extend_checksum
from tensorlift._text import listed, printable
from tensorlift.errors import ChecksumError

_BUFFER_BYTES = 32 << 20


def mismatch(file: str, names: Collection[str]) -> ChecksumError:
    return ChecksumError(
        f"{printable(file)}: the data of {listed(names)} does not match its checksum. "
        f"{LIKELY_CAUSES}"
    )


def _extent_of(read: Read) -> tuple[int, int]:
    """Where its whole tensor starts and ends in the file."""
    header = read.shard.header
    start, (first, last) = header.data_start, header.entries[read.name].data_offsets
    return start + first, start + last


class Verifier:
    """Joins the sums that a job gives for its rows. What they leave out of a tensor, it reads."""

    def __init__(self, plan: LoadPlan) -> None:
        self._expected, self._settings = plan.checksums, plan.settings
        # For each read, from an offset in the file to the length and the sum of what starts there.
        self._ranges: dict[Read, dict[int, tuple[int, int]]] = {}
        self._buffer = memoryview(b"")
        self._damaged: list[Read] = []

    def add(self, read: Read, offset: int, nbytes: int, checksum: int) -> None:
        """Takes the sum of one range of the file."""
        if nbytes and read in self._expected:
            ranges = self._ranges.setdefault(read, {})
            if nbytes > ranges.get(offset, (0, 0))[0]:
                ranges[offset] = nbytes, checksum

    def add_row(self, read: Read, row: Copy, checksum: int) -> None:
        if not row.pattern:
            self.add(read, row.offset, row.nbytes, checksum)

    def has_all_of(self, read: Read) -> bool:
        """Whether the sums so far cover the read's whole tensor, so that checking reads nothing."""
        (offset, end), ranges = _extent_of(read), self._ranges.get(read, {})
        while offset < end and offset in ranges:
            offset += ranges[offset][0]
        return offset == end

    def passes(self, read: Read) -> bool:
        """For a read that has ended."""
        expected = self._expected.get(read)
        if expected is None or self._sum_of(read, self._ranges.pop(read, {})) == expected:
            return True
        self._damaged.append(read)
        return False

    def check(self, reads: Iterable[Read]) -> None:
        for read in reads:
            self.passes(read)
        self.raise_if_damaged()

    def raise_if_damaged(self) -> None:
        if self._damaged:
            shard = self._damaged[0].shard
            names = dict.fromkeys(read.name for read in self._damaged if read.shard is shard)
            shard.source.suspect_damage()
            raise mismatch(shard.source.name, names)

    def _sum_of(self, read: Read, ranges: Mapping[int, tuple[int, int]]) -> int:
        (offset, end), total = _extent_of(read), 0
        while offset < end:
            nbytes, checksum = ranges.get(offset) or self._read(read, offset, end)
            total = extend_checksum(total, checksum, nbytes) if total else checksum
            offset += nbytes
        return total

    def _read(self, read: Read, offset: int, end: int) -> tuple[int, int]:
        size = min(end - offset, _BUFFER_BYTES)
        if len(self._buffer) < size:
            self._buffer = memoryview(bytearray(size))
        source, header = read.shard
        part = self._buffer[:size]
        table = CopyTable("load", source.file, self._settings.access[header])
        table.add(offset, size, address_of(part), size, owner=part, tensor_name=read.name)
        with closing(self._settings.open_job(checksums=True)) as job:
            job.submit(table)
            job.wait()
            return size, job.checksums(0)[0]
