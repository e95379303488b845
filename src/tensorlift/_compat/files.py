"""Opening and saving one file, with safetensors' errors."""

import errno
import functools
import os
import re
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from tensorlift._compat import arguments
from tensorlift._compat.handle import OpenFile
from tensorlift._encodings import RECORD_KEYS
from tensorlift._format.header import LENGTH_BYTES, MAX_HEADER_BYTES
from tensorlift._frameworks import Outgoing, Tensor, UnsupportedError
from tensorlift._save.api import save_plainly
from tensorlift._storage.chain import DeltaShard
from tensorlift._storage.resolve import local_path, open_shard
from tensorlift._storage.tree import Shard
from tensorlift._text import printable, quoted, without_secrets
from tensorlift.errors import SafetensorError, TransferError, _both

_RECORD_KEY = re.compile("|".join(re.escape(f'"{key}"') for key in RECORD_KEYS).encode())


def open_file(filename: str | os.PathLike[str]) -> Shard:
    path = arguments.parse_filename(filename)
    try:
        return open_shard(path)
    except FileNotFoundError:
        path = without_secrets(path)
        raise _worded(errno.ENOENT, path, f"No such file or directory: {path}", False) from None


def is_encoded_file(filename: Any) -> bool:
    """A quick look that parses nothing. What cannot be opened is left for the caller to refuse."""
    with suppress(OSError, TypeError, ValueError):
        if os.path.isfile(path := os.fspath(filename)):
            with open(path, "rb") as file:
                length = int.from_bytes(file.read(LENGTH_BYTES), "little")
                return length <= MAX_HEADER_BYTES and bool(_RECORD_KEY.search(file.read(length)))
    return False


def is_encoded_content(data: object) -> bool:
    """`is_encoded_file` for a file's bytes."""
    if not isinstance(data, bytes):
        return False
    length = int.from_bytes(data[:LENGTH_BYTES], "little")
    end = LENGTH_BYTES + length
    return length <= MAX_HEADER_BYTES and bool(_RECORD_KEY.search(data, LENGTH_BYTES, end))


def open_content(data: bytes) -> Shard:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"a file's content is bytes, not {type(data).__name__}")
    shard = open_shard(data)
    if isinstance(shard, DeltaShard):
        shard.source.close()
        raise SafetensorError(
            f"These bytes are a delta, which holds only the changes to its base, "
            f"{quoted(shard.link.record.name)}. Load the file by its path, or pass the bytes to "
            "tensorlift.load with base=."
        )
    return shard


def load_content(data: bytes, framework: str, device: object = "cpu") -> dict[str, Tensor]:
    device = arguments.parse_device(device, framework)
    shard = open_content(data)
    with closing(shard.source):
        return OpenFile(shard, framework, device, "pread").tensors()


def borrow_each(
    values: Mapping[str, Any], borrow: Callable[[Any], Outgoing]
) -> dict[str, Outgoing]:
    borrowed = {}
    for name, value in values.items():
        try:
            borrowed[name] = borrow(value)
        except UnsupportedError as error:
            kind = _both(TransferError, ValueError)
            raise kind(f"Error while serializing: tensor {quoted(str(name))}: {error}.") from None
    return borrowed


def save_as(
    tensors: Mapping[str, Outgoing], filename: str | None, metadata: Mapping[str, str] | None
) -> bytes:
    """Without a name, returns the file's bytes."""
    path = None if filename is None else local_path(arguments.parse_filename(filename))
    try:
        return save_plainly(tensors, path, metadata)
    except OSError as error:
        if error.errno is None:
            raise
        number = error.errno
        text = (
            f"Error while serializing: I/O error: {os.strerror(number)} (os error {number}): "
            f"{printable(str(path))}: {error.strerror}"
        )
        raise _worded(number, path, text, True) from None


def _worded(number: int, path: str | None, text: str, ours: bool) -> OSError:
    """An OSError with its errno and path, whose text and `args` are as safetensors has them."""
    error = _worded_class(number, ours)(text)
    error.errno, error.strerror, error.filename = number, os.strerror(number), path
    return error


@functools.cache
def _worded_class(number: int, ours: bool) -> type[OSError]:
    kind: type = type(OSError(number, ""))
    members = {
        "__str__": lambda self: self.args[0],
        "__reduce__": lambda self: (_worded, (self.errno, self.filename, self.args[0], ours)),
        "__module__": __name__,
    }
    return type(kind.__name__, (_both(TransferError, kind) if ours else kind,), members)
