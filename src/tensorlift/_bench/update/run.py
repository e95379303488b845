"""Running the update jobs."""

import errno
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import tensorlift
from tensorlift._bench import checkpoints, disk, remote, s3_server
from tensorlift._bench.checkpoints import Shapes
from tensorlift._bench.contenders import Contender, is_chosen
from tensorlift._bench.probes import link_rate
from tensorlift._bench.rounds import Row
from tensorlift._bench.timing import peaks, timing
from tensorlift._bench.update import followers, weights
from tensorlift._bench.update.followers import TrainingStep, Updater
from tensorlift._bench.update.weights import Weights
from tensorlift._encodings.delta.record import MAX_CHAIN
from tensorlift._os.machine import available_memory
from tensorlift._save.outcome import wait_for_saves
from tensorlift._version import package_version

CHAIN = 50
TITLES = {
    "update": "the server's pause, with 1% of the values changed",
    "update-publish": "publishing a step, from the second on",
    "update-chain": "a new server loads a cached checkpoint",
    "update-s3": "from the trainer to the server through S3, at {:,.0f} MB/s each way",
}
_WHOLE = "a whole checkpoint"
_LARGEST_WITHOUT_GPU = 600 * 10**6


def default_shapes(scratch: Path) -> Shapes:
    """The device holds the model three times, and so may the host and the disk."""
    room = torch.cuda.mem_get_info()[0] // 4 if torch.cuda.is_available() else _LARGEST_WITHOUT_GPU
    free_disk = shutil.disk_usage(scratch).free
    return checkpoints.dense_within(min(room, available_memory() // 6, free_disk // 3))


class UpdateBench:
    def __init__(
        self,
        shapes: Shapes,
        device: str,
        scratch: Path,
        repeats: int,
        announce: Callable[[str], None],
    ) -> None:
        self._shapes, self._device, self._scratch = shapes, device, scratch
        self._repeats, self._announce = repeats, announce
        self._nbytes = checkpoints.total_bytes(shapes)
        self._plain, self._steps = scratch / "plain", scratch / "history"
        self._rows: dict[str, dict[str, Row]] = {job: {} for job in TITLES}
        self._step = 0

    def run(
        self, jobs: Collection[str], patterns: Sequence[str], minio: Path | None, link: float
    ) -> dict[str, Any]:
        """`patterns` choose among the ways to update. `link` is in bytes a second."""
        local = set(jobs) - {"update-s3"}
        kinds = _updaters(patterns) if "update" in jobs else []
        self._check_room(2.5 * bool(local) + (3 + self._repeats) * ("update-s3" in jobs))
        self._announce("making the model")
        self._trainer = weights.allocate(self._shapes, self._device)
        self._server = weights.allocate(self._shapes, self._device)
        for tensor in self._trainer.values():
            tensor.normal_(std=0.02)
        if local:
            self._measure_link()
            self._save_plainly(self._repeats if "update-publish" in jobs else 1)
            self._announce("saving the first step")
            history = tensorlift.History(self._steps, full_every=MAX_CHAIN)
            history.save(self._trainer, 0)
            self._follow(history, kinds)
            if "update-chain" in jobs:
                self._load_chain(history)
        if "update-s3" in jobs and minio:
            self._through_s3(minio, link)
        facts = {"device": self._device, "bytes": self._nbytes}
        rows = {job: [it.summary() for it in self._rows[job].values()] for job in jobs}
        versions = {"tensorlift": package_version(), "torch": torch.__version__}
        return {
            "versions": versions | ({"zstandard": _zstd_version()} if "update" in jobs else {}),
            "checkpoint": {
                "name": f"{self._nbytes / 2e9:.2f}B parameters",
                "bytes": self._nbytes,
                "tensors": len(self._shapes),
                "files": len(_files_in(self._plain)) or 1,
            },
            "jobs": [
                {"job": job, "title": TITLES[job].format(link / 1e6), **facts, "rows": rows[job]}
                for job in jobs
            ],
        }

    def _check_room(self, copies: float) -> None:
        if (size := int(copies * self._nbytes)) > shutil.disk_usage(self._scratch).free:
            cause = f"The checkpoints need {size:,} bytes; choose another folder with --scratch"
            raise OSError(errno.ENOSPC, cause, str(self._scratch))

    def _measure_link(self) -> None:
        for job, to_host in (("update", False), ("update-publish", True), ("update-chain", False)):
            if torch.cuda.is_available():
                row = self._row(job, "link", "pinned copy", checked=False)
                row.timings.append(self._nbytes / link_rate(self._device, to_host))
                self._announce(f"{job}: {_latest_figures(row)}")

    def _save_plainly(self, times: int) -> None:
        """And loads that checkpoint, into the server and into new tensors."""
        saved = self._row("update-publish", "tensorlift.save", f"{_WHOLE}, durable")
        for _ in range(times):
            self._announce(saved.contender.name)
            shutil.rmtree(self._plain, ignore_errors=True)
            with timing(saved):
                tensorlift.save(self._trainer, self._plain)
        disk.ensure_cached(_files_in(self._plain))
        into = self._row("update", "tensorlift.load_into", _WHOLE)
        for _ in range(1 + self._repeats):
            self._empty_server()
            with self._turn(into), timing(into):
                tensorlift.load_into(self._server, self._plain)
            self._check(self._server, into, saved)
        into.warm_up = into.timings.pop(0) if into.timings else None
        self._load(self._row("update-chain", "tensorlift.load", _WHOLE), self._plain)

    def _follow(self, history: tensorlift.History, kinds: Sequence[type[Updater]]) -> None:
        """A warm-up step and the timed ones, each of which every updater then applies."""
        updaters: dict[Row, Updater] = {}
        weights.copy(self._server, self._trainer)
        for kind in kinds:
            with self._turn(row := self._row("update", kind.loader, kind.setting)):
                updaters[row] = kind(self._server, self._steps, self._scratch)
        old = weights.allocate(self._shapes, self._device)
        paused = self._row("update-publish", "tensorlift.History", "a delta, the pause")
        durable = self._row("update-publish", "tensorlift.History", "a delta, until durable")
        for _ in range(1 + self._repeats):
            weights.copy(old, self._trainer)
            changes = self._train()
            with timing(durable):
                with timing(paused, watch_memory=False):
                    saving = history.save(self._trainer, self._step, wait=False)
                saving.result()
            wait_for_saves()  # The trainer's work on its host copy would slow the server down.
            step = TrainingStep(self._step, old, self._trainer, self._folder())
            weights.copy(self._server, old)
            tensorlift.load_into(self._server, step.folder)
            self._check(self._server, paused, durable)
            for row, updater in updaters.items():
                if not row.error:
                    with self._turn(row):
                        self._update(row, updater, step, changes)
        for row in (paused, durable, *updaters):
            row.warm_up = row.timings.pop(0) if row.timings else None

    def _update(self, row: Row, updater: Updater, step: TrainingStep, changes: int) -> None:
        files = updater.publish(step)
        disk.ensure_cached(list(map(str, files)))
        weights.copy(self._server, step.old)
        with peaks(row, held_bytes=updater.held_bytes):
            started = time.perf_counter()
            updater.fetch(step)
            row.details.setdefault("Ahead s", []).append(time.perf_counter() - started)
            with timing(row, watch_memory=False):
                updater.apply(step)
        bits = 8 * sum(it.stat().st_size for it in files) / max(1, changes)
        row.details.setdefault("Bits a change", []).append(bits)
        self._check(self._server, row)

    def _load_chain(self, history: tensorlift.History) -> None:
        while self._step < CHAIN:
            self._train()
            history.save(self._trainer, self._step, wait=False)
        wait_for_saves()
        disk.ensure_cached(_files_in(self._steps))
        row = self._row("update-chain", "tensorlift.load", f"a chain of {self._step} deltas")
        self._load(row, self._folder())

    def _load(self, row: Row, folder: Path) -> None:
        for _ in range(1 + self._repeats):
            with self._turn(row):
                tensorlift.release()  # As in a new process, nothing is pinned or allocated yet.
                torch.cuda.empty_cache()
                with timing(row, new_bytes=self._nbytes):
                    loaded = tensorlift.load(folder, device=self._device)
                self._check(loaded, row)
                del loaded
        row.warm_up = row.timings.pop(0) if row.timings else None

    def _through_s3(self, program: Path, link: float) -> None:
        with s3_server.minio(program, self._scratch / "s3") as port:
            for setting, full_every in (("deltas", MAX_CHAIN), ("whole checkpoints", 1)):
                row = self._row("update-s3", "tensorlift.History", setting)
                with self._turn(row), closing(s3_server.Relay(port, 0)) as relay:
                    store = remote.store_at(s3_server.client_environment(relay.port))
                    options = {"store": store, "io": tensorlift.IO(download_dir=False)}
                    trainer = tensorlift.History(f"{full_every}", full_every=full_every, **options)
                    server = tensorlift.History(f"{full_every}", **options)
                    trainer.save(self._trainer, self._step)
                    server.load(into=self._server)
                    relay.limit_both_ways(link)
                    for _ in range(self._repeats):
                        self._train()
                        with timing(row):
                            trainer.save(self._trainer, self._step)
                            server.load(server.wait(), into=self._server)
                        self._check(self._server, row)

    def _train(self) -> int:
        self._step += 1
        self._announce(f"training step {self._step}")
        return weights.train(self._trainer)

    def _folder(self) -> Path:
        return self._steps / f"step-{self._step:08}"

    def _empty_server(self) -> None:
        for tensor in self._server.values():
            tensor.zero_()

    def _check(self, found: Weights, *rows: Row) -> None:
        if found.keys() != self._trainer.keys() or not weights.are_equal(found, self._trainer):
            for row in rows:
                row.wrong_bytes, row.error = True, row.error or "wrong or missing tensors"
        for row in rows:
            self._announce(_latest_figures(row))

    def _row(self, job: str, loader: str, setting: str, checked: bool = True) -> Row:
        contender = Contender(loader, setting, lambda task: None, checked=checked)
        return self._rows[job].setdefault(contender.name, Row(contender))

    @contextmanager
    def _turn(self, row: Row) -> Iterator[None]:
        self._announce(row.contender.name)
        try:
            yield
        except Exception as error:
            row.error = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
            self._announce(_latest_figures(row))


def _latest_figures(row: Row) -> str:
    figures = [f"{it:.4f} s" for it in row.timings[-1:]]
    figures += [f"{name} {values[-1]:.4g}" for name, values in row.details.items()]
    figures += [f"{name} {nbytes:,}" for name, nbytes in row.peaks.items()]
    return f"{row.contender.name}: {row.error or ', '.join(figures)}"


def _updaters(patterns: Sequence[str]) -> list[type[Updater]]:
    kinds: list[type[Updater]] = [followers.FromHistory, followers.FromDelta]
    kinds += [followers.XorAndZstd] if _zstd_version() else []
    kinds.append(followers.IndicesAndValues)
    if found := [it for it in kinds if is_chosen(f"{it.loader}, {it.setting}", patterns)]:
        return found
    raise ValueError(f"no installed loader matches {', '.join(map(repr, patterns))}")


def _zstd_version() -> str | None:
    return next((it.version for it in metadata.distributions(name="zstandard")), None)


def _files_in(folder: Path) -> list[str]:
    return sorted(map(str, folder.rglob("*.safetensors")))
