"""The pump's `FrameworkStream`, from the calls that torch has for every kind of GPU."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tensorlift._pump.gpu import Stretch

# A copy costs many calls, so a slot is large. torch rounds its size up to a power of two.
SLOT_BYTES = 16 << 20
SLOTS = 12  # With 8, the readers are idle at times.
_USES_TO_REPAY_PINNING = 4

# A small job runs on its caller, whose modes must not take these calls for the caller's own.
_without_modes = torch._C.DisableTorchFunction


class TorchStream(NamedTuple):
    calls: Any  # `torch.cuda` or its like.
    ordinal: int
    stream: Any

    @property
    def slot_bytes(self) -> int:
        return SLOT_BYTES

    def mark(self) -> Callable[[], bool]:
        if is_capturing(self.calls):
            raise RuntimeError("the current stream is capturing a graph")
        with self.calls.device(self.ordinal):
            return _Mark(self.stream.record_event())

    def take_slot(self, wait: bool) -> "_TorchSlot | None":
        if not (slot := _pool.take(wait)):
            return None
        try:
            return slot.serving(self.calls, self.ordinal)
        except BaseException:
            _pool.give_back(slot)
            raise


class _Mark:
    def __init__(self, event: Any) -> None:
        self._event, self._passed = event, False

    def __call__(self) -> bool:
        self._passed = self._passed or self._event.query()
        return self._passed


class _TorchSlot:
    def __init__(self) -> None:
        self.address = 0
        self._copying = False  # Each call to torch that it spares is one wait less for the GIL.
        self._streams: dict[tuple[Any, int], Any] = {}

    def serving(self, calls: Any, ordinal: int) -> "_TorchSlot":
        if not self.address:
            # Without its own device, a new thread would leave a context on the first GPU.
            with calls.device(ordinal), torch.inference_mode(False), _without_modes():
                self._memory = _pinned_bytes(SLOT_BYTES)
                self.address = self._memory.data_ptr()
        if (calls, ordinal) not in self._streams:
            # torch hands out streams from a pool, and programs seldom draw on the urgent ones.
            self._streams[calls, ordinal] = calls.Stream(ordinal, priority=-1)
        self._calls, self._ordinal, self._stream = calls, ordinal, self._streams[calls, ordinal]
        return self

    def start_copy(self, stretches: Sequence[Stretch], to_gpu: bool) -> None:
        with _without_modes():
            self._copying = True
            views, parts = list(map(_view_of, stretches)), self._parts(stretches)
            with self._calls.device(self._ordinal), self._calls.stream(self._stream):
                for view, part in zip(views, parts, strict=False):
                    target, source = (view, part) if to_gpu else (part, view)
                    target.copy_(source, non_blocking=True)

    def is_copying(self) -> bool:
        self._copying = self._copying and not self._stream.query()
        return self._copying

    def wait(self) -> None:
        if self._copying:
            self._stream.synchronize()
            self._copying = False

    def release(self) -> None:
        try:
            self.wait()
        finally:
            _pool.give_back(self)

    def _parts(self, stretches: Sequence[Stretch]) -> Sequence[torch.Tensor]:
        sizes = [it.nbytes for it in stretches]
        if sizes == [SLOT_BYTES]:
            return [self._memory]
        return self._memory.split_with_sizes([*sizes, SLOT_BYTES - sum(sizes)])


class _Pool:
    """It grows as it is used, since pinning a slot takes longer than filling one."""

    def __init__(self) -> None:
        self._free: list[_TorchSlot] = []
        self._changed = threading.Condition()
        self._made = self._uses = self._waiting = 0

    def take(self, wait: bool) -> _TorchSlot | None:
        """Jobs that have no slot come first."""
        with self._changed:
            repaid = wait or self._made < 2 + self._uses // _USES_TO_REPAY_PINNING
            if not self._free and self._made < SLOTS and repaid:
                self._free.append(_TorchSlot())
                self._made += 1
            if not wait and len(self._free) <= self._waiting:
                return None
            self._waiting += 1
            try:
                self._changed.wait_for(lambda: self._free)
            finally:
                self._waiting -= 1
            self._uses += 1
            return self._free.pop()

    def give_back(self, slot: _TorchSlot) -> None:
        with self._changed:
            self._free.append(slot)
            self._changed.notify()


_pool = _Pool()


def is_capturing(calls: Any) -> bool:
    """Not every kind of GPU has graphs."""
    return hasattr(calls, "is_current_stream_capturing") and calls.is_current_stream_capturing()


def _pinned_bytes(nbytes: int) -> torch.Tensor:
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError:  # Some systems limit pinning, and the copies work without it.
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def _view_of(stretch: Stretch) -> torch.Tensor:
    """A tensor of its own, so that neither autograd nor inference mode has a say in the copy."""
    storage = stretch.tensor.untyped_storage()
    # Intel's addresses have the top bit set, and before torch 2.6 a tensor gives its own as signed.
    start = (stretch.address - storage.data_ptr()) % 2**64
    if start + stretch.nbytes > storage.nbytes():  # `set_` would enlarge the storage.
        raise RuntimeError("the tensor's memory was moved or freed meanwhile")
    view = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return view.set_(storage, start, (stretch.nbytes,), (1,))
