"""The command line, one verb a file."""

import sys

import typer

from tensorlift._cli import run
from tensorlift._cli.bench import bench
from tensorlift._text import printable
from tensorlift.errors import SafetensorError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(bench)
app.command(context_settings=run.CONTEXT)(run.run)


@app.callback()
def _tensorlift() -> None:
    """Load safetensors checkpoints onto a GPU as fast as the hardware allows."""


def main() -> None:
    try:
        app(prog_name="tensorlift")
    except (SafetensorError, OSError, ValueError, ModuleNotFoundError) as error:
        sys.exit(f"tensorlift: {printable(str(error))}")
