"""The command line. Each verb imports its work late, so that --help is quick."""

import io
import signal
import sys
import warnings
from typing import Annotated

import typer

from tensorlift._cli import bench, convert, diff, doctor, inspect, run, verify
from tensorlift._cli.output import FAILURE, cause_of, say, stop, warn, with_flags
from tensorlift._version import package_version
from tensorlift.errors import SafetensorError

# Help through rich would take a third longer to appear.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for verb in (
    inspect.inspect,
    verify.verify,
    diff.diff,
    convert.convert,
    doctor.doctor,
    bench.bench,
):
    app.command()(verb)
app.command(context_settings=run.CONTEXT)(run.run)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"tensorlift {package_version()}")
        raise typer.Exit


@app.callback()
def _tensorlift(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Load safetensors checkpoints onto a GPU as fast as the hardware allows."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # As an exception, so that unfinished files and uploads are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(with_flags(str(message)))
            # On Windows, a pattern for tensors' names would else be matched against files.
            app(prog_name="tensorlift", windows_expand_args=False)
    except (SafetensorError, OSError, ValueError, TypeError, ImportError, MemoryError) as error:
        stop(cause_of(error), FAILURE)
