"""The pump runs tables of copies. It knows addresses and files, and no tensors and no format."""

from tensorlift._pump.backend import (
    DirectRoute,
    address_of,
    crc32c,
    crc32c_share,
    prefer_huge_pages,
    release,
    take_peak_pinned_bytes,
)
from tensorlift._pump.gpu import DriverStream, GpuStream
from tensorlift._pump.job import Job, closing_on_error
from tensorlift._pump.native import File, NativeJob, driver_reaches, extend_checksum
from tensorlift._pump.opening import open_pump_job
from tensorlift._pump.portable.memory import view_at
from tensorlift._pump.settings import IO
from tensorlift._pump.table import Access, Copy, CopyTable, Pattern

__all__ = [
    "IO",
    "Access",
    "Copy",
    "CopyTable",
    "DirectRoute",
    "DriverStream",
    "File",
    "GpuStream",
    "Job",
    "NativeJob",
    "Pattern",
    "address_of",
    "closing_on_error",
    "crc32c",
    "crc32c_share",
    "driver_reaches",
    "extend_checksum",
    "open_pump_job",
    "prefer_huge_pages",
    "release",
    "take_peak_pinned_bytes",
    "view_at",
]
