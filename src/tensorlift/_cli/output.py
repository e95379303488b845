"""Printing. All text passes through here, so that nothing from a file can steer the terminal."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from tensorlift._os.process import is_broken_pipe
from tensorlift._text import printable
from tensorlift.errors import FormatError

FINDING = 1  # The exit status where the answer is no.
FAILURE = 2  # And where there is no answer.

_AS_BY_SIGPIPE = 141
_ASCII_LINES = str.maketrans("├└│─", "|`|-")
_WIDEST_COLUMN = 72  # A longer cell pushes its own row only.


def on_terminal() -> bool:
    return sys.stderr.isatty()


def say(text: str = "") -> None:
    _print(printable(text))


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        if not is_broken_pipe(error):
            raise
        # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_AS_BY_SIGPIPE)


def warn(text: str) -> None:
    print(f"tensorlift: {printable(text)}", file=sys.stderr)


def stop(text: str, status: int) -> NoReturn:
    warn(text)
    sys.exit(status)


def say_json(document: object) -> None:
    _print(json.dumps(document, indent=2, allow_nan=False))


def say_rows(rows: Sequence[Sequence[str]], alignment: str) -> None:
    """`alignment` has < or > for each column. rich's tables take minutes for 100,000 rows."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = zip(row, alignment, widths, strict=True)
        _print("  ".join(f"{cell:{side}{width}}" for cell, side, width in padded).rstrip())


def drawable(lines: str) -> str:
    """A tree's lines, in ASCII unless the output is Unicode, as a pipe on Windows is not."""
    encoding = sys.stdout.encoding or "utf-8"
    return lines if encoding.lower().startswith("utf") else lines.translate(_ASCII_LINES)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def cause_of(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename is not None:
        return f"{error.filename}: {with_flags(error.strerror)}"
    return with_flags(str(error)) or type(error).__name__


class Flags(NamedTuple):
    """A command's words for the library's keywords."""

    variant: str = "--variant"
    stem: str = "--stem"
    base: str = "--base"


def with_flags(text: str, flags: Flags = Flags()) -> str:  # noqa: B008
    def flag(found: re.Match[str]) -> str:
        return f"{getattr(flags, found[1])}{' ' * bool(found[2])}"

    return re.sub(r"""(?<![^ ])(variant|stem|base)=(?=[. ]|$|(['"]))""", flag, text)


@contextmanager
def advising(flags: Flags) -> Iterator[None]:
    """Refusals to open a checkpoint then name these flags."""
    try:
        yield
    except FileNotFoundError as error:
        error.strerror = error.strerror and with_flags(error.strerror, flags)
        raise
    except (FormatError, ValueError) as error:
        error.args = (with_flags(str(error), flags),)
        raise
