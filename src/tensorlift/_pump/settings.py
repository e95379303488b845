"""`IO`, and the pump's default settings: threads, chunks, slots, and the use of the page cache."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from tensorlift._os.machine import available_memory, cpus_beyond_binding, usable_cpus
from tensorlift._pump.gpu import GpuStream, needs_framework
from tensorlift._pump.table import Access, FileLike
from tensorlift._text import URL_START

if TYPE_CHECKING:
    from tensorlift._pump._native import DirectRoute

_LIMITS = {"threads": (1, 256), "chunk_bytes": (64 << 10, 256 << 20)}

# Each copy has a fixed cost: where reads keep up with the link, 1 MiB is 30% slower.
_CHUNK_BYTES = 4 << 20
# On a quiet machine 10 fill the link, but where other tenants load the memory all of these help.
# None is tied to one CPU, which is 10% slower.
_MOST_THREADS = 16
_RING_BYTES = 96 << 20
# A slot costs about as much to pin as this many slots' worth of bytes cost to copy.
_LOADS_TO_REPAY_A_SLOT = 8
_DISK_THREADS_PER_CPU = 4
# One writes under the file's lock while the others fetch and sum their next chunks.
_WRITERS_PER_FILE = 4
# Filling all of the available memory would push out the start of the same checkpoint.
_USABLE_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class IO:
    """A download folder and tuning, passed as `io=`. The defaults are the fast settings.

    Attributes:
        threads: How many threads read or write at once, 1 to 256. The default is up to 16.
        chunk_bytes: The size of the largest read or write and of one pinned buffer, 64 KiB to
            256 MiB. The default is 4 MiB, or 8 for cached files on the portable ring.
        cache: "keep" leaves the file in the page cache and "bypass" reads past it. "auto" keeps
            it where it fits in free memory.
        pump: False reads on the calling thread and lets the framework do every device copy.
        direct: Whether the GPU may copy straight from the page cache. None takes that route where
            it is safe and faster, and True wherever it works.
        download_dir: A folder that keeps what remote loads fetch, so that the next load is a local
            one. None takes `TENSORLIFT_DOWNLOAD_DIR`, or else the Hub's cache for hf:// and nothing
            for other URLs. False keeps nothing.
        download_limit_bytes: The most that this folder holds. None takes
            `TENSORLIFT_DOWNLOAD_LIMIT`, or else half the size of its disk.
    """

    threads: int | None = None
    chunk_bytes: int | None = None
    cache: Literal["auto", "keep", "bypass"] | None = "auto"
    pump: bool | None = None
    direct: bool | None = None
    download_dir: str | os.PathLike[str] | Literal[False] | None = None
    download_limit_bytes: int | None = None

    def __post_init__(self) -> None:
        for field, (least, most) in _LIMITS.items():
            value = getattr(self, field)
            if value is not None and (type(value) is not int or not least <= value <= most):
                raise ValueError(f"{field} must be from {least:,} to {most:,}, not {value!r}")
        if self.cache not in (None, "auto", "keep", "bypass"):
            raise ValueError(f"cache must be 'auto', 'keep' or 'bypass', not {self.cache!r}")
        for field in ("pump", "direct"):
            if not isinstance(value := getattr(self, field), bool | None):
                raise ValueError(f"{field} must be True, False or None, not {value!r}")
        folder, limit = self.download_dir, self.download_limit_bytes
        if folder is not None and folder is not False:
            if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
                raise ValueError(f"download_dir must be a path, False or None, not {folder!r}")
            if URL_START.match(os.fsdecode(folder)):
                raise ValueError("download_dir must be a local folder, not a URL")
        if limit is not None and (type(limit) is not int or limit < 1):
            raise ValueError(f"download_limit_bytes must be 1 or more, not {limit!r}")


class Settings(NamedTuple):
    """All that it takes to open a job."""

    threads: int  # With none, the calling thread does the work.
    chunk_bytes: int
    slots: int
    cpus: Sequence[int]  # For the workers, where the calling thread has been tied to fewer.
    by_framework: bool = False  # Whether some tables may have a `FrameworkStream`.
    direct: "DirectRoute | None" = None  # With one, long runs of cached files may skip the ring.


def checked_io(io: IO | None) -> IO:
    if not isinstance(io, IO | None):
        raise TypeError(f"io= takes a tensorlift.IO, not {type(io).__name__}")
    return io or IO()


def pump_enabled(io: IO) -> bool:
    return io.pump is not False and os.environ.get("TENSORLIFT_PUMP") != "0"


def choose_write_settings(
    io: IO, total_bytes: int, streams: Iterable[GpuStream | None], *, files: int | None
) -> Settings:
    """`files` is how many are written side by side, or None where they are in memory."""
    useful = usable_cpus() if files is None else min(_WRITERS_PER_FILE * files, 2 * usable_cpus())
    threads = io.threads or min(_MOST_THREADS, useful)
    io = replace(io, threads=threads, chunk_bytes=io.chunk_bytes or _CHUNK_BYTES)
    settings = choose_settings(io, total_bytes, streams)
    return settings._replace(slots=min(settings.slots, threads))


def choose_settings(
    io: IO, total_bytes: int, streams: Iterable[GpuStream | None], *, from_disk: bool = False
) -> Settings:
    """`streams` are those that the job's tables will have."""
    gpus = [it for it in streams if it is not None]
    by_framework = any(map(needs_framework, gpus))
    threads, chunk_bytes = min(_MOST_THREADS, usable_cpus()), _CHUNK_BYTES
    if from_disk:
        # These threads mostly sleep, and a disk needs many requests at once.
        threads = min(_MOST_THREADS, _DISK_THREADS_PER_CPU * usable_cpus())
    elif by_framework:
        # The thread that makes its calls sets the pace, and needs a CPU and the GIL. Each read
        # takes the GIL from it, so reads are larger.
        threads, chunk_bytes = threads - threads // 4, 2 * _CHUNK_BYTES
    threads = io.threads or threads
    chunk_bytes = io.chunk_bytes or chunk_bytes
    if not gpus:
        return Settings(threads, chunk_bytes, 0, cpus_beyond_binding())
    # Two slots let a thread read one while the GPU copies the other.
    slots = min(
        2 * threads,
        max(2, _RING_BYTES // chunk_bytes),
        1 + total_bytes // (_LOADS_TO_REPAY_A_SLOT * chunk_bytes),
    )
    return Settings(threads, chunk_bytes, slots, cpus_beyond_binding(), by_framework)


def beside_direct_route(settings: Settings) -> Settings:
    """The ring's copies queue behind windows. With too few slots, it would leave more to those."""
    if not settings.direct or settings.slots < 2 * settings.threads:
        return settings
    slots = min(6 * settings.threads, _RING_BYTES // settings.chunk_bytes)
    return settings._replace(slots=max(settings.slots, slots))


def choose_access(
    reads: Sequence[tuple[FileLike, int]], io: IO, *, tensors_in_host_memory: bool
) -> list[Access]:
    """Whether to read from the page cache, into it or past it, for each file and its bytes."""
    if io.cache == "bypass":
        return [_past_cache(file) for file, _ in reads]

    shares = [file.cached_share() for file, _ in reads]
    if all(share == 1 for share in shares):
        return [Access.READ] * len(reads)
    needed = sum(size for _, size in reads) * (2 if tensors_in_host_memory else 1)
    keep = io.cache == "keep" or fits_in_cache(needed)

    def choose(file: FileLike, share: float | None) -> Access:
        # Where the kernel does not say, as on tmpfs and FUSE, plain reads are the safe choice.
        if share is None or share == 1:
            return Access.READ
        if keep:
            return Access.FILL_CACHE
        return Access.READ if share > 0.5 else _past_cache(file)

    return [choose(file, share) for (file, _), share in zip(reads, shares, strict=True)]


def fits_in_cache(nbytes: int) -> bool:
    return nbytes <= available_memory() * _USABLE_SHARE


def _past_cache(file: FileLike) -> Access:
    return Access.BYPASS_CACHE if file.can_bypass_cache() else Access.READ
