"""Short measurements of the link and of reads, for the benchmark and for `doctor`."""

import time
from collections.abc import Sequence
from contextlib import closing

from tensorlift._load.settings import ReadSettings
from tensorlift._os import memory
from tensorlift._pump import Access, CopyTable, address_of
from tensorlift._storage.tree import Shard

_BUFFER_BYTES = 64 << 20
_MOST_ROUND_BYTES = 1 << 30
_SAMPLE_SECONDS = 1


def link_rate(device: str, to_host: bool = False) -> float:
    """Bytes a second, of the best of six large pinned copies."""
    import torch

    size = min(1 << 30, torch.cuda.mem_get_info(device)[0] // 4)
    source = torch.ones(size, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device=device)
    if to_host:
        source, target = target, source
    timings = []
    for _ in range(6):
        started = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize(device)
        timings.append(time.perf_counter() - started)
    return size / min(timings)


def read_rate(settings: ReadSettings, shards: Sequence[Shard], access: Access) -> float:
    """Bytes a second, with a load's threads, for about a second. The bytes are thrown away."""
    buffer = memory.allocate(_BUFFER_BYTES, populate=True)
    done, round_bytes, started = 0, _BUFFER_BYTES // 4, time.perf_counter()
    for source, _ in shards:
        at = 0
        while at < source.size and time.perf_counter() < started + _SAMPLE_SECONDS:
            end, table = min(source.size, at + round_bytes), CopyTable("load", source.file, access)
            for offset in range(at, end, _BUFFER_BYTES):
                nbytes = min(_BUFFER_BYTES, end - offset)
                table.add(offset, nbytes, address_of(buffer), _BUFFER_BYTES, owner=buffer)
            with closing(settings.open_job()) as job:
                job.submit(table)
                job.wait()
            done, at = done + end - at, end
            round_bytes = min(2 * round_bytes, _MOST_ROUND_BYTES)
    return done / (time.perf_counter() - started)
