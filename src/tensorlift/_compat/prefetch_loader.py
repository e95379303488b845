"""safetensors 0.9's `prefetch`, which loads tensors onto a GPU in the background."""

import operator
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Self

from tensorlift._compat import arguments
from tensorlift._compat.handle import OpenFile
from tensorlift._format.dtypes import DTYPES
from tensorlift._frameworks import Tensor, device_for
from tensorlift._load.run import LoadRun
from tensorlift._pump import IO
from tensorlift._text import printable
from tensorlift.errors import SafetensorError

DEFAULT_THREADS = 8


class PrefetchLoader:
    """Tensors that are loading in the background. Each is handed out once, and owns its memory."""

    def __init__(self, names: list[str], run: LoadRun) -> None:
        self._names = dict.fromkeys(names)
        self._untaken = set(names)
        self._arrived: dict[str, Tensor] = {}
        self._run: LoadRun | None = run
        self._lock = threading.Lock()
        run.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _exc_type: object, _exc_value: object, _traceback: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that have not been taken."""
        self._running()
        return self._untaken_tensors()

    def names(self) -> list[str]:
        """The tensors' names, in the order of the data."""
        return list(self._names)

    def take(self, name: str) -> Tensor:
        """Waits for a tensor."""
        if name not in self._names:
            raise SafetensorError(f"tensor {printable(str(name))} is not in the prefetch plan")
        with self._lock:
            self._running()
            if name not in self._untaken:
                raise SafetensorError(
                    f"{printable(name)}: tensor already delivered (prefetch hands each tensor out "
                    "once, via take or iteration)"
                )
            return self._hand_out(name)

    def close(self) -> None:
        """Stops the load, and frees the tensors that have not been taken."""
        with self._lock:
            self._stop()

    def _untaken_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name in self._names:
            with self._lock:
                self._running()
                if name not in self._untaken:
                    continue
                held = [self._hand_out(name)]
            yield name, held.pop()

    def _hand_out(self, name: str) -> Tensor:
        run = self._running()
        try:
            while name not in self._arrived:
                self._arrived.update([run.take() or (name, None)])
        except BaseException:
            self._stop()
            raise
        self._untaken.remove(name)
        if not self._untaken:
            run.close()
        return self._arrived.pop(name)

    def _running(self) -> LoadRun:
        if self._run is None:
            raise SafetensorError("prefetch loader closed")
        return self._run

    def _stop(self) -> None:
        run, self._run = self._run, None
        self._arrived.clear()
        if run:
            run.close()


def prefetch(
    handle: OpenFile, plan: Mapping[str, slice | None] | None, device: object, threads: int
) -> PrefetchLoader:
    if handle.framework != "torch":
        raise SafetensorError('prefetch is only compatible with framework="pt"')
    device = handle.device_name if device is None else arguments.parse_device(device, "torch")
    if not isinstance(device, int) and not device.startswith("cuda"):
        raise SafetensorError(f"prefetch loads to cuda devices, not {device}")
    if not isinstance(plan, Mapping | None):
        raise TypeError(f"a plan is a dict of name to slice or None, not {type(plan).__name__}")
    for name, rows in (plan or {}).items():
        _check_rows(handle, name, rows)
    names = [name for name in handle.entries if plan is None or name in plan]
    if plan is not None and not names:
        raise SafetensorError("prefetch plan selects no tensors")
    for code in {handle.entries[name].dtype for name in names}:
        if DTYPES[code].name is None:
            raise SafetensorError(
                f"prefetch cannot hand out dtype {code}: torch has no matching dtype"
            )

    reader = handle.reader
    target = device_for(reader.name, "torch", device)
    regions = {
        name: reader.region_of(name, target, plan[name]) if plan and plan[name] else None
        for name in names
    }
    # A caller who leaves safetensors' default gets our own choice.
    io = IO(threads=None if threads == DEFAULT_THREADS else min(max(threads, 1), 256))
    return PrefetchLoader(names, LoadRun(reader.plan(regions, target, io)))


def _check_rows(handle: OpenFile, name: Any, rows: Any) -> None:
    if not isinstance(name, str):
        raise SafetensorError("prefetch plan keys must be tensor names")
    shown = printable(name)
    if name not in handle.entries:
        raise SafetensorError(f"File does not contain tensor {shown}")
    if rows is None:
        return
    if not isinstance(rows, slice):
        raise SafetensorError(
            f"prefetch plan values must be None or a slice, got {type(rows)} for {shown}"
        )
    entry = handle.entries[name]
    if not entry.shape:
        raise SafetensorError(f"cannot slice rows of the 0-d tensor {shown}")
    count = entry.shape[0]
    try:
        step = rows.indices(count)[2]
    except (TypeError, ValueError) as error:
        raise SafetensorError(f"invalid prefetch plan slice for {shown}: {error}") from None
    for end, bound in (("start", rows.start), ("stop", rows.stop)):
        if bound is not None and abs(operator.index(bound)) > count:
            raise SafetensorError(
                f"prefetch plan slice {end} {bound} for {shown} is out of range for {count} rows"
            )
    if step != 1:
        raise SafetensorError(f"prefetch plan slices must have step 1, got {step} for {shown}")
    if count and entry.nbytes % count:
        raise SafetensorError(f"cannot slice rows of {shown}: a row is not a whole number of bytes")
