"""Ranks that raise, are interrupted, leave or die."""

import atexit
import contextlib
import faulthandler
import gc
import itertools
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from setting import (
    BACKEND,
    DEVICE,
    FOLDER,
    LOCATION,
    RANK,
    TENSORS,
    WORLD,
    everything,
    swapped,
)
from support.files import assert_same
from torch.multiprocessing.reductions import StorageWeakRef

import tensorlift
from tensorlift import Part, distributed
from tensorlift._distributed import api
from tensorlift._distributed.group import Ranks
from tensorlift._distributed.heartbeat import Heartbeat
from tensorlift._save.outcome import wait_for_saves
from tensorlift._storage.local import sink as local_sink
from tensorlift._storage.local.folder import LocalFolder
from tensorlift._storage.local.sink import LocalDestination, LocalSink


def one_rank_fails():
    last = WORLD - 1
    target = {"mask": torch.zeros(7 + (last == RANK), dtype=torch.bool)}
    for call, cause in [
        (
            lambda: distributed.load(LOCATION, select=["absent" if last == RANK else "mask"]),
            "absent",
        ),
        (lambda: distributed.load(FOLDER / ("gone" if last == RANK else "local")), "gone"),
        (lambda: distributed.load_into(target, LOCATION, select=["mask"]), "shape"),
        (
            lambda: distributed.save({"w": 1 if last == RANK else torch.ones(1)}, FOLDER / "x"),
            "int",
        ),
    ]:
        with pytest.raises(Exception, match=f"(?s)rank {last} failed: .*{cause}"):
            call()
    assert not target["mask"].any()
    assert not (FOLDER / "x").exists()
    everything()


def one_rank_fails_while_the_others_stall():
    with pytest.raises(tensorlift.TransferError, match=r"rank 1 failed: .*400"):
        distributed.load(f"{LOCATION}?rank={RANK}", select={"head": Part(0, RANK, WORLD)})


def wait_for(file):
    while not file.exists():
        time.sleep(0.05)


def opening_after(wait):
    real = api.resolve
    return mock.patch.object(api, "resolve", lambda *a, **k: (wait(), real(*a, **k))[1])


def blind_during(wait):
    """The rank does not look around as it opens the files, like one that is stuck or writes."""
    return mock.patch.object(api, "result_of", lambda it, _: (wait(), it.result())[1])


class PreemptedError(RuntimeError):
    """Of the kind that the backends raise."""


def preempt(*_):
    raise PreemptedError


@contextlib.contextmanager
def signalling(victim, collective, number):
    """A signal reaches one rank as that collective starts. Yields whether the call got so far."""
    real, count, reached = Ranks._run, itertools.count(), []

    def run(ranks, start, *tensors):
        def start_and_signal(*tensors):
            work = start(*tensors)
            if next(count) == collective:
                reached.append(True)
                if victim == RANK:
                    signal.raise_signal(number)
            return work

        real(ranks, start_and_signal, *tensors)

    with mock.patch.object(Ranks, "_run", run):
        yield reached


def interrupting_each_collective(call, victim, handler=signal.default_int_handler):
    """Runs the call once for each of its collectives, and yields after each."""
    signal.signal(signal.SIGINT, handler)
    kind = PreemptedError if handler is preempt else KeyboardInterrupt
    outcomes = []
    for collective in itertools.count():
        with signalling(victim, collective, signal.SIGINT) as reached:
            try:
                call()
                outcomes.append("returned")
            except kind:
                outcomes.append("interrupted")
            except tensorlift.TransferError as error:
                outcomes.append(str(error))
        assert signal.getsignal(signal.SIGINT) is handler
        yield
        if not reached:
            break
    told = f"rank {victim} failed: {kind.__name__}: "
    each = "interrupted" if victim == RANK else told
    *earlier, last, undisturbed = outcomes
    assert (set(earlier), undisturbed) == ({each}, "returned"), outcomes
    # In the last collective, the others may already have all that they need.
    assert last == each or (last == "returned" and victim != RANK), outcomes
    assert len(outcomes) > 5


def interrupted_loads():
    select, bypass = ["mask", "head"], tensorlift.IO(cache="bypass")

    def load():
        loaded = distributed.load(LOCATION, device=DEVICE, select=select, io=bypass)
        assert_same(loaded, {name: TENSORS[name] for name in select})

    swapped.clear()
    for handler in (signal.default_int_handler, preempt):
        for _ in interrupting_each_collective(load, 0, handler):
            load()
    assert swapped or WORLD == 1


def other_handlers_are_undisturbed():
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append("python"))
    with (dump := FOLDER / f"dump-{RANK}").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        with signalling(RANK, 2, signal.SIGUSR1):
            everything()
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    assert len(heard) == dump.read_text().count("most recent call first") == 2
    with ThreadPoolExecutor(1) as thread:
        thread.submit(everything).result()


def interrupted_saves_leave_a_whole_checkpoint():
    location, step = f"{LOCATION}/interrupted", itertools.count()

    def save():
        value = float(next(step))
        tensors = {name: torch.full((100,), value) for name in "abc"}
        distributed.save(tensors, location, max_shard_bytes=400)

    save()
    for _ in interrupting_each_collective(save, WORLD - 1):
        if RANK == 0:
            found = tensorlift.load(location)
            assert_same(found, dict.fromkeys("abc", found["a"]))


def interrupted_background_saves_run_on_all_ranks_or_none():
    folder, step = FOLDER / "interrupted-later", itertools.count()
    real = Ranks._run

    def save():
        value = float(next(step))
        tensors = {name: torch.full((100,), value) for name in "abc"}
        counting = Ranks._run

        def run(*arguments):  # Only the call's own collectives are interrupted.
            on_main = threading.current_thread() is threading.main_thread()
            (counting if on_main else real)(*arguments)

        with mock.patch.object(Ranks, "_run", run):
            try:
                distributed.save(tensors, folder, max_shard_bytes=400, wait=False)
            finally:
                wait_for_saves()

    save()
    for _ in interrupting_each_collective(save, WORLD - 1):
        found = tensorlift.load(folder)
        assert_same(found, dict.fromkeys("abc", found["a"]))


def gloo_that_cannot_connect_leaves_the_group_usable():
    """It must come before the first background save, whose connections are kept."""
    folder, real = FOLDER / "unconnected", dist.ProcessGroupGloo

    def reach_nobody(store, rank, world, timeout):
        if world > 1:
            raise RuntimeError("no route")
        return real(store, rank, world, timeout)

    for fault in (
        mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "absent0"} if RANK == 1 else {}),
        mock.patch.object(dist, "ProcessGroupGloo", reach_nobody),
    ):
        with fault, pytest.raises(tensorlift.TransferError, match="or save with wait=True"):
            distributed.save(TENSORS, folder, wait=False)
        distributed.save(TENSORS, folder)
        assert_same(tensorlift.load(folder), TENSORS)


def failure_in_the_background_reaches_every_future():
    folder, options = FOLDER / "failing-later", {"max_shard_bytes": 1 << 20, "wait": False}
    distributed.save(TENSORS, folder, **options).result()
    before, new = sorted(os.listdir(folder)), {name: torch.ones(1 << 18) for name in "abcd"}
    full = mock.patch.object(LocalFolder, "settle", side_effect=OSError(28, "No space"))
    with full if RANK == 1 else contextlib.nullcontext():
        future = distributed.save(new, folder, **options)
        with pytest.raises(tensorlift.TransferError, match=r"rank 1 failed: .*No space"):
            future.result()
    dist.barrier()
    assert sorted(os.listdir(folder)) == before
    assert_same(tensorlift.load(folder), TENSORS)
    distributed.save(new, folder, **options).result()
    assert_same(tensorlift.load(folder), new)


def rank_that_sees_another_folder_commits_nothing():
    (elsewhere := FOLDER / "elsewhere").mkdir(exist_ok=True)
    join = LocalDestination.join

    def join_elsewhere(destination, ticket, durable):
        return join(destination, [str(elsewhere), *ticket[1:]], durable)

    with (
        mock.patch.object(LocalDestination, "join", join_elsewhere),
        pytest.raises(tensorlift.TransferError, match="must see the same folder"),
    ):
        distributed.save(TENSORS, FOLDER / "apart", max_shard_bytes=1 << 20)
    dist.barrier()
    assert not (FOLDER / "apart").exists()
    assert not os.listdir(elsewhere)


def interrupt_while_the_disk_is_slow_commits_nothing():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    folder, syncing, sent = FOLDER / "slow", FOLDER / "syncing", FOLDER / "sent"
    distributed.save({"w": torch.zeros(3)}, folder)

    def sync_late(*_):
        syncing.touch()
        wait_for(sent)

    def interrupt_once(ranks):
        if syncing.exists() and not sent.exists():
            signal.raise_signal(signal.SIGINT)
            sent.touch()

    slow_disk = mock.patch.object(LocalFolder, "settle", sync_late)
    with (
        mock.patch.object(Ranks, "_raise_if_lost", interrupt_once) if RANK else slow_disk,
        pytest.raises(KeyboardInterrupt if RANK else tensorlift.TransferError),
    ):
        distributed.save({"w": torch.ones(3)}, folder)
    assert_same(tensorlift.load(folder), {"w": torch.zeros(3)})


def interrupt_ends_the_long_reads_of_others():
    """Rank 0 is through and waits, rank 1 stalls, and rank 2 waits as well."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    real = Ranks._raise_if_lost
    stalled, sent = FOLDER / "stalled", []

    def interrupt_once(ranks):
        if RANK == 0 and stalled.exists() and not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)
        real(ranks)

    expected = tensorlift.TransferError if RANK else KeyboardInterrupt
    with (
        mock.patch.object(Ranks, "_raise_if_lost", interrupt_once),
        pytest.raises(expected, match="rank 0 failed: KeyboardInterrupt" if RANK else None),
    ):
        distributed.load(f"{LOCATION}?rank={RANK}", select={"head": Part(0, RANK, WORLD)})
    assert_same(distributed.load(FOLDER / "local"), TENSORS)


def second_interrupt_leaves_at_once():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    left = FOLDER / "left"

    def interrupt(ranks):
        if (FOLDER / "opening").exists():
            signal.raise_signal(signal.SIGINT)

    if RANK == 0:
        with (
            mock.patch.object(Ranks, "_raise_if_lost", interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            distributed.load(LOCATION)
        left.touch()
    else:
        blind_during((FOLDER / "opening").touch).start()
        opening_after(lambda: wait_for(left)).start()
        with pytest.raises(tensorlift.TransferError, match="lost contact with rank 0:"):
            distributed.load(LOCATION)
        (FOLDER / "told").touch()
    with pytest.raises(tensorlift.TransferError, match="make a new group"):
        distributed.load(LOCATION)
    wait_for(FOLDER / "told")  # An exit would tell the other by that alone.
    print("done", flush=True)
    os._exit(0)


def second_interrupt_between_steps_leaves_at_once():
    """The second comes while the first unwinds the call. Rank 1 is stuck until rank 0 has left."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    group, left = dist.new_group(), FOLDER / "left-between-steps"

    def interrupt_twice():
        patches.enter_context(mock.patch.object(Ranks, "_run", side_effect=AssertionError))
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGINT)

    expected = tensorlift.TransferError if RANK else KeyboardInterrupt
    with (
        contextlib.ExitStack() as patches,
        mock.patch("tensorlift._distributed.heartbeat._ROLL_CALL_SECONDS", 1),
        blind_during((lambda: wait_for(left)) if RANK else interrupt_twice),
        pytest.raises(expected, match="lost contact with rank 0:" if RANK else None),
    ):
        distributed.load(LOCATION, group=group)
    left.touch()
    with pytest.raises(tensorlift.TransferError, match="make a new group"):
        distributed.load(LOCATION, group=group)
    everything()


def gloo_is_left_nothing_to_do_in_python():
    """A thread of gloo's that runs a callback or frees a tensor during exit crashes the process."""
    group, tensors, memory = dist.new_group(), [], []

    def recording(name):
        def record(received, sent, *rest):
            for tensor in (received[0] if isinstance(received, list) else received, sent):
                tensors.append((name, weakref.ref(tensor)))
                memory.append(StorageWeakRef(tensor.untyped_storage()))
            return collective(received, sent, *rest)

        collective = getattr(dist, name)
        return mock.patch.object(dist, name, record)

    with (
        recording("all_gather"),
        recording("all_to_all_single"),
        mock.patch.object(torch._C.Future, "add_done_callback", side_effect=AssertionError),
    ):
        for _ in range(3):
            loaded = distributed.load(LOCATION, group=group, io=tensorlift.IO(cache="bypass"))
            assert_same(loaded, TENSORS)
    gc.collect()
    assert {name for name, _ in tensors[-16:]} == {"all_gather", "all_to_all_single"}
    assert all(it() is not None for _, it in tensors[-16:])
    assert sum(it() is not None for _, it in tensors) < 40 < len(tensors)
    assert all(it.expired() for it in memory[-16:])
    dist.destroy_process_group(group)
    group = None
    gc.collect()
    assert all(it() is None for _, it in tensors)


def with_a_store_that(check):
    store = mock.Mock(wraps=dist.distributed_c10d._get_default_store(), check=check)
    return mock.patch.object(dist.distributed_c10d, "_get_default_store", return_value=store)


def heartbeats():
    return [it for it in threading.enumerate() if it.name == "tensorlift-heartbeat"]


def silent_store_holds_up_only_the_exit():
    assert not heartbeats()
    asked, exiting = threading.Event(), threading.Event()

    def check(_):
        asked.set()
        exiting.wait()
        time.sleep(0.2)

    def interrupted_join(heartbeat, seconds):
        if RANK == 1 and seconds:
            signal.raise_signal(signal.SIGUSR1)  # Only a second one ends the wait.
            threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGUSR1)).start()
            seconds = 100
        real(heartbeat, seconds)

    atexit.register(lambda: heartbeats() and os._exit(1))  # These run in reverse.
    real, main = Heartbeat._join, threading.get_ident()
    signal.signal(signal.SIGUSR1, preempt)
    with (
        with_a_store_that(check),
        opening_after(asked.wait),
        mock.patch.object(Heartbeat, "_join", interrupted_join),
        pytest.raises(PreemptedError) if RANK == 1 else contextlib.nullcontext(),
    ):
        everything()
    assert heartbeats()
    if not (child := os.fork()):  # It inherits the exit handlers, but no thread to wait for.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        atexit._run_exitfuncs()
        os._exit(0)
    atexit.register(exiting.set)
    assert os.waitpid(child, 0)[1] == 0


def stuck_rank_is_named_when_time_runs_out():
    group, stuck, named = dist.new_group(), FOLDER / "stuck", FOLDER / "named"

    def time_out(_):
        if stuck.exists():
            raise RuntimeError("Timed out")

    def get_stuck():
        stuck.touch()
        wait_for(named)

    with (
        mock.patch("tensorlift._distributed.heartbeat._ROLL_CALL_SECONDS", 1),
        blind_during(get_stuck) if RANK else mock.patch.object(Ranks, "_raise_if_lost", time_out),
        pytest.raises(tensorlift.TransferError, match=None if RANK else "with rank 1: Timed out"),
    ):
        distributed.load(LOCATION, group=group)
    named.touch()


def files_of_a_failed_rank_are_not_blamed():
    """Rank 1 fails once it has written its files, and removes them before rank 0 looks."""
    check, gather, flushed = LocalSink.check_arrived, Ranks.gather, []
    flush, folder = local_sink._FolderSink.flush, FOLDER / "unblamed"

    def fail_after_flushing(ranks, *value):
        result = gather(ranks, *value)
        if flushed and RANK == 1:
            raise PreemptedError
        return result

    def check_late(sink, layouts):
        while all(map(sink._folder.status, sink.ticket().names)):
            time.sleep(0.05)
        check(sink, layouts)

    with (
        mock.patch.object(local_sink._FolderSink, "flush", lambda it: flushed.append(flush(it))),
        mock.patch.object(Ranks, "gather", fail_after_flushing),
        mock.patch.object(LocalSink, "check_arrived", check_late),
        pytest.raises(
            PreemptedError if RANK else tensorlift.TransferError,
            match=None if RANK else "rank 1 failed: PreemptedError",
        ),
    ):
        distributed.save(TENSORS, folder, max_shard_bytes=1 << 20)


def unfinished_collective_leaves_the_stream_free():
    """Otherwise a rank could not clean up after one that never ends."""
    real, aside, free = Ranks._run, torch.cuda.Stream(), []

    def run(ranks, start, *tensors):
        def start_late(*tensors):
            torch.cuda.synchronize()
            with torch.cuda.stream(aside):
                torch.cuda._sleep(50_000_000)
                work = start(*tensors)
            polls = itertools.count()
            return mock.Mock(wraps=work, is_completed=lambda: next(polls) and work.is_completed())

        real(ranks, start_late if tensors[0].is_cuda else start, *tensors)

    def look(_):
        free.append(torch.cuda.current_stream().query())

    with mock.patch.multiple(Ranks, _run=run, _raise_if_lost=look):
        distributed.save({"head": TENSORS["head"].cuda()}, FOLDER / "late")
    assert set(free) == {True}
    assert_same(tensorlift.load(FOLDER / "late"), {"head": TENSORS["head"]})


def one_rank_dies():
    if RANK == 1:
        api.resolve = lambda *_, **__: os._exit(0)
    if RANK == 2:  # It must not be taken for dead.
        blind_during(lambda: wait_for(FOLDER / "raised-0")).start()
    if RANK == 3:  # It is in a long read, and loses the store during the roll call.
        api.resolve = lambda *_, **__: time.sleep(100)
        asked = []

        def check(keys):
            if any(key.endswith("alive/2") for key in asked):
                raise RuntimeError("the store has gone")
            asked.extend(keys)
            return store.check(keys)

        store = dist.distributed_c10d._get_default_store()
        with_a_store_that(check).start()
    with pytest.raises(tensorlift.TransferError, match="lost contact with rank 1:"):
        distributed.load(LOCATION)
    # A survivor that exited would wake the others by that alone.
    (FOLDER / f"raised-{RANK}").touch()
    while len(list(FOLDER.glob("raised-*"))) < WORLD - 1:
        time.sleep(0.1)
    print("done", flush=True)
    os._exit(0)


def one_rank_dies_in_a_background_save():
    returned = FOLDER / "returned"
    if RANK == 1:
        LocalFolder.settle = lambda *_: (wait_for(returned), os._exit(0))
    new = {name: torch.ones(100) for name in "ab"}
    future = distributed.save(new, LOCATION, max_shard_bytes=400, wait=False)
    if RANK == 0:
        returned.touch()
    with pytest.raises(tensorlift.TransferError, match="lost contact with rank 1:"):
        future.result()
    print("done", flush=True)
    os._exit(0)


def host_of_the_store_dies():
    """Rank 1 stalls in a read, where only the store can tell it. Rank 2 is through and waits."""
    # torchrun's own store outlives the ranks. This one is rank 0's, as with a tcp:// address.
    store = None if RANK else dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = torch.tensor(0 if RANK else store.port)
    dist.broadcast(port, 0)
    dist.destroy_process_group()
    store = dist.TCPStore("127.0.0.1", int(port)) if RANK else store
    dist.init_process_group(BACKEND, store=store, rank=RANK, world_size=WORLD)
    survivors = dist.new_group([1, 2])
    real, reading = Ranks.watching, FOLDER / "reading"
    if RANK == 0:
        Ranks._raise_if_lost = lambda _: reading.exists() and os._exit(0)
    if RANK == 1:
        Ranks.watching = lambda ranks, _: real(ranks, lambda _: reading.touch())
    with (
        mock.patch("tensorlift._distributed.heartbeat._ROLL_CALL_SECONDS", 1),
        pytest.raises(tensorlift.TransferError, match="lost contact with rank 0 or the launcher:"),
    ):
        distributed.load(f"{LOCATION}?rank={RANK}", select={"head": Part(0, RANK, WORLD)})
    with pytest.raises(tensorlift.TransferError, match="make a new group"):
        distributed.load(FOLDER / "local")
    distributed.save(TENSORS, FOLDER / "without-the-store", group=survivors)
    with opening_after(lambda: [it.join() for it in heartbeats()]):
        assert_same(distributed.load(FOLDER / "without-the-store", group=survivors), TENSORS)
    print("done", flush=True)
    os._exit(0)
