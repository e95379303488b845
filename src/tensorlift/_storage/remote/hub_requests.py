"""Asking the Hugging Face Hub through its own client, and wording its refusals.

The client decides what is tried again, and which servers get the token. A caller that can turn to
the cache is not `patient`.
"""

import errno
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, urlsplit

from tensorlift._storage.remote.client import needs
from tensorlift._text import printable
from tensorlift.errors import TransferError, _os_error

_TIMEOUT_SECONDS = 20
# Enough for a hiccup. A 429 is left out, since the client would wait for as long as it names.
_IMPATIENT = {"max_retries": 2, "base_wait_time": 0.25, "retry_on_status_codes": (500, 502, 503)}


class RefusedError(Exception):
    """A request has failed for good. It holds nothing of the client's text, with its signed URL."""

    def __init__(self, kind: str, status: int = 0) -> None:
        self.kind, self.status = kind, status
        self.of_the_system: OSError | None = None
        self.denied = status in (401, 403, 404)
        self.cause = f"it answers {status}" if status else kind
        if status == 429:
            self.cause += " (too many requests)"

    def public(self, name: str) -> Exception:
        if self.kind == "GatedRepoError" or self.status == 403:
            cause = "Access denied. Log in with a token that may read it"
            return _os_error(errno.EACCES, cause, name)
        if self.denied:
            cause = f"Not on the Hub, or private and not open to your token ({self.kind})"
            return _os_error(errno.ENOENT, cause, name)
        return TransferError(f"{printable(name)}: cannot ask the Hub: {self.cause}.")


def describe(kind: str, repository: str, revision: str, *, patient: bool) -> dict[str, Any]:
    """What `repo_info` gives. That call tries only once, and loses the token at a redirect."""
    endpoint, utils = _part("constants").ENDPOINT, _part("utils")
    url = f"{endpoint}/api/{kind}s/{repository}/revision/{quote(revision, safe='')}"
    options = {"headers": utils.build_hf_headers(), "timeout": _TIMEOUT_SECONDS}
    options |= {} if patient else _IMPATIENT
    with _refusing():
        answer = utils.http_backoff("GET", url, **options)
        if answer.history and answer.status_code >= 400 and _gets_the_token(url, str(answer.url)):
            answer = utils.http_backoff("GET", str(answer.url), **options)
        utils.hf_raise_for_status(answer)
        return dict(answer.json())


def locate(url: str, *, patient: bool) -> tuple[str, dict[str, str]]:
    """Where the bytes of a file on the Hub come from, and the headers to ask for them with."""
    ask = _part("file_download").get_hf_file_metadata
    # Without this Accept, the Hub describes the file and does not say where it is.
    options: dict[str, Any] = {"headers": {"Accept": "*/*"}}
    if "retry_on_errors" in inspect.signature(ask).parameters:  # Older versions always retry.
        options["retry_on_errors"] = patient
    with _refusing():
        location = ask(url, **options).location
    token = _part("utils").build_hf_headers().get("authorization")
    return location, {"Authorization": token} if token and _gets_the_token(url, location) else {}


def download(kind: str, repository: str, commit: str, key: str, again: bool = False) -> str:
    """Puts a file into the cache, and gives its path. A fault of the disk is an OSError."""
    fetch = _part("file_download").hf_hub_download
    try:
        with _refusing():
            return str(
                fetch(repository, key, repo_type=kind, revision=commit, force_download=again)
            )
    except RefusedError as error:
        raise error.of_the_system or error from None


def import_client() -> None:
    _part("file_download")


def _gets_the_token(url: str, target: str) -> bool:
    """The client has no public name for its rule. Older versions trust only the server asked."""
    rule = getattr(_part("utils._http"), "_is_same_or_hub_host", None)
    return bool(rule(url, target)) if rule else urlsplit(url)[:2] == urlsplit(target)[:2]


def _part(name: str) -> Any:
    return needs(f"huggingface_hub.{name}", "hub")


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        refusal = RefusedError(type(error).__name__, status)
        if isinstance(error, OSError) and isinstance(error.errno, int):
            refusal.of_the_system = OSError(error.errno, os.strerror(error.errno))
        raise refusal from None
