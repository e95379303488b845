"""Setting the page cache's state, and reading files with no loader in the way."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tensorlift._os import memory, page_cache
from tensorlift._os.files import read_into
from tensorlift._storage.local.source import LocalSource

_READ_BYTES = 4 << 20


def cached_share(files: Sequence[str]) -> float | None:
    """The cached share of the least cached file. None where the kernel does not say."""
    shares = []
    for path in files:
        with closing(LocalSource.from_path(path)) as source:
            share = source.file.cached_share()
        if share is None:
            return None
        shares.append(share)
    return min(shares)


def evict(files: Sequence[str]) -> None:
    for path in files:
        page_cache.evict(path)


def ensure_cached(files: Sequence[str], *, small_pages: bool = False) -> None:
    for path in files:
        if cached_share([path]) != 1:
            read_files([path], threads=16, small_pages=small_pages)


def read_files(
    files: Sequence[str], threads: int, *, direct: bool = False, small_pages: bool = False
) -> None:
    """Each thread reads one long stripe of each file, and throws the bytes away."""

    def read_stripe(path: str, stripe: int) -> None:
        descriptor = page_cache.open_to_read(path, bypass=direct, small_pages=small_pages)
        try:
            reads = -(-os.fstat(descriptor).st_size // _READ_BYTES)
            with memoryview(memory.allocate(_READ_BYTES)) as buffer:
                for read in range(reads * stripe // threads, reads * (stripe + 1) // threads):
                    read_into(descriptor, buffer, read * _READ_BYTES)
        finally:
            os.close(descriptor)

    with ThreadPoolExecutor(threads) as pool:
        stripes = [pool.submit(read_stripe, p, stripe) for p in files for stripe in range(threads)]
        for finished in stripes:
            finished.result()
