"""Recognising a login page or an error that a web server sends in place of a file."""

import http.client
import urllib.request
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from tensorlift._format.lookalikes import SNIFF_BYTES, recognise
from tensorlift._text import printable
from tensorlift.errors import FormatError

_TIMEOUT_SECONDS = 10
_SHORTEST_SECRET = 8


def refuse_if_a_page(name: str, url: str, headers: Mapping[str, str]) -> None:
    """Such an answer ignores `Range` and often has no length, so obstore will not show it."""
    request = urllib.request.Request(url)
    for header, value in headers.items():
        request.add_unredirected_header(header, value)
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as answer:
            start = answer.read(4 * SNIFF_BYTES)
    except (OSError, ValueError, http.client.HTTPException):
        return
    # An answer can repeat the request.
    query = [it.rpartition("=")[2] for it in urlsplit(url).query.split("&")]
    for secret in (*query, *map(unquote, query), *(it.split()[-1] for it in headers.values())):
        if len(secret) >= _SHORTEST_SECRET:
            start = start.replace(secret.encode(), b"...")
    is_the_index = name.endswith(".json") and b"{" in start[:8]
    if not is_the_index and (cause := recognise(start[:SNIFF_BYTES])):
        raise FormatError(f"{printable(name)}: {cause}") from None
