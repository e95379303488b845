"""Saving to a real S3 server."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from support.files import assert_same, model_like

import tensorlift

SHARDED = {"max_shard_bytes": 7 << 20}


def test_bucket_gets_the_bytes_of_a_local_save(tmp_path, s3, device, place):
    tensors = model_like(40)
    options = {"max_shard_bytes": 21 << 20, "checksums": True, "metadata": {"k": "v"}}
    tensorlift.save(tensors, tmp_path, **options)
    tensorlift.save(place(tensors), s3.url, **options)
    assert s3.names() == sorted(file.name for file in tmp_path.iterdir())
    for name in s3.names():
        assert bytes(s3.store.get(name).bytes()) == (tmp_path / name).read_bytes()
    puts = [request.path for request in s3.proxy.requests if request.method == "PUT"]
    assert any("partNumber=2" in path for path in puts)
    assert puts[-1].endswith("index.json")


def test_each_save_replaces_the_last_and_leaves_other_objects(s3):
    s3.store.put("config.json", b"{}")
    for seed, options in enumerate([SHARDED, SHARDED, SHARDED, {}, SHARDED]):
        tensorlift.save(tensors := model_like(seed=seed), "", store=s3.store, **options)
        assert_same(tensorlift.load(s3.url), tensors)
        assert len(s3.names()) == (4 if options else 2)


@pytest.mark.parametrize("failing", ["partNumber=2", "00002-of"])
def test_failed_save_leaves_the_old_checkpoint_and_nothing_else(s3, failing):
    options = {"max_shard_bytes": 21 << 20}
    tensorlift.save(old := model_like(40), s3.url, **options)
    before = s3.names()
    s3.proxy.spoil(
        400, 99, when=lambda request: request.method == "PUT" and failing in request.path
    )
    with pytest.raises(tensorlift.TransferError, match="400") as caught:
        tensorlift.save(model_like(40, seed=1), s3.url, **options)
    assert "Signature" not in str(caught.value)
    assert (s3.names(), s3.unfinished_uploads()) == (before, [])
    assert_same(tensorlift.load(s3.url), old)


def test_failed_copy_aborts_the_upload(s3, fake_gpu):
    tensors = {"w": fake_gpu.put(torch.ones(20 << 20))}
    fake_gpu.fail("cuMemcpyDtoHAsync_v2", after=12)
    with pytest.raises(tensorlift.TransferError, match="CUDA"):
        tensorlift.save(tensors, f"{s3.url}/w.safetensors")
    assert any(request.method == "DELETE" for request in s3.proxy.requests)
    assert (s3.names(), s3.unfinished_uploads()) == ([], [])


def test_writer_and_background_save(s3, tensors):
    declared = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    with tensorlift.Writer(f"{s3.url}/a", declared, checksums=True, **SHARDED) as writer:
        for name in reversed(tensors):
            writer.write(name, tensors[name])
        assert s3.names() == []
    tensorlift.save(tensors, f"{s3.url}/b", checksums=True, wait=False, **SHARDED).result()
    for folder in "ab":
        assert_same(tensorlift.load(f"{s3.url}/{folder}", verify=True), tensors)


def write_one_by_one(tensors, location):
    declared = {name: (it.dtype, it.shape) for name, it in tensors.items()}
    with tensorlift.Writer(location, declared) as writer:
        for name, tensor in tensors.items():
            writer.write(name, tensor)


@pytest.mark.parametrize("save", [tensorlift.save, write_one_by_one])
def test_save_lands_after_an_earlier_one_in_the_background(s3, save):
    def delay_the_first_upload(request):
        if request.method == "PUT" and not delayed.is_set():
            delayed.set()
            second_ended.wait(1)

    delayed, second_ended = threading.Event(), threading.Event()
    s3.proxy.fault = delay_the_first_upload
    first = tensorlift.save(numbered(1), s3.url, wait=False)
    delayed.wait()
    save(numbered(2), s3.url)
    second_ended.set()
    first.result()
    assert_same(tensorlift.load(s3.url), numbered(2))


def numbered(value, names="abc"):
    return {name: torch.full((4,), value) for name in names}


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("first", "moment"),
    [
        ("abc", ("PUT", "00002-of")),
        ("abc", ("PUT", "index.json")),
        ("abc", ("DELETE", "/model.safetensors")),
        ("a", ("PUT", "/model.safetensors")),
    ],
)
@pytest.mark.parametrize("second_fails", [False, True])
def test_two_saves_at_once_leave_one_of_them_whole(s3, old, first, moment, second_fails):
    def save_meanwhile(request):
        if request.method == moment[0] and moment[1] in request.path:
            s3.proxy.fault = lambda it: second_fails and "00003-of" in it.path and 400
            with pytest.raises(tensorlift.TransferError) if second_fails else nullcontext():
                tensorlift.save(numbered(2), s3.url, max_shard_bytes=1)
            s3.proxy.fault = lambda it: None
            ended.append(True)

    if old:
        tensorlift.save(numbered(0), s3.url, max_shard_bytes=1)
    s3.proxy.fault, ended = save_meanwhile, []
    tensorlift.save(numbered(1, first), s3.url, max_shard_bytes=1)
    assert ended
    loaded = tensorlift.load(s3.url)
    assert_same(loaded, numbered(1, first) if loaded["a"][0] == 1 else numbered(2))


@pytest.mark.parametrize("slow", ["abc", "a"])
def test_slow_save_leaves_the_names_that_a_later_save_has_taken_again(s3, slow):
    save = partial(tensorlift.save, location=s3.url, max_shard_bytes=1)
    halfway, slow_one_ended, later = threading.Event(), threading.Event(), []

    def hold_the_last_shard(request):
        if request.method == "PUT" and "/model-00003-of" in request.path:
            halfway.set()
            slow_one_ended.wait(60)

    def overtake(request):
        if request.method == "PUT":
            s3.proxy.fault = lambda it: None
            save(numbered(2))  # It frees the usual names.
            s3.proxy.fault = hold_the_last_shard
            later.append(thread.submit(save, numbered(3)))
            halfway.wait(60)

    save(numbered(0))
    s3.proxy.fault = overtake
    with ThreadPoolExecutor(1) as thread:
        save(numbered(1, slow))
        slow_one_ended.set()
        later[0].result()
    assert_same(tensorlift.load(s3.url), numbered(3))
    assert len(s3.names()) == 4


def test_one_file_leaves_the_index_of_a_save_that_is_about_to_replace_it(s3):
    index = "model.safetensors.index.json"
    tensorlift.save(numbered(2), s3.url, max_shard_bytes=1)
    content = s3.store.get(index).bytes()
    s3.store.delete(index)
    s3.proxy.fault = lambda it: it.method == "PUT" and s3.store.put(index, content) and None
    tensorlift.save(numbered(1), s3.url)
    s3.store.delete("model.safetensors")  # The other save's last step.
    assert_same(tensorlift.load(s3.url), numbered(2))


def test_one_file_that_another_save_has_removed_leaves_that_save(s3):
    def last_step_of_the_other(request):
        if request.method == "GET" and "index" in request.path and uploaded:
            s3.store.delete("model.safetensors")
        uploaded.extend([True] * (request.method == "PUT"))

    tensorlift.save(numbered(2), s3.url, max_shard_bytes=1)
    s3.proxy.fault, uploaded = last_step_of_the_other, []
    tensorlift.save(numbered(1), s3.url)
    s3.proxy.fault = lambda it: None
    assert_same(tensorlift.load(s3.url), numbered(2))


@pytest.mark.parametrize(
    ("slow", "removes"), [("a", "/model.safetensors.index.json"), ("abc", "/model.safetensors")]
)
def test_saves_that_remove_each_other_do_not_both_succeed(s3, slow, removes):
    """The slow one's last request is held up until a save of the other form has ended."""

    def save_meanwhile(request):
        if request.method == "DELETE" and request.path.endswith(removes):
            s3.proxy.fault = lambda it: None
            save(numbered(2, "abc" if slow == "a" else "a"))

    save = partial(tensorlift.save, location=s3.url, max_shard_bytes=1)
    save(numbered(0))
    s3.proxy.fault = save_meanwhile
    with pytest.raises(tensorlift.TransferError, match="have removed each other"):
        save(numbered(1, slow))
    save(numbered(1, slow))
    assert_same(tensorlift.load(s3.url), numbered(1, slow))


@pytest.mark.filterwarnings("ignore:.*also holds .extra")
@pytest.mark.parametrize("old_files", [["model"], ["model", "extra"]])
@pytest.mark.parametrize(("limit", "files"), [(1, 4), (999, 1)])
def test_index_that_names_the_single_file_is_replaced_whole(s3, old_files, limit, files):
    """What the bucket holds at each request is what a kill then would leave."""
    old, new = numbered(1, "xy"[: len(old_files)]), numbered(2)
    weight_map = {name: f"{file}.safetensors" for name, file in zip(old, old_files, strict=True)}
    for name, file in weight_map.items():
        tensorlift.save({name: old[name]}, file, store=s3.store)
    s3.store.put("model.safetensors.index.json", json.dumps({"weight_map": weight_map}).encode())
    seen = []

    def look(request):
        if request.method in ("PUT", "DELETE"):
            try:
                seen.append(sorted(tensorlift.load("", store=s3.store)))
            except tensorlift.SafetensorError as error:
                seen.append(str(error))

    s3.proxy.fault = look
    tensorlift.save(new, s3.url, max_shard_bytes=limit)
    assert seen
    assert all(it in (sorted(old), sorted(new)) for it in seen), seen
    assert_same(tensorlift.load(s3.url), new)
    assert [it[:5] for it in s3.names() if it != "extra.safetensors"] == ["model"] * files


def test_server_without_conditional_writes_is_asked_for_one_only_once(s3):
    s3.proxy.fault = lambda it: "if-none-match" in it.headers and 501
    tensorlift.save(numbered(1), s3.url, max_shard_bytes=1)
    assert_same(tensorlift.load(s3.url), numbered(1))
    assert sum("if-none-match" in it.headers for it in s3.proxy.requests) == 1


def test_web_server_takes_no_save():
    with pytest.raises(ValueError, match="bucket"):
        tensorlift.save({}, "http://127.0.0.1:1/w.safetensors")


def test_unreadable_index_protects_the_live_shards(s3):
    tensorlift.save(old := model_like(), s3.url, **SHARDED)
    before = s3.names()
    s3.proxy.fault = lambda it: 403 if it.method == "GET" else "00002-of" in it.path and 400
    with pytest.raises(tensorlift.TransferError, match="400"):
        tensorlift.save(model_like(seed=1), s3.url, **SHARDED)
    s3.proxy.spoil(None, 0)
    assert set(before) <= set(s3.names())
    assert_same(tensorlift.load(s3.url), old)


def test_refused_index_leaves_no_shards(s3, tensors):
    s3.proxy.spoil(403, 9, when=lambda it: it.method == "PUT" and "index" in it.path)
    with pytest.raises(PermissionError):
        tensorlift.save(tensors, s3.url, **SHARDED)
    assert s3.names() == []


def test_without_the_right_to_delete(s3, tensors):
    s3.proxy.spoil(403, 99, when=lambda it: it.method == "DELETE" or "?delete" in it.path)
    tensorlift.save(tensors, s3.url, **SHARDED)
    tensorlift.save(tensors, s3.url)
    with pytest.raises(PermissionError, match="still loads in place of the new shards"):
        tensorlift.save(tensors, s3.url, **SHARDED)

    unet, stem = f"{s3.url}/unet", "diffusion_pytorch_model"  # Whose library prefers the index.
    tensorlift.save(tensors, unet, stem=stem, **SHARDED)
    with pytest.raises(PermissionError, match="still loads in place of the new file"):
        tensorlift.save(tensors, unet, stem=stem)


@pytest.mark.timeout(30)
def test_ctrl_c_ends_a_stalled_upload(s3, tensors):
    def fault(request):
        if request.method == "PUT":
            os.kill(os.getpid(), signal.SIGINT)
            s3.proxy.closed.wait(60)
            return 400

    s3.proxy.fault = fault
    with pytest.raises(KeyboardInterrupt):
        tensorlift.save(tensors, f"{s3.url}/w.safetensors")
    assert s3.names() == []


@pytest.mark.timeout(30)
@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_ctrl_c_ends_a_save_that_stalls_before_its_first_shard(s3, method):
    def fault(request):
        if request.method == method:
            os.kill(os.getpid(), signal.SIGINT)
            s3.proxy.closed.wait(60)
            return 400

    s3.proxy.fault = fault
    with pytest.raises(KeyboardInterrupt):
        tensorlift.save(numbered(1), s3.url, max_shard_bytes=1)
    assert s3.names() == []


def test_ctrl_c_during_the_commit_lets_it_finish(s3):
    def fault(request):
        if request.method == "PUT" and "index" in request.path:
            os.kill(os.getpid(), signal.SIGINT)

    tensorlift.save({"w": torch.ones(1)}, s3.url)
    s3.proxy.fault = fault
    with pytest.raises(KeyboardInterrupt):
        tensorlift.save(new := {"a": torch.ones(1), "b": torch.ones(2)}, s3.url, max_shard_bytes=1)
    assert_same(tensorlift.load(s3.url), new)
    assert len(s3.names()) == 3


def test_url_in_a_path_object_is_not_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="as a str"):
        tensorlift.save({}, Path("s3://bench/run") / "step")
    assert not list(tmp_path.iterdir())
