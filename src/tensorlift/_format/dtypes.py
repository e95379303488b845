"""The format's dtypes, their sizes, and the shapes that frameworks give them."""

from typing import NamedTuple


class Dtype(NamedTuple):
    bits: int
    name: str | None  # As torch spells it. NumPy and ml_dtypes agree, where they have the type.


# In the order in which safetensors writes them, which keeps each aligned to its element size.
DTYPES: dict[str, Dtype] = {
    "U64": Dtype(64, "uint64"),
    "I64": Dtype(64, "int64"),
    "F64": Dtype(64, "float64"),
    "C64": Dtype(64, "complex64"),
    "F32": Dtype(32, "float32"),
    "U32": Dtype(32, "uint32"),
    "I32": Dtype(32, "int32"),
    "BF16": Dtype(16, "bfloat16"),
    "F16": Dtype(16, "float16"),
    "U16": Dtype(16, "uint16"),
    "I16": Dtype(16, "int16"),
    "F8_E5M2FNUZ": Dtype(8, "float8_e5m2fnuz"),
    "F8_E4M3FNUZ": Dtype(8, "float8_e4m3fnuz"),
    "F8_E8M0": Dtype(8, "float8_e8m0fnu"),
    "F8_E4M3": Dtype(8, "float8_e4m3fn"),
    "F8_E5M2": Dtype(8, "float8_e5m2"),
    "I8": Dtype(8, "int8"),
    "U8": Dtype(8, "uint8"),
    "F6_E3M2": Dtype(6, None),
    "F6_E2M3": Dtype(6, None),
    "F4": Dtype(4, "float4_e2m1fn_x2"),
    "BOOL": Dtype(8, "bool"),
}

CODES = {dtype.name: code for code, dtype in DTYPES.items() if dtype.name}

# What a cast changes. Narrower floats are quantised weights, which mean nothing without scales.
CASTABLE = frozenset({"F16", "BF16", "F32", "F64"})


def item_bytes(code: str) -> int:
    """An item is what a framework counts: one value, or one pair of 4-bit values."""
    return max(1, DTYPES[code].bits // 8)


def item_shape(code: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """A header's shape in items, or None where its rows do not consist of whole items."""
    if DTYPES[code].bits >= 8:
        return shape
    if code != "F4" or shape[-1] % 2:
        return None
    return (*shape[:-1], shape[-1] // 2)


def header_shape(code: str, items: tuple[int, ...]) -> tuple[int, ...]:
    """A lone pair of 4-bit values has no dimension to double, and keeps its empty shape."""
    return (*items[:-1], 2 * items[-1]) if code == "F4" and items else items
