"""Running a job: a warm-up round, then timed rounds in which the contenders take turns."""

import random
import shutil
import statistics
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorlift._bench import disk
from tensorlift._bench.contenders import LOAD, LOAD_AGAIN, Contender, Task
from tensorlift._bench.jobs import BenchJob
from tensorlift._bench.peers import PREFETCH
from tensorlift._bench.process import TrialError, TrialProcess
from tensorlift._bench.s3_server import Relay
from tensorlift._text import listed

# A setting that lost to another of its own loader by this much in the warm-up is not run again.
_HOPELESS_SECONDS = 0.25
# Nor is a slow peer that took this many times as long as the fastest loader.
_FAR_BEHIND = 7
_SLOW_SECONDS = 10
_BYTE_FIGURES = (
    "fetched_bytes",
    "extra_host_bytes",
    "extra_gpu_bytes",
    "host_bytes",
    "pinned_cache_bytes",
    "gpu_bytes",
    "gpu_allocated_bytes",
    "gpu_reserved_bytes",
)


@dataclass(eq=False)
class Row:
    contender: Contender
    warm_up: float | None = None
    timings: list[float] = field(default_factory=list)
    cpu_timings: list[float] = field(default_factory=list)  # The warm-up's comes first.
    peaks: dict[str, int] = field(default_factory=dict)
    details: dict[str, list[float]] = field(default_factory=dict)  # A contender's own figures.
    error: str | None = None
    wrong_bytes: bool = False

    def summary(self) -> dict[str, Any]:
        timings = self.timings or ([] if self.warm_up is None else [self.warm_up])
        cpu_timings = self.cpu_timings[1:] or self.cpu_timings
        checked = self.contender.checked and (self.wrong_bytes or bool(timings))
        return {
            "name": self.contender.name,
            "loader": self.contender.loader,
            "median_seconds": statistics.median(timings) if timings and not self.error else None,
            "seconds": self.timings,
            "cpu_seconds": statistics.median(cpu_timings) if cpu_timings else None,
            "warm_up_seconds": self.warm_up,
            **{name: self.peaks.get(name) for name in _BYTE_FIGURES},
            "details": {name: statistics.median(it[1:] or it) for name, it in self.details.items()},
            "bytes_correct": not self.wrong_bytes if checked else None,
            "error": self.error,
        }


@dataclass
class Rounds:
    job: BenchJob
    task: Task
    digests: Mapping[str, str]
    at_once: int  # How many processes may wait their turn together.
    prefetch_from: str | None
    announce: Callable[[str], None]
    relay: Relay | None = None

    def run(self, contenders: list[Contender], repeats: int) -> list[Row]:
        rows = [Row(contender) for contender in contenders]
        turns = [(row, 0) for row in rows]
        turns += [(row, n) for n in range(1, repeats + 1) for row in _shuffled(rows, n)]
        # Processes start together, since none may be importing while another is timed.
        while group := [turn for turn in turns if self._is_due(rows, *turn)][: self.at_once]:
            turns = turns[turns.index(group[-1]) + 1 :]
            self.announce(f"{self.job.title}: starting processes")
            with ExitStack() as stack:
                processes = [stack.enter_context(closing(self._start(*turn))) for turn in group]
                for process in processes:
                    process.wait_until_ready()
                for (row, number), process in zip(group, processes, strict=True):
                    if self._is_due(rows, row, number):
                        label = f"round {number} of {repeats}" if number else "warm-up"
                        self.announce(f"{self.job.title}: {label}: {row.contender.name}")
                        self._take_turn(rows, row, process)
        return rows

    def _is_due(self, rows: list[Row], row: Row, number: int) -> bool:
        warming_up = any(it.warm_up is None and not it.error for it in rows)
        return not row.error and (not number or warming_up or row in _worth_repeating(rows))

    def _take_turn(self, rows: list[Row], row: Row, process: TrialProcess) -> None:
        loads = (it.summary()["median_seconds"] for it in rows if it.contender is LOAD)
        try:
            self._prepare_cache(row.contender)
            before = self.relay.answered_bytes if self.relay else 0
            figures = process.run(next(loads, None) or 0)
            if self.relay:
                figures["fetched_bytes"] = self.relay.answered_bytes - before
            self._record(row, figures)
        except TrialError as error:
            row.error = str(error)
        if self.task.output:
            for written in Path(self.task.output).iterdir():
                shutil.rmtree(written) if written.is_dir() else written.unlink()

    def _start(self, row: Row, number: int) -> TrialProcess:
        import_from = self.prefetch_from if row.contender.loader == PREFETCH else None
        return TrialProcess(self.job.name, row.contender, self.task, number == 0, import_from)

    def _prepare_cache(self, contender: Contender) -> None:
        files = self.task.copies[contender.copy] if contender.copy else self.task.files
        if self.job.cache in ("s3", "remote"):
            return
        if self.job.cache == "small-pages":
            # The first load moves each page to the kernel's active list, at a cost that the next
            # one would be spared.
            disk.evict(files)
        if self.job.cache != "cold":
            disk.ensure_cached(files, small_pages=self.job.cache == "small-pages")
            if (share := disk.cached_share(files)) is not None and share < 0.9:
                raise TrialError("the checkpoint does not fit in the page cache")
        elif contender is not LOAD_AGAIN:
            disk.evict(files)
            if (disk.cached_share(files) or 0) > 0.1:
                raise TrialError("the files stay cached: they are on tmpfs, or mapped elsewhere")

    def _record(self, row: Row, figures: dict[str, Any]) -> None:
        if row.contender.oracle and row.warm_up is None:
            self.digests = figures["digests"]
        if row.contender.checked and (found := figures.get("digests", {})) != self.digests:
            wrong = sorted({name for name, _ in found.items() ^ self.digests.items()})
            row.wrong_bytes = True
            raise TrialError(f"wrong or missing tensors: {listed(wrong)}")
        if row.warm_up is None:
            row.warm_up = figures["seconds"]
        else:
            row.timings.append(figures["seconds"])
        if "cpu_seconds" in figures:
            row.cpu_timings.append(figures["cpu_seconds"])
        for name, value in figures.get("details", {}).items():
            row.details.setdefault(name, []).append(value)
        for name in figures.keys() & _BYTE_FIGURES:
            row.peaks[name] = max(row.peaks.get(name, 0), figures[name])


def _worth_repeating(rows: list[Row]) -> list[Row]:
    warmed = [(row.contender, row.warm_up) for row in rows if row.warm_up and not row.error]
    fastest = min((seconds for contender, seconds in warmed if contender.checked), default=0)

    def hopeless(contender: Contender, seconds: float) -> bool:
        if contender.loader.startswith("tensorlift"):
            return False
        own_best = min(other for rival, other in warmed if rival.loader == contender.loader)
        if contender.setting.endswith("load_file"):  # Different work, not a different setting.
            own_best = seconds
        far_behind = contender.checked and seconds > max(_SLOW_SECONDS, _FAR_BEHIND * fastest)
        return far_behind or seconds > own_best + _HOPELESS_SECONDS

    kept = [contender for contender, seconds in warmed if not hopeless(contender, seconds)]
    return [row for row in rows if row.contender in kept]


def _shuffled(rows: list[Row], seed: int) -> list[Row]:
    """A new order each round, so that no contender always follows the same one."""
    order = [row for row in rows if row.contender is not LOAD_AGAIN]
    random.Random(seed).shuffle(order)
    for again in (row for row in rows if row.contender is LOAD_AGAIN):
        after = [place + 1 for place, row in enumerate(order) if row.contender is LOAD]
        order.insert(after[0] if after else len(order), again)
    return order
