"""Making requests through obstore, and wording its errors without the secrets in their text."""

import errno
import importlib
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from tensorlift._text import printable
from tensorlift.errors import TransferError, _os_error

_Result = TypeVar("_Result")

PATIENCE_SECONDS = 60  # How long a request is tried again while no byte arrives.

_ADVICE = {
    "Range request not supported": "the server ignores `Range`, which loading needs. Download the "
    "file first, or use a server that supports it",
    "incorrectly configured region": "the bucket is in another region. Set AWS_REGION",
    "BadScheme": "the endpoint is plain HTTP. Allow that with the store's allow_http",
    "/latest/api/token": "no credentials were found. Set them in the environment, or pass store=. "
    "A public bucket needs AWS_SKIP_SIGNATURE=true",
    "TimedOut": "the server stopped answering",
    "timed out": "the server stopped answering",
    "InvalidCertificate": "the server's certificate is not trusted",
    "kind: Connect": "the server cannot be reached, or hangs up",
    "body error": "the connection broke in the middle of an answer",
}

_user: int | None = None


class ChangedError(TransferError):
    """The object is no longer the version that was opened."""


class EmptyRangeError(TransferError):
    """The object ends before the range starts."""


def needs(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        advice = f"This location needs it: pip install 'tensorlift[{extra}]'"
        raise ModuleNotFoundError(f"{error}. {advice}", name=error.name) from None


def obstore() -> Any:
    global _user
    module = needs("obstore", "remote")
    _user = _user or os.getpid()
    if _user != os.getpid():
        raise TransferError(
            "A forked process cannot make remote requests after its parent has: they would hang. "
            "Start it with 'spawn'."
        )
    return module


def attempt(name: str, doing: str, request: Callable[[], _Result]) -> _Result:
    """Runs a request. obstore's error is not chained, since its text holds the whole URL."""
    theirs = obstore().exceptions.BaseError
    try:
        return request()
    except (theirs, FileNotFoundError, ValueError) as error:
        if isinstance(error, TransferError):
            raise
        failure = _worded(name, doing, type(error).__name__, str(error))
    raise failure


def changed(name: str) -> ChangedError:
    return ChangedError(
        f"{printable(name)}: it changed after it was opened, so what was read cannot be trusted. "
        "Open it again."
    )


def _worded(name: str, doing: str, kind: str, text: str) -> Exception:
    # Only these parts are taken: the body of an answer can repeat a signature.
    status = re.search(r"status code: ([0-9]{3}[A-Za-z ]*)", text)
    code = re.search(r"<Code>([A-Za-z]{1,60})</Code>", text)
    answer = status and f"the server answers {status[1].strip()}" + (
        f" ({code[1]})" if code else ""
    )
    if kind == "PreconditionError":
        return changed(name)
    if kind == "FileNotFoundError" or (status and status[1].startswith("404")):
        return _os_error(errno.ENOENT, f"No such object: {answer or 'it is not there'}", name)
    denied = status and status[1].startswith(("401", "403"))  # A listing's has no kind of its own.
    if denied or kind in ("PermissionDeniedError", "UnauthenticatedError"):
        return _os_error(errno.EACCES, f"Access denied: {answer}. Check the credentials", name)
    if re.search(r"\(code: (AccessDenied|403)\)", text):  # For one key of a bulk request.
        return _os_error(errno.EACCES, "Access denied. Check the credentials", name)
    cause = next((advice for words, advice in _ADVICE.items() if words in text), None)
    summary = re.sub(r"\S+://\S+|\?\S+", "...", text.partition("\n")[0])[:200]
    error = EmptyRangeError if status and status[1].startswith("416") else TransferError
    return error(f"{printable(name)}: cannot {doing}: {printable(answer or cause or summary)}.")
