"""Loading from real servers."""

import contextlib
import json
import os
import signal
import sys
import threading
import traceback
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import assert_same, random_tensor, write_file, write_sharded
from support.indices import valid_indices
from support.proxy import Cut

import tensorlift
import tensorlift.numpy
from tensorlift import IO, Part, TransferError
from tensorlift._storage.remote import source, trees


@pytest.fixture
def checkpoint(tmp_path, tensors, s3):
    s3.upload(write_sharded(tmp_path / "model", tensors).parent)
    return s3.url


def test_every_way_to_name_a_checkpoint_in_a_bucket(checkpoint, s3, tensors, device, route):
    shards = [name for name in s3.names() if name.endswith("safetensors")]
    for location, store in [
        (checkpoint, None),
        (f"{checkpoint}/model.safetensors.index.json", None),
        ([f"{checkpoint}/{name}" for name in shards], None),
        ("", s3.store),
        (shards, s3.store),
    ]:
        with tensorlift.open(location, store=store) as opened:
            assert_same(opened.load(device=device), tensors)
        assert opened.report.route == route


def test_remote_bytes_take_the_ring(checkpoint, tensors, fake_gpu):
    tensorlift.load(checkpoint, device="cuda")
    assert fake_gpu.count("copied_bytes") == sum(tensor.nbytes for tensor in tensors.values())
    assert fake_gpu.count("unpinned_bytes") == 0


@pytest.mark.parametrize("pump", [None, False])
def test_stream_cast_verify_and_load_into(s3, tensors, device, place, pump):
    tensorlift.save(tensors, s3.url, checksums=True, max_shard_bytes=7 << 20)
    options = {"verify": True, "io": IO(pump=pump)}
    assert_same(dict(tensorlift.stream(s3.url, device=device, **options)), tensors)
    target = place({name: torch.zeros_like(tensor) for name, tensor in tensors.items()})
    tensorlift.load_into(target, s3.url, **options)
    assert_same(target, tensors)
    part = {"head": Part(1, 1, 2)}
    cast = tensorlift.load(s3.url, device=device, dtype="float32", select=part, **options)
    assert_same(cast, {"head": target["head"][:, 512:].float()})


SHAPES = {"a": (300, 1031), "b": (5, 150_001), "c": (3, 4, 70_000), "d": (7,), "e": ()}


@settings(max_examples=60)
@given(data=st.data(), request_bytes=st.sampled_from([None, 64 << 10]))
def test_any_selection_equals_numpys(web, device, data, request_bytes):
    tensors = {name: random_tensor(shape, torch.int16) for name, shape in SHAPES.items()}
    if not (web.root / "w.safetensors").exists():
        write_file(web.root / "w.safetensors", tensors, shift=1)
    names = data.draw(st.sets(st.sampled_from(list(SHAPES)), min_size=1))
    select = {name: data.draw(valid_indices(SHAPES[name])) for name in sorted(names)}
    io = IO(chunk_bytes=request_bytes)
    loaded = tensorlift.load(f"{web.url}/w.safetensors", select=select, device=device, io=io)
    assert_same(
        loaded, {n: torch.tensor(np.array(tensors[n].numpy()[it])) for n, it in select.items()}
    )


def test_opening_fetches_headers_and_select_its_own_bytes(tmp_path, s3, tensors):
    s3.upload(write_file(tmp_path / "w.safetensors", tensors).parent)
    data_bytes = sum(tensor.nbytes for tensor in tensors.values())
    with tensorlift.open(f"{s3.url}/w.safetensors") as opened:
        assert s3.proxy.fetched == (tmp_path / "w.safetensors").stat().st_size - data_bytes
        for select, most_requests in [
            ({name: Part(0, 3, 8) for name in ("embedding", "head")}, 2),
            ([name for name in tensors if name.startswith("layer")], 2),
        ]:
            s3.proxy.requests.clear()
            opened.load(select=select)
            assert s3.proxy.fetched == opened.report.bytes_read
            assert len(s3.proxy.requests) <= most_requests


def test_web_folder_and_odd_names_keep_their_query(web, tensors):
    folder = web.root / "a b#c"
    write_sharded(folder, tensors, variant=".fp16")
    write_file(web.root / "download", tensors)
    for path, variant in [("a%20b%23c/", "fp16"), ("a%20b%23c", "fp16"), ("download", None)]:
        assert_same(tensorlift.load(f"{web.url}/{path}?key=1%2B", variant=variant), tensors)
    assert all(request.path.endswith("?key=1%2B") for request in web.proxy.requests)


def test_azure(azure, tensors):
    tensorlift.save(tensors, f"{azure}/a b", max_shard_bytes=7 << 20)
    assert_same(tensorlift.load(f"{azure}/a b"), tensors)


def test_gs_url_reaches_its_configured_server(web, tensors, monkeypatch):
    account = json.loads(os.environ["GOOGLE_SERVICE_ACCOUNT_KEY"]) | {"gcs_base_url": web.url}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
    (web.root / "bucket").mkdir()
    write_file(web.root / "bucket" / "w.safetensors", tensors)
    assert_same(tensorlift.load("gs://bucket/w.safetensors"), tensors)


@pytest.mark.parametrize("fault", ["reset", 429, 503, "short", "stall"])
def test_passing_faults_are_recovered_from(checkpoint, s3, tensors, device, fault, monkeypatch):
    monkeypatch.setenv("AWS_READ_TIMEOUT", "2s")
    with tensorlift.open(checkpoint) as opened:
        s3.proxy.spoil(fault, times=2)
        assert_same(opened.load(device=device), tensors)
    assert not s3.proxy.fault(None)


def starts_of_ranges(proxy):
    return [int(it.headers["range"][6:].partition("-")[0]) for it in proxy.requests]


@pytest.mark.parametrize("hidden", [["etag"], ["etag", "last-modified"], ["content-length"]])
def test_read_resumes_however_often_it_breaks(web, device, hidden):
    tensors = {"w": random_tensor((1_500_000,), torch.uint8)}
    write_file(web.root / "w.safetensors", tensors)
    web.proxy.hidden_headers = hidden
    web.proxy.spoil(Cut(3), times=2)  # In the header.
    with tensorlift.open(f"{web.url}/w.safetensors") as opened:
        web.proxy.requests.clear()
        web.proxy.spoil(Cut(150_000), times=1000)
        assert_same(opened.load(device=device), tensors)
    starts = starts_of_ranges(web.proxy)
    if "last-modified" in hidden:
        return  # It is read twice, in whole blocks.
    # The first answer may be lost whole.
    assert starts[-9:] == list(range(starts[0] + 150_000, starts[0] + 1_500_000, 150_000))
    assert len(starts) <= 11


def test_read_resumes_late_in_a_long_request(web, monkeypatch):
    """obstore's own resuming ends with its time for retries, which here is over at once."""
    monkeypatch.setitem(trees._RETRIES, "retry_timeout", timedelta(0))
    tensors = {"w": random_tensor((2_000_000,), torch.uint8)}
    write_file(web.root / "w.safetensors", tensors)
    with tensorlift.open(f"{web.url}/w.safetensors") as opened:
        web.proxy.requests.clear()
        web.proxy.spoil(Cut(1_900_000))
        assert_same(opened.load(), tensors)
    first, second = starts_of_ranges(web.proxy)
    assert 1_000_000 < second - first <= 1_900_000


def test_file_that_changes_before_a_resume_is_never_mixed(web):
    path = write_file(web.root / "w.safetensors", {"w": torch.ones(400_000)})
    web.proxy.hidden_headers = ["etag"]

    def fault(request):
        if len(web.proxy.requests) == 1:
            return Cut(1_000_000)
        os.utime(write_file(path, {"w": torch.zeros(400_000)}), (1, 1))

    with tensorlift.open(f"{web.url}/w.safetensors") as opened:
        web.proxy.requests.clear()
        web.proxy.fault = fault
        with pytest.raises(TransferError, match="changed after it was opened"):
            opened.load()


def test_read_that_gets_nowhere_gives_up(web, monkeypatch):
    monkeypatch.setattr(source, "_FIRST_PAUSE_SECONDS", 0)
    write_file(web.root / "w.safetensors", {"w": torch.ones(900)})
    web.proxy.hidden_headers = ["etag"]
    with tensorlift.open(f"{web.url}/w.safetensors") as opened:
        web.proxy.spoil(Cut(0), times=1000)
        with pytest.raises(TransferError, match=r"w\.safetensors.*connection broke"):
            opened.load()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no range", "ignores `Range`"),
        ("short and complete", "did not send"),
        (400, "400"),
        (403, "denied"),
    ],
)
def test_lasting_faults_are_named_without_a_secret(web, tensors, fault, cause, monkeypatch):
    monkeypatch.setattr(source, "_FIRST_PAUSE_SECONDS", 0)
    write_file(web.root / "w.safetensors", tensors)
    url = web.url.replace("//", "//user:SECRET@") + "/w.safetensors?signature=SECRET"
    with tensorlift.open(url) as opened:
        web.proxy.spoil(fault, times=1000)
        with pytest.raises(TransferError, match=cause) as caught:
            opened.load()
    assert f"{web.url}/w.safetensors" in str(caught.value)
    assert caught.value.__context__ is None
    shown = [*traceback.format_exception(caught.value), repr(opened), *opened.files]
    assert "SECRET" not in "".join(shown)
    assert web.proxy.requests[0].headers["authorization"].startswith("Basic ")


@pytest.mark.parametrize("server_checks", [True, False])
def test_object_that_changes_is_never_mixed(web, server_checks):
    path = write_file(web.root / "w.safetensors", {"w": torch.ones(900)})
    with tensorlift.open(f"{web.url}/w.safetensors") as opened:
        os.utime(write_file(path, {"w": torch.zeros(900)}), (1, 1))
        web.proxy.spoil("no condition", times=0 if server_checks else 9)
        with pytest.raises(TransferError, match="changed after it was opened"):
            opened.load()


@pytest.mark.parametrize("requests_before", [1, 5, 39])
def test_change_is_noticed_on_a_server_that_names_no_version(web, requests_before):
    def write(value):
        tensors = {name: torch.full((20, 16 << 10), value) for name in "ab"}
        write_file(web.root / "w.safetensors", tensors)

    def fault(request):
        if len(web.proxy.requests) == requests_before + 1:
            write(2.0)

    write(1.0)
    web.proxy.hidden_headers = ["etag", "last-modified"]
    io = IO(threads=1, chunk_bytes=64 << 10)
    with tensorlift.open(f"{web.url}/w.safetensors", io=io) as opened:
        web.proxy.requests.clear()
        web.proxy.fault = fault
        with pytest.raises(TransferError, match="changed after it was opened"):
            opened.load()


@pytest.mark.parametrize("requests_before", range(1, 9))
def test_small_change_is_never_mixed_in_on_a_server_that_names_no_version(web, requests_before):
    old = {name: torch.zeros(40_000) for name in "ab"}
    new = {name: it.index_fill(0, torch.tensor(30_000), 1) for name, it in old.items()}
    write_file(path := web.root / "w.safetensors", old)
    web.proxy.hidden_headers = ["etag", "last-modified"]
    io = IO(threads=1, chunk_bytes=64 << 10)
    with tensorlift.open(f"{web.url}/w.safetensors", io=io) as opened:
        web.proxy.requests.clear()
        web.proxy.fault = lambda _: (
            len(web.proxy.requests) > requests_before and not write_file(path, new)
        )
        with contextlib.suppress(TransferError):
            assert_same(opened.load(), old)


def test_new_header_is_noticed_on_a_server_that_names_no_version(web):
    write_file(path := web.root / "w.safetensors", {"a": torch.ones(9), "b": torch.zeros(9)})
    web.proxy.hidden_headers = ["etag", "last-modified"]
    with tensorlift.open(f"{web.url}/w.safetensors") as opened:
        write_file(path, {"c": torch.ones(9), "d": torch.zeros(9)})
        with pytest.raises(TransferError, match="changed after it was opened"):
            opened.load()


def test_object_replaced_in_a_bucket(s3):
    tensorlift.save({"w": torch.ones(900)}, url := f"{s3.url}/w.safetensors")
    with tensorlift.open(url) as opened:
        tensorlift.save({"w": torch.zeros(900)}, url)
        with pytest.raises(TransferError, match="changed after it was opened"):
            opened.load()


def test_index_that_may_not_be_read_leaves_no_shard_to_pass_for_the_whole(s3):
    for name in ("model", "model.mtp"):
        tensorlift.save({name: torch.ones(1)}, f"{s3.url}/m/{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in ("model", "model.mtp")}}
    s3.store.put("m/model.safetensors.index.json", json.dumps(index).encode())
    assert set(tensorlift.load(f"{s3.url}/m")) == {"model", "model.mtp"}
    s3.proxy.spoil(403, times=100, when=lambda request: request.path.endswith(".json"))
    with pytest.raises(PermissionError, match=r"index\.json"):
        tensorlift.load(f"{s3.url}/m")


def test_what_is_not_a_checkpoint(s3, web):
    s3.store.put("empty.safetensors", b"")
    (web.root / "page.safetensors").write_text("<!DOCTYPE html><html>Log in</html>")
    with pytest.raises(tensorlift.FormatError, match="the file is empty"):
        tensorlift.open(f"{s3.url}/empty.safetensors")
    with pytest.raises(tensorlift.FormatError, match="web page"):
        tensorlift.open(f"{web.url}/page.safetensors")
    for url in (f"{s3.url}/absent", f"{s3.url}/absent.safetensors", f"{web.url}/absent/"):
        with pytest.raises(FileNotFoundError, match="absent"):
            tensorlift.open(url)


@pytest.mark.timeout(30)
def test_ctrl_c_ends_a_stalled_load(checkpoint, s3):
    with tensorlift.open(checkpoint) as opened:
        s3.proxy.spoil("stall", times=1000)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            opened.load()


def test_forked_child_raises_where_it_would_hang(checkpoint, run_python):
    script = """
        import os, tensorlift
        tensorlift.open(sys.argv[1])
        if not os.fork():
            try:
                tensorlift.open(sys.argv[1])
            except tensorlift.TransferError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "'spawn'" in run_python(script, checkpoint).stdout


@pytest.mark.parametrize(("url", "extra"), [("s3://b/k", "remote"), ("hf://a/b", "hub")])
def test_missing_extra_gives_the_install_command(monkeypatch, url, extra):
    monkeypatch.setitem(sys.modules, "obstore" if extra == "remote" else "huggingface_hub", None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'tensorlift\[{extra}\]'"):
        tensorlift.open(url)


@pytest.mark.parametrize(
    "location",
    [
        "http://127.0.0.1:SECRET/x@127.0.0.1:1/w.safetensors",
        "http://127.0.0.1:SECRET#x@127.0.0.1:1/w.safetensors",
        "s3://dummyuser:SECRET/x@bench/a",
        "hf://user:SECRET@org/repo",
        " http://127.0.0.1:1/w.safetensors?signature=SECRET",
        Path("http://user:SECRET@127.0.0.1:1/w.safetensors?signature=SECRET"),
    ],
)
def test_malformed_url_is_refused_without_its_secret(location):
    for call in (tensorlift.open, tensorlift.numpy.load_file):
        with pytest.raises((ValueError, FileNotFoundError)) as caught:
            call(location)
        assert "SECRET" not in str(caught.value)
