"""Asking the Hugging Face Hub: waiting while it is busy, and wording its refusals."""

import errno
import itertools
import logging
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from tensorlift._text import printable
from tensorlift.errors import TransferError, _os_error

_Result = TypeVar("_Result")

_PASSING = (408, 429, 500, 502, 503, 504)
_MOST_RETRIES = 6
_FIRST_PAUSE_SECONDS = 0.25
_PATIENT_SECONDS = 330  # The Hub counts requests in windows of five minutes.
_IMPATIENT_SECONDS = 2
_SILENT_SECONDS = 5


class RefusedError(Exception):
    """A request has failed for good. It holds nothing of the client's text, with its signed URL."""

    def __init__(self, kind: str, status: int = 0, wait_seconds: int = 0) -> None:
        self.kind, self.status, self.wait_seconds = kind, status, wait_seconds
        self.passing = status in _PASSING

    def public(self, name: str) -> Exception:
        if self.kind == "GatedRepoError" or self.status == 403:
            cause = "Access denied. Log in with a token that may read it"
            return _os_error(errno.EACCES, cause, name)
        if self.status in (401, 404):
            cause = f"Not on the Hub, or private and not open to your token ({self.kind})"
            return _os_error(errno.ENOENT, cause, name)
        cause = f"it answers {self.status}" if self.status else self.kind
        if self.status == 429:
            cause += " (too many requests)"
        if self.wait_seconds:
            cause += f". Try again in {self.wait_seconds:,} s"
        return TransferError(f"{printable(name)}: cannot ask the Hub: {cause}.")


def ask(request: Callable[[], _Result], *, patient: bool) -> _Result:
    """A caller that can turn to the cache is not patient."""
    left: float = _PATIENT_SECONDS if patient else _IMPATIENT_SECONDS
    for retries in itertools.count():
        try:
            return request()
        except Exception as error:
            response = getattr(error, "response", None)
            status = getattr(response, "status_code", 0)
            asked = _seconds_asked(getattr(response, "headers", {})) if status in _PASSING else 0
            refusal = RefusedError(type(error).__name__, status, asked)
        pause = max(asked, _FIRST_PAUSE_SECONDS * 2**retries)
        if not refusal.passing or retries == _MOST_RETRIES or (left := left - pause) < 0:
            break
        if pause > _SILENT_SECONDS:
            logging.getLogger("tensorlift").warning(
                "The Hub answers %d. Waiting %d s.", status, pause
            )
        time.sleep(pause)
    raise refusal


def _seconds_asked(headers: Mapping[str, str]) -> int:
    """`RateLimit` gives the requests left as r, and the seconds until there are more as t."""
    found = re.fullmatch("([0-9]{1,9})", headers.get("retry-after", "")) or re.search(
        r"\br=0\s*;\s*t=([0-9]{1,9})", headers.get("ratelimit", "")
    )
    return int(found[1]) if found else 0
