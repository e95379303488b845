import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from support.fake_gpu import FakeGpu, build_driver, hide_driver
from support.files import model_like, write_file
from support.fork_server import GC_THRESHOLD, ForkServer

from tensorlift._frameworks.torch import ring
from tensorlift._pump.compiled import NATIVE_PROBLEM

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Whatever URL a test names, its client has keys and stays on this machine. Nothing listens on port
# 1, and the tests that start a server point these at that.
NOWHERE = "http://127.0.0.1:1"
THE_USERS = ("AWS_", "AZURE_", "GOOGLE_", "TENSORLIFT_DOWNLOAD_")
for variable in [name for name in os.environ if name.startswith(THE_USERS)]:
    del os.environ[variable]
os.environ.update(
    AWS_ENDPOINT_URL=NOWHERE,
    AWS_ACCESS_KEY_ID="dummyuser",
    AWS_SECRET_ACCESS_KEY="dummysecret",
    AZURE_STORAGE_ENDPOINT=NOWHERE,
    AZURE_STORAGE_ACCOUNT_NAME="dummy",
    AZURE_STORAGE_ACCOUNT_KEY="ZHVtbXlrZXk=",
    GOOGLE_SERVICE_ACCOUNT_KEY=json.dumps(
        dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
        | {"gcs_base_url": NOWHERE, "disable_oauth": True}
    ),
)

# transformers would fetch kernels from the Hub, and so would importing bitsandbytes.
os.environ["USE_HUB_KERNELS"] = "0"
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.devnull}"

# The processes that tests start import `support` too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)

# Idle OpenMP threads would spin on the cores that other tests need. Workers inherit this.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# A shell starts background jobs with SIGINT ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["support.cli", "support.servers", "support.systems"]

REAL_GPU = torch.cuda.is_available()


def pytest_collection_modifyitems(items):
    for item in items:
        if not REAL_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if NATIVE_PROBLEM and item.get_closest_marker("native"):
            item.add_marker(pytest.mark.skip(reason="is about what only the native module does"))
    # With the short tests last, the workers finish together.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Later collections need not walk through torch again.


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    if REAL_GPU:
        pytest.skip("a process has one CUDA driver, and this one has the real driver")
    if sys.platform != "linux":
        pytest.skip("the fake driver needs Linux")
    return FakeGpu(build_driver(tmp_path_factory.mktemp("driver")))


@pytest.fixture
def fake_gpu(fake_driver, monkeypatch):
    fake_driver.reset()
    yield fake_driver.install(monkeypatch.setattr)
    assert fake_driver.driver.fake_violation() is None
    assert fake_driver.count("pending_copies") == 0
    assert not fake_driver.queued
    gc.collect(1)


@pytest.fixture(params=[pytest.param("cuda", marks=[pytest.mark.gpu] if REAL_GPU else [])])
def cuda(request):
    """The real GPU where there is one, and the fake driver elsewhere."""
    if not REAL_GPU:
        request.getfixturevalue("fake_gpu")
    return "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu] if REAL_GPU else [])])
def device(request):
    if request.param == "cuda" and not REAL_GPU:
        request.getfixturevalue("fake_gpu")
    return request.param


@pytest.fixture
def ring_copies(cuda, monkeypatch):
    """Makes "cuda" a GPU that only torch reaches. Lists each copy through a slot by its bytes."""
    hide_driver(monkeypatch.setattr)
    sizes, copy = [], ring._TorchSlot.start_copy

    def spy(slot, stretches, to_gpu):
        copy(slot, stretches, to_gpu)
        sizes.extend(it.nbytes for it in stretches)

    monkeypatch.setattr(ring._TorchSlot, "start_copy", spy)
    return sizes


@pytest.fixture
def route(device):
    return "host" if device == "cpu" else "framework" if NATIVE_PROBLEM else "gpu"


@pytest.fixture
def in_place(route):
    if route == "framework":
        pytest.skip("without the kernel, a delta loads a GPU's tensors whole")


@pytest.fixture
def place(request, device):
    """Copies a mapping of tensors to `device`."""
    fake = device == "cuda" and not REAL_GPU
    put = request.getfixturevalue("fake_gpu").put if fake else lambda t: t.to(device, copy=True)
    return lambda tensors: {name: put(tensor) for name, tensor in tensors.items()}


@pytest.fixture(scope="session")
def tensors():
    return model_like()


@pytest.fixture
def model_file(tmp_path, tensors):
    """Misaligned, as many published files are."""
    return write_file(tmp_path / "model.safetensors", tensors, shift=3, metadata={"format": "pt"})


@pytest.fixture(scope="session")
def fork_server():
    modules = ["pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
    # An import may start the real driver, which a fork could then not use.
    with contextlib.closing(ForkServer([] if REAL_GPU else modules)) as server:
        yield server


@pytest.fixture
def run_python(request, fork_server):
    """Runs a script in a new process. With `cuda=True`, "cuda" works there as it does here.

    `forked=True` saves the import of torch. It does not suit a test of what a process imports,
    or of how much memory it takes.
    """

    def run(
        script,
        *arguments,
        cuda=False,
        forked=False,
        environment=None,
        check=True,
        first_on_path=None,
        timeout=120,
    ):
        preamble = f"import gc, sys; gc.set_threshold({GC_THRESHOLD})\n"
        if cuda and not REAL_GPU:
            library = request.getfixturevalue("fake_driver").path
            preamble += "from support.fake_gpu import FakeGpu\n"
            preamble += f"gpu = FakeGpu({library!r}).install()\n"
        paths = filter(None, [first_on_path, os.environ["PYTHONPATH"]])
        environment = {"PYTHONPATH": os.pathsep.join(map(str, paths)), **(environment or {})}
        command = ["-c", preamble + textwrap.dedent(script), *map(str, arguments)]
        if forked and hasattr(os, "fork"):
            result = fork_server.run(*command, environments=[environment], timeout=timeout)
        else:
            result = subprocess.run(
                [sys.executable, *command],
                env=os.environ | environment,
                capture_output=True,
                text=True,
                timeout=timeout,
            )
        assert not check or result.returncode == 0, result.stderr
        return result

    return run
