"""Arguments that several verbs share."""

from typing import Annotated

import typer

Locations = Annotated[
    list[str],
    typer.Argument(
        metavar="LOCATION...",
        help="A file, index, folder or URL, or the files of one checkpoint.",
    ),
]
Variant = Annotated[
    str | None, typer.Option(help="Picks one of a folder's checkpoints, such as fp16.")
]
Stem = Annotated[
    str | None, typer.Option(help="Picks one by what its file names start with, such as model.")
]
MovedBase = Annotated[
    str | None, typer.Option("--base", help="Where a delta's base is, if it has moved.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
