"""Makes "cuda" mean the fake driver, so that the real pump runs where there is no GPU.

Its tensors look like CPU tensors to torch, and like device memory to the pump. The casts and
copies that its device queues are as late as they can be: they run when something waits for them.
"""

import ctypes
import functools
import math
import os
import subprocess
import threading
import weakref
from pathlib import Path

import torch

from support.fake_streams import FakeTorchCuda, Stream
from tensorlift._frameworks import torch as adapter
from tensorlift._frameworks.torch import ring
from tensorlift._pump import DriverStream, driver_reaches

NATIVE_TESTS = Path(__file__).parent.parent / "native"
NATIVE = NATIVE_TESTS.parent.parent / "native"
# Other libraries would call CUDA for "cuda". To them these names are the CPU.
ALIAS = "cpu:7"
ALIASES = {ALIAS}
REAL_OPEN = adapter.open_device
ILLEGAL_ADDRESS = 700
OUT_OF_MEMORY = 2


def compile_cpp(*arguments):
    compiler = os.environ.get("CXX", "c++")
    flags = ["-std=c++17", "-O1", "-pthread", f"-I{NATIVE}"]
    subprocess.run([compiler, *flags, *map(str, arguments)], check=True)


def build_driver(folder, *flags):
    library = Path(folder) / "libcuda.so.1"
    source = NATIVE_TESTS / "fake_cuda.cpp"
    compile_cpp("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *flags, source, "-o", library)
    return library


def hide_driver(set_attribute=setattr):
    """Makes the GPU, real or fake, one that only torch's own calls reach."""
    # Small slots, so that small tests go round the ring.
    set_attribute(ring, "SLOT_BYTES", 512 << 10)
    set_attribute(ring, "_pool", ring._Pool())
    set_attribute(adapter.NvidiaGpu, "has_driver", property(lambda _: False))


class FakeGpu:
    def __init__(self, library):
        self.path = str(library)
        self.driver = driver = ctypes.CDLL(self.path)
        pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        driver.fake_allocate.argtypes, driver.fake_allocate.restype = [integer, size], pointer
        driver.fake_free.argtypes = [pointer]
        driver.fake_new_stream.restype = pointer
        driver.fake_fill_later.argtypes = [pointer, pointer, size, integer]
        driver.fake_set_capturing.argtypes = [pointer, integer]
        driver.fake_count.restype = ctypes.c_long
        driver.fake_violation.restype = ctypes.c_char_p
        self.blocks = {}
        self._queue_lock = threading.RLock()
        self.torch_cuda = FakeTorchCuda(self)
        self.reset()

    def reset(self):
        self.driver.fake_reset()
        self.stream = 0
        self.queued, self.ever_queued = [], 0
        self.on_queue = lambda: None
        self.integrated = False
        self.capacity = math.inf
        self.on_allocate = lambda address, size: None

    def count(self, name):
        return self.driver.fake_count(name.encode())

    def fail(self, symbol, *, after=0, times=1, code=ILLEGAL_ADDRESS):
        self.driver.fake_fail(symbol.encode(), after, times, code)

    def slow_down(self, microseconds):
        self.driver.fake_set_copy_delay(microseconds)

    def use_new_stream(self):
        self.stream = self.driver.fake_new_stream(0)

    def wait_for(self, stream):
        Stream(self, 0, stream).synchronize()

    def queue(self, operation, *arguments):
        with self._queue_lock:
            self.queued.append(functools.partial(operation, *arguments))
            self.ever_queued += 1
        self.on_queue()

    def run_queued(self):
        with self._queue_lock, torch._C.DisableTorchFunction():
            while self.queued:
                self.queued.pop(0)()

    def empty(self, shape, dtype, ordinal=0):
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype)
        if self.count("live_bytes") + size > self.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory")
        address = self.driver.fake_allocate(ordinal, size)
        memory = (ctypes.c_char * size).from_address(address)
        self.blocks[address] = (size, ordinal)
        weakref.finalize(memory, self._free, address).atexit = False
        self.on_allocate(address, size)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    def _free(self, address):
        del self.blocks[address]
        self.driver.fake_free(address)

    def put(self, tensor, ordinal=0):
        return self.empty(tensor.shape, tensor.dtype, ordinal).copy_(tensor)

    def device_of(self, tensor):
        block = self.blocks.get(tensor.untyped_storage().data_ptr())
        return REAL_OPEN(f"cuda:{block[1]}" if block else tensor.device)

    def install(self, set_attribute=setattr):
        gpu = self

        class FakeCudaDevice(adapter.TorchGpu):
            def __init__(self, device):
                adapter.TorchDevice.__init__(self, torch.device("cpu"))
                self.kind, self.ordinal, self.calls = "gpu", device.index or 0, gpu.torch_cuda
                self.name = f"cuda:{self.ordinal}"

            def allocate(self, entry):
                dtype = adapter.torch_dtype(entry.dtype)
                tensor = gpu.empty(adapter.torch_shape(entry), dtype, self.ordinal)
                return tensor, tensor.data_ptr(), tensor.nbytes

            def empty_like(self, tensor):
                return gpu.empty(tensor.shape, tensor.dtype, self.ordinal)

            def empty_with_strides(self, shape, strides, dtype):
                return gpu.empty(shape, dtype, self.ordinal).as_strided(shape, strides).detach()

            def free_bytes(self):
                return gpu.capacity - gpu.count("live_bytes")

            @functools.cached_property
            def has_driver(self):
                return driver_reaches(self.ordinal)

            def gpu_stream(self):
                if self.has_driver:
                    return DriverStream(self.ordinal, gpu.stream)
                return super().gpu_stream()

            def write(self, tensor, window, content, code):
                if isinstance(content, torch.Tensor):
                    # What the stream copies into the content later would come behind this write.
                    gpu.queue(super().write, tensor, window, content.clone(), code)
                else:  # A copy from memory that is not pinned blocks.
                    self.synchronize()
                    super().write(tensor, window, content, code)

            def cast_in_place(self, tensor, code):
                gpu.queue(super().cast_in_place, tensor, code)

            def start_copy(self, target, source):
                gpu.queue(torch.inference_mode()(target.copy_), source)

            def synchronize(self):
                gpu.run_queued()

            def shares_host_memory(self):
                return gpu.integrated

        def open_device(device):
            return REAL_OPEN("cuda:0" if str(device) in {"cuda", "0", *ALIASES} else device)

        set_attribute(adapter, "open_device", open_device)
        set_attribute(adapter, "NvidiaGpu", FakeCudaDevice)
        set_attribute(adapter, "device_of", self.device_of)
        return self
