"""A repository on the Hugging Face Hub, at one commit."""

import errno
import logging
import os
import posixpath
import re
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from tensorlift._format.choice import CONFIG
from tensorlift._format.names import SUFFIX
from tensorlift._os.paths import is_ordinary
from tensorlift._storage.remote.client import needs
from tensorlift._storage.remote.hub_cache import CachedSource, HubDownloads, HubKeeper
from tensorlift._storage.remote.hub_requests import RefusedError, describe, download, locate
from tensorlift._storage.remote.source import Address, RemoteSource
from tensorlift._storage.remote.trees import RemoteTree, WebTree
from tensorlift._storage.tree import Source
from tensorlift._text import printable, quoted, without_secrets
from tensorlift.errors import _os_error

_LOCATION = re.compile(
    r"hf://(?:(dataset|space|model)s/)?([\w.-]+/[\w.-]+)(?:@(refs/pr/[0-9]+|[^/]+))?(?:/(.*))?",
    re.IGNORECASE | re.DOTALL,
)
# Parts of the Hub whose names stand where an owner's would.
_SECTIONS = {
    "buckets": "the Hub's buckets cannot be read. Download the files, and pass their folder",
    **{it: f"the Hub's {it} hold no checkpoint" for it in ("collections", "papers")},
    **{it: f"write hf://{it}/org/repo" for it in ("models", "datasets", "spaces")},
}


class AtCommit(str):
    """A location whose revision has been resolved. The cache still learns of its branch."""

    commit: str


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
        if not found[1] and (section := found[2].partition("/")[0].lower()) in _SECTIONS:
            raise ValueError(f"{quoted(without_secrets(location))}: {_SECTIONS[section]}.")
        self._hub = needs("huggingface_hub", "hub")
        self._constants = needs("huggingface_hub.constants", "hub")
        self._type, self._repository = (found[1] or "model").lower(), found[2]
        self.key = (found[4] or "").strip("/")
        self._root = f"hf://{f'{self._type}s/' if found[1] else ''}{self._repository}"
        self._rules = needs("huggingface_hub.file_download", "hub")
        folder = self._rules.repo_folder_name(repo_id=self._repository, repo_type=self._type)
        self._cache = Path(self._constants.HF_HUB_CACHE, folder)
        self._files: list[str] | None = None  # None where only the cache is used.
        self._refusal: RefusedError | None = None  # Why, unless that is by choice.
        self._revision = revision
        self.commit = self._resolve(location.commit if isinstance(location, AtCommit) else revision)
        self._download = partial(download, self._type, self._repository, self.commit)
        self._downloads = HubDownloads(self._constants.HF_HUB_CACHE, self._download, self._finish)
        self._indexes: list[str] = []  # That were opened.

    def name(self, key: str) -> str:
        return f"{self._root}@{self.commit}/{key}"

    def names(self, folder: str) -> list[str] | None:
        if self._files is None:
            cached = self._cached(folder)
            if not cached.exists():
                raise self._not_cached(self.name(folder))
            return os.listdir(cached) if cached.is_dir() else []
        inside = (it for it in self._files if posixpath.dirname(it) == folder)
        return list(map(posixpath.basename, inside)) if self._files else None

    def folders(self, folder: str) -> list[str]:
        if self._files is None:
            return [it for it in self.names(folder) or () if (self._cached(folder) / it).is_dir()]
        start = f"{folder}/" if folder else ""
        below = (it.removeprefix(start) for it in self._files if it.startswith(start))
        return list({it.partition("/")[0] for it in below if "/" in it})

    def still_holds(self, key: str, source: Source) -> bool:
        return True  # A commit never changes.

    def open(self, key: str) -> Source:
        if is_ordinary(key) and self._cached(key).is_file():
            cached = CachedSource.from_path(str(self._cached(key)))
            cached.open_origin = None if self._files is None else partial(self._open_remote, key)
            return cached
        if self._files is None and not self._is_only_busy():
            raise self._not_cached(self.name(key))
        return self._open_remote(key)

    def _open_remote(self, key: str) -> RemoteSource:
        renew = partial(self._address, key)
        source = RemoteSource(self.name(key), self._address(key), renew, place="")
        source.keeper = HubKeeper(self._downloads, source, key)
        if ".safetensors.index." in key:
            self._indexes.append(key)
        return source

    def _finish(self, shards: list[str]) -> None:
        """Adds what an offline load needs beside its shards, and then points the branch at them."""
        configs = {self.beside(it, CONFIG) for it in shards}.intersection(self._files or ())
        for key in {*self._indexes, *configs}:
            self._download(key)
        # The library does this itself only when it is given the branch, which may have moved.
        note = self._rules._cache_commit_hash_for_specific_revision
        note(str(self._cache), self._revision, self.commit)

    def _cached(self, key: str) -> Path:
        return self._cache / "snapshots" / self.commit / key

    def _resolve(self, revision: str) -> str:
        offline = getattr(self._hub, "is_offline_mode", lambda: self._constants.HF_HUB_OFFLINE)
        name, reference = f"{self._root}@{revision}", self._cache / "refs" / revision
        known = reference.read_text().strip() if reference.is_file() else revision
        snapshot = self._cache / "snapshots" / known
        if not offline():
            try:
                return self._ask_for_commit(revision, snapshot)
            except RefusedError as error:
                # As the Hub's own client does: the cache needs neither the Hub nor a token.
                if error.kind == "RevisionNotFoundError" or not snapshot.is_dir():
                    raise error.public(name) from None
                self._refusal = error
                if known != revision:
                    logging.getLogger("tensorlift").warning(
                        "%s: cannot ask the Hub: %s. Using the cached commit %s, which may not be "
                        "the latest.",
                        *map(printable, (name, error.cause, known)),
                    )
        if not self._rules.REGEX_COMMIT_HASH.fullmatch(known):
            raise self._not_cached(name)
        return known

    def _ask_for_commit(self, revision: str, snapshot: Path) -> str:
        cached = snapshot / self.key
        has_weights = cached.is_file() or any(cached.rglob(f"*{SUFFIX}"))
        info = describe(self._type, self._repository, revision, patient=not has_weights)
        if not self._rules.REGEX_COMMIT_HASH.fullmatch(commit := str(info.get("sha"))):
            raise RefusedError("its answer names no commit")
        # Some mirrors list no files. The usual names are then tried.
        files = [it["rfilename"] for it in info.get("siblings") or ()]
        weights = next((it for it in files if it.endswith(SUFFIX)), None)
        if has_weights and weights and commit != snapshot.name and info.get("gated"):
            # Anyone may list a gated repository, so only a file shows whether it can be read.
            try:
                locate(self._url(weights, commit), patient=False)
            except RefusedError as error:
                if error.denied:  # A hiccup is no reason to take a commit that is known to be old.
                    raise
        self._files = files
        return commit

    def _url(self, key: str, commit: str) -> str:
        url = self._hub.hf_hub_url(self._repository, key, repo_type=self._type, revision=commit)
        return str(url)

    def _address(self, key: str) -> Address:
        try:
            web = WebTree(*locate(self._url(key, self.commit), patient=True))
        except RefusedError as error:
            raise error.public(self.name(key)) from None
        return web.address(web.key)

    def _is_only_busy(self) -> bool:
        return bool(self._refusal and self._refusal.status and not self._refusal.denied)

    def _not_cached(self, name: str) -> Exception:
        if self._refusal and self._refusal.status:
            return self._refusal.public(name)
        return _os_error(errno.ENOENT, "Not in the local cache, and the Hub is offline", name)
