"""`tensorlift run`, which starts a program with `enable()` already called."""

import errno
import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from tensorlift._os.process import become, python_command
from tensorlift._storage.downloads.warmed import start_of_names
from tensorlift._storage.resolve import is_url

# Everything after the program is its own.
CONTEXT = {"allow_interspersed_args": False}

_PYTHONS = ("python", "python3", "python.exe")


def run(
    program: Annotated[
        str, typer.Argument(help="A Python script, or a Python command such as torchrun.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own.")] = None,
    module: Annotated[bool, typer.Option("-m", help="The program is a module's name.")] = False,
    warm: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LOCATION", help="Read or download a checkpoint meanwhile; repeatable."
        ),
    ] = None,
    checkpoints: Annotated[
        bool,
        typer.Option("--checkpoints", help="Give trainers atomic checkpoints, in the background."),
    ] = False,
) -> None:
    """Run a program and its Python workers with tensorlift.enable()."""
    start = ["-m", program] if module else [] if program in _PYTHONS else ["--", _script(program)]
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if checkpoints:
        environment["TENSORLIFT_CHECKPOINTS"] = "1"
    if local := [it for it in warm or () if not is_url(it)]:
        for path in local:
            os.stat(os.path.expanduser(path))  # A mistyped path shows now.
        environment["TENSORLIFT_WARM"] = json.dumps(local)
    if urls := list(filter(is_url, warm or ())):
        environment["TENSORLIFT_WARM_URLS"] = json.dumps(urls)
        environment["TENSORLIFT_WARMED"] = json.dumps(list(map(start_of_names, urls)))
    become([sys.executable, *start, *(arguments or ())], environment)


def _script(program: str) -> str:
    if os.path.isfile(program) or os.path.isfile(os.path.join(program, "__main__.py")):
        return program
    if command := python_command(program):
        return command
    raise FileNotFoundError(errno.ENOENT, "No such Python script or command", program)
