"""`hf://`, against a small Hub of our own and against the real one."""

import hashlib
import json
import os
import re
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import safetensors.torch
from huggingface_hub.utils import _http
from support.files import assert_same, write_sharded
from support.proxy import Server, reply

import tensorlift

pytestmark = pytest.mark.filterwarnings("error:.*downloads cannot be kept")

COMMIT = "c0ffee" + "0" * 34


def use_endpoint(monkeypatch, url):
    template = f"{url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(tmp_path, tensors, monkeypatch):
    folder = write_sharded(tmp_path / "repository", tensors).parent
    state = SimpleNamespace(asked=[], fetched=[], signature=0, folder=folder, info={})
    state.refusal = lambda path: None  # Or a status and its headers, or "hang up".
    state.pauses, state.downloading = [], lambda name: None
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=state.pauses.append))

    def send_range(handler, name):
        content = (folder / name).read_bytes()
        if not handler.headers["range"]:
            state.downloading(name)
            return reply(handler, 200, body=content)
        first, last = map(int, re.findall("[0-9]+", handler.headers["range"]))
        part = content[first : last + 1]
        span = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
        reply(handler, 206, {"content-range": span, "etag": '"of storage"'}, part)

    def described(name):
        content = (folder / name).read_bytes()
        tag, commit = hashlib.sha256(content).hexdigest(), state.info.get("sha", COMMIT)
        return {"x-linked-etag": f'"{tag}"', "x-linked-size": len(content), "x-repo-commit": commit}

    def storage(handler):
        state.fetched.append(SimpleNamespace(path=handler.path, headers=handler.headers))
        name, _, signature = handler.path[1:].partition("?signature=")
        send_range(handler, name) if signature == str(state.signature) else reply(handler, 403)

    def site(handler):
        if "/org/" in handler.path:  # The Hub's client also makes requests of its own.
            state.asked.append(handler.path)
        name = handler.path.rpartition("/")[2]
        if "/org/" in handler.path and (refusal := state.refusal(handler.path)):
            if refusal == "hang up":
                handler.close_connection = True
            else:
                reply(handler, *refusal)
        elif (
            handler.headers["authorization"] != "Bearer hf_dummy" or "org/model" not in handler.path
        ):
            reply(handler, 401, {"x-error-code": "RepoNotFound"})
        elif handler.path.startswith("/api/"):
            siblings = [{"rfilename": f"sub/{file.name}"} for file in folder.iterdir()]
            info = {"id": "org/model", "sha": COMMIT, "siblings": siblings} | state.info
            reply(handler, 200, body=json.dumps(info).encode())
        elif name.endswith(".safetensors"):
            location = f"{state.storage}/{name}?signature={state.signature}"
            reply(handler, 302, {"location": location, **described(name)})
        elif handler.command == "GET":
            send_range(handler, name)
        else:
            reply(handler, 200, described(name))

    with Server(site) as front, Server(storage) as back:
        state.storage = back.url.replace("127.0.0.1", "localhost")
        state.url = front.url
        use_endpoint(monkeypatch, front.url)
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield state


def cache(hub, tmp_path, pattern):
    repository = tmp_path / "cache" / "models--org--model"
    (folder := repository / "snapshots" / COMMIT / "sub").mkdir(parents=True, exist_ok=True)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(COMMIT)
    for file in hub.folder.glob(pattern):
        (folder / file.name).symlink_to(file)


def test_one_commit_and_no_token_for_storage(hub, tensors, tmp_path, device):
    assert_same(tensorlift.load("hf://org/model@refs/pr/7/sub", device=device), tensors)
    resolved, *others = hub.asked
    assert resolved.endswith("revision/refs%2Fpr%2F7")
    assert all(COMMIT in path for path in others)
    assert {request.headers["authorization"] for request in hub.fetched} == {None}


def downloaded(hub):
    return sorted(it.path[7:12] for it in hub.fetched if not it.headers["range"])


def test_whole_load_fills_the_cache_for_every_library(hub, tensors, device, monkeypatch):
    (hub.folder / "config.json").write_text("{}")
    assert_same(tensorlift.load("hf://org/model/sub", device=device), tensors)
    assert downloaded(hub) == ["00001", "00002", "00003"]
    assert len(hub.fetched) <= 3 * 3  # And two requests for each header.
    for file in hub.folder.iterdir():
        found = huggingface_hub.try_to_load_from_cache("org/model", f"sub/{file.name}")
        assert Path(found).read_bytes() == file.read_bytes()
    hub.fetched.clear()
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        assert_same(tensorlift.load("hf://org/model/sub", device=device), tensors)
    assert not hub.fetched


@pytest.mark.parametrize("size", [0, 100_000])
def test_cached_shard_that_is_cut_short_is_fetched_again(hub, tensors, tmp_path, size):
    tensorlift.load("hf://org/model/sub")
    (shard,) = tmp_path.glob("cache/*/snapshots/*/sub/*00002-of*")
    os.truncate(shard, size)
    hub.fetched.clear()
    for _ in range(2):
        assert_same(tensorlift.load("hf://org/model/sub"), tensors)
    assert downloaded(hub) == ["00002"]
    assert shard.read_bytes() == (hub.folder / shard.name).read_bytes()


def test_each_shard_loads_as_it_lands(hub, tensors):
    first_is_out, waited = threading.Event(), []
    hub.downloading = lambda name: "00001-of" in name or waited.append(first_is_out.wait(20))
    stream = tensorlift.stream("hf://org/model/sub")
    loaded = dict([next(stream)])
    first_is_out.set()
    assert_same(loaded | dict(stream), tensors)
    assert waited == [True] * 3  # The other shards, and the index.


def test_parts_and_loads_that_keep_nothing_stream(hub, tensors, tmp_path):
    select = {"head": tensorlift.Part(0, 0, 8)}
    head = tensorlift.load("hf://org/model/sub", select=select)
    assert_same(head, {"head": tensors["head"][: len(tensors["head"]) // 8]})
    io = tensorlift.IO(download_dir=False)
    assert_same(tensorlift.load("hf://org/model/sub", io=io), tensors)
    assert not (tmp_path / "cache").exists()


def test_download_folder_takes_the_place_of_the_cache(hub, tensors, tmp_path):
    for _ in range(2):
        hub.fetched.clear()
        hub.signature += 1
        io = tensorlift.IO(download_dir=tmp_path / "kept")
        assert_same(tensorlift.load("hf://org/model/sub", io=io), tensors)
    assert [it.headers["range"] for it in hub.fetched] == ["bytes=0-511"] * 3
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("cause", ["too full", "Not a directory", "client failed"])
def test_model_that_cannot_be_cached_streams(hub, tensors, tmp_path, monkeypatch, cause):
    if cause == "too full":  # Any one of its shards would fit.
        largest = max(it.stat().st_size for it in hub.folder.iterdir())
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=0, free=largest))
    elif cause == "Not a directory":
        (tmp_path / "cache").touch()
    with tensorlift.open("hf://org/model/sub") as checkpoint:
        hub.refusal = lambda path: cause == "client failed" and (400, {})
        with pytest.warns(UserWarning, match=f"only streamed: .*{cause}") as caught:
            assert_same(checkpoint.load(), tensors)
    assert (len(caught), downloaded(hub)) == (1, [])


def test_load_joins_the_download_of_warm(hub, tensors):
    hub.downloading = lambda name: threading.Event().wait(0.2)
    warming = tensorlift.warm("hf://org/model/sub")
    assert_same(tensorlift.load("hf://org/model/sub"), tensors)
    assert warming.result() is None
    assert downloaded(hub) == ["00001", "00002", "00003"]


def test_name_of_a_model_points_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"pass 'hf://org/name-1\.5B'"):
        tensorlift.load("org/name-1.5B")
    for path in ("org/model.safetensors", "./name", "a/b/c"):
        with pytest.raises(FileNotFoundError) as caught:
            tensorlift.load(path)
        assert "hf://" not in str(caught.value)


def test_expired_location_is_renewed(hub, tensors):
    with tensorlift.open("hf://org/model/sub", io=tensorlift.IO(download_dir=False)) as checkpoint:
        hub.signature += 1
        assert_same(checkpoint.load(), tensors)


def test_cached_shards_are_not_fetched(hub, tensors, tmp_path, device):
    cache(hub, tmp_path, "*00002-of*")
    assert_same(tensorlift.load("hf://org/model/sub", device=device), tensors)
    assert {request.path[7:12] for request in hub.fetched} == {"00001", "00003"}


def test_offline_mode_uses_the_cache_alone(hub, tensors, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for pattern in ("nothing", "*.json"):
        with pytest.raises(FileNotFoundError, match="offline"):
            tensorlift.open("hf://org/model/sub/model.safetensors.index.json")
        cache(hub, tmp_path, pattern)
    cache(hub, tmp_path, "*.safetensors")
    assert_same(tensorlift.load("hf://org/model/sub"), tensors)
    assert hub.asked == hub.fetched == []


def test_unknown_or_malformed_repository(hub):
    with pytest.raises(FileNotFoundError, match="org/other") as caught:
        tensorlift.open("hf://org/other")
    assert "hf_dummy" not in str(caught.value)
    for location in ("hf://model", "hf://org/model/../x", "hf://org/model@%2Fetc"):
        with pytest.raises(ValueError, match="is not hf://"):
            tensorlift.open(location)


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("hf://buckets/org/name/model.safetensors", "buckets cannot be read"),
        ("hf://Collections/org/name", "hold no checkpoint"),
        ("hf://datasets/name", "write hf://datasets/org/repo"),
    ],
)
def test_other_parts_of_the_hub_are_not_taken_for_a_model(hub, location, cause):
    with pytest.raises(ValueError, match=cause):
        tensorlift.open(location)


def test_reply_that_lacks_the_files_or_the_commit(hub, tensors):
    absent = ("/sub", "/model.safetensors")
    hub.refusal = lambda path: path.endswith(absent) and (404, {"x-error-code": "EntryNotFound"})
    hub.info = {"siblings": None}
    io = tensorlift.IO(download_dir=False)
    assert_same(tensorlift.load("hf://org/model/sub", io=io), tensors)
    hub.info = {"sha": None}
    with pytest.raises(tensorlift.TransferError, match=r"org/model.*names no commit"):
        tensorlift.open("hf://org/model/sub")


@pytest.mark.parametrize("where", ["/api/", "00002-of"])
@pytest.mark.parametrize(
    ("refusal", "least_pause"),
    [
        ("hang up", 0),
        ((503, {}), 0),
        ((429, {"retry-after": "7"}), 7),
        ((429, {"ratelimit": '"api";r=0;t=55'}), 55),
    ],
)
def test_busy_hub_is_asked_again(hub, tensors, where, refusal, least_pause):
    refusals = iter([refusal] * 2)
    hub.refusal = lambda path: where in path and next(refusals, None)
    assert_same(tensorlift.load("hf://org/model/sub"), tensors)
    assert len(hub.pauses) == 2
    assert min(hub.pauses) > least_pause


@pytest.mark.parametrize(
    ("refusal", "cause"), [((503, {}), "it answers 503"), ("hang up", "Error")]
)
def test_hub_that_stays_busy(hub, refusal, cause):
    hub.refusal = lambda path: refusal
    with pytest.raises(tensorlift.TransferError, match=f"org/model.*cannot ask the Hub: .*{cause}"):
        tensorlift.open("hf://org/model/sub")


def test_cache_stands_in_at_once_for_a_busy_hub_and_says_so(hub, tensors, tmp_path, caplog):
    hub.refusal = lambda path: "/api/" in path and (429, {"retry-after": "200"})
    for pattern in ("*.json", "*00002-of*"):
        cache(hub, tmp_path, pattern)
    assert_same(tensorlift.load(f"hf://org/model@{COMMIT}/sub"), tensors)
    assert "cached commit" not in caplog.text
    assert_same(tensorlift.load("hf://org/model/sub"), tensors)
    assert f"Using the cached commit {COMMIT}" in caplog.text
    assert not hub.pauses


@pytest.mark.parametrize("where", ["/api/", "/resolve/"])
@pytest.mark.parametrize("refusal", ["hang up", (503, {})])
def test_one_hiccup_does_not_bring_back_an_old_commit(hub, tmp_path, where, refusal):
    cache(hub, tmp_path, "*")
    hub.info, refusals = {"gated": "manual", "sha": "b" * 40}, iter([refusal])
    hub.refusal = lambda path: where in path and next(refusals, None)
    with tensorlift.open("hf://org/model/sub") as checkpoint:
        assert all("b" * 40 in file for file in checkpoint.files)


@pytest.mark.parametrize("to_the_hub", [True, False])
def test_token_follows_a_mirrors_redirect_only_to_the_hub(hub, tensors, monkeypatch, to_the_hub):
    if to_the_hub:  # Our server takes the place of huggingface.co in the client's own list.
        monkeypatch.setattr(_http, "_HUB_ORIGINS", {_http._url_origin(hub.url)})
    with Server(lambda it: reply(it, 308, {"location": hub.url + it.path})) as mirror:
        use_endpoint(monkeypatch, mirror.url)
        if to_the_hub:
            assert_same(tensorlift.load("hf://org/model/sub"), tensors)
            assert {request.headers["authorization"] for request in hub.fetched} == {None}
        else:
            with pytest.raises(FileNotFoundError, match="not open to your token"):
                tensorlift.open("hf://org/model/sub")


def test_cached_private_model_needs_no_token(hub, tensors, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
    cache(hub, tmp_path, "*.json")
    with pytest.raises(FileNotFoundError, match="private"):
        tensorlift.open("hf://org/model/sub")
    cache(hub, tmp_path, "*.safetensors")
    for revision in ("", f"@{COMMIT}"):
        assert_same(tensorlift.load(f"hf://org/model{revision}/sub"), tensors)
    hub.refusal = lambda path: (404, {"x-error-code": "RevisionNotFound"})
    with pytest.raises(FileNotFoundError, match="RevisionNotFound"):
        tensorlift.open("hf://org/model/sub")


def test_cached_gated_model_loads_after_its_branch_has_moved(hub, tensors, tmp_path):
    cache(hub, tmp_path, "*")
    hub.info = {"gated": "manual", "sha": "b" * 40}
    with tensorlift.open("hf://org/model/sub") as checkpoint:
        assert all("b" * 40 in file for file in checkpoint.files)
    hub.refusal = lambda path: "/resolve/" in path and (401, {"x-error-code": "GatedRepo"})
    assert_same(tensorlift.load("hf://org/model/sub"), tensors)


@pytest.mark.hub
def test_published_model(tmp_path, monkeypatch):
    name = "timm/resnet18.a1_in1k"
    expected = safetensors.torch.load_file(
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    )
    with tensorlift.open(f"hf://{name}") as checkpoint:
        assert_same(checkpoint.load(), expected)
    assert next(iter(checkpoint.files)).startswith(huggingface_hub.constants.HF_HUB_CACHE)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert_same(tensorlift.load(f"hf://{name}"), expected)


def test_distributed_load_is_found_offline(hub, tensors, tmp_path, monkeypatch):
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_same(tensorlift.distributed.load("hf://org/model/sub"), tensors)
    finally:
        dist.destroy_process_group()
    assert sum("/revision/main" in it for it in hub.asked) == 1
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same(tensorlift.load("hf://org/model/sub"), tensors)
