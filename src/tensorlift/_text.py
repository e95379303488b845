"""Putting names from files and paths into messages, where they must stay plain text."""

import re
from collections.abc import Collection
from decimal import Decimal
from itertools import islice

# With one slash, since `Path` leaves only one of the two, and on Windows turns that round.
URL_START = re.compile(r"\s*(s3a?|gs|az|azure|abfss?|adl|https?|hf):[/\\]", re.IGNORECASE)

_LONGEST_QUOTE = 200
_LONGEST_LIST = 12


def printable(text: str) -> str:
    """The text with control characters and undecodable bytes escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(name: str) -> str:
    return repr(name[:_LONGEST_QUOTE]) + ("..." if len(name) > _LONGEST_QUOTE else "")


def listed(names: Collection[str]) -> str:
    text = ", ".join(map(quoted, islice(names, _LONGEST_LIST)))
    rest = len(names) - _LONGEST_LIST
    return f"{text} and {rest:,} more" if rest > 0 else text


def byte_count(text: str) -> int:
    """Of a size such as 500MB or 2GiB. 0 for any other text."""
    found = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not found:
        return 0
    return int(Decimal(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def without_secrets(text: str) -> str:
    """A URL without its password and query. Any other text stays as it is."""
    if not URL_START.match(text):
        return text
    scheme, _, rest = text.partition(":")
    return f"{scheme}:" + re.sub(r"[^/]*:.*@|\?.*", "", rest, flags=re.DOTALL)


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.995:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.2f} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.2f} TB"
