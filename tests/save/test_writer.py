"""`Writer`, and saves that finish in the background."""

import io
import os
import random
import threading

import numpy as np
import pytest
import torch
from support.files import FP4, assert_same, random_tensor, read_as_transformers
from support.systems import needs_linux

import tensorlift


def declare(tensors):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def test_any_order_gives_the_files_of_save(tmp_path, tensors, place):
    tensors = tensors | {"fp4": random_tensor((2, 3), FP4 or torch.uint8)}
    options = {"max_shard_bytes": 7_000_000, "checksums": True, "metadata": {"k": "v"}}
    tensorlift.save(tensors, tmp_path / "saved", **options)
    with tensorlift.Writer(tmp_path / "written", declare(tensors), **options) as writer:
        for name in random.Random(0).sample(list(tensors), len(tensors)):
            writer.write(name, place({name: tensors[name]})[name])
    written, saved = (
        {p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in ("written", "saved")
    )
    identical = written == saved
    assert identical


def test_file_object_and_every_spelling_of_a_dtype():
    declared = {"a": ("F32", [2]), "b": (np.int16, (1,)), "c": (torch.bool, ())}
    with tensorlift.Writer(file := io.BytesIO(), declared, checksums=True) as writer:
        writer.write("c", np.bool_(True))
        writer.write("a", torch.arange(4.0)[::2])
        writer.write("b", torch.tensor([7], dtype=torch.int16))
        assert file.getvalue() == b""
    loaded = tensorlift.load(file.getvalue(), verify=True)
    assert {name: t.tolist() for name, t in loaded.items()} == {"a": [0, 2], "b": [7], "c": True}


def test_pipe_takes_a_writer_and_its_checksums():
    reading, writing = os.pipe()
    with open(reading, "rb") as source:
        declared = {"w": ("U8", [1])}
        with open(writing, "wb") as pipe, tensorlift.Writer(pipe, declared, checksums=True) as it:
            it.write("w", np.array([9], np.uint8))
        assert tensorlift.load(source.read(), verify=True)["w"].item() == 9


@pytest.mark.parametrize("ending", ["incomplete", "exception", "dropped"])
def test_unfinished_writer_publishes_nothing(tmp_path, ending):
    old = {"w": torch.ones(3)}
    tensorlift.save(old, tmp_path / "old")
    for folder in ("old", "new"):
        writer = tensorlift.Writer(tmp_path / folder, {"a": ("U8", [1]), "b": ("U8", [1])})
        writer.write("a", np.ones(1, np.uint8))
        if ending == "incomplete":
            with pytest.raises(tensorlift.MismatchError, match="'b' had not been written"), writer:
                pass
        elif ending == "exception":
            writer.write("b", np.ones(1, np.uint8))
            with pytest.raises(ZeroDivisionError), writer:
                raise ZeroDivisionError
        del writer
    assert [path.name for path in tmp_path.rglob("*")] == ["old", "model.safetensors"]
    assert_same(tensorlift.load(tmp_path / "old"), old)


def test_wrong_write_is_refused_and_the_writer_goes_on(tmp_path):
    with tensorlift.Writer(tmp_path, {"w": (torch.float32, (2,))}) as writer:
        with pytest.raises(tensorlift.MismatchError, match=r"declared F32 of shape \[2\].*\[3\]"):
            writer.write("w", torch.ones(3))
        with pytest.raises(tensorlift.MismatchError, match="not declared"):
            writer.write("x", torch.ones(2))
        writer.write("w", torch.ones(2))
        with pytest.raises(tensorlift.MismatchError, match="written already"):
            writer.write("w", torch.zeros(2))
        with pytest.raises(tensorlift.SafetensorError, match="has a Writer open"):
            tensorlift.save({}, tmp_path)
    assert_same(tensorlift.load(tmp_path), {"w": torch.ones(2)})


@pytest.mark.parametrize(
    "pair",
    [("f32", [1]), (None, [1]), ("F32", [-1]), ("F32", [1.5]), ("F4", [3]), ("F32", [1 << 62]), 5],
    ids=str,
)
def test_bad_declaration_is_named(tmp_path, pair):
    with pytest.raises((TypeError, ValueError), match="tensor 'w'"):
        tensorlift.Writer(tmp_path, {"w": pair})


@needs_linux
def test_checkpoint_larger_than_the_memory_in_use(tmp_path, run_python):
    script = """
        import resource, numpy, tensorlift
        declared = {f"t{n}": ("U8", [32 << 20]) for n in range(12)}
        with tensorlift.Writer(sys.argv[1], declared, durable=False, checksums=True) as writer:
            for n, name in enumerate(declared):
                writer.write(name, numpy.broadcast_to(numpy.uint8(n), (32 << 20,)))
        print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    """
    assert int(run_python(script, tmp_path).stdout) << 10 < 160 << 20
    assert tensorlift.load(tmp_path, select=["t11"], verify=True)["t11"].unique().tolist() == [11]


def test_background_saves_hold_the_values_at_their_call_and_land_in_order(tmp_path, place):
    tensors = place({name: torch.zeros(500_000) for name in "abc"})
    futures = []
    for step, wait in enumerate([False, False, True, False]):
        futures.append(
            tensorlift.save(tensors, tmp_path, max_shard_bytes=1, wait=wait, checksums=True)
        )
        if wait:
            assert read_as_transformers(tmp_path)["a"][0] == step
        for tensor in tensors.values():
            tensor += 1
    assert [future.result() for future in futures if future] == [None] * 3
    assert_same(
        tensorlift.load(tmp_path, verify=True), {n: torch.full((500_000,), 3.0) for n in "abc"}
    )
    assert len(os.listdir(tmp_path)) == 4


def test_background_save_returns_before_its_write_and_reports_its_failure(caplog):
    allowed = threading.Event()

    class Stuck:
        def write(self, content):
            allowed.wait()
            raise OSError("the line is down")

    future = tensorlift.save({"w": torch.ones(2)}, Stuck(), wait=False)
    assert not future.done()
    allowed.set()
    with pytest.raises(OSError, match="the line is down"):
        future.result()
    assert "the line is down" in caplog.text


def test_background_save_that_cannot_fit_is_refused(tmp_path):
    with pytest.raises(MemoryError, match="wait=True"):
        tensorlift.save({"w": torch.ones(1).expand(1 << 42)}, io.BytesIO(), wait=False)


def test_python_finishes_background_saves_before_it_exits(tmp_path, run_python):
    script = """
        import atexit, numpy, tensorlift
        tensors = {"w": numpy.ones(8 << 20)}
        atexit.register(tensorlift.save, tensors, sys.argv[1] + "/late", wait=False)
        tensorlift.save(tensors, sys.argv[1] + "/early", wait=False)
    """
    run_python(script, tmp_path)
    for folder in ("early", "late"):
        assert tensorlift.load(tmp_path / folder)["w"].sum() == 8 << 20


def test_failed_background_save_frees_its_copy(run_python):
    script = """
        import gc, numpy, tensorlift
        gc.disable()

        class Full:
            def write(self, content):
                raise OSError("full")

        future = tensorlift.save({"w": numpy.broadcast_to(0.0, 32 << 20)}, Full(), wait=False)
        assert future.exception()
        print(open("/proc/self/status").read().partition("VmRSS:")[2].split()[0])
    """
    assert int(run_python(script).stdout) << 10 < 200 << 20
