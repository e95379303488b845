"""The part of `torch.cuda` that offloading and the portable ring use, on the fake driver.

Copies are the driver's, and so run late on their stream's thread. The fake GPU's kernels are CPU
operations that run at once, so a stream that waits for something blocks its caller instead.
"""

import ctypes
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode

RELAXED_CAPTURE = 2


class FakeTorchCuda:
    def __init__(self, gpu):
        self.gpu = gpu
        self._side_streams = {}  # From a pool, as in torch: each keeps a thread for good.
        self._of_thread = threading.local()

    @property
    def _current(self):
        return vars(self._of_thread).setdefault("stack", ExitStack())

    def Stream(self, ordinal, priority):  # noqa: N802
        if ordinal not in self._side_streams:
            handle = self.gpu.driver.fake_new_stream(ordinal)
            self._side_streams[ordinal] = Stream(self.gpu, ordinal, handle)
        return self._side_streams[ordinal]

    def current_stream(self, ordinal):
        return Stream(self.gpu, ordinal, self.gpu.stream)

    @contextmanager
    def stream(self, stream):
        with torch._C._EnableTorchFunction(), _CopiesOn(stream):
            yield

    def set_stream(self, stream):
        if stream in self._side_streams.values():
            self._current.enter_context(self.stream(stream))
        else:
            self._current.close()

    def device(self, ordinal):
        return nullcontext()

    def synchronize(self, ordinal):
        for stream in (self.current_stream(ordinal), *self._side_streams.values()):
            stream.synchronize()

    def is_current_stream_capturing(self):
        stream, status = self.current_stream(0), ctypes.c_int()
        stream.call("cuStreamIsCapturing", stream.handle, ctypes.byref(status))
        return bool(status.value)

    def empty_cache(self):
        pass


class Stream:
    def __init__(self, gpu, ordinal, handle):
        self.gpu, self._driver, self._ordinal = gpu, gpu.driver, ordinal
        self.handle, self.cuda_stream = ctypes.c_void_p(handle), handle

    def __eq__(self, other):
        return self.handle.value == other.handle.value

    def __hash__(self):
        return hash(self.handle.value)

    def call(self, symbol, *arguments):
        with self._context():
            if code := getattr(self._driver, symbol)(*arguments):
                raise RuntimeError(f"CUDA error {code} in {symbol}")

    def synchronize(self):
        self.call("cuStreamSynchronize", self.handle)
        if self.cuda_stream == self.gpu.stream:
            self.gpu.run_queued()

    def query(self):
        return self.record_event().query()

    def wait_stream(self, other):
        other.synchronize()

    def record_event(self, event=None):
        if event is None:
            event = _Event(self)
            self.call("cuEventCreate", ctypes.byref(event.handle), 0)
        event.stream = self
        self.call("cuEventRecord", event.handle, self.handle)
        return event

    def wait_event(self, event):
        if event.stream.cuda_stream == self.gpu.stream:
            event.stream.synchronize()
        while not event.query():
            time.sleep(50e-6)

    @contextmanager
    def _context(self):
        context, mode = ctypes.c_void_p(), ctypes.c_int(RELAXED_CAPTURE)
        self._driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), self._ordinal)
        self._driver.cuCtxPushCurrent_v2(context)
        self._driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        try:
            yield
        finally:
            self._driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
            self._driver.cuCtxPopCurrent_v2(ctypes.byref(context))


class _Event:
    def __init__(self, stream):
        self._stream, self._driver, self.handle = stream, stream._driver, ctypes.c_void_p()

    def query(self):
        with self._stream._context():
            return not self._driver.cuEventQuery(self.handle)

    def __del__(self):
        self._driver.cuEventDestroy_v2(self.handle)


class _CopiesOn(TorchFunctionMode):
    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.Tensor.copy_:
            return func(*args, **kwargs or {})
        target, source = args
        assert (target.nbytes, kwargs) == (source.nbytes, {"non_blocking": True})
        ends = (ctypes.c_void_p(target.data_ptr()), ctypes.c_void_p(source.data_ptr()))
        size = ctypes.c_size_t(target.nbytes)
        to_gpu = target.untyped_storage().data_ptr() in self._stream.gpu.blocks
        symbol = "cuMemcpyHtoDAsync_v2" if to_gpu else "cuMemcpyDtoHAsync_v2"
        self._stream.call(symbol, *ends, size, self._stream.handle)
        return target
