"""Host memory straight from the system, and how much of it this process has."""

import mmap
import os
from pathlib import Path


def allocate(nbytes: int, *, huge_pages: bool = False, populate: bool = False) -> mmap.mmap:
    """Page-aligned memory that goes back to the system as soon as it is dropped."""
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | (mmap.MAP_POPULATE if populate else 0))
    if huge_pages and os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def share_with_children(memory: mmap.mmap, shared: bool) -> None:
    """Whether a forked child has this memory too."""
    memory.madvise(mmap.MADV_DOFORK if shared else mmap.MADV_DONTFORK)


def reset_peak_resident() -> int | None:
    """Returns the resident size, which is the new peak. None where the system refuses."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _status("VmRSS")


def peak_resident() -> int:
    return _status("VmHWM")


def _status(field: str) -> int:
    text = Path("/proc/self/status").read_text()
    return int(text.partition(f"{field}:")[2].split()[0]) << 10
