"""A repository on the Hugging Face Hub, at one commit."""

import errno
import os
import posixpath
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.remote.client import needs
from tensorlift._storage.remote.source import Address, RemoteSource
from tensorlift._storage.remote.trees import RemoteTree, WebTree
from tensorlift._storage.tree import Source
from tensorlift._text import printable, quoted, without_secrets
from tensorlift.errors import TransferError, _os_error

_Result = TypeVar("_Result")

_LOCATION = re.compile(
    r"hf://(?:(dataset|space|model)s/)?([\w.-]+/[\w.-]+)(?:@(refs/pr/[0-9]+|[^/]+))?(?:/(.*))?",
    re.IGNORECASE | re.DOTALL,
)
_COMMIT = re.compile("[0-9a-f]{40}")
_TIMEOUT_SECONDS = 20


class HubTree(RemoteTree):
    def __init__(self, location: str) -> None:
        found = _LOCATION.fullmatch(location)
        revision = unquote(found[3] or "main") if found else ""
        if (
            not found
            or ".." in f"{found[2]}/{revision}/{found[4]}".split("/")
            or revision[0] == "/"
        ):
            raise ValueError(
                f"{quoted(without_secrets(location))} is not hf://org/repo[@revision][/path]"
            )
        self._hub = needs("huggingface_hub", "hub")
        self._constants = needs("huggingface_hub.constants", "hub")
        self._type, self._repository, self.key = found[1] or "model", found[2], found[4] or ""
        self.key = self.key.strip("/")
        self._root = f"hf://{f'{self._type}s/' if found[1] else ''}{self._repository}"
        folder = f"{self._type}s--{self._repository.replace('/', '--')}"
        self._cache = Path(self._constants.HF_HUB_CACHE, folder)
        self._files: list[str] | None = None  # None where only the cache is used.
        self.commit = self._resolve(revision)

    def name(self, key: str) -> str:
        return f"{self._root}@{self.commit}/{key}"

    def names(self, folder: str) -> list[str] | None:
        if self._files is None:
            cached = self._cached(folder)
            if not cached.exists():
                raise self._not_cached(self.name(folder))
            return os.listdir(cached) or None if cached.is_dir() else None
        inside = (it for it in self._files if posixpath.dirname(it) == folder)
        return list(map(posixpath.basename, inside)) or None

    def folders(self, folder: str) -> list[str]:
        if self._files is None:
            return [it for it in self.names(folder) or () if (self._cached(folder) / it).is_dir()]
        start = f"{folder}/" if folder else ""
        below = (it.removeprefix(start) for it in self._files if it.startswith(start))
        return list({it.partition("/")[0] for it in below if "/" in it})

    def still_holds(self, key: str, source: Source) -> bool:
        return True  # A commit never changes.

    def open(self, key: str) -> Source:
        if self._cached(key).is_file():
            return LocalSource.from_path(str(self._cached(key)))
        if self._files is None:
            raise self._not_cached(self.name(key))
        return RemoteSource(self.name(key), self._address(key), partial(self._address, key))

    def _cached(self, key: str) -> Path:
        return self._cache / "snapshots" / self.commit / key

    def _resolve(self, revision: str) -> str:
        offline = getattr(self._hub, "is_offline_mode", lambda: self._constants.HF_HUB_OFFLINE)
        name, reference = f"{self._root}@{revision}", self._cache / "refs" / revision
        known = reference.read_text().strip() if reference.is_file() else revision
        if not offline():
            options = {"repo_type": self._type, "revision": revision, "timeout": _TIMEOUT_SECONDS}
            try:
                info = _asking(
                    name, lambda: self._hub.HfApi().repo_info(self._repository, **options)
                )
            except TransferError as error:
                # As the Hub's own client does, where it cannot be reached.
                if isinstance(error, OSError) or not (self._cache / "snapshots" / known).is_dir():
                    raise
            else:
                self._files, known = [it.rfilename for it in info.siblings], str(info.sha)
        if not _COMMIT.fullmatch(known):
            raise self._not_cached(name)
        return known

    def _address(self, key: str) -> Address:
        url = self._hub.hf_hub_url(
            self._repository, key, repo_type=self._type, revision=self.commit
        )
        # Without this Accept, the Hub describes the file and does not say where it is.
        ask = partial(self._hub.get_hf_file_metadata, url, headers={"Accept": "*/*"})
        location = _asking(self.name(key), ask).location
        token = needs("huggingface_hub.utils", "hub").build_hf_headers().get("authorization")
        on_the_hub = urlsplit(location)[:2] == urlsplit(url)[:2]
        web = WebTree(location, {"Authorization": token} if token and on_the_hub else None)
        return web.address(web.key)

    def _not_cached(self, name: str) -> Exception:
        return _os_error(errno.ENOENT, "Not in the local cache, and the Hub is offline", name)


def _asking(name: str, request: Callable[[], _Result]) -> _Result:
    """The client's error is not chained, since its text can hold a signed URL."""
    try:
        return request()
    except Exception as error:
        kind, status = (
            type(error).__name__,
            getattr(getattr(error, "response", 0), "status_code", 0),
        )
    if kind == "GatedRepoError" or status == 403:
        raise _os_error(errno.EACCES, "Access denied. Log in with a token that may read it", name)
    if status in (401, 404):
        cause = f"Not on the Hub, or private and not open to your token ({kind})"
        raise _os_error(errno.ENOENT, cause, name)
    cause = f"it answers {status}" if status else kind
    raise TransferError(f"{printable(name)}: cannot ask the Hub: {cause}.")
