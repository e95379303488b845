"""Arithmetic on pieces of tensors."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorlift._cli.raw_checkpoint import Bytes
from tensorlift._format.dtypes import DTYPES
from tensorlift._frameworks.numpy import numpy_dtype

# NumPy tests 16-bit floats one by one, and integers many at a time.
_EXPONENTS = {"F16": 0x7C00, "BF16": 0x7F80}


class Difference(NamedTuple):
    differing: int | None  # None where only bytes can be compared.
    largest: float | None  # Infinite where just one side is NaN.


def may_be_non_finite(code: str) -> bool:
    return code.startswith(("F", "BF", "C")) and DTYPES[code].bits >= 8


def count_non_finite(piece: Bytes, code: str) -> tuple[int, int]:
    """How many values are NaN, and how many are infinite."""
    if (mask := _EXPONENTS.get(code)) and (piece.view(np.uint16) & mask).max() != mask:
        return 0, 0
    values = piece.view(numpy_dtype(code))
    with np.errstate(all="ignore"):
        if not (count := len(values) - int(np.count_nonzero(np.isfinite(values)))):
            return 0, 0
        nan = int(np.count_nonzero(np.isnan(values)))
    return nan, count - nan


def cast(piece: Bytes, code: str, new_code: str) -> Bytes:
    """Casts through float32, so that it rounds as torch does."""
    with np.errstate(all="ignore"):
        values = piece.view(numpy_dtype(code)).astype(np.float32, copy=False)
        result: Bytes = values.astype(numpy_dtype(new_code), copy=False).view(np.uint8)
    return result


def compare(ours: Bytes, our_code: str, theirs: Bytes, their_code: str) -> Difference:
    """Values of one dtype differ where their bits do, and those of two where their numbers do."""
    if our_code == their_code and np.array_equal(ours, theirs):
        return Difference(0, 0)
    if 6 in (DTYPES[our_code].bits, DTYPES[their_code].bits):  # Their packing is unspecified.
        return Difference(None, None)
    a, b = _values(ours, our_code), _values(theirs, their_code)
    with np.errstate(all="ignore"):
        gaps = _gaps(a, b)
    unequal = gaps if a.dtype != b.dtype else a.view(f"u{a.itemsize}") != b.view(f"u{a.itemsize}")
    return Difference(int(np.count_nonzero(unequal)), np.asarray(gaps.max()).item())


def _values(piece: Bytes, code: str) -> Any:
    if code == "F4":
        return np.stack([piece & 15, piece >> 4], axis=1).ravel().view(ml_dtypes.float4_e2m1fn)
    return piece if code == "BOOL" else piece.view(numpy_dtype(code))


def _gaps(a: NDArray[Any], b: NDArray[Any]) -> Any:
    common = np.result_type(*(it.dtype if it.dtype.kind in "iu" else float for it in (a, b)))
    if common.kind in "iu":
        # Exact, where float64 would lose the low bits of large integers.
        return np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    if a.dtype.kind in "iu" and b.dtype.kind in "iu":  # No integer type holds both.
        return np.abs(a.astype(object) - b.astype(object))
    a, b = (it.astype(complex if it.dtype.kind == "c" else float) for it in (a, b))
    gaps = np.abs(a - b)
    if not math.isfinite(gaps.max()):
        gaps[np.isnan(gaps)] = math.inf
        gaps[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return gaps
