"""Running an offload job."""

import gc
import importlib.util
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tensorlift._bench.contenders import LINK, Contender, Task, Tensors
from tensorlift._bench.libraries import import_library
from tensorlift._bench.offload.cases import CASES, RESIDENT, Case, Way, weight_bytes
from tensorlift._bench.probes import link_rate
from tensorlift._bench.rounds import Row
from tensorlift._bench.timing import timing
from tensorlift._frameworks.torch import bytes_of

_WARM_UPS = 2  # The first pass learns the order, and the second what follows its end.


class OffloadBench:
    def __init__(
        self, location: str, device: str, repeats: int, announce: Callable[[str], None]
    ) -> None:
        self._device, self._repeats, self._announce = device, repeats, announce
        import_library(False, task := Task(location, [], device, 0))
        self._load = task.state["load"]
        self._expected: Tensors = {}
        self._nbytes = 0

    def run(self, job: str, is_wanted: Callable[[Contender], bool]) -> dict[str, Any]:
        case, rows, self._expected = CASES[job], [], {}
        for way in (RESIDENT, *case.ways):
            row = Row(Contender(way.loader, way.setting, lambda _: None))
            if way is RESIDENT or (
                is_wanted(row.contender) and importlib.util.find_spec(way.module)
            ):
                self._take_turn(case, way, row)
                self._announce(f"{job}: {row.contender.name}: {row.error or _figures(row)}")
                rows.append(row)
        if torch.cuda.is_available():
            rows.insert(0, Row(LINK, timings=[self._nbytes / link_rate(self._device)]))
        facts = {"job": job, "title": case.title, "device": self._device, "bytes": self._nbytes}
        return facts | {"rows": [row.summary() for row in rows]}

    def _take_turn(self, case: Case, way: Way, row: Row) -> None:
        try:
            found = self._measure(case, way, row)
        except Exception as error:
            if way is RESIDENT:
                raise
            row.error = f"{type(error).__name__}: {str(error).strip()[:200]}"
        else:
            self._expected = self._expected or found
            if not all(map(torch.equal, found.values(), self._expected.values())):
                row.wrong_bytes, row.error = True, "the result differs from a resident model's"
        gc.collect()

    def _measure(self, case: Case, way: Way, row: Row) -> Tensors:
        """Returns the bytes of every result."""
        model = case.build(self._load(), self._device)
        self._nbytes = weight_bytes(model)
        if way.loader.startswith("tensorlift"):
            model.to("cpu")  # The peers take a quantised model as it is, with its scales resident.
        # To torch, the tests' GPU is the CPU.
        inputs = self._device if torch.cuda.is_available() else "cpu"
        with timing(first := Row(row.contender), watch_memory=False):
            streamed = way.set_up(model, self._device)
            case.timed(model, inputs, 0)
        row.details = {"Set-up s": first.timings}
        if streamed is not None:
            row.details["Streamed GB"] = [streamed / 1e9]
        found = self._rounds(partial(case.timed, model, inputs), row)
        if torch.cuda.is_available():
            row.details["On the GPU GB"] = [torch.cuda.memory_allocated() / 1e9]
        for name, work in case.also_timed.items() if hasattr(model.config, "vocab_size") else ():
            other = Row(row.contender)
            found[name] = self._rounds(partial(work, model, inputs), other)["output"]
            row.details[name] = [statistics.median(other.timings)]
        if case.checked:
            found |= case.checked(model, inputs, 0)
        return {name: bytes_of(it.contiguous()).cpu() for name, it in found.items()}

    def _rounds(self, work: Callable[[int], Tensors], row: Row) -> Tensors:
        """Returns the last result."""
        for number in range(1, _WARM_UPS):
            work(number)
        for number in range(_WARM_UPS, _WARM_UPS + self._repeats):
            with timing(row, watch_memory=False):
                result = work(number)
        return result


def _figures(row: Row) -> str:
    details = (f"{name} {it[0]:.3f}" for name, it in row.details.items())
    return ", ".join([f"{statistics.median(row.timings):.4f} s", *details])
