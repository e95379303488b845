"""`verify=True`: comparing what a load read with the checksums that its files keep."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing

from tensorlift._format.checksums import stored_checksums
from tensorlift._load.plan import LoadPlan, Read, Step
from tensorlift._pump import Access, CopyTable, Job, address_of, extend_checksum
from tensorlift._storage.tree import Shard
from tensorlift._text import listed, printable
from tensorlift.errors import ChecksumError

_BUFFER_BYTES = 32 << 20


class Verifier:
    def __init__(self, plan: LoadPlan, open_job: Callable[[], Job]) -> None:
        """Raises where a checksum is absent, before anything is read."""
        if any(read.device.kind == "meta" for read in plan.reads):
            raise ValueError("verify=True needs a device that holds data, not meta")
        self._open_job = open_job
        self._stored: dict[str, int] = {}
        self._checksum = self._summed_bytes = 0  # Of the read that is arriving.
        self._buffer = memoryview(b"")
        self._damaged: dict[Read, None] = {}
        by_shard: dict[Shard, list[str]] = {}
        for step in plan.steps:
            by_shard.setdefault(step.reads[0].shard, []).extend(read.name for read in step.reads)
        for (source, header), names in by_shard.items():
            stored = stored_checksums(source.name, header.metadata, names)
            self._stored.update(zip(names, stored, strict=True))

    def check(self, step: Step, table: CopyTable, checksums: Sequence[int]) -> Collection[Read]:
        """Takes the sum of each row of the next step. Returns the damaged reads so far."""
        for read, row, checksum in zip(step.reads, table.rows, checksums, strict=True):
            self._checksum = extend_checksum(self._checksum, checksum, row.nbytes)
            self._summed_bytes += row.nbytes
            if self._summed_bytes == read.nbytes:
                # The spans of a region may repeat some frames and leave out others.
                whole = read.nbytes == read.entry.stored_nbytes and not (read.spans and read.region)
                found = self._checksum if whole else self._sum_of_whole(read, step.access)
                if found != self._stored[read.name]:
                    self._damaged[read] = None
                self._checksum = self._summed_bytes = 0
        return self._damaged

    def raise_if_damaged(self) -> None:
        if not self._damaged:
            return
        shard = next(iter(self._damaged)).shard
        names = [read.name for read in self._damaged if read.shard is shard]
        raise ChecksumError(
            f"{printable(shard.source.name)}: the data of {listed(names)} does not match its "
            "checksum. The file is damaged, or was edited by a program that kept the old sums."
        )

    def _sum_of_whole(self, read: Read, access: Access) -> int:
        """A checksum covers a whole tensor, so that is read too where a part was selected."""
        begin, end = (read.shard.header.data_start + at for at in read.entry.data_offsets)
        if len(self._buffer) < min(end - begin, _BUFFER_BYTES):
            self._buffer = memoryview(bytearray(min(end - begin, _BUFFER_BYTES)))
        total = 0
        for offset in range(begin, end, _BUFFER_BYTES):
            part = self._buffer[: end - offset]
            table = CopyTable("load", read.shard.source.file, access)
            size = len(part)
            table.add(offset, size, address_of(part), size, owner=part, tensor_name=read.name)
            with closing(self._open_job()) as job:
                job.submit(table)
                job.wait()
                total = extend_checksum(total, job.checksums(0)[0], size)
        return total
