"""Buckets and web servers as trees of names."""

import base64
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote, urlsplit

from tensorlift._format.names import SUFFIX
from tensorlift._storage.remote.client import PATIENCE_SECONDS, attempt, obstore
from tensorlift._storage.remote.source import Address, RemoteSource
from tensorlift._storage.remote.threads import side_by_side
from tensorlift._storage.remote.web_pages import refuse_if_a_page
from tensorlift._storage.tree import Source, Tree
from tensorlift._text import printable, without_secrets
from tensorlift.errors import TransferError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_VARIABLES = {"s3": "AWS", "s3a": "AWS", "gs": "GOOGLE"} | dict.fromkeys(
    ("az", "azure", "abfs", "abfss", "adl"), "AZURE"
)
# `timeout` covers a whole request. `read_timeout` covers a silence, and to it an upload is one.
_TIMEOUTS = {"timeout": "3600s", "read_timeout": "20s", "connect_timeout": "5s"}
_UPLOAD_TIMEOUTS = {"timeout": "900s", "read_timeout": "900s"}
_CLIENT_KEYS = (
    *_TIMEOUTS,
    *("allow_http", "allow_invalid_certificates", "http1_only", "http2_only", "user_agent"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes"),
)
_NAMES_A_PLACE = re.compile(
    "(endpoint|_url|_url_s3|bucket|(account|container)_name)$", re.IGNORECASE
)
_SIGNING = re.compile(
    "(x-(amz|goog)-[a-z-]+|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid)=",
    re.IGNORECASE,
)
_AZURE_SIGNING = re.compile("(sig|s[eiprstv]|spr|sip|srt|sk[a-z]+)=")
_RETRIES = {
    "retry_timeout": timedelta(seconds=PATIENCE_SECONDS),
    "max_retries": 10,
    "backoff": {
        "init_backoff": timedelta(seconds=0.4),
        "max_backoff": timedelta(seconds=8),
        "base": 2,
    },
}


class RemoteTree(Tree):
    """Remote places have no folders of their own, so a name's suffix tells a file."""

    def is_file(self, key: str) -> bool:
        return key.endswith((SUFFIX, ".json"))

    def names(self, folder: str) -> list[str] | None:
        return None

    def exists(self, key: str, size: int | None = None) -> bool:
        try:
            with closing(self.open(key)) as source:
                return size in (None, source.size)
        except FileNotFoundError:
            return False

    def still_holds(self, key: str, source: Source) -> bool:
        try:
            return cast(RemoteSource, self.open(key)).version == cast(RemoteSource, source).version
        except FileNotFoundError:
            return False

    def each(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        return side_by_side(function, items)

    def inside(self, folder: str, name: str) -> str:
        return posixpath.join(folder, posixpath.normpath(name))


class StoreTree(RemoteTree):
    def __init__(self, store: Any, prefix: str, hasty: Any = None) -> None:
        """`hasty` is the same store, set to try each request only once."""
        self.store, self._prefix, self._hasty = store, prefix, hasty or store

    def name(self, key: str) -> str:
        return self._prefix + key

    def open(self, key: str) -> RemoteSource:
        return RemoteSource(self.name(key), Address(self.store, key), place=_place_of(self.store))

    def names(self, folder: str) -> list[str] | None:
        found = self._list_if_allowed(folder)
        return [posixpath.basename(it["path"]) for it in found["objects"]] if found else None

    def folders(self, folder: str) -> list[str]:
        found = self._list_if_allowed(folder)
        return [posixpath.basename(it) for it in found["common_prefixes"]] if found else []

    def put(self, key: str, content: bytes | Path) -> None:
        attempt(self.name(key), "save it", lambda: obstore().put(self.store, key, content))

    def reserve(self, key: str) -> bool:
        """Makes an empty object to write over. False if the key is taken, or if that cannot be."""
        create = partial(obstore().put, self._hasty, key, b"", mode="create")
        try:
            if isinstance(self.store, obstore().store.GCSStore):
                # Writing over an object takes the right to delete there, so try it on no object.
                self.delete([f"{key}.{os.urandom(8).hex()}"])
            # A server that lacks conditional writes answers 501, which obstore would retry.
            attempt(self.name(key), "save it", create)
        except (TransferError, NotImplementedError):
            return False
        return True

    def delete(self, keys: Sequence[str]) -> None:
        """Tries every key, in no order, and then raises the first failure. A key may be absent."""
        store = self.store
        if keys and _deletes_in_bulk(store):
            with suppress(TransferError):
                return self._delete(store, keys)
            # Some servers lack the bulk call, and obstore words only its first refusal.
            store = _with_single_deletes(store)

        def failure_of(key: str) -> TransferError | None:
            try:
                with suppress(FileNotFoundError):
                    self._delete(store, [key])
            except TransferError as error:
                return error
            return None

        for failure in filter(None, self.each(failure_of, keys)):
            raise failure

    def drop_folder(self, folder: str) -> None:
        """Where a store has real folders, one stays when its last object goes. Never raises."""
        with suppress(OSError, TransferError):
            if isinstance(self.store, obstore().store.LocalStore):
                return Path(self.store.prefix or "/", folder).rmdir()
            found = self._list(folder)
            # Where folders are not real, an object may have the folder's name.
            if not (found["objects"] or found["common_prefixes"] or self.exists(folder)):
                self.delete([folder])

    def _delete(self, store: Any, keys: Sequence[str]) -> None:
        attempt(self.name(keys[0]), "remove it", lambda: obstore().delete(store, list(keys)))

    def _list(self, folder: str) -> Any:
        listing = obstore().list_with_delimiter
        return attempt(self.name(folder), "list it", lambda: listing(self.store, folder or None))

    def _list_if_allowed(self, folder: str) -> Any:
        if not isinstance(self.store, obstore().store.HTTPStore):
            with suppress(PermissionError):  # The right to read does not bring the right to list.
                return self._list(folder)
        return None


class WebTree(RemoteTree):
    """Its keys are the paths of URLs, as they are sent. The query goes with every request."""

    def __init__(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        parts = urlsplit(url)
        if not re.fullmatch(r"(\[.*\]|[^:]+)(:[0-9]*)?", parts.netloc.rpartition("@")[2]):
            raise ValueError(
                "the URL's host or port is malformed. In a password, write / ? and # as %2F, %3F "
                "and %23."
            )
        self._site = f"{parts.scheme.lower()}://{parts.netloc.rpartition('@')[2]}"
        self._query = f"?{parts.query}" if parts.query else ""
        self._headers = dict(headers or {})
        self.key = parts.path or "/"
        if parts.username is not None:
            secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(secret).decode()}"

    def name(self, key: str) -> str:
        return self._site + key

    def address(self, key: str) -> Address:
        options = _TIMEOUTS | {"allow_http": True, "default_headers": self._headers}
        make, url = obstore().store.HTTPStore, self.name(key) + self._query
        store = attempt(
            self.name(key),
            "open it",
            lambda: make(url, client_options=options, retry_config=_RETRIES),
        )
        return Address(store, "")

    def open(self, key: str) -> RemoteSource:
        try:
            return RemoteSource(self.name(key), self.address(key), place=_unsigned(self._query))
        except TransferError as error:
            if "ignores `Range`" in str(error):
                refuse_if_a_page(self.name(key), self.name(key) + self._query, self._headers)
            raise

    def inside(self, folder: str, name: str) -> str:
        return super().inside(folder, quote(name))


def tree_of(location: str, store: Any, saving: bool = False) -> tuple[RemoteTree, str]:
    """The store or the web server that holds a location, and its key there."""
    if store is not None:
        if not type(store).__module__.startswith("obstore") and not hasattr(store, "get_range"):
            raise TypeError(f"store= takes an obstore store, not {type(store).__name__}")
        if "://" in location:
            raise ValueError("with store=, the location is a key in that store and not a URL")
        return StoreTree(store, f"<{type(store).__name__}>/"), location.strip("/")
    scheme, _, rest = location.partition("://")
    scheme = scheme.lower()
    if scheme in ("http", "https"):
        return (web := WebTree(location)), web.key
    if scheme not in _VARIABLES:
        known = "s3://, gs://, az://, https://, http:// and hf://"
        raise ValueError(f"{printable(scheme)}:// is not a known scheme; those are {known}")
    bucket, _, key = rest.partition("/")
    if ":" in bucket or "?" in rest:
        raise ValueError(
            f"{scheme}:// takes no password and no query. Put credentials in the "
            "environment, or pass a key and store=."
        )
    root, options = f"{scheme}://{bucket}", _client_options(_VARIABLES[scheme], saving)
    make = obstore().store.from_url
    if _VARIABLES[scheme] == "AWS":  # A checkpoint has few files, and every server takes these.
        make = partial(make, disable_bulk_delete=True)

    def store_with(retries: Mapping[str, Any]) -> Any:
        return attempt(
            root, "open it", lambda: make(root, client_options=options, retry_config=retries)
        )

    hasty = store_with({"max_retries": 0}) if saving else None
    return StoreTree(store_with(_RETRIES), f"{root}/", hasty), key.strip("/")


def _place_of(store: Any) -> str | None:
    """Which bucket on which server. None for a store that is local, or of an unknown kind."""
    kinds = obstore().store
    if isinstance(store, kinds.HTTPStore):
        return without_secrets(store.url) + _unsigned(urlsplit(store.url).query)
    if not isinstance(store, kinds.S3Store | kinds.GCSStore | kinds.AzureStore):
        return None
    variables = tuple(f"{it}_" for it in _VARIABLES.values())
    settings = [
        *store.config.items(),
        *(it for it in os.environ.items() if it[0].startswith(variables)),
    ]
    return repr((store.prefix, sorted(it for it in settings if _NAMES_A_PLACE.search(it[0]))))


def _unsigned(query: str) -> str:
    """A signature changes from one link to the next. The rest may say which file is meant."""
    fields = query.removeprefix("?").split("&")
    is_azures = any(it.startswith("sig=") for it in fields)
    signing = (_SIGNING, _AZURE_SIGNING) if is_azures else (_SIGNING,)
    return "&".join(it for it in fields if not any(rule.match(it) for rule in signing))


def _deletes_in_bulk(store: Any) -> bool:
    is_s3 = isinstance(store, obstore().store.S3Store)
    return is_s3 and store.config.get("disable_bulk_delete") != "true"


def _with_single_deletes(store: Any) -> Any:
    """A copy of an S3 store, made as pickle would make it."""
    arguments, options = store.__getnewargs_ex__()
    options["config"] = {**options.get("config", {}), "disable_bulk_delete": True}
    return obstore().store.S3Store(*arguments, **options)


def _client_options(prefix: str, saving: bool) -> dict[str, Any]:
    """Any option that we pass hides all of those that obstore would take from the environment."""
    ours = {name: it for name, it in os.environ.items() if name.startswith(f"{prefix}_")}
    options: dict[str, Any] = {**_TIMEOUTS, **(_UPLOAD_TIMEOUTS if saving else {})}
    options["allow_http"] = "AZURE_STORAGE_USE_EMULATOR" in ours or any(
        value.startswith("http://") for name, value in ours.items() if "ENDPOINT" in name
    )
    given = {key: ours.get(f"{prefix}_{key.upper()}") for key in _CLIENT_KEYS}
    return options | {key: value for key, value in given.items() if value}
