"""CRC32C from a library, and the arithmetic that joins the sums of a range's parts."""

import functools

from fastcrc.crc32 import iscsi as crc32c  # iSCSI's sum is CRC32C.

__all__ = ["crc32c", "crc32c_share"]

# A sum is a polynomial over GF(2), with the term of degree 0 in its top bit.
_POLYNOMIAL = 0x82F63B78
_ONE = 1 << 31


def crc32c_share(part: int, bytes_after: int) -> int:
    """What a part with this sum adds to the sum of the whole. The shares combine by XOR."""
    return _multiply(_shift_by(bytes_after), part) if part and bytes_after else part


@functools.lru_cache(maxsize=1024)
def _shift_by(nbytes: int) -> int:
    """x to the power of the bits in so many bytes."""
    if nbytes == 1:
        return _ONE >> 8
    half = _shift_by(nbytes // 2)
    even = _multiply(half, half)
    return _multiply(_ONE >> 8, even) if nbytes % 2 else even


def _multiply(left: int, right: int) -> int:
    product = 0
    while left:
        if left & _ONE:
            product ^= right
        left = (left & ~_ONE) << 1
        right = right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product
