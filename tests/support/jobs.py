"""Each kind of `Job`, with tables and files for it. A new one joins by a line in `KINDS`."""

import os
import random
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from support.fake_gpu import hide_driver
from tensorlift import IO
from tensorlift._frameworks import open_device
from tensorlift._pump import Access, CopyTable, File, NativeJob, _native, open_pump_job
from tensorlift._pump.framework import FrameworkJob
from tensorlift._pump.portable.file import Handle
from tensorlift._pump.portable.job import PortableJob
from tensorlift._pump.settings import Settings
from tensorlift._storage.remote.job import RemoteJob
from tensorlift._storage.remote.trees import WebTree

SETTINGS = Settings(threads=3, chunk_bytes=64 << 10, slots=4, cpus=())
BY_FRAMEWORK = SETTINGS._replace(by_framework=True)
CONTENT = random.Random(0).randbytes(6 << 20)


class Kind(NamedTuple):
    open: Callable
    handle: type
    writes: bool = False
    device: str = "cpu"
    by_ring: bool = False
    served: bool = False
    web: Any = None  # The server, during a test.


def ring_job(sums):
    return open_pump_job(BY_FRAMEWORK, sums)


def remote_job(sums, settings=SETTINGS):
    return RemoteJob(settings, sums, IO())


def remote_ring_job(sums):
    return remote_job(sums, BY_FRAMEWORK)


def inline_job(sums):
    return open_pump_job(SETTINGS._replace(threads=0), sums)


def ring_of_portable_jobs(sums):
    return FrameworkJob(SETTINGS, sums, lambda: PortableJob(SETTINGS, sums))


KINDS = {
    "native": Kind(partial(NativeJob, SETTINGS), _native.File, True),
    "native-gpu": Kind(partial(NativeJob, SETTINGS), _native.File, True, "cuda"),
    "portable": Kind(partial(PortableJob, SETTINGS), Handle, True),
    "ring": Kind(ring_job, _native.File, True, "cuda", by_ring=True),
    "ring-portable": Kind(ring_of_portable_jobs, Handle, True, "cuda", by_ring=True),
    "ring-host": Kind(ring_job, _native.File, True),
    "inline": Kind(inline_job, _native.File),
    "inline-portable": Kind(inline_job, Handle),
    "remote": Kind(remote_job, _native.File, served=True),
    "remote-gpu": Kind(remote_job, _native.File, False, "cuda", served=True),
    "remote-ring": Kind(remote_ring_job, _native.File, False, "cuda", by_ring=True, served=True),
    # A remote checkpoint may have local files too.
    "mixed": Kind(remote_job, _native.File),
    "mixed-ring": Kind(remote_ring_job, _native.File, False, "cuda", by_ring=True),
}


def each_of(names):
    on_gpu = [pytest.mark.gpu] if torch.cuda.is_available() else []
    cases = [pytest.param(it, marks=on_gpu if KINDS[it].device == "cuda" else []) for it in names]
    return pytest.mark.parametrize("kind", cases, indirect=True)


every_job = each_of(KINDS)
every_writer = each_of([name for name, kind in KINDS.items() if kind.writes])
with_a_server = each_of([name for name, kind in KINDS.items() if kind.served])
with_local_files = each_of([name for name, kind in KINDS.items() if not kind.served])


@pytest.fixture
def kind(request, monkeypatch):
    kind = KINDS[request.param]
    if kind.device == "cuda" and not torch.cuda.is_available():
        request.getfixturevalue("fake_gpu")
    if kind.by_ring:
        hide_driver(monkeypatch.setattr)
    return kind._replace(web=request.getfixturevalue("web")) if kind.served else kind


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(CONTENT)
    return tmp_path / "data"


def on_disk(kind, path, flags=os.O_RDONLY):
    if kind.served:
        if not (link := kind.web.root / path.name).exists():
            link.symlink_to(path)
        return closing(WebTree(kind.web.url).open(f"/{path.name}"))
    return closing(File("data", kind.handle.adopt(os.open(path, flags), len(CONTENT))))


def in_memory(kind, content, begin=0):
    return closing(File("data", kind.handle.in_memory(content, begin)))


def memory_of(kind, content):
    array = np.frombuffer(content, np.uint8).copy()
    if kind.device == "cpu":
        return array, array.ctypes.data
    values = torch.from_numpy(array)
    tensor = open_device("torch", kind.device).empty_like(values).copy_(values)
    return tensor, tensor.data_ptr()


def table_for(kind, verb, file, access):
    return CopyTable(verb, file, access, open_device("torch", kind.device).gpu_stream())


def reading(kind, file, *rows):
    """Each row is an offset, a length, and perhaps a pattern. Its memory has guard bytes."""
    table = table_for(kind, "load", file, Access.READ)
    for number, (offset, nbytes, *pattern) in enumerate(rows):
        (owner, address), name = memory_of(kind, b"\7" * (nbytes + 6)), f"t{number}"
        table.add(
            offset, nbytes, address, len(owner), *pattern, owner=owner, start=3, tensor_name=name
        )
    return table


def writing(kind, file, *rows):
    table = table_for(kind, "save", file, Access.WRITE)
    for offset, nbytes in rows:
        owner, address = memory_of(kind, CONTENT[offset : offset + nbytes])
        table.add(offset, nbytes, address, nbytes, owner=owner, tensor_name="w")
    return table


def landed(table):
    contents = [torch.as_tensor(row.owner).cpu().numpy().tobytes() for row in table.rows]
    assert all(it[:3] + it[-3:] == b"\7" * 6 for it in contents)
    return [it[3:-3] for it in contents]


def run(kind, table, summing=True):
    with closing(kind.open(summing)) as job:
        job.submit(table)
        job.wait()
        return job.checksums(0) if summing else None
