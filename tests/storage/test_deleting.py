"""Buckets that refuse to delete, lack the bulk call, or have real folders."""

import json
import os
from urllib.parse import unquote

import pytest
import torch
from obstore.store import LocalStore, MemoryStore, S3Store
from support.files import assert_same
from support.proxy import Server, deny_deleting, reply, reply_with_range

import tensorlift
from tensorlift._storage.remote.trees import tree_of


def save_shards(value, location, **options):
    tensors = {name: torch.full((4,), value) for name in "abc"}
    tensorlift.save(tensors, location, max_shard_bytes=1, **options)
    return tensors


@pytest.fixture(params=["url", "store"])
def where(request, s3):
    """Either way, the requests pass the proxy."""
    if request.param == "url":
        return {"location": s3.url, "store": None}
    options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
    return {"location": "", "store": S3Store.from_url(s3.url, **options)}


def test_sharded_save_needs_no_right_to_delete(s3, where):
    s3.proxy.fault = deny_deleting
    for value in range(3):
        tensors = save_shards(value, **where)
        assert_same(tensorlift.load(**where), tensors)


def test_sharded_save_needs_no_right_to_list_either(s3, where):
    def fault(request):
        absent = request.method == "GET" and request.path.rpartition("/")[2] not in s3.names()
        return 403 if absent else deny_deleting(request)

    s3.proxy.fault = fault
    assert_same(save_shards(1, **where), tensorlift.load("", store=s3.store))


@pytest.mark.parametrize("may_delete", [True, False])
def test_google_lets_only_those_who_may_delete_write_over_an_object(
    tmp_path, monkeypatch, may_delete
):
    def answer(handler):
        file = tmp_path / unquote(handler.path).rpartition("/")[2]
        content = handler.rfile.read(int(handler.headers.get("content-length", 0)))
        deletes = handler.command == "DELETE" or (handler.command == "PUT" and file.exists())
        if deletes and not may_delete:
            reply(handler, 403)
        elif handler.command == "PUT":
            file.write_bytes(content)
            reply(handler, 200, {"etag": '"1"'})
        elif handler.command == "GET" and file.is_file():
            reply_with_range(handler, file.read_bytes(), '"1"')
        else:
            reply(handler, 404)

    with Server(answer) as server:
        account = json.loads(os.environ["GOOGLE_SERVICE_ACCOUNT_KEY"])
        account["gcs_base_url"] = server.url
        monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
        monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
        assert_same(save_shards(1, "gs://bucket/m"), tensorlift.load(tmp_path))
    assert len(os.listdir(tmp_path)) == 4
    assert (tmp_path / "model-00001-of-00003.safetensors").exists() == may_delete


@pytest.mark.parametrize("status", [400, 404, 405, 501])
def test_old_files_go_where_bulk_deletes_are_lacking(s3, where, status):
    s3.proxy.fault = lambda request: "?delete" in request.path and status
    tensorlift.save({"w": torch.ones(1)}, **where)
    for value in range(2):
        assert_same(save_shards(value, **where), tensorlift.load(**where))
        assert len(s3.names()) == 4


def test_refused_key_is_named_and_the_others_go(s3, where):
    for name in "abc":
        s3.store.put(name, b"1")
    s3.proxy.fault = lambda it: it.path.endswith(("?delete", "/b")) and deny_deleting(it)
    tree, folder = tree_of(**where)
    with pytest.raises(PermissionError, match=r"/b'"):
        tree.delete([tree.inside(folder, name) for name in ("a", "absent", "b", "c")])
    assert s3.names() == ["b"]


def test_azure_deletes_what_a_save_replaces(azure):
    tensorlift.save({"w": torch.ones(1)}, f"{azure}/m")
    for value in range(2):
        assert_same(save_shards(value, f"{azure}/m"), tensorlift.load(f"{azure}/m"))
    tree, folder = tree_of(f"{azure}/m", None)
    assert len(tree.names(folder)) == 4


@pytest.mark.parametrize("real_folders", [True, False])
def test_only_an_empty_folder_is_dropped(tmp_path, real_folders):
    store = LocalStore(tmp_path) if real_folders else MemoryStore()
    for key in ("run/emptied/a", "run/used/a", "run/object"):
        store.put(key, b"1")
    tree, _ = tree_of("run", store)
    tree.delete(["run/emptied/a"])
    for name in ("emptied", "used", "object", "absent"):
        tree.drop_folder(f"run/{name}")
    assert (tree.folders("run"), tree.names("run")) == (["used"], ["object"])
