"""Which ranges of a download have been written, with the checksum of each.

The journal is a file of records of one size, to which every process appends. A record is a fact
about the remote file, and no promise that the disk still has those bytes. Readers check that.
"""

import bisect
import os
import random
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tensorlift._os.files import read_at
from tensorlift._os.machine import boot_id

_FACTS = struct.Struct("<QQII4x")  # A range, and the boot in which it was written.
_RECORD_BYTES = _FACTS.size + 4  # With its own checksum. A power of two, so it lies in one page.
_READ_BYTES = 1024 * _RECORD_BYTES


class Range(NamedTuple):
    begin: int
    end: int
    checksum: int


class Journal:
    """Threads may share it. It knows of other processes' records as of the last `refresh`."""

    def __init__(self, reading: int, appending: int, file_bytes: int) -> None:
        """It takes two descriptors, since on Windows a read moves the place of the next write."""
        self._reading, self._appending, self._file_bytes = reading, appending, file_bytes
        self._boot = zlib.crc32(boot_id().encode())  # 0 where the system names no boot.
        self._lock = threading.Lock()  # Never held in a system call, or threads would queue.
        self._ranges: list[Range] = []  # They ascend, and do not overlap.
        self._earlier_bytes = os.fstat(reading).st_size
        self.read_bytes = 0  # Of the journal itself.
        self.held_bytes = 0
        self.trusted: set[Range] = set()  # Written or checked while we were looking.
        if torn := -self._earlier_bytes % _RECORD_BYTES:
            with suppress(OSError):
                os.write(appending, bytes(torn))

    def add(self, written: Range) -> None:
        facts = _FACTS.pack(*written, self._boot)
        os.write(self._appending, facts + zlib.crc32(facts).to_bytes(4, "little"))
        self.trusted.add(written)

    def refresh(self) -> None:
        while True:
            start = self.read_bytes
            new = read_at(self._reading, _READ_BYTES, start)
            with self._lock:
                # Another thread may have taken some of them meanwhile.
                while (at := self.read_bytes - start) + _RECORD_BYTES <= len(new):
                    if parsed := self._parse(new[at : at + _RECORD_BYTES]):
                        held, boot = parsed
                        self._insert(held)
                        if boot == self._boot != 0 and self.read_bytes >= self._earlier_bytes:
                            self.trusted.add(held)
                    self.read_bytes += _RECORD_BYTES
            if len(new) < _READ_BYTES:
                return

    def forget(self, damaged: Range) -> None:
        with self._lock:
            place = bisect.bisect_left(self._ranges, damaged)
            if self._ranges[place : place + 1] == [damaged]:
                del self._ranges[place]
                self.held_bytes -= damaged.end - damaged.begin

    def at(self, offset: int) -> Range | int:
        """The range that holds this byte, or else the end of the gap that it lies in."""
        with self._lock:
            place = bisect.bisect_left(self._ranges, (offset + 1,))
            if place and offset < self._ranges[place - 1].end:
                return self._ranges[place - 1]
            return self._ranges[place].begin if place < len(self._ranges) else self._file_bytes

    def gaps(self, begin: int, end: int) -> Iterator[tuple[int, int]]:
        while begin < end:
            found = self.at(begin)
            if isinstance(found, int):
                yield begin, min(found, end)
            begin = found if isinstance(found, int) else found.end

    def ranges(self) -> list[Range]:
        with self._lock:
            return list(self._ranges)

    def sample(self, count: int) -> list[Range]:
        """The first that was written, which is the header, and some others. It reads only those."""
        records = os.fstat(self._reading).st_size // _RECORD_BYTES
        # Not the module's own generator, which belongs to the program.
        numbers = {0, *random.Random().sample(range(records), min(count, records))}
        found = [read_at(self._reading, _RECORD_BYTES, it * _RECORD_BYTES) for it in numbers]
        return [parsed[0] for parsed in map(self._parse, found) if parsed]

    def _parse(self, record: bytes) -> tuple[Range, int] | None:
        facts, checksum = record[: _FACTS.size], int.from_bytes(record[_FACTS.size :], "little")
        if len(record) < _RECORD_BYTES or zlib.crc32(facts) != checksum:
            return None
        begin, end, of_range, boot = _FACTS.unpack(facts)
        return (Range(begin, end, of_range), boot) if begin < end <= self._file_bytes else None

    def _insert(self, new: Range) -> None:
        """It takes the place of those that it overlaps, which were fetched again."""
        first = bisect.bisect_left(self._ranges, (new.begin,))
        first -= bool(first and self._ranges[first - 1].end > new.begin)
        replaced = slice(first, bisect.bisect_left(self._ranges, (new.end,)))
        self.held_bytes -= sum(it.end - it.begin for it in self._ranges[replaced])
        self._ranges[replaced] = [new]
        self.held_bytes += new.end - new.begin
