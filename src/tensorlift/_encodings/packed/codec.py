"""Packing's `Codec`: that of native/packing/, or without the native module its twin in NumPy."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tensorlift._encodings.encoding import Codec, Decoding, codec_threads
from tensorlift._encodings.packed.record import Packed, may_shrink, worth_packing
from tensorlift._os.machine import cpus_beyond_binding
from tensorlift._pump import IO, DriverStream
from tensorlift._pump.compiled import NATIVE_PROBLEM, Failure, _native
from tensorlift._pump.failures import public_error
from tensorlift._pump.table import Verb
from tensorlift._text import printable, quoted
from tensorlift.errors import FormatError


class PackingCodec(Codec):
    def __init__(self, io: IO) -> None:
        self._threads = (codec_threads(io), cpus_beyond_binding())
        self._host = _native
        if NATIVE_PROBLEM and not TYPE_CHECKING:
            from tensorlift._encodings.packed import numpy_codec

            self._host = numpy_codec

    @staticmethod
    @functools.cache
    def runs_on(gpu: int) -> bool:
        """Loads the kernel, and warns once where that fails."""
        try:
            _native.load_kernel(gpu)
        except Failure as failure:
            message = f"tensorlift cannot unpack on this GPU ({failure.args[1]}), so the CPU does."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return False
        return True

    def may_shrink(self, dtype: str, shape: Sequence[int]) -> bool:
        return may_shrink(dtype, shape)

    def pays(self, name: str, dtype: str, shape: Sequence[int], sizes: Sequence[int]) -> bool:
        return worth_packing(name, Packed(dtype, tuple(shape), sizes))

    def measure(self, source: int, nbytes: int, width: int) -> list[int]:
        return self._host.measure_frames(source, nbytes // width, width, *self._threads)

    def encode(
        self, source: int, nbytes: int, width: int, sizes: Sequence[int], target: int, capacity: int
    ) -> bool:
        values = nbytes // width
        return self._host.pack_frames(
            source, values, width, sizes, target, capacity, *self._threads
        )

    def decode(
        self,
        file: str,
        work: Sequence[Decoding],
        gpu: DriverStream | None = None,
        *,
        wait: bool = True,
    ) -> None:
        if not work:
            return
        runs = [
            (source, it.nbytes, it.sizes, it.values, it.width, it.first, it.last, target, capacity)
            for _, it, source, target, capacity in work
        ]
        with _explaining("load", file):
            if gpu is None:
                damaged = self._host.unpack_on_host(runs, *self._threads)
            else:
                damaged = _native.unpack_on_gpu(runs, *gpu, wait)
        if damaged is not None:
            raise FormatError(
                f"{printable(file)}: the packed data of {quoted(work[damaged].tensor_name)} is "
                "damaged. Download or copy the file again."
            )


@contextlib.contextmanager
def _explaining(verb: Verb, file: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise public_error(failure, verb, file, "its packed tensors") from None
