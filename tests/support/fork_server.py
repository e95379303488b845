"""Starts Python processes as forks of one that has imported torch, which saves seconds each.

A fork has its own environment, arguments and output, imports tensorlift itself, and ends as any
Python does, with its exit handlers. Variables that torch reads on import have no effect on it.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Collecting garbage at Python's usual pace takes a third of the time of importing torch.
GC_THRESHOLD = 100_000


class ForkServer:
    def __init__(self, modules):
        self._command = [sys.executable, "-P", __file__, *modules]
        self._server = None

    def run(self, *arguments, environments=({},), cwd=None, timeout=120):
        """Runs `python *arguments` once for each environment, all at once and with one output.

        The first to fail ends the others, and gives the return code.
        """
        if not self._server:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._server = subprocess.Popen(self._command, **pipes, text=True)
        with tempfile.TemporaryDirectory() as folder:
            outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
            request = {
                "arguments": arguments,
                "environments": [os.environ | it for it in environments],
                "cwd": cwd or os.getcwd(),
                "outputs": outputs,
                "timeout": timeout,
            }
            print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
            try:
                status = json.loads(self._server.stdout.readline())
            except BaseException:
                self.close()  # Or the next call would get this one's answer.
                raise
            stdout, stderr = (it.read_text(errors="replace") for it in outputs)
        if status is None:
            raise TimeoutError(f"{arguments} took over {timeout} s\n{stderr}")
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def close(self):
        if server := self._server:
            self._server = None
            with server:
                server.terminate()


def _serve():
    """Returns only in a fork, with what that is to run."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    while line := sys.stdin.readline():
        request, forks = json.loads(line), set()
        for environment in request["environments"]:
            if not (fork := os.fork()):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                _set_up(environment, request["cwd"], request["outputs"])
                return [str(it) for it in request["arguments"]]
            forks.add(fork)
        print(json.dumps(_wait(forks, time.monotonic() + request["timeout"])), flush=True)
    os._exit(0)


def _wait(forks, deadline):
    status = 0
    try:
        while forks and not status:
            if time.monotonic() > deadline:
                return None
            ended, how = os.waitpid(-1, os.WNOHANG)
            if ended in forks:
                forks.remove(ended)
                status = os.waitstatus_to_exitcode(how)
            time.sleep(0.02)
        return status
    finally:
        for fork in forks:
            os.kill(fork, signal.SIGKILL)
            os.waitpid(fork, 0)


def _set_up(environment, cwd, outputs):
    for number, path in enumerate([os.devnull, *outputs]):
        opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        os.dup2(opened, number)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))


def _run(first, *rest):
    """As the interpreter takes its arguments."""
    if first == "-m":
        sys.argv[:], sys.path[:0] = rest, [os.getcwd()]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        return
    main = sys.modules["__main__"] = type(sys)("__main__")
    if first == "-c":
        sys.argv[:], sys.path[:0] = [first, *rest[1:]], [""]
        exec(rest[0], vars(main))
    else:
        script = Path(first).resolve()
        sys.argv[:], sys.path[:0], main.__file__ = [first, *rest], [str(script.parent)], str(script)
        exec(compile(script.read_text(), script, "exec"), vars(main))


if __name__ == "__main__":
    gc.set_threshold(GC_THRESHOLD)
    for module in sys.argv[1:]:
        importlib.import_module(module)
    gc.freeze()  # A collection in a fork would copy every page that holds an object.
    try:
        arguments = _serve()
    except KeyboardInterrupt:
        os._exit(0)
    _run(*arguments)
