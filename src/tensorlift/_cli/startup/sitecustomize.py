"""`tensorlift run` puts this folder on PYTHONPATH, so that each Python it leads to imports this."""

import importlib.machinery
import importlib.util
import json
import os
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
    tensorlift = importlib.import_module("tensorlift")
    # Taken out, so that only the first process warms.
    for path in json.loads(os.environ.pop("TENSORLIFT_WARM", "[]")):
        tensorlift.warm(path).add_done_callback(_tell_of_failure)
    tensorlift.enable()


def _tell_of_failure(warming: Future[None]) -> None:
    if error := warming.exception():
        print(f"tensorlift: --warm did nothing: {error}", file=sys.stderr)


_start()
