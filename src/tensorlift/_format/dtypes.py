"""The format's dtypes."""

from typing import NamedTuple


class Dtype(NamedTuple):
    bits: int
    name: str | None  # As torch spells it. NumPy and ml_dtypes agree, where they have the type.


# In the order in which the reference writes them, which keeps each aligned to its element size.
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
