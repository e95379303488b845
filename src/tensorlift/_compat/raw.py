"""safetensors' calls on bare bytes and addresses."""

import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from tensorlift._compat.files import open_content, save_as
from tensorlift._format.dtypes import CODES, DTYPES, header_shape
from tensorlift._format.entries import U64_END, Entry
from tensorlift._format.layout import Spec
from tensorlift._frameworks import Block, Outgoing, open_device
from tensorlift._load.reader import TensorReader
from tensorlift._load.verify import mismatch
from tensorlift._pump import crc32c
from tensorlift.errors import SafetensorError

_SUPPORTED = (
    "bool, int8, uint8, int16, uint16, int32, uint32, int64, uint64, float16, float32, float64, "
    "bfloat16, float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, float8_e8m0fnu, "
    "float4_e2m1fn_x2, complex64"
)
MISALIGNED = (
    "Error while serializing: The slice is slicing for subbytes dtypes, and the slice does not end "
    "up at a byte boundary, this is invalid."
)


def code_of(dtype: str) -> str:
    if not isinstance(dtype, str):
        raise TypeError(f"a dtype is a name such as 'float32', not {type(dtype).__name__}")
    if dtype not in CODES:
        raise SafetensorError(f'Unknown dtype "{dtype}". Supported dtypes: {_SUPPORTED}')
    return CODES[dtype]


class TensorSpec:
    """A tensor in host memory, which the caller keeps alive until it has been serialized.

    `dtype` goes in as torch's name for it and reads back as the header's code. The last dimension
    of packed F4 values is doubled, since the header counts single ones.
    """

    def __init__(self, *, dtype: str, shape: Sequence[int], data_ptr: int, data_len: int) -> None:
        code = code_of(dtype)
        self._spec = Spec(code, header_shape(code, tuple(map(_count, shape))))
        self._data_ptr, self._data_len = _count(data_ptr), _count(data_len)

    @property
    def dtype(self) -> str:
        return self._spec.dtype

    @property
    def shape(self) -> list[int]:
        return list(self._spec.shape)

    @property
    def data_ptr(self) -> int:
        return self._data_ptr

    @property
    def data_len(self) -> int:
        return self._data_len

    def __repr__(self) -> str:
        return (
            f"TensorSpec(dtype='{self.dtype}', shape={self.shape}, data_ptr={self.data_ptr}, "
            f"data_len={self.data_len})"
        )


def serialize(tensor_dict: dict[str, TensorSpec], metadata: dict[str, str] | None = None) -> bytes:
    """The content of a file."""
    return save_as(_outgoing(tensor_dict), None, metadata)


def serialize_file(
    tensor_dict: dict[str, TensorSpec],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
) -> None:
    """Replaces a file whole, or leaves it as it was."""
    save_as(_outgoing(tensor_dict), os.fspath(filename), metadata)


def deserialize(bytes: bytes) -> list[tuple[str, dict[str, Any]]]:
    """Each tensor's name with its "shape", "dtype" and "data", in the order of the data."""
    source, header = shard = open_content(bytes)
    reader = TensorReader(shard)

    def data_of(name: str, entry: Entry) -> bytearray:
        if reader.is_encoded(name):
            return bytearray(reader.read(name, open_device("numpy", None)).reshape(-1).view("u1"))
        expected = reader.checksum_of(name)
        data = source.read(header.data_start + entry.data_offsets[0], entry.nbytes)
        if expected is not None and crc32c(memoryview(data)) != expected:
            raise mismatch(source.name, [name])
        return data

    with closing(source):
        return [
            (name, {"shape": list(entry.shape), "dtype": entry.dtype, "data": data_of(name, entry)})
            for name, entry in header.entries.items()
        ]


def _count(value: int) -> int:
    number = operator.index(value)
    if not 0 <= number < U64_END:
        raise OverflowError(f"{number} is not from 0 to 2^64 - 1")
    return number


def _outgoing(specs: Mapping[str, TensorSpec]) -> dict[str, Outgoing]:
    if not isinstance(specs, Mapping):
        raise TypeError(f"tensor_dict must be a dict, not {type(specs).__name__}")
    return {name: _AtAddress(spec) for name, spec in specs.items()}


class _AtAddress(Outgoing):
    framework = "none"
    contiguous = True

    def __init__(self, described: TensorSpec) -> None:
        if not isinstance(described, TensorSpec):
            kind = type(described).__name__
            raise TypeError(f"'{kind}' object is not an instance of 'TensorSpec'")
        self.spec = Spec(described.dtype, tuple(described.shape))
        self.identity = id(self)
        self._address = described.data_ptr
        if math.prod(self.spec.shape) * DTYPES[self.spec.dtype].bits % 8:
            raise SafetensorError(MISALIGNED)
        if self.spec.nbytes != described.data_len or (
            math.prod(filter(None, self.spec.shape)) >= U64_END
        ):
            raise SafetensorError(
                "Error while serializing: invalid shape, data type, or offset for tensor"
            )

    def blocks(self, from_gpu: bool) -> Iterator[Block]:
        yield Block(None, self._address, self.spec.nbytes)
