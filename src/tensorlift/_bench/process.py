"""The parent's side of a trial."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from tensorlift._bench.contenders import Contender, Task
from tensorlift._os.process import is_broken_pipe, wait_until_readable

_START_SECONDS = 300
_SLOWEST_BYTES_PER_SECOND = 20e6


class TrialError(Exception):
    """The contender crashed, hung or raised."""


class TrialProcess:
    """Starts at once and imports in the background. Its clock runs only inside `run`."""

    def __init__(
        self, job: str, contender: Contender, task: Task, watch_gpu: bool, import_from: str | None
    ) -> None:
        environment = {**os.environ, "TENSORLIFT_DOWNLOAD_DIR": "0"}  # Each load is a first one.
        if task.environment:  # The user's own keys and endpoints must play no part.
            environment = {
                name: it for name, it in environment.items() if not name.startswith("AWS_")
            }
        environment |= {**task.environment, **contender.environment}
        if import_from:
            paths = [import_from, environment.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self._patience = _START_SECONDS + task.nbytes / _SLOWEST_BYTES_PER_SECOND
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # -P keeps the working folder, which may be a downloaded model, out of the import path.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tensorlift._bench.trial"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            text=True,
        )
        orders = {"job": job, "contender": contender.name, "watch_gpu": watch_gpu}
        self._say(json.dumps(orders | {"task": dataclasses.asdict(task)}))
        self._ready = False

    def wait_until_ready(self) -> None:
        self._ready = bool(self._hear(_START_SECONDS))

    def run(self, load_seconds: float) -> dict[str, Any]:
        """Returns once the process is gone, so that its memory is free for the next."""
        self._say(str(load_seconds))
        answer = self._hear(self._patience) if self._ready else ""
        self._process.kill()
        self._process.wait()
        if not answer:
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            raise TrialError(lines[-1] if lines else f"ended with {self._process.returncode}")
        figures: dict[str, Any] = json.loads(answer)
        return figures

    def close(self) -> None:
        self._process.kill()
        with _ignoring_its_end(), self._process, self._log:
            pass

    def _say(self, line: str) -> None:
        assert self._process.stdin
        with _ignoring_its_end():
            print(line, file=self._process.stdin, flush=True)

    def _hear(self, seconds: float) -> str:
        assert self._process.stdout
        readable = wait_until_readable(self._process.stdout.fileno(), seconds)
        return str(self._process.stdout.readline()) if readable else ""


@contextlib.contextmanager
def _ignoring_its_end() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_broken_pipe(error):
            raise
