"""The pump runs tables of copies. It knows addresses and files, and no tensors and no format."""

from typing import TYPE_CHECKING

from tensorlift._pump.backend import (
    DirectRoute,
    address_of,
    crc32c,
    crc32c_share,
    prefer_huge_pages,
    release,
    take_peak_pinned_bytes,
)
from tensorlift._pump.compiled import NATIVE_PROBLEM
from tensorlift._pump.job import InlineJob, Job
from tensorlift._pump.native import File, NativeJob, extend_checksum, pump_reaches
from tensorlift._pump.settings import IO
from tensorlift._pump.table import Access, Copy, CopyTable, Pattern

# The job for local files and memory.
if TYPE_CHECKING or NATIVE_PROBLEM is None:
    PumpJob = NativeJob
else:
    from tensorlift._pump.portable.job import PortableJob as PumpJob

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
    "PumpJob",
    "address_of",
    "crc32c",
    "crc32c_share",
    "extend_checksum",
    "prefer_huge_pages",
    "pump_reaches",
    "release",
    "take_peak_pinned_bytes",
]
