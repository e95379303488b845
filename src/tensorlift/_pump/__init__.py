"""Runs tables of copies. It knows addresses and descriptors, and no tensors and no format."""

import atexit

from tensorlift._pump._native import Access, Failure, File, address_of, crc32c, release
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
    "extend_checksum",
    "gpu_problem",
    "release",
]

# Copies must end while their tensors and the driver still exist.
atexit.register(stop_for_exit)
