"""safetensors' `safe_open`, which loads a file's tensors as they are asked for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tensorlift._compat import arguments
from tensorlift._compat.files import open_file
from tensorlift._compat.handle import OpenFile
from tensorlift._compat.prefetch_loader import DEFAULT_THREADS, PrefetchLoader, prefetch
from tensorlift._compat.slices import PySafeSlice
from tensorlift._frameworks import Tensor
from tensorlift._text import printable
from tensorlift.errors import SafetensorError


@dataclass(frozen=True, eq=False)
class TensorMeta:
    """A tensor's entry in the header. Its offsets count from the start of the data."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class safe_open:  # noqa: N801
    """Opens one safetensors file, and loads its tensors as they are asked for.

    Args:
        filename: The file's path.
        framework: "pt", "np", "jax", "tf", "mlx" or "paddle", or safetensors' other names for them.
        device: Where tensors go. Bare "cuda" is "cuda:0". For JAX, "cpu" is its default device.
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
        self._handle: OpenFile | None = OpenFile(open_file(path), framework, device, backend)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _exc_type: object, _exc_value: object, _traceback: object) -> None:
        # The file closes with its last user, so reads in other threads finish.
        handle, self._handle = self._handle, None
        if handle:
            handle.reader.stop_prefetching()

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._open_handle().entries)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of the data."""
        return list(self._open_handle().entries)

    def metadata(self) -> dict[str, str] | None:
        return self._open_handle().reader.header.metadata

    def get_tensor(self, name: str) -> Tensor:
        return self._handle_of(name).tensor(name)

    def get_tensors(self) -> dict[str, Tensor]:
        """Every tensor, in the order of the data."""
        return self._open_handle().tensors()

    def get_slice(self, name: str) -> PySafeSlice:
        """An object to index, which then reads only that part of the tensor."""
        return PySafeSlice(self._handle_of(name), name)

    def get_tensor_meta(self, name: str) -> TensorMeta:
        entry = self._handle_of(name).entries[name]
        return TensorMeta(entry.dtype, list(entry.shape), entry.data_offsets)

    def prefetch(
        self,
        plan: Mapping[str, slice | None] | None = None,
        *,
        device: object = None,
        threads: int = DEFAULT_THREADS,
    ) -> PrefetchLoader:
        """Starts to load torch tensors onto a CUDA device in the background.

        Args:
            plan: The names to load, each with None or a slice of its rows. The default is all.
            device: The default is the handle's.
            threads: How many read at once. With the default, tensorlift chooses.
        """
        return prefetch(self._open_handle(), plan, device, threads)

    def _open_handle(self) -> OpenFile:
        handle = self._handle
        if handle is None:
            raise SafetensorError("File is closed")
        return handle

    def _handle_of(self, name: str) -> OpenFile:
        handle = self._open_handle()
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a str, not {type(name).__name__}")
        if name not in handle.entries:
            raise SafetensorError(f"File does not contain tensor {printable(name)}")
        return handle


class _safe_open_handle(safe_open):  # noqa: N801
    """`safe_open` for the file that a file object has open, by its name."""

    def __init__(
        self, f: Any, framework: str, device: object = "cpu", *, backend: str = "mmap"
    ) -> None:
        super().__init__(f.name, framework, device, backend=backend)
