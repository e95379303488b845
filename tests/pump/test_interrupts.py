"""Ctrl-C at any moment is raised, and nothing is still copying by then."""

import itertools
import os
import signal
import sys
import threading
from contextlib import closing, contextmanager, suppress

import pytest
from support import jobs
from support.files import open_descriptors
from support.jobs import each_of, on_disk, reading

from tensorlift._encodings.packed import numpy_codec
from tensorlift._frameworks.torch import ring
from tensorlift._pump import address_of
from tensorlift._pump.portable import job as portable_job
from tensorlift._storage.remote import job as remote_job

kind, path = jobs.kind, jobs.path


@contextmanager
def ctrl_c_at(moment):
    """Counts the places where Python runs handlers: as a function begins, and after a call to C.

    Those in the fake GPU, which stands for torch's C++, do not count. Yields the signals sent.
    """
    moments, sent = itertools.count(), []

    def step(frame, event, _):
        if event in ("call", "c_return") and is_ours(frame) and next(moments) == moment:
            sys.setprofile(None)
            sent.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(step)
    try:
        yield sent
    finally:
        sys.setprofile(None)


def is_ours(frame):
    """Our source, and what it calls in `threading` and `weakref`."""
    while frame.f_globals["__name__"] in ("threading", "weakref", "_weakrefset"):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("tensorlift.")


@pytest.mark.parametrize("nbytes", [600_000, 2_000_000], ids=["on the caller", "on threads"])
@each_of(["portable", "ring-portable", "remote"])
def test_one_ctrl_c_at_every_moment(kind, path, nbytes, request):
    fake = kind.by_ring and "fake_gpu" in request.fixturenames
    if fake := fake and request.getfixturevalue("fake_gpu"):
        fake.slow_down(1000)
    with on_disk(kind, path) as file:
        table = reading(kind, file, (0, nbytes))
        for moment in itertools.count():
            job, raised = kind.open(False), False
            try:
                with closing(job), ctrl_c_at(moment) as sent:
                    job.submit(table)
                    job.wait()
            except KeyboardInterrupt:
                raised = True
            if not sent:
                break
            assert raised, sent
            assert not (fake and fake.count("pending_copies")), sent
            assert len(ring._pool._free) == ring._pool._made, sent
    assert moment > 20


@each_of(["portable"])
def test_ctrl_c_while_a_file_closes(kind, path):
    before = open_descriptors()
    for moment in itertools.count():
        with on_disk(kind, path) as file, suppress(KeyboardInterrupt):
            with ctrl_c_at(moment) as sent:
                file.close()
            assert not sent
            break
    assert moment > 0
    assert open_descriptors() == before


@contextmanager
def copy_held_through_two_ctrl_cs(monkeypatch, module, name):
    """Holds up the first call of a function on another thread, and checks that it was awaited."""
    copy, first = getattr(module, name), threading.Lock()
    handled, returned, copied = threading.Semaphore(0), threading.Event(), threading.Event()
    entered = threading.Event()

    def handler(*_):
        handled.release()
        raise KeyboardInterrupt

    def held(*arguments):
        if threading.current_thread() is threading.main_thread():
            entered.wait(60)
        elif first.acquire(blocking=False):
            entered.set()
            for _ in range(2):
                if not returned.wait(0.1):  # Time enough for the caller to begin its next wait.
                    os.kill(os.getpid(), signal.SIGINT)
                    handled.acquire(timeout=60)
            returned.wait(0.1)
            copied.set()
        return copy(*arguments)

    monkeypatch.setattr(module, name, held)
    before = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
        assert copied.is_set()
    finally:
        returned.set()
        signal.signal(signal.SIGINT, before)


@each_of(["portable", "ring-portable", "remote-gpu"])
def test_a_second_ctrl_c_does_not_cut_the_wait_for_a_copy_short(kind, path, monkeypatch):
    monkeypatch.setattr("tensorlift._pump.framework.SMALL_JOB_BYTES", 0)  # The slots are small.
    copy = (remote_job, "_table_of_fetch") if kind.served else (portable_job, "move_on_host")
    with on_disk(kind, path) as file:
        table = reading(kind, file, (0, 4_000_000))
        with copy_held_through_two_ctrl_cs(monkeypatch, *copy), closing(kind.open(False)) as job:
            job.submit(table)
            job.wait()


def test_ctrl_c_does_not_cut_the_wait_for_the_codecs_threads_short(monkeypatch):
    with copy_held_through_two_ctrl_cs(monkeypatch, numpy_codec, "_measure"):
        values = bytes(2 * 4 * numpy_codec._FRAME_VALUES)
        numpy_codec.measure_frames(address_of(values), len(values) // 2, 2, 2, ())


@each_of(["portable"])
def test_the_caller_works_alone_where_no_thread_starts(kind, path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with on_disk(kind, path) as file, monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        jobs.run(kind, table := reading(kind, file, (0, len(jobs.CONTENT))))
    assert jobs.landed(table) == [jobs.CONTENT]
