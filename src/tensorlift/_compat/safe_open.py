"""`safe_open`."""

import os
from typing import Self

from tensorlift._api.reader import TensorReader
from tensorlift._compat import arguments
from tensorlift._frameworks import Tensor
from tensorlift._storage.shards import open_shard
from tensorlift._text import printable
from tensorlift.errors import SafetensorError


class safe_open:  # noqa: N801
    """Opens one safetensors file, and loads its tensors as they are asked for.

    Args:
        filename: The file's path.
        framework: "pt" or "np", or another name that safetensors has for them.
        device: Where tensors go. Bare "cuda" means "cuda:0".
        backend: With "mmap", torch tensors on the CPU are lazy, copy-on-write views of the file.
            With "pread" they own their memory, as all other tensors do.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        framework: str,
        device: object = "cpu",
        *,
        backend: str = "mmap",
    ) -> None:
        path = arguments.parse_filename(filename)
        framework = arguments.parse_framework(framework)
        device = arguments.parse_device(device, framework)
        arguments.check_backend(backend)
        try:
            shard = open_shard(path)
        except FileNotFoundError as error:
            raise arguments.MissingFileError(error.errno, error.strerror, path) from None
        lazy = (framework, device, backend) == ("torch", "cpu", "mmap")
        self._reader: TensorReader | None = TensorReader(shard, framework, device, lazy=lazy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _exc_type: object, _exc_value: object, _traceback: object) -> None:
        # The file closes with its last user, so reads in other threads finish.
        self._reader = None

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._open_reader().header.entries)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of the data."""
        return list(self._open_reader().header.entries)

    def metadata(self) -> dict[str, str] | None:
        return self._open_reader().header.metadata

    def get_tensor(self, name: str) -> Tensor:
        return self._reader_of(name).read_one(name)

    def get_tensors(self) -> dict[str, Tensor]:
        """Every tensor, in the order of the data."""
        return self._open_reader().read(self.offset_keys())

    def _open_reader(self) -> TensorReader:
        reader = self._reader
        if reader is None:
            raise SafetensorError("File is closed")
        return reader

    def _reader_of(self, name: str) -> TensorReader:
        reader = self._open_reader()
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a str, not {type(name).__name__}")
        if name not in reader.header.entries:
            raise SafetensorError(f"File does not contain tensor {printable(name)}")
        return reader
