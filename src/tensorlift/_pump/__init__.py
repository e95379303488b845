"""The pump runs tables of copies. It knows addresses and files, and no tensors and no format."""

from tensorlift._pump._native import (
    DirectRoute,
    address_of,
    crc32c,
    crc32c_share,
    prefer_huge_pages,
    release,
    take_peak_pinned_bytes,
)
from tensorlift._pump.job import InlineJob, Job
from tensorlift._pump.native import File, NativeJob, extend_checksum, pump_reaches
from tensorlift._pump.settings import IO
from tensorlift._pump.table import Access, Copy, CopyTable, Pattern

__all__ = [
    "IO",
    "Access",
    "Copy",
    "CopyTable",
    "DirectRoute",
    "File",
    "InlineJob",
    "Job",
    "NativeJob",
    "Pattern",
    "address_of",
    "crc32c",
    "crc32c_share",
    "extend_checksum",
    "prefer_huge_pages",
    "pump_reaches",
    "release",
    "take_peak_pinned_bytes",
]
