"""The first and last moments of a call."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist
from failing import heartbeats, opening_after, with_a_store_that
from setting import FOLDER, LOCATION, RANK, TENSORS, everything
from support.files import assert_same

import tensorlift
from tensorlift import distributed
from tensorlift._distributed import api
from tensorlift._distributed.heartbeat import Heartbeat
from tensorlift._os import signals
from tensorlift._storage.remote.threads import Requests


def load():
    assert_same(distributed.load(LOCATION, select=["mask"]), {"mask": TENSORS["mask"]})


def outcome_of_interrupting(method, moment):
    """Python runs a signal's handler as a function starts, and as a call to C returns."""
    moments, inside, sent = itertools.count(), [], []

    def interrupt(frame, event, _):
        if frame.f_code is method.__code__ and event in ("call", "return"):
            inside[:] = [True] * (event == "call")
        if inside and event in ("call", "c_return") and next(moments) == moment:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    gc.disable()  # A collector's callback would swallow the interrupt.
    sys.setprofile(interrupt if RANK == 1 else None)
    try:
        load()
    except KeyboardInterrupt:
        return "interrupted"
    except tensorlift.TransferError as error:
        return str(error)
    finally:
        sys.setprofile(None)
        gc.enable()
    assert not sent
    return "returned"


def interrupt_as_the_heartbeat_starts_or_closes_leaves_no_thread():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for method, told in [
        (Heartbeat.start, "rank 1 failed: KeyboardInterrupt: "),
        (Heartbeat.close, "returned"),
    ]:
        for moment in itertools.count():
            outcomes = [None, None]
            dist.all_gather_object(outcomes, outcome_of_interrupting(method, moment))
            for thread in heartbeats():
                thread.join(20)
                assert not thread.is_alive(), (method, moment)
            if outcomes == ["returned", "returned"]:
                break
            assert outcomes == [told, "interrupted"], (method, moment)
        assert moment > 3


def interrupt_on_entry_leaves_the_group_usable():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    real, sent = signals._exchange_handler, []
    entering = contextlib._GeneratorContextManager.__enter__.__code__

    def interrupt_once():
        if RANK == 1 and not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    def after_entering(frame, event, _):
        """contextlib has just run a generator of the call up to its `yield`."""
        if event == "c_return" and frame.f_code is entering and heartbeats():
            interrupt_once()

    wrapping = mock.patch.object(
        signals, "_exchange_handler", lambda *it: (interrupt_once(), real(*it))
    )
    for patch, profile in [(wrapping, None), (contextlib.nullcontext(), after_entering)]:
        sent.clear()
        with patch:
            sys.setprofile(profile)
            try:
                load()
                outcome = "returned"
            except (KeyboardInterrupt, tensorlift.TransferError) as error:
                outcome = error  # Kept, with all that its traceback holds, during the next call.
            sys.setprofile(None)
        expected = "KeyboardInterrupt" if RANK else "rank 1 failed: KeyboardInterrupt"
        assert expected in repr(outcome), outcome
        load()


def interrupt_while_files_open_stays_an_interrupt():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with opening_after(lambda: time.sleep(0.01)):
        for method in (Requests.submit, api.result_of):
            for moment in itertools.count():
                outcomes = [None, None]
                dist.all_gather_object(outcomes, outcome_of_interrupting(method, moment))
                if outcomes == ["returned", "returned"]:
                    break
                assert outcomes == ["rank 1 failed: KeyboardInterrupt: ", "interrupted"], moment
            assert moment > 3


def rank_that_cannot_start_a_thread_tells_the_others():
    no_thread = mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("no thread"))
    with (
        no_thread if RANK else contextlib.nullcontext(),
        pytest.raises(Exception, match=r"rank 1 failed: .*no thread"),
    ):
        load()
    load()


def slow_handler_does_not_prolong_the_wait_for_a_silent_store():
    asked, answering, answered = threading.Event(), threading.Event(), []

    def check(_):
        asked.set()
        answering.wait(20)
        answered.append(True)

    def signalled_join(heartbeat, seconds):
        threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGUSR1)).start()
        real(heartbeat, seconds)

    real, main = Heartbeat._join, threading.get_ident()
    signal.signal(signal.SIGUSR1, lambda *_: time.sleep(1.2))
    with (
        with_a_store_that(check),
        opening_after(asked.wait),
        mock.patch.object(Heartbeat, "_join", signalled_join),
    ):
        load()
    assert not answered
    answering.set()


def different_calls_are_refused():
    with pytest.raises(ValueError, match="some ranks load while others save"):
        distributed.save(TENSORS, FOLDER / "unsaved") if RANK else load()
    assert not (FOLDER / "unsaved").exists()
    everything()
