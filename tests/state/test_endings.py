"""How a job ends: by a signal whose handler saves, or with a save in the background that fails."""

import sys

import pytest

# The signal comes at every so many lines of the main thread, one place after the other.
INTERRUPTED = """
    import faulthandler, itertools, signal, tempfile, numpy, tensorlift

    def state(step):
        return {"step": step, "w": numpy.full(9, step)}

    def interrupted(line, wait, later, handler_waits):
        folder = tempfile.mkdtemp(dir=sys.argv[1])
        history, lines, came = tensorlift.History(folder, keep=1), itertools.count(), []

        def handler(*_):
            history.save(state(2 + later), 2 + later, wait=handler_waits)
            came.append(history.load()["step"])

        def trace(*_):
            if next(lines) == line:
                signal.raise_signal(signal.SIGTERM)
            return trace

        signal.signal(signal.SIGTERM, handler)
        history.save(state(1), 1, wait=False)
        sys.settrace(trace)
        saving = history.save(state(2), 2, wait=wait)
        if saving:
            saving.done(), saving.result()
        sys.settrace(None)
        assert came in ([], [2 + later]), (line, came)
        assert history.load()["step"] in (2, 2 + later)
        return came, next(lines)

    def check(line, *how):
        faulthandler.dump_traceback_later(30, exit=True)
        return interrupted(line, *how)

    wait, places = sys.argv[2] == "True", int(sys.argv[3])
    check(-1, wait, 0, True)
    total = check(-1, wait, 0, True)[1]
    lines = [*range(0, total, max(1, total // places)), *range(total - 60, total, 2)]
    print(sum(bool(check(it, wait, n % 2, n % 3 > 0)[0]) for n, it in enumerate(lines)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("wait", [True, False])
def test_handler_saves_wherever_it_interrupts_a_save(wait, run_python, tmp_path):
    assert int(run_python(INTERRUPTED, tmp_path, wait, 25).stdout) > 20


def test_handler_saves_while_the_program_asks_the_future(run_python, tmp_path):
    script = """
        import faulthandler, threading, tensorlift
        from tensorlift._storage.local.sink import LocalSink

        faulthandler.dump_traceback_later(30, exit=True)
        allowed, commit = threading.Event(), LocalSink.commit
        LocalSink.commit = lambda *it: (allowed.wait(), commit(*it))
        history = tensorlift.History(sys.argv[1], keep=1)
        saving = history.save(1, 1, wait=False)
        with saving._condition:  # As within `done`.
            allowed.set()
            history.save(2, 2)
        assert (saving.result(), history.steps) == (None, [2])
    """
    run_python(script, tmp_path)


FAILING = """
    import atexit, os
    unflushed = open(sys.argv[1] + "/log", "w")
    atexit.register(lambda: (print("handler", end=""), unflushed.write("handler"), at_exit()))

    import numpy, tensorlift
    from tensorlift._storage.local.sink import LocalSink

    def commit(*it, real=LocalSink.commit):
        if failures:
            raise failures.pop()
        real(*it)

    def save(**options):
        return tensorlift.save({"w": numpy.ones(2)}, sys.argv[1], wait=False, **options)

    LocalSink.commit, failures, at_exit = commit, [OSError("the disk is full")], lambda: None
    history = tensorlift.History(sys.argv[1])
    exec(sys.argv[2])
"""


@pytest.mark.parametrize(
    ("program", "status"),
    [
        ("save()", 1),
        ("history.save({}, 1, wait=False); sys.exit(0)", 1),
        ("save(); save(stem='other')", 1),
        ("at_exit = save", 1),
        ("save(); save()", 0),
        ("save().exception()", 0),
        ("at_exit = history.save({}, 1, wait=False).exception", 0),
        ("history.save({}, 1, wait=False)\ntry: history.save({}, 2)\nexcept OSError: pass", 0),
    ],
)
def test_lost_save_gives_a_failing_exit_status(program, status, run_python, tmp_path):
    result = run_python(FAILING, tmp_path, program, check=False)
    assert (result.returncode, result.stdout) == (status, "handler"), result.stderr
    assert "the disk is full" in result.stderr
    assert (tmp_path / "log").read_text() == "handler"


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_forked_child_does_not_fail_for_its_parent(run_python, tmp_path):
    program = """
import concurrent.futures
concurrent.futures.wait([save()])
if os.fork():
    print(os.wait()[1], end=" ", file=sys.stderr)
"""
    result = run_python(FAILING, tmp_path, program, check=False)
    assert (result.returncode, result.stderr[-2:]) == (1, "0 ")
