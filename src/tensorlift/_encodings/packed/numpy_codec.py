"""The host calls of the native codec, in NumPy. docs/packing.md lays out a frame."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorlift._os.interrupts import see_through, try_to_start
from tensorlift._pump.failures import misuse
from tensorlift._pump.portable.memory import view_at

_Result = TypeVar("_Result")
_Array: TypeAlias = NDArray[Any]
# A source and its bytes, the frames' sizes, their values and width, the first value wanted and the
# end of those, and a target and its bytes.
_UnpackArguments: TypeAlias = tuple[int, int, Sequence[int], int, int, int, int, int, int]

_BLOCK_VALUES = 1024
_FRAME_VALUES = 256 * _BLOCK_VALUES
_ALIGNMENT = 16
_TABLE_BYTES = 8
_RESTS_AT = 3 * _BLOCK_VALUES // 8  # In a block, after the three bit planes of its codes.
_LOWS_AT = _RESTS_AT + _BLOCK_VALUES
# More threads would mostly wait for the GIL, between NumPy's short loops.
_MOST_THREADS = 4


def measure_frames(
    source: int, values: int, width: int, threads: int, cpus: Sequence[int]
) -> list[int]:
    return _side_by_side([partial(_measure, it) for it in _frames(source, values, width)], threads)


def pack_frames(
    source: int,
    values: int,
    width: int,
    sizes: Sequence[int],
    target: int,
    capacity: int,
    threads: int,
    cpus: Sequence[int],
) -> bool:
    """False where the values are no longer what was measured."""
    if sum(sizes) > capacity:
        raise misuse("the frames do not fit their memory")
    starts = itertools.accumulate(sizes, initial=target)
    targets = [_bytes_at(start, size) for start, size in zip(starts, sizes, strict=False)]
    pairs = zip(_frames(source, values, width), targets, strict=True)
    return all(_side_by_side([partial(_pack, *pair) for pair in pairs], threads))


def unpack_on_host(
    runs: Sequence[_UnpackArguments], threads: int, cpus: Sequence[int]
) -> int | None:
    """Returns the number of a damaged run, if there is one."""
    work = [(number, task) for number, run in enumerate(runs) for task in _unpacking(run)]
    intact = _side_by_side([task for _, task in work], threads)
    return next((number for (number, _), ok in zip(work, intact, strict=True) if not ok), None)


def _measure(halves: _Array) -> int:
    _, escapes = _choose_table(_exponents(halves))
    return _escapes_at(len(halves), halves.shape[1] * 2) + _aligned(escapes)


def _pack(halves: _Array, frame: _Array) -> bool:
    values, width = len(halves), halves.shape[1] * 2
    count, start = _blocks_of(values), _escapes_at(values, width)
    # A copy, which also keeps the frame consistent if another thread changes the values.
    padded = np.zeros((count * _BLOCK_VALUES, width // 2), "<u2")
    padded[:values] = halves
    table, escapes = _choose_table(_exponents(padded[:values]))
    if len(frame) != start + _aligned(escapes):
        return False
    padded[values:, -1] = int(table[1]) << 7

    exponents, tops = _exponents(padded), padded[:, -1]
    code_of = np.zeros(256, np.uint8)
    code_of[table[1:]] = np.arange(1, _TABLE_BYTES)
    codes = code_of.take(exponents)
    escaped = np.flatnonzero(codes == 0)

    frame[: _blocks_at(values)] = 0
    frame[:_TABLE_BYTES] = table
    _escape_counts(frame, values)[:] = _escapes_up_to_each_block(escaped, count)
    blocks = frame[_blocks_at(values) : start].reshape(count, -1)
    planes = [np.packbits(codes & bit, bitorder="little").reshape(count, -1) for bit in (1, 2, 4)]
    blocks[:, :_RESTS_AT] = np.hstack(planes)
    blocks[:, _RESTS_AT:_LOWS_AT] = (tops >> 8 & 0x80 | tops & 0x7F).reshape(count, -1)
    if width == 4:
        blocks[:, _LOWS_AT:].view("<u2")[:] = padded[:, 0].reshape(count, -1)
    frame[start : start + escapes] = exponents[escaped]
    frame[start + escapes :] = 0
    return True


def _choose_table(exponents: _Array) -> tuple[_Array, int]:
    """The seven commonest exponents, the smaller first among equals, and how many are left out."""
    counts = np.bincount(exponents, minlength=256)
    commonest = np.argsort(-counts, kind="stable")[: _TABLE_BYTES - 1]
    return np.array([0, *commonest], np.uint8), len(exponents) - int(counts[commonest].sum())


def _unpacking(run: _UnpackArguments) -> Iterator[Callable[[], bool]]:
    """A task for each frame that has wanted values."""
    source, source_bytes, sizes, values, width, first, last, target, capacity = run
    fits = first <= last <= values <= _FRAME_VALUES * len(sizes)
    if not fits or (last - first) * width > capacity:
        raise misuse("the packed values do not fit their frames or their memory")
    offset = 0
    for start, size in zip(range(0, last, _FRAME_VALUES), sizes, strict=False):
        own = min(_FRAME_VALUES, values - start)
        if size < _escapes_at(own, width) or size % _ALIGNMENT or offset + size > source_bytes:
            raise misuse("a frame does not fit its values or its memory")
        if (begin := max(start, first)) < (end := min(start + own, last)):
            halves = _halves_at(target + (begin - first) * width, end - begin, width)
            yield partial(_unpack, _bytes_at(source + offset, size), own, begin - start, halves)
        offset += size


def _unpack(frame: _Array, values: int, first: int, halves: _Array) -> bool:
    """Fills `halves` with the values from `first` on. False where their blocks are damaged."""
    width = halves.shape[1] * 2
    count, start = _blocks_of(values), _escapes_at(values, width)
    low, high = first // _BLOCK_VALUES, _blocks_of(first + len(halves))
    blocks = frame[_blocks_at(values) : start].reshape(count, -1)[low:high]
    bits = np.unpackbits(blocks[:, :_RESTS_AT], axis=1, bitorder="little").reshape(
        high - low, 3, -1
    )
    codes = (bits[:, 0] + bits[:, 1] * np.uint8(2) + bits[:, 2] * np.uint8(4)).reshape(-1)
    escaped = np.flatnonzero(codes == 0)

    counts, escapes = _escape_counts(frame, values), frame[start:]
    begin = int(counts[low - 1]) if low else 0
    end = begin + len(escaped)
    if not np.array_equal(counts[low:high], begin + _escapes_up_to_each_block(escaped, high - low)):
        return False
    if end > len(escapes) or (high == count and _aligned(end) != len(escapes)):
        return False

    tops = (frame[:_TABLE_BYTES].astype(np.uint16) << 7).take(codes)
    tops[escaped] = escapes[begin:end].astype(np.uint16) << 7
    # Widening with the sign puts it in the top bit.
    rests = blocks[:, _RESTS_AT:_LOWS_AT].view(np.int8).astype(np.uint16).reshape(-1)
    rests &= 0x807F
    wanted = slice(first % _BLOCK_VALUES, first % _BLOCK_VALUES + len(halves))
    np.bitwise_or(tops[wanted], rests[wanted], out=halves[:, -1])
    if width == 4:
        halves[:, 0] = blocks[:, _LOWS_AT:].view("<u2").reshape(-1)[wanted]
    return True


def _frames(source: int, values: int, width: int) -> list[_Array]:
    halves = _halves_at(source, values, width)
    return [halves[start : start + _FRAME_VALUES] for start in range(0, values, _FRAME_VALUES)]


def _halves_at(address: int, values: int, width: int) -> _Array:
    """A row of 16-bit words for each value. The last has the sign and the exponent."""
    return _bytes_at(address, values * width).view("<u2").reshape(values, width // 2)


def _bytes_at(address: int, nbytes: int) -> _Array:
    return np.frombuffer(view_at(address, nbytes) if nbytes else b"", np.uint8)


def _exponents(halves: _Array) -> _Array:
    return (halves[:, -1] >> 7).astype(np.uint8)


def _escape_counts(frame: _Array, values: int) -> _Array:
    return frame[_TABLE_BYTES : _TABLE_BYTES + 4 * _blocks_of(values)].view("<u4")


def _escapes_up_to_each_block(escaped: _Array, blocks: int) -> _Array:
    return np.searchsorted(escaped, np.arange(1, blocks + 1) * _BLOCK_VALUES)


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _blocks_of(values: int) -> int:
    return -(-values // _BLOCK_VALUES)


def _blocks_at(values: int) -> int:
    return _aligned(_TABLE_BYTES + 4 * _blocks_of(values))


def _escapes_at(values: int, width: int) -> int:
    return _blocks_at(values) + _blocks_of(values) * (_LOWS_AT + (width - 2) * _BLOCK_VALUES)


def _side_by_side(tasks: Sequence[Callable[[], _Result]], threads: int) -> list[_Result]:
    """No task is running when it ends. An executor would refuse work while Python exits."""
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []
    numbers = iter(range(len(tasks)))

    def work() -> None:
        try:
            while not errors and (number := next(numbers, None)) is not None:
                results[number] = tasks[number]()
        except BaseException as error:
            errors.append(error)

    def help_holding(lock: threading.Lock) -> None:
        with lock:
            work()

    def stop() -> None:
        for _ in numbers:  # A helper that starts late finds no task.
            pass
        for lock in locks:
            with lock:
                pass

    locks = [threading.Lock() for _ in range(min(threads, _MOST_THREADS, len(tasks) // 2) - 1)]
    try:
        for lock in locks:  # The threads that do start do it all.
            name = "tensorlift codec"
            try_to_start(threading.Thread(target=help_holding, args=[lock], name=name, daemon=True))
        work()
    finally:
        see_through(stop)
    if errors:  # Ctrl-C comes before the failure of a task.
        raise min(errors, key=lambda error: isinstance(error, Exception))
    return [results[number] for number in range(len(tasks))]
