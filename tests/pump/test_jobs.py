"""What every `Job` promises."""

import errno
import gc
import os
import threading
import weakref
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest
from fastcrc.crc32 import iscsi as crc32c
from hypothesis import given, settings
from hypothesis import strategies as st
from support import jobs
from support.files import open_descriptors
from support.jobs import (
    CONTENT,
    each_of,
    every_job,
    every_writer,
    in_memory,
    landed,
    on_disk,
    reading,
    run,
    with_a_server,
    with_local_files,
    writing,
)

from tensorlift import TransferError
from tensorlift._pump import _native
from tensorlift._pump.portable import checksums
from tensorlift._pump.portable import job as portable_job

pytestmark = pytest.mark.native  # They choose each kind of job themselves.

kind, path = jobs.kind, jobs.path


ROWS = [(5, 3_000_001), (3_000_006, 0), (9, 1), (len(CONTENT) - 70_000, 70_000)]
ROWS += [(4_000_000 + 11 * number, 11) for number in range(3000)]  # More than one call takes.
EXPECTED = [CONTENT[offset : offset + nbytes] for offset, nbytes in ROWS]


@with_local_files
@pytest.mark.parametrize("place", ["disk", "memory"])
def test_rows_of_any_size_and_order_land_and_are_summed(kind, path, place):
    with on_disk(kind, path) if place == "disk" else in_memory(kind, CONTENT[5:], 5) as file:
        sums = run(kind, table := reading(kind, file, *ROWS))
    assert (landed(table), sums) == (EXPECTED, list(map(crc32c, EXPECTED)))


@with_a_server
@pytest.mark.parametrize("summing", [True, False])
def test_rows_of_any_size_and_order_come_from_a_server(kind, path, summing):
    with on_disk(kind, path) as file:
        sums = run(kind, table := reading(kind, file, *ROWS), summing)
    assert landed(table) == EXPECTED
    assert sums == (list(map(crc32c, EXPECTED)) if summing else None)
    assert kind.web.proxy.fetched >= sum(map(len, EXPECTED))


@with_a_server
@pytest.mark.parametrize("summing", [True, False])
def test_a_servers_failure_is_named_and_later_calls_raise_it_too(kind, path, summing):
    with on_disk(kind, path) as file, closing(kind.open(summing)) as job:
        os.truncate(path, 1000)
        for _ in range(2):
            job.submit(reading(kind, file, (0, 3_000_000)))
            with pytest.raises(TransferError, match="/data: it changed after it was opened"):
                job.wait()


@st.composite
def patterns(draw):
    """A pattern, and the offset of each byte that it selects."""
    run = draw(st.sampled_from([1, 2, 3, 8, 1000, 70_000]))
    offsets, levels = np.arange(run), []
    for _ in range(draw(st.integers(1, 3))):
        stride = int(offsets[-1]) + 1 + draw(st.sampled_from([0, 1, 500, 40_000]))
        most = max(1, min(3000, 5_000_000 // stride, 400_000 // len(offsets)))
        count = draw(st.just(most) | st.integers(1, most))
        offsets = (np.arange(count)[:, None] * stride + offsets).reshape(-1)
        levels[:0] = count, stride
    first = draw(st.integers(0, len(offsets) - 1))
    end = draw(st.just(len(offsets)) | st.integers(first, len(offsets)))
    return (first, run, *levels), offsets[first:end]


@every_job
@settings(max_examples=20)
@given(case=patterns())
def test_patterns_gather_their_runs(kind, path, case):
    pattern, offsets = case
    with on_disk(kind, path) as file:
        sums = run(kind, table := reading(kind, file, (13, len(offsets), pattern)))
    expected = np.frombuffer(CONTENT, np.uint8)[13 + offsets].tobytes()
    assert (landed(table), sums) == ([expected], [crc32c(expected)])


@every_job
def test_tables_complete_in_order_and_are_then_let_go(kind, path):
    reports = []
    with on_disk(kind, path) as file, closing(kind.open(False)) as job:
        tables = [reading(kind, file, (at, 2 << 20)) for at in range(3)] + [reading(kind, file)]
        for table in tables:
            job.submit(table)
        job.start()
        job.wait(1)
        assert landed(tables[0]) == [CONTENT[: 2 << 20]]
        first = weakref.ref(tables.pop(0).rows[0].owner)
        job.wait(None, reports.append)
        assert landed(tables[1]) == [CONTENT[2 : 2 + (2 << 20)]]
        gc.collect(1)
        assert first() is None
    assert reports == sorted(reports)
    assert reports[-1] == 6 << 20


@each_of(["portable", "ring", "ring-portable", "ring-host"])
def test_a_thread_that_stalls_after_its_chunk_keeps_no_tensor(kind, path, monkeypatch):
    stalled, checked = threading.Event(), threading.Event()
    with on_disk(kind, path) as file, closing(kind.open(False)) as job:
        finish = job._finish

        def finish_and_stall(*args):
            finish(*args)
            stalled.set()
            checked.wait(60)

        monkeypatch.setattr(job, "_finish", finish_and_stall)
        job.submit(table := reading(kind, file, (0, 1000)))
        owner = weakref.ref(table.rows[0].owner)
        del table
        job.start()
        assert stalled.wait(60)
        job.wait()
        kept = owner() is not None
        checked.set()
    assert not kept


@every_job
def test_nothing_lands_after_close(kind, path):
    with on_disk(kind, path) as file:
        table = reading(kind, file, *[(0, len(CONTENT))] * 4)
        with closing(kind.open(False)) as job:
            job.submit(table)
            job.start()
        for row in table.rows:
            row.owner[:] = 7
        run(kind, reading(kind, file, (0, len(CONTENT))))  # Time enough for a stray copy.
    assert all((row.owner == 7).all() for row in table.rows)


@with_local_files
def test_a_file_cut_short_is_named_with_its_tensor_and_then_closes(kind, path):
    before = open_descriptors()
    with on_disk(kind, path) as file:
        os.truncate(path, 2_000_000)
        with pytest.raises(TransferError, match="data: cannot load tensor 't1': the file now ends"):
            run(kind, reading(kind, file, (0, 1_999_000), (1_999_000, 3_000_000)))
    assert open_descriptors() == before


@with_local_files
def test_calls_that_come_after_a_failure_raise_public_errors_and_keep_no_file(kind, path):
    """A table can fail at any moment, and so before a caller has heard of it."""
    before = open_descriptors()
    with on_disk(kind, path) as file, closing(kind.open(True)) as job:
        os.truncate(path, 1000)
        job.submit(reading(kind, file, (0, 1000)))
        job.wait()
        job.submit(reading(kind, file, (0, 2000)))
        with pytest.raises(TransferError, match="the file now ends"):
            job.wait()
        with suppress(TransferError):
            assert job.checksums(0) == [crc32c(CONTENT[:1000])]
        with suppress(TransferError):
            job.submit(reading(kind, file, (0, 1000)))
    assert open_descriptors() == before


@with_local_files
def test_a_failed_read_keeps_its_errno(kind, path):
    refusal = pytest.raises(OSError, match=r"loading tensor 't0' \(read\)")
    with on_disk(kind, path, os.O_WRONLY) as file, refusal as raised:
        run(kind, reading(kind, file, (0, 3_000_000)))
    assert (raised.value.errno, raised.value.filename) == (errno.EBADF, "data")


@with_local_files
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ((len(CONTENT) - 1, 2), "reaches past the end of its file"),
        ((0, 4, (0, 2, 2, len(CONTENT))), "reaches past the end of its file"),
        ((0, 5, (0, 2, 2, 8)), "outruns its pattern"),
        ((0, 4, (0, 2, 2, 1)), "do not ascend"),
    ],
)
def test_a_row_that_leaves_its_file_is_refused(kind, row, cause):
    with in_memory(kind, CONTENT) as file, pytest.raises(TransferError, match=cause):
        run(kind, reading(kind, file, row))


@every_writer
def test_files_are_written_side_by_side_and_summed(kind, tmp_path):
    rows = [(4_000_003, len(CONTENT) - 4_000_003), (0, 3), (3, 0), (3, 4_000_000)]
    memory, path = bytearray(len(CONTENT)), tmp_path / "new"
    with ExitStack() as held:
        job = held.enter_context(closing(kind.open(True)))
        for file in (on_disk(kind, path, os.O_WRONLY | os.O_CREAT), in_memory(kind, memory)):
            job.submit(writing(kind, held.enter_context(file), *rows))
        job.wait()
        sums = [crc32c(CONTENT[offset : offset + nbytes]) for offset, nbytes in rows]
        assert job.checksums(0) == job.checksums(1) == sums
    assert path.read_bytes() == memory == CONTENT


@every_writer
def test_a_full_disk_and_read_only_memory_are_errors(kind):
    refusal = pytest.raises(OSError, match=r"No space left on device while saving tensor 'w'")
    with on_disk(kind, "/dev/full", os.O_WRONLY) as file, refusal:
        run(kind, writing(kind, file, (0, 3_000_000)))
    with in_memory(kind, bytes(8)) as file, pytest.raises(TransferError, match="read-only"):
        run(kind, writing(kind, file, (0, 8)))


@each_of(["native", "native-gpu", "portable"])
def test_a_job_keeps_a_closed_file_open(kind, path):
    """Those that wrap another job leave this to their callers."""
    with closing(kind.open(False)) as job:
        with on_disk(kind, path) as file:
            job.submit(table := reading(kind, file, (0, len(CONTENT))))
        job.wait()
    assert landed(table) == [CONTENT]


@each_of(["portable", "ring-portable"])
def test_the_collector_may_close_a_forgotten_job_on_a_reading_thread(kind, path, monkeypatch):
    job, move = kind.open(False), portable_job.move_on_host
    submitted, first, closed = threading.Event(), threading.Lock(), threading.Event()

    def collecting(*arguments):
        if first.acquire(blocking=False):
            submitted.wait()
            job.close()
            closed.set()
        return move(*arguments)

    monkeypatch.setattr(portable_job, "move_on_host", collecting)
    monkeypatch.setattr("tensorlift._pump.framework.SMALL_JOB_BYTES", 0)  # The slots are small.
    with on_disk(kind, path) as file:
        job.submit(reading(kind, file, (0, len(CONTENT))))
        job.start()
        submitted.set()
        assert closed.wait(10)
        job.close()


@given(part=st.integers(0, 2**32 - 1), bytes_after=st.integers(0, 2**45))
def test_portable_checksums_join_as_the_native_ones(part, bytes_after):
    assert checksums.crc32c_share(part, bytes_after) == _native.crc32c_share(part, bytes_after)
