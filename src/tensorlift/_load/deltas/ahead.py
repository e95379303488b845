"""Fetching deltas into host memory in advance, so that an update waits for no storage."""

from collections.abc import Collection
from contextlib import closing

from tensorlift._frameworks import open_device
from tensorlift._load.plan import Planner
from tensorlift._os.memory import allocate
from tensorlift._pump import IO, CopyTable, File, address_of
from tensorlift._storage.chain import DeltaShard
from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.tree import Shard

_SMALL_BYTES = 1 << 20  # A larger tensor that is stored whole streams when it is loaded.


def bytes_ahead(shard: DeltaShard) -> int:
    return sum(shard.header.entries[name].stored_nbytes for name in _names(shard))


def fetch_ahead(shard: DeltaShard, io: IO) -> None:
    """The bytes are checked when they are used, as if they came from the file."""
    (source, header), nbytes = shard, bytes_ahead(shard)
    if not nbytes:
        return
    memory = memoryview(allocate(header.data_start + nbytes, huge_pages=True))
    settings = Planner(io).settings({shard: nbytes}, [open_device("numpy", None)])
    table, offsets, end = CopyTable("load", source.file, settings.access[header]), {}, 0
    for name in _names(shard):
        entry = header.entries[name]
        table.add(
            header.data_start + entry.data_offsets[0],
            entry.stored_nbytes,
            address_of(memory),
            len(memory),
            owner=memory,
            start=header.data_start + end,
            tensor_name=name,
        )
        offsets[name] = (end, end := end + entry.stored_nbytes)
    with closing(settings.open_job()) as job:
        job.submit(table)
        job.wait()
    source.check_unchanged()
    copy = LocalSource(File.in_memory(source.name, memory), len(memory), None)
    shard.ahead = Shard(copy, header), offsets


def _names(shard: DeltaShard) -> Collection[str]:
    entries = {name: shard.delta_entry(name) for name in shard.header.entries}
    return [
        name
        for name, it in entries.items()
        if it.stored_nbytes and (it.delta.blocks or it.stored_nbytes <= _SMALL_BYTES)
    ]
