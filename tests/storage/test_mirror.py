"""The local folder that a library loads in place of a remote one."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.served_folders import files_in

import tensorlift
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
