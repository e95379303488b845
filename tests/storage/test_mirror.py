"""The local folder that a library loads in place of a remote one."""

import itertools
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.proxy import Server, reply, reply_with_range
from support.served_folders import files_in

import tensorlift
from tensorlift._integrations.uploads import FolderUpload
from tensorlift._storage.mirror import make_mirror
from tensorlift._storage.model_files import Wanted
from tensorlift._storage.remote.trees import StoreTree

WEIGHTS = {name: torch.rand(1000) for name in "ab"}


@pytest.fixture
def mirror(tmp_path):
    return lambda url, **wanted: Path(make_mirror(url, tmp_path / "root", Wanted(**wanted)).path)


def test_it_holds_what_a_load_may_read(s3, mirror):
    used = ["config.json", "qwen.tiktoken", "voices.pt", "1_Pooling/config.json"]
    unused = ["optimizer.pt", "pytorch_model.bin", "card.png", ".git/config.json", "runs/a.txt"]
    for name in [*used, *unused, "checkpoint-5/config.json"]:
        s3.store.put(name, name.encode())
    tensorlift.save(WEIGHTS, s3.url)
    files = files_in(folder := mirror(s3.url, pickles=True))
    assert files.keys() == {*used, "model.safetensors"}
    assert all(files[name].read_text() == name for name in used)
    assert folder.parent.stat().st_mode & 0o077 == 0
    with pytest.raises(safetensors.SafetensorError):  # And never zeros.
        safetensors.torch.load_file(files["model.safetensors"])


def test_its_path_follows_the_version(s3, mirror):
    tensorlift.save(WEIGHTS, s3.url)
    s3.store.put("vocab.txt", text := b"a" * 600)
    first = mirror(s3.url)
    assert mirror(s3.url) == first
    tensorlift.save(WEIGHTS | {"b": WEIGHTS["a"] + 1}, s3.url)
    assert mirror(s3.url) != first

    s3.proxy.hidden_headers = ["etag", "last-modified"]
    s3.proxy.fault = lambda it: "list-type" in it.path and 403
    mirror(s3.url)
    s3.store.put("vocab.txt", text := text[:-1] + b"b")
    assert (mirror(s3.url) / "vocab.txt").read_bytes() == text


@pytest.mark.parametrize("name", ["../out.json", "/tmp/out.json", "a\\..\\..\\out.json", ".."])
def test_no_name_leaves_the_folder(s3, mirror, monkeypatch, tmp_path, name):
    s3.store.put("config.json", b"{}")
    with monkeypatch.context() as patch:
        patch.setattr(StoreTree, "names", lambda *_: ["config.json", name])
        patch.setattr(StoreTree, "folders", lambda *_: [name])
        assert list(files_in(mirror(s3.url))) == ["config.json"]
    assert len(files_in(tmp_path / "root")) == 1

    with pytest.raises(tensorlift.FormatError, match="not inside the folder"):
        mirror(s3.url, subfolder=name)
    s3.store.put("model.safetensors.index.json", json.dumps({"weight_map": {"a": name}}).encode())
    with pytest.raises(tensorlift.FormatError, match=r"index\.json names .* not inside"):
        mirror(s3.url)


def test_a_bucket_that_may_not_be_listed(s3, mirror):
    tensorlift.save(WEIGHTS, s3.url, max_shard_bytes=4000)
    s3.store.put("config.json", b"{}")
    names = s3.names()
    s3.proxy.fault = lambda it: not it.path.endswith(tuple(names)) and 403
    assert sorted(files_in(mirror(s3.url))) == names
    s3.proxy.fault = lambda it: 403
    with pytest.raises(PermissionError):
        mirror(s3.url)


def test_a_save_while_it_is_made_is_an_error(s3, mirror, tmp_path):
    tensorlift.save(WEIGHTS, s3.url, max_shard_bytes=4000)
    asked = []

    def replace_index(request):
        if request.path.endswith("index.json") and (asked.append(request) or len(asked) > 1):
            s3.store.put("model.safetensors.index.json", b"{}")

    s3.proxy.fault = replace_index
    with pytest.raises(tensorlift.TransferError, match="a save replaced it"):
        mirror(s3.url)
    assert not (tmp_path / "root").exists()


def test_a_folder_may_be_named_like_a_file(s3, mirror):
    s3.store.put("bert.model/config.json", b"{}")
    assert list(files_in(mirror(f"{s3.url}/bert.model"))) == ["config.json"]
    with pytest.raises(FileNotFoundError, match=r"absent\.model"):
        mirror(f"{s3.url}/absent.model")


def saved_pipeline(folder, version):
    """Each file says which version it is of. The one component has shards."""
    for part, shard_bytes in (("a", 4000), ("b", 8000)):
        weights = {name: it + version for name, it in WEIGHTS.items()}
        metadata = {"version": str(version)}
        tensorlift.save(
            weights, f"{folder / part}/", max_shard_bytes=shard_bytes, metadata=metadata
        )
    (folder / "b/config.json").write_text(str(version))
    (folder / "model_index.json").write_text("{}")
    return folder


def test_a_save_that_stops_anywhere_leaves_one_model_or_an_error(s3, mirror, tmp_path):
    def versions():
        config = (mirror(s3.url) / "b/config.json").read_text()
        return {config, *(tensorlift.open(f"{s3.url}/{it}/").metadata["version"] for it in "ab")}

    old, new = (saved_pipeline(tmp_path / str(it), it) for it in (1, 2))
    (upload := FolderUpload(s3.url)).upload(old)
    outcomes = []
    for allowed in itertools.count():
        puts = itertools.count()
        s3.proxy.fault = lambda it: it.method == "PUT" and next(puts) >= allowed and 403  # noqa: B023
        try:
            upload.upload(new)
            break
        except PermissionError:
            s3.proxy.fault = lambda it: None
        try:
            outcomes.append(versions())
        except tensorlift.TransferError as error:
            outcomes.append(None if "of two models" in str(error) else error)
        upload.upload(old)
        assert versions() == {"1"}
    assert [it for it, _ in itertools.groupby(outcomes)] == [{"1"}, None, {"2"}]
    assert versions() == {"2"}
    assert not any(it.startswith(".") for it in s3.names())


@pytest.fixture
def website(s3):
    """The URL of a web server in front of the bucket."""

    def answer(handler):
        try:
            found = s3.store.get(handler.path.strip("/"))
        except FileNotFoundError:
            return reply(handler, 404)
        reply_with_range(handler, bytes(found.bytes()), found.meta["e_tag"])

    with Server(answer) as server:
        yield server.url


@pytest.mark.parametrize(("saved", "loaded"), [("", "b"), ("b", ""), ("", "")])
@pytest.mark.parametrize("over_the_web", [False, True])
def test_a_mix_is_refused_by_any_url(s3, website, mirror, tmp_path, saved, loaded, over_the_web):
    old, new = (saved_pipeline(tmp_path / str(it), it) for it in (1, 2))
    for folder in (old, new):
        (folder / "model_index.json").write_text('{"b": ["diffusers", "Model"]}')
    FolderUpload(s3.url).upload(old)
    url = f"{website if over_the_web else s3.url}/{loaded}"
    s3.proxy.fault = lambda it: it.method == "PUT" and "b/config.json" in it.path and 403
    with pytest.raises(PermissionError):
        FolderUpload(f"{s3.url}/{saved}").upload(new / saved)
    with pytest.raises(tensorlift.TransferError, match="of two models"):
        mirror(url)
    s3.proxy.fault = lambda it: None
    FolderUpload(s3.url).upload(old)
    assert (mirror(url) / ("" if loaded else "b") / "config.json").read_text() == "1"
    assert not any("/." in f"/{it}" for it in s3.names())


def test_only_replacing_the_rest_ends_the_refusal(s3, mirror, tmp_path):
    old, new = (saved_pipeline(tmp_path / str(it), it) / "b" for it in (1, 2))
    (tokenizer := tmp_path / "tokenizer").mkdir()
    (tokenizer / "vocab.txt").write_text("a")
    (upload := FolderUpload(s3.url)).upload(old)
    upload.upload(old)  # Only its weights are replaced, which is one step.
    assert not any(it.method == "PUT" and "/." in it.path for it in s3.proxy.requests)
    for failing in ("config.json", "model.safetensors"):
        s3.proxy.fault = lambda it: it.method == "PUT" and failing in it.path and 403  # noqa: B023
        with pytest.raises(PermissionError):
            upload.upload(new)
        upload.upload(tokenizer)
        with pytest.raises(tensorlift.TransferError, match="of two models"):
            mirror(s3.url)
    s3.proxy.fault = lambda it: it.method == "DELETE" and 403
    upload.upload(new)
    s3.store.put("config.json", b"3")
    assert (mirror(s3.url) / "config.json").read_text() == "3"
