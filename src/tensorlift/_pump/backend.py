"""The pump's basic calls: the native module's, or without it those of `portable/`."""

from typing import TYPE_CHECKING

from tensorlift._pump.compiled import NATIVE_PROBLEM

if TYPE_CHECKING or NATIVE_PROBLEM is None:
    from tensorlift._pump._native import (
        DirectRoute,
        address_of,
        crc32c,
        crc32c_share,
        prefer_huge_pages,
        release,
        take_peak_pinned_bytes,
    )
    from tensorlift._pump._native import File as Handle
else:
    from tensorlift._os.libc import prefer_huge_pages
    from tensorlift._pump.portable.checksums import crc32c, crc32c_share
    from tensorlift._pump.portable.file import Handle
    from tensorlift._pump.portable.memory import address_of

    DirectRoute = object  # For annotations. Only a load that reaches a GPU makes one.

    def release():
        """A portable job keeps no threads and no memory between calls."""

    def take_peak_pinned_bytes():
        return 0


__all__ = [
    "DirectRoute",
    "Handle",
    "address_of",
    "crc32c",
    "crc32c_share",
    "prefer_huge_pages",
    "release",
    "take_peak_pinned_bytes",
]
