"""A whole benchmark, from its options to its results."""

import errno
import itertools
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensorlift
from tensorlift._bench import checkpoints, downloads, remote, training
from tensorlift._bench.contenders import LOAD, LOAD_AGAIN, Contender, Task, is_chosen
from tensorlift._bench.digest import expected_of_files
from tensorlift._bench.jobs import BenchJob, make_job
from tensorlift._bench.offload.cases import CASES
from tensorlift._bench.offload.run import OffloadBench
from tensorlift._bench.peers import installed_versions
from tensorlift._bench.rounds import Rounds
from tensorlift._bench.update import run as update
from tensorlift._load.checkpoint import Checkpoint
from tensorlift._os import page_cache
from tensorlift._os.machine import (
    CAN_RESTRICT_CPUS,
    available_memory,
    cpu_model,
    total_memory,
    undo_binding,
    usable_cpus,
)
from tensorlift._storage.resolve import is_url, resolve
from tensorlift._version import package_version

_PROBES = ("link", "disk")
_NEEDS_MINIO = "the s3 jobs start a server of their own: pass --minio with its program"
_LARGEST_WITHOUT_GPU = 2 * 10**9
_PROCESS_BYTES = 1 << 30  # About what a waiting process takes, on the host and on the GPU.


def run_benchmark(
    *,
    locations: Sequence[str],
    variant: str | None,
    shape: str | None,
    jobs: Sequence[str],
    loaders: Sequence[str],
    repeats: int,
    cpus: Sequence[int],
    scratch: Path,
    prefetch_from: Path | None,
    announce: Callable[[str], None],
    download: Callable[[str], None],
    minio: Path | None = None,
    link: float = 100e6,
) -> dict[str, Any]:
    """`download` copies the checkpoint at a URL into a folder. `link` is in bytes a second."""
    if not all(1 <= count <= usable_cpus() for count in cpus):
        raise ValueError(f"--cpus takes 1 to {usable_cpus()}, which is what this process may use")
    if cpus and not CAN_RESTRICT_CPUS:
        raise ValueError("--cpus needs Linux")
    undo_binding()
    gpu = torch.cuda.is_available()
    if "checkpoint" in jobs:
        if len(set(jobs)) > 1 or cpus:
            raise ValueError("the job checkpoint runs alone, and takes no --cpus")
        shapes = training.shapes_of(locations, variant, shape)
        with _scratch_folder(scratch) as output:
            found = training.run(shapes, Path(output), loaders, repeats, announce)
        return {"machine": _machine(gpu), **found}
    if update.TITLES.keys() & jobs:
        if set(jobs) - update.TITLES.keys() or cpus:
            raise ValueError("the update jobs run with no others, and take no --cpus")
        if "update-s3" in jobs and not minio:
            raise ValueError(_NEEDS_MINIO)
        given = locations or shape
        shapes = (
            training.shapes_of(locations, variant, shape)
            if given
            else update.default_shapes(scratch)
        )
        with _scratch_folder(scratch) as output:
            device = "cuda:0" if gpu else "cpu"
            bench = update.UpdateBench(shapes, device, Path(output), repeats, announce)
            found = bench.run(dict.fromkeys(jobs), loaders, minio, link)
        return {"machine": _machine(gpu), **found}
    if CASES.keys() & jobs:
        if set(jobs) - CASES.keys() or cpus or variant or len(locations) > 1:
            raise ValueError("the offload jobs run with no others, on one folder and on all CPUs")
        if not gpu:
            raise ValueError(f"the job {jobs[0]} needs a GPU")
        name = locations[0] if locations else shape or CASES[jobs[0]].shape
        source = nullcontext(name) if locations else _written(name, scratch, gpu, announce)
        with source as model, tensorlift.open(model) as checkpoint:
            offload = OffloadBench(model, "cuda:0", repeats, announce)
            tables = [offload.run(it, partial(_is_wanted, loaders)) for it in dict.fromkeys(jobs)]
            return _results(gpu, {}, name, checkpoint, tables)
    import_from = str(prefetch_from.resolve()) if prefetch_from else None
    versions = installed_versions(import_from)
    has_url = any(map(is_url, locations))
    usual = ["remote"] if has_url else ["cached", "host", "cold"] if gpu else ["cached", "cold"]
    names = dict.fromkeys(jobs or [it for it in usual if _can_run(make_job(it, gpu))])
    if "remote" in names and (variant or not has_url):
        raise ValueError("the job remote needs the URL of a checkpoint, and takes no --variant")
    fields = [(job := make_job(it, gpu), _field(job, loaders, versions)) for it in names]
    for job, _ in fields:
        if not _can_run(job):
            raise ValueError(f"the job {job.name} steers the page cache, which needs Linux")
    if all(it.loader in _PROBES for _, field in fields for it in field):
        raise ValueError(f"no installed loader matches {', '.join(map(repr, loaders))}")

    from_s3 = any(job.cache == "s3" for job, _ in fields)
    if from_s3 and not minio:
        raise ValueError(_NEEDS_MINIO)

    results = []
    with ExitStack() as servers:
        if locations:
            name, location = servers.enter_context(
                _given(locations, variant, scratch, announce, download)
            )
        else:
            name = shape or "dense, sized for this machine"
            location = servers.enter_context(_written(shape, scratch, gpu, announce))
        with tensorlift.open(location) as checkpoint:
            files = list(checkpoint.files)
            nbytes = sum(info.nbytes for info in checkpoint.values())
            if any(info.stored_nbytes != info.nbytes for info in checkpoint.values()):
                raise ValueError(
                    "the benchmark takes a plain checkpoint; --job packed packs a copy"
                )
            dtypes = {info.dtype for info in checkpoint.values()}
        for _, field in fields:
            field[:] = [it for it in field if not it.dtype or dtypes == {it.dtype}]
        copies = {}
        for copy in {it.copy for _, field in fields for it in field if it.copy}:
            announce(f"writing a copy: {copy}")
            into = servers.enter_context(_scratch_folder(scratch))
            copies[copy] = checkpoints.write_copy(files, into, copy)
        announce("reading the bytes that every loader must produce")
        expected = expected_of_files(
            files, "cuda" if gpu else "cpu", {job.cut for job, _ in fields}
        )
        torch.cuda.empty_cache()
        if from_s3 and minio:
            folder = Path(servers.enter_context(_scratch_folder(scratch)))
            port = servers.enter_context(remote.served(minio, folder, files))
        counts: Sequence[int | None] = cpus or [None]
        for (job, field), count in itertools.product(fields, counts):
            digests, kept = expected[job.cut]
            with ExitStack() as held:
                writes = "save" in job.name or job.cache == "s3"
                output = held.enter_context(_scratch_folder(scratch)) if writes else ""
                task = Task(location, files, job.device, kept, output, len(digests), count)
                task, relay = replace(task, copies=copies), None
                rate = _rate_of(job, link, nbytes)
                if job.cache == "s3":
                    task, relay = held.enter_context(remote.reached(port, job.latency, rate, task))
                if job.cache == "remote":
                    task = replace(task, location=_one_or_list(locations))
                at_once = _at_once(nbytes, gpu)
                rounds = Rounds(job, task, digests, at_once, import_from, announce, relay)
                rows = [row.summary() for row in rounds.run(field, repeats)]
            title = f"{job.title}, on {count} CPU{'s' * (count > 1)}" if count else job.title
            title += f", over a link of {rate / 1e6:,.0f} MB/s" if rate else ""
            facts = {"job": job.name, "title": title, "device": job.device, "bytes": kept}
            results.append(facts | {"cpus": count or usable_cpus(), "rows": rows})

    return _results(gpu, versions, name, checkpoint, results)


def _results(
    gpu: bool,
    versions: Mapping[str, str | None],
    name: str,
    checkpoint: Checkpoint,
    jobs: list[Any],
) -> dict[str, Any]:
    return {
        "machine": _machine(gpu),
        "versions": {"tensorlift": package_version(), "torch": torch.__version__, **versions},
        "checkpoint": {
            "name": name,
            "bytes": sum(info.nbytes for info in checkpoint.values()),
            "tensors": len(checkpoint),
            "files": len(checkpoint.files),
        },
        "jobs": jobs,
    }


def _rate_of(job: BenchJob, link: float, nbytes: int) -> float | None:
    if job.link == "imports":
        return nbytes / downloads.seconds_of_imports()
    return link if job.link == "given" else None


def _can_run(job: BenchJob) -> bool:
    return page_cache.STEERABLE or job.cache in ("cached", "remote")


def _field(
    job: BenchJob, patterns: Sequence[str], versions: dict[str, str | None]
) -> list[Contender]:
    return [c for c in job.contenders if versions.get(c.loader, "ours") and _is_wanted(patterns, c)]


def _is_wanted(patterns: Sequence[str], contender: Contender) -> bool:
    name = (LOAD if contender is LOAD_AGAIN else contender).name
    return contender.loader in _PROBES or contender.oracle or is_chosen(name, patterns)


def _one_or_list(locations: Sequence[str]) -> str | list[str]:
    return locations[0] if len(locations) == 1 else list(locations)


@contextmanager
def _given(
    locations: Sequence[str],
    variant: str | None,
    scratch: Path,
    announce: Callable[[str], None],
    download: Callable[[str], None],
) -> Iterator[tuple[str, str | list[str]]]:
    """Gives the checkpoint's name and its local path. A remote one is downloaded first."""
    with closing(resolve(_one_or_list(locations), variant)) as shards:
        name, files = shards.name, [shard.source.name for shard in shards.files]
    if not any(map(is_url, locations)):
        yield name, files if variant else _one_or_list(locations)
        return
    with _scratch_folder(scratch) as folder:
        announce("copying the checkpoint to this machine")
        download(folder)
        yield name, folder


@contextmanager
def _written(
    shape: str | None, scratch: Path, gpu: bool, announce: Callable[[str], None]
) -> Iterator[str]:
    free_disk = shutil.disk_usage(scratch).free
    if shape:
        shapes = checkpoints.SHAPES[shape]()
    else:
        # Some peers hold the checkpoint twice, and the page cache holds it once more.
        room = torch.cuda.mem_get_info()[0] // 3 if gpu else _LARGEST_WITHOUT_GPU
        shapes = checkpoints.dense_within(min(room, available_memory() // 4, free_disk // 2))
    size = checkpoints.total_bytes(shapes)
    if size > free_disk:
        cause = f"The checkpoint needs {size:,} bytes; choose another folder with --scratch"
        raise OSError(errno.ENOSPC, cause, str(scratch))
    with _scratch_folder(scratch) as folder:
        announce(f"writing a checkpoint of {size / 1e9:.2f} GB")
        checkpoints.write_checkpoint(shapes, Path(folder))
        yield folder


def _scratch_folder(scratch: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tensorlift-bench-", dir=scratch)


def _at_once(nbytes: int, gpu: bool) -> int:
    spare = available_memory() - 3 * nbytes
    if gpu:
        spare = min(spare, torch.cuda.mem_get_info()[0] - 3 * nbytes)
    return max(1, min(2 * usable_cpus(), spare // _PROCESS_BYTES))


def _machine(gpu: bool) -> dict[str, Any]:
    return {
        "gpu": torch.cuda.get_device_name(0) if gpu else None,
        "cpu": cpu_model(),
        "cpus": usable_cpus(),
        "memory_bytes": total_memory(),
        "system": platform.system(),
        "kernel": platform.release(),
    }
