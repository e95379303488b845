"""`tensorlift run` puts this folder on PYTHONPATH, so that each Python it leads to imports this."""

import atexit
import importlib.machinery
import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import Future


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    # The file that this one hides runs first, since it may be what makes packages importable.
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    try:
        if hidden and hidden.loader:
            sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
            hidden.loader.exec_module(module)
    finally:
        # A program may start the Python of another environment.
        if importlib.util.find_spec("tensorlift"):
            _start_tensorlift()


def _start_tensorlift() -> None:
    # Both lists are taken out, so that only the first process warms.
    if urls := os.environ.pop("TENSORLIFT_WARM_URLS", None):
        _start_downloader(urls)
    tensorlift = importlib.import_module("tensorlift")
    warmed = importlib.import_module("tensorlift._storage.downloads.warmed")
    for path in json.loads(os.environ.pop("TENSORLIFT_WARM", "[]")):
        tensorlift.warm(path).add_done_callback(_tell_of_failure)
    # This one stays, so that the loads of every worker join the downloads.
    for url in json.loads(os.environ.get("TENSORLIFT_WARMED", "[]")):
        warmed.note_warming(url, tensorlift.IO())
    tensorlift.enable(checkpoints=os.environ.get("TENSORLIFT_CHECKPOINTS") == "1")


def _start_downloader(urls: str) -> None:
    """They go through a pipe, since anyone may read a command line."""
    script = os.path.join(os.path.dirname(os.path.abspath(__file__)), "tensorlift_downloader.py")
    environment = {name: it for name, it in os.environ.items() if name != "TENSORLIFT_WARM"}
    downloader = subprocess.Popen(
        [sys.executable, "-P", script], stdin=subprocess.PIPE, env=environment, text=True
    )
    print(urls, file=downloader.stdin, flush=True)
    atexit.register(downloader.poll)  # This keeps the pipe open until the exit.


def _tell_of_failure(warming: Future[None]) -> None:
    if error := warming.exception():
        print(f"tensorlift: --warm did nothing: {error}", file=sys.stderr)


_start()
