"""Runs tables of copies. It knows addresses and descriptors, and no tensors and no format."""

import atexit

from tensorlift._pump._native import (
    Access,
    Failure,
    File,
    address_of,
    crc32c,
    crc32c_share,
    prefer_huge_pages,
    release,
)
from tensorlift._pump.job import Job, Pattern, Stop, extend_checksum, gpu_problem, stop_for_exit
from tensorlift._pump.settings import IO

__all__ = [
    "IO",
    "Access",
    "Failure",
    "File",
    "Job",
    "Pattern",
    "Stop",
    "address_of",
    "crc32c",
    "crc32c_share",
    "extend_checksum",
    "gpu_problem",
    "prefer_huge_pages",
    "release",
]

# Copies must end while their tensors and the driver still exist.
atexit.register(stop_for_exit)
