"""The contenders that load from an S3 server."""

import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import tensorlift
import tensorlift.distributed
from tensorlift._bench import drop_in, peers, s3_server
from tensorlift._bench.contenders import LOAD, Contender, Task, Tensors
from tensorlift._bench.digest import digests_of_tensors
from tensorlift._bench.s3_server import BUCKET, Relay
from tensorlift._os import page_cache
from tensorlift._os.files import write_at

RANKS = 4

_DOWNLOAD_BYTES = 16 << 20


@contextmanager
def served(program: Path, folder: Path, files: Sequence[str]) -> Iterator[int]:
    """Gives the port of a server that holds these files."""
    with s3_server.minio(program, folder / "s3") as port:
        store = store_at(s3_server.client_environment(port))
        for file in [*map(Path, files), *Path(files[0]).parent.glob("*.json")]:
            store.put(file.name, file, chunk_size=64 << 20)
        page_cache.flush_all()
        yield port


@contextmanager
def reached(
    port: int, latency: float | None, rate: float | None, task: Task
) -> Iterator[tuple[Task, Relay | None]]:
    """The task as its contenders see it. With no latency at all there is no relay."""
    with (
        closing(Relay(port, latency or 0, rate)) as relay,
        tempfile.TemporaryDirectory(dir=Path(task.output).parent) as kept,
    ):
        urls = [f"s3://{BUCKET}/{Path(file).name}" for file in task.files]
        environment = s3_server.client_environment(port if latency is None else relay.port)
        yield (
            replace(
                task,
                location=urls[0] if len(urls) == 1 else urls,
                files=urls,
                environment=environment,
                state={"local_files": task.files, "kept": kept},
            ),
            None if latency is None else relay,
        )


def store_at(environment: Any) -> Any:
    keys = ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION")
    return importlib.import_module("obstore.store").S3Store(
        BUCKET, config={key: environment[key] for key in keys}, client_options={"allow_http": True}
    )


def _download_and_load(task: Task) -> Tensors:
    store, load_file = store_at(os.environ), importlib.import_module("safetensors.torch").load_file
    tensors: Tensors = {}
    for key in (url.rpartition("/")[2] for url in task.files):
        with tempfile.NamedTemporaryFile(dir=task.output) as copy, ThreadPoolExecutor(16) as pool:
            size = store.head(key)["size"]

            def fetch(start: int, key: str = key, size: int = size) -> None:
                content = store.get_range(key, start=start, end=min(size, start + _DOWNLOAD_BYTES))
                write_at(copy.fileno(), memoryview(content), start)

            list(pool.map(fetch, range(0, size, _DOWNLOAD_BYTES)))
            loaded = load_file(copy.name, device=task.device).items()
            tensors |= {name: it.clone() if it.is_cpu else it for name, it in loaded}
    return tensors


def _streamer(threads: int | None) -> Contender:
    environment = {"RUNAI_STREAMER_CONCURRENCY": str(threads)} if threads else {}
    setting = f"concurrency {threads}" if threads else "default"
    return Contender(peers.RUNAI, setting, peers.by_runai, "runai_model_streamer", environment)


def _join(rank: int, meeting: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # As under torchrun.
    # Not a file:// URL, which would misread a relative path, or one with "#" or "?".
    store = dist.FileStore(meeting, RANKS)  # type: ignore[attr-defined]  # Public, yet unlisted.
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)


def _other_rank(rank: int, meeting: str, task: Task, answers: Any) -> None:
    _join(rank, meeting)
    answers.put(digests_of_tensors(_load_together(task)))


def _start_ranks(task: Task) -> None:
    context, meeting = multiprocessing.get_context("spawn"), os.path.join(task.output, "meeting")
    answers = context.SimpleQueue()
    for rank in range(1, RANKS):
        context.Process(
            target=_other_rank, args=(rank, meeting, task, answers), daemon=True
        ).start()
    _join(0, meeting)
    task.state["answers"] = answers


def _load_together(task: Task) -> Tensors:
    return tensorlift.distributed.load(task.location)


def _of_every_rank(task: Task, tensors: Tensors) -> Tensors:
    own = digests_of_tensors(tensors)
    if any(task.state["answers"].get() != own for _ in range(1, RANKS)):
        raise RuntimeError("the ranks hold different bytes")
    return own


_OURS = replace(LOAD, module="obstore")
LOADERS = [
    _OURS,
    *map(_streamer, (None, 1, 2, 4)),
    Contender(
        "safetensors", "download, load_file and clone", _download_and_load, "safetensors.torch"
    ),
]
ROWS = [replace(drop_in.slicers(0)[0], module="obstore")]
TOGETHER = [
    Contender(
        "tensorlift.distributed.load",
        f"{RANKS} ranks",
        _load_together,
        "obstore",
        prepare=_start_ranks,
        collect=_of_every_rank,
    )
]
