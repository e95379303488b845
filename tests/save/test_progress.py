"""A function as `progress=`, wherever that is taken."""

import io
import os
import threading

import pytest
import torch
from support.files import assert_same

import tensorlift


class Calls(list):
    """False while it is empty, which must not switch it off."""

    def __call__(self, done, total):
        assert threading.current_thread() is threading.main_thread()
        self.append((done, total))

    def check(self, total):
        done = [done for done, _ in self]
        assert (done[0], done[-1]) == (0, total)
        assert done == sorted(set(done))
        assert {it for _, it in self} == {total}
        self.clear()


@pytest.mark.parametrize("pump", [None, False])
def test_loads(tmp_path, tensors, device, place, pump, capsys):
    tensorlift.save(tensors, tmp_path, checksums=True)
    calls, total = Calls(), sum(it.nbytes for it in tensors.values())
    options = {"progress": calls, "io": tensorlift.IO(pump=pump)}
    tensorlift.load(tmp_path, device=device, dtype="float32", **options)
    calls.check(total)
    dict(tensorlift.stream(tmp_path, device=device, **options))
    calls.check(total)
    tensorlift.load_into(place(tensors), tmp_path, **options)
    calls.check(total)
    tensorlift.load(tmp_path, select={"head": tensorlift.Part(1, 0, 2)}, verify=True, **options)
    calls.check(calls[0][1])
    tensorlift.load(tmp_path, select=[], **options)
    calls.check(0)
    assert not capsys.readouterr().err


def test_saves_and_remote_loads(tmp_path, tensors, s3):
    tensors = tensors | {"view": tensors["head"].T}
    calls, total = Calls(), sum(it.nbytes for it in tensors.values())
    options = {"progress": calls, "checksums": True, "max_shard_bytes": 7 << 20}
    for location in (tmp_path, io.BytesIO(), s3.url):
        tensorlift.save(tensors, location, **options)
        calls.check(total)
    tensorlift.load(s3.url, progress=calls)
    calls.check(total)
    tensorlift.save(tensors, tmp_path, wait=False, **options).result()
    calls.check(total)
    declared = {name: (it.dtype, it.shape) for name, it in tensors.items()}
    with tensorlift.Writer(tmp_path, declared, **options) as writer:
        for name, tensor in tensors.items():
            writer.write(name, tensor)
    calls.check(total)


def test_function_that_raises_stops_the_call(tmp_path, tensors):
    def stop(done, total):
        if done:
            raise TimeoutError("enough")

    tensorlift.save(old := {"w": torch.ones(3)}, tmp_path)
    with pytest.raises(TimeoutError, match=r"^enough$"):
        tensorlift.save(tensors, tmp_path, progress=stop)
    with pytest.raises(TimeoutError, match=r"^enough$"):
        tensorlift.load(tmp_path, progress=stop)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_same(tensorlift.load(tmp_path), old)
