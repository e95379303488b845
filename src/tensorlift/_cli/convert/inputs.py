"""What a conversion reads from: the `Input` protocol, and safetensors files as one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence

from tensorlift._cli.raw_checkpoint import Bytes, RawCheckpoint
from tensorlift._encodings.delta.record import SIDE_KEY
from tensorlift._format.checksums import CHECKSUM_KEYS, OWN_PREFIX
from tensorlift._format.header import HeaderForRepair
from tensorlift._format.layout import Spec, in_write_order
from tensorlift._text import listed, printable


class Input(ABC):
    name: str
    files: list[str]
    index: str | None = None  # The name of a safetensors index that led to the files.
    specs: Mapping[str, Spec]
    packed: Collection[str] = ()  # The tensors that are stored packed.
    bases: Sequence[list[str]] = ()  # Of a delta, the files of each checkpoint of its chain.
    notes: list[str]  # What the user should know was left out.

    @abstractmethod
    def file_of(self, tensor: str) -> str: ...

    @abstractmethod
    def metadata(self, replaced: Collection[str]) -> dict[str, str] | None:
        """The metadata of all files, without the keys in `replaced`."""

    @abstractmethod
    def metadata_of_files(self) -> list[dict[str, str]]: ...

    def ties(self) -> dict[str, str]:
        """From each name that only the metadata records to the name that is stored."""
        return {
            key: value
            for of_one in self.metadata_of_files()
            for key, value in of_one.items()
            if value in self.specs and key not in self.specs
            if key != "format" and not key.startswith(OWN_PREFIX)
        }

    def checksums(self) -> Mapping[str, int]:
        return {}

    def sum_as_stored(self, names: Sequence[str]) -> Mapping[str, int]:
        """The checksums of packed tensors, computed from their stored bytes."""
        return {}

    def check_unchanged(self) -> None:  # noqa: B027
        """Raises if a file has changed. Inputs whose reads check that need not."""

    @abstractmethod
    def read(self, names: Sequence[str]) -> Generator[Iterator[Bytes], None, None]:
        """For each name, its bytes in pieces, as `RawCheckpoint.read` gives them."""

    @abstractmethod
    def close(self) -> None:
        """Lets go of its files."""


class SafetensorsInput(Input):
    def __init__(self, stored: RawCheckpoint) -> None:
        self._stored, self.name = stored, stored.name
        self.files, self.index = list(stored.checkpoint.files), stored.index
        shared = functools.cache(Spec)  # Models repeat a few shapes many times.
        self.specs = {name: shared(it.dtype, it.shape) for name, it in stored.checkpoint.items()}
        self.packed = set(filter(stored.is_packed, self.specs))
        self.bases = [[it.source.name for it in base.files] for base in stored.bases()]
        stored.close_bases()
        if self.packed or self.bases:
            # In a plain file's order, for which a hash in the metadata was made.
            self.specs = {name: self.specs[name] for name in in_write_order(self.specs)}
        self.notes = stored.warnings + [
            f"{printable(source.name)}: dropped {header.extra_bytes:,} bytes after its last tensor"
            for source, header in stored.shards
            if isinstance(header, HeaderForRepair) and header.extra_bytes
        ]

    def file_of(self, tensor: str) -> str:
        return self._stored.checkpoint[tensor].file

    def metadata(self, replaced: Collection[str]) -> dict[str, str] | None:
        if self._stored.checkpoint.metadata is None:
            return None
        merged: dict[str, str] = {}
        disputed = set()
        for of_one in self.metadata_of_files():
            for key, value in of_one.items():
                kept = key not in CHECKSUM_KEYS and key != SIDE_KEY and key not in replaced
                if kept and merged.setdefault(key, value) != value:
                    disputed.add(key)
        if disputed:
            raise ValueError(
                f"{printable(self.name)}: its files have different metadata for "
                f"{listed(sorted(disputed))}. Settle each with --set KEY=VALUE or --unset KEY."
            )
        # A file that had no metadata before it was packed has had checksums there since.
        return None if self.packed and self.metadata_of_files() and not merged else merged

    def metadata_of_files(self) -> list[dict[str, str]]:
        return list(filter(None, self._stored.checkpoint.files.values()))

    def checksums(self) -> Mapping[str, int]:
        return self._stored.checksums()

    def sum_as_stored(self, names: Sequence[str]) -> Mapping[str, int]:
        return self._stored.sum_as_stored(names)

    def read(self, names: Sequence[str]) -> Generator[Iterator[Bytes], None, None]:
        try:
            yield from self._stored.read(names)
        finally:
            self._stored.close_bases()

    def close(self) -> None:
        self._stored.checkpoint.close()
