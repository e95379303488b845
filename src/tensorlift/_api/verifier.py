"""Comparing what a load read with the checksums that its files keep."""

from collections.abc import Sequence

from tensorlift._api.loader import Loader
from tensorlift._api.reads import Read
from tensorlift._format.checksums import stored_checksums
from tensorlift._format.header import Header
from tensorlift._pump import address_of, crc32c, extend_checksum
from tensorlift._text import listed, printable
from tensorlift.errors import ChecksumError

_BUFFER_BYTES = 32 << 20


class Verifier:
    def __init__(self, reads: Sequence[Read], loader: Loader) -> None:
        """Raises where a checksum is absent, before anything is read."""
        if any(read.device.kind == "meta" for read in reads):
            raise ValueError("verify=True needs a device that holds data, not meta")
        self._loader = loader
        self._stored: dict[str, int] = {}
        self._so_far = 0
        self._buffer = memoryview(b"")
        self._damaged: list[Read] = []
        by_shard: dict[Header, list[Read]] = {}
        for read in reads:
            by_shard.setdefault(read.shard.header, []).append(read)
        for header, group in by_shard.items():
            source, names = group[0].shard.source, [read.name for read in group]
            stored = stored_checksums(source.name, header.metadata, names)
            self._stored.update(zip(names, stored, strict=True))

    def note(self, checksum: int, nbytes: int) -> None:
        """Takes the sum of the next bytes that were read."""
        self._so_far = extend_checksum(self._so_far, checksum, nbytes)

    def conclude(self, read: Read) -> bool:
        """Whether the read that the last notes belong to is sound."""
        found, self._so_far = self._so_far, 0
        if read.nbytes != read.entry.nbytes:
            found = self._sum_of_whole(read)
        if found != self._stored[read.name]:
            self._damaged.append(read)
            return False
        return True

    def raise_if_damaged(self) -> None:
        if not self._damaged:
            return
        shard = self._damaged[0].shard
        names = [read.name for read in self._damaged if read.shard is shard]
        raise ChecksumError(
            f"{printable(shard.source.name)}: the data of {listed(names)} does not match its "
            "checksum. The file is damaged, or was edited by a program that kept the old sums."
        )

    def _sum_of_whole(self, read: Read) -> int:
        """A checksum covers a whole tensor, so that is read too where a part was selected."""
        begin, end = (read.shard.header.data_start + at for at in read.entry.data_offsets)
        if len(self._buffer) < min(end - begin, _BUFFER_BYTES):
            self._buffer = memoryview(bytearray(min(end - begin, _BUFFER_BYTES)))
        total = 0
        for offset in range(begin, end, _BUFFER_BYTES):
            part = self._buffer[: end - offset]
            total = extend_checksum(total, self._sum(read, offset, part), len(part))
        return total

    def _sum(self, read: Read, offset: int, part: memoryview) -> int:
        source, header = read.shard
        if not self._loader.pump:
            source.file.read_into(offset, part, ())
            return crc32c(part)
        job = self._loader.new_job(checksums=True)
        try:
            table = [offset, len(part), address_of(part), len(part)]
            job.add(source.file, table, self._loader.access[header], [part])
            job.wait()
            return job.checksums(0)[0]
        finally:
            job.close()
