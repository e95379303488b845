"""One remote object, pinned to the version that was first seen."""

import copy
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from tensorlift._format.lookalikes import SNIFF_BYTES
from tensorlift._storage.remote.client import (
    PATIENCE_SECONDS,
    EmptyRangeError,
    attempt,
    changed,
    obstore,
)
from tensorlift._storage.remote.fingerprints import Fingerprints
from tensorlift._storage.remote.keeper import Keeper
from tensorlift._storage.tree import Source
from tensorlift._text import printable
from tensorlift.errors import TransferError

Fetch: TypeAlias = Callable[[int, int], Iterator[bytes]]

_MOST_START_BYTES = 16 << 20
_PIECE_BYTES = 512 << 10  # Stays in a core's cache on its way to the tensor.
# For asking again after a broken answer. Each byte that arrives starts the count anew.
_MOST_FRUITLESS_TRIES = 6
_FIRST_PAUSE_SECONDS = 0.05
_FIRST_YEAR = 2022


class Address(NamedTuple):
    store: Any
    key: str


class RemoteSource(Source):
    remote = True

    def __init__(
        self,
        name: str,
        address: Address,
        renew: Callable[[], Address] | None = None,
        *,
        place: str | None = None,
    ) -> None:
        """`name` holds no secret. `renew` gives a new address where a signed one has expired.

        `place` tells it from other files of the same name, such as on another server. Without
        that, no download folder keeps it.
        """
        self.name, self.file = name, self  # A remote job takes it in place of an open file.
        self._address, self._renew = address, renew
        self.may_change = renew is None  # Only the Hub renews, and its commits do not change.
        self._renewing = threading.Lock()
        self._version: dict[str, Any] = {}
        self._piece_bytes = _PIECE_BYTES
        self.size, self.start = 0, b""  # What has been read of its start, which is the header.
        self.keeper = Keeper()
        self.identity: str | None = None  # Equal only for the same bytes.
        self._fingerprints: Fingerprints | None = None
        try:
            answer = self._get({"range": (0, SNIFF_BYTES)})
        except EmptyRangeError:
            return
        self._version, self.size = answer.meta, answer.meta["size"]
        # obstore gives the epoch where the server gives no time.
        if self.may_change and not (
            answer.meta["e_tag"] or answer.meta["last_modified"].timestamp()
        ):
            self._fingerprints = Fingerprints(name, self.size)
        elif place is not None and not (self.may_change and _has_a_fixed_time(answer.meta)):
            self.identity = repr((place, name, self.version))
        self.remote_version = self.version if self.may_change else ""
        self.start = b"".join(self._resuming(answer, 0, min(self.size, SNIFF_BYTES)))
        if self._fingerprints:
            self._fingerprints.remember(0, self.start)

    @property
    def version(self) -> str:
        return _version_of(self._version) if self._version else ""

    def reopened(self) -> "RemoteSource":
        """The same version for another load, with no request and no keeper."""
        other = copy.copy(self)
        other.file, other.keeper = other, Keeper()
        return other

    def cached_share(self) -> float:
        return 1  # No local disk or page cache is involved.

    def can_bypass_cache(self) -> bool:
        return False

    def close(self) -> None:
        self.keeper.close()

    def expect(self, nbytes: int) -> None:
        self.keeper.expect(nbytes)

    def suspect_damage(self) -> None:
        self.keeper.suspect_damage()

    def check_unchanged(self) -> None:
        """Every answer of the server has been checked already."""
        self.keeper.check_unchanged()

    def read(self, offset: int, length: int) -> bytearray:
        start = self.start
        content = bytearray(start[offset : offset + length])
        if len(content) < length:
            for piece in self.from_server(offset + len(content), offset + length):
                content += piece
            if self._fingerprints:
                self._fingerprints.remember(offset, content)
            if offset <= len(start) and offset + length <= _MOST_START_BYTES:
                self.start = start[:offset] + content
        return content

    def fetch(self, begin: int, end: int) -> Iterator[bytes]:
        """For tensors. The pieces come by way of the keeper, if there is one."""
        if self._fingerprints:
            return self._fingerprints.fetch(begin, end, self.from_server)
        return self.keeper.fetch(begin, end) or self.from_server(begin, end)

    def from_server(self, begin: int, end: int) -> Iterator[bytes]:
        return self._resuming(self._ask(begin, end), begin, end)

    def _ask(self, begin: int, end: int) -> Any:
        options: dict[str, Any] = {"range": (begin, end)}
        # A weak tag never matches. The answer's own version is compared in any case.
        if (tag := self._version["e_tag"]) and not tag.startswith("W/"):
            options["if_match"] = tag
        try:
            answer = self._get(options)
        except (EmptyRangeError, FileNotFoundError):
            raise changed(self.name) from None
        if _version_of(answer.meta) != self.version:
            raise changed(self.name)
        return answer

    def _resuming(self, answer: Any, begin: int, end: int) -> Iterator[bytes]:
        """obstore resumes an answer only if it has an ETag, and only early in the request."""
        asked, fruitless, last_byte = begin, 0, time.monotonic()
        while True:
            if tuple(answer.range) != (begin, end):
                raise self._not_sent(begin, end)
            broken = None
            try:
                for piece in self._pieces(answer):
                    if (begin := begin + len(piece)) > end:
                        break
                    yield piece
                    fruitless, last_byte = 0, time.monotonic()
            except TransferError as error:
                broken = error
            if begin > end:
                raise self._not_sent(asked, end)
            if begin == end:
                return
            fruitless += 1
            if fruitless > _MOST_FRUITLESS_TRIES or time.monotonic() - last_byte > PATIENCE_SECONDS:
                raise broken or self._not_sent(begin, end)
            # A break loses the piece that obstore was gathering, so take bytes as they come.
            self._piece_bytes = 1
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (fruitless - 1))
            answer = self._ask(begin, end)

    def _pieces(self, answer: Any) -> Iterator[bytes]:
        pieces = iter(answer.stream(self._piece_bytes))
        while piece := attempt(self.name, "read it", lambda: next(pieces, b"")):
            yield piece

    def _get(self, options: dict[str, Any]) -> Any:
        def get(address: Address) -> Any:
            return attempt(self.name, "read it", lambda: obstore().get(*address, options=options))

        address = self._address
        try:
            return get(address)
        except PermissionError:
            if not self._renew:
                raise
        with self._renewing:
            if self._address is address:
                self._address = self._renew()
        return get(self._address)

    def _not_sent(self, begin: int, end: int) -> TransferError:
        return TransferError(
            f"{printable(self.name)}: the server did not send bytes {begin:,} to {end:,} as it "
            "was asked to."
        )


def _has_a_fixed_time(meta: dict[str, Any]) -> bool:
    """Whether all versions of the file may look alike.

    nginx and Apache make their tag from the size and the time, and reproducible builds give every
    file one time, from before there were safetensors.
    """
    by_time = not meta["e_tag"] or f"{meta['size']:x}" in re.split("[^0-9a-f]", meta["e_tag"])
    return by_time and meta["last_modified"].year < _FIRST_YEAR


def _version_of(meta: dict[str, Any]) -> str:
    return f"{meta['size']} {meta['e_tag'] or meta['last_modified']}"
