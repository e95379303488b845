"""`History` names only complete checkpoints, and removes only its own."""

import os
import shutil
import threading
from concurrent import futures

import pytest
import torch
from obstore.store import LocalStore
from support.proxy import deny_deleting

import tensorlift
from tensorlift import History
from tensorlift._storage.local.sink import LocalSink
from tensorlift._storage.series import Series

SHARDED = {"max_shard_bytes": 16}


def state(step):
    return {"step": step, "a": torch.full((4,), float(step)), "b": torch.ones(4)}


def fill(history, *steps, wait=True):
    for step in steps:
        if saving := history.save(state(step), step, wait=wait):
            saving.result()


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("options", [{}, SHARDED | {"stem": "run", "variant": "x"}], ids=str)
def test_keeps_the_newest(options, wait, tmp_path):
    history = History(tmp_path / "run", keep=2, **options)
    assert (history.steps, history.latest) == ([], None)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        history.load()
    fill(history, 0, 9, 10, 10**9, wait=wait)
    assert sorted(os.listdir(tmp_path / "run")) == ["step-00000010", "step-1000000000"]
    assert (history.steps, history.latest) == ([10, 10**9], 10**9)
    assert history.load()["step"] == 10**9
    assert history.load(10, select=["a"])["a"].tolist() == [10] * 4
    with pytest.raises(FileNotFoundError, match="no checkpoint of step 9"):
        history.load(9)


@pytest.mark.parametrize("by_url", [True, False])
def test_in_a_bucket(s3, by_url):
    options = {"location": f"{s3.url}/run/"} if by_url else {"location": "run", "store": s3.store}
    history = History(**options, keep=2, **SHARDED)
    assert history.latest is None
    fill(history, 1, 2)
    s3.store.delete("run/step-00000002/model.safetensors.index.json")  # As after a kill.
    s3.store.put("run/step-00000001/notes.txt", b"mine")
    assert history.steps == [1]
    fill(history, 3, 4, wait=False)
    assert (history.steps, history.load()["step"]) == ([3, 4], 4)
    assert [it for it in s3.names() if it < "run/step-00000003"] == ["run/step-00000001/notes.txt"]


def test_bucket_that_cannot_be_listed_is_not_taken_for_empty(s3):
    s3.proxy.fault = lambda request: 403
    with pytest.raises(tensorlift.TransferError, match="403"):
        _ = History(s3.url).latest


def test_incomplete_checkpoints_are_not_named_or_counted(tmp_path):
    history = History(tmp_path, **SHARDED)
    fill(history, 1, 2, 3, 4)
    (tmp_path / "step-00000002/model-00001-of-00002.safetensors").unlink()
    (tmp_path / "step-00000003/model.safetensors.index.json").unlink()
    os.truncate(tmp_path / "step-00000004/model-00002-of-00002.safetensors", 100)
    (tmp_path / "step-00000005").mkdir()
    (tmp_path / "step-00000006").touch()
    tensorlift.save({"w": torch.ones(1)}, tmp_path / "step-00000007")
    with pytest.warns(UserWarning, match="is damaged") as warned:
        assert history.latest == 1
    assert [str(it.message)[:6] for it in warned] == ["Step 4", "Step 3", "Step 2"]
    fill(History(tmp_path, keep=2), 8)
    assert history.load(1)["step"] == 1
    fill(History(tmp_path, keep=2), 9)
    assert sorted(int(it[5:]) for it in os.listdir(tmp_path)) == [6, 7, 8, 9]


def test_only_its_own_files_are_removed(tmp_path):
    run = tmp_path / "run"
    fill(History(tmp_path / "other"), 1)
    fill(History(run, **SHARDED), 2)
    (run / "step-00000000").touch()
    (run / "step-00000001").symlink_to(tmp_path / "other/step-00000001")
    shutil.copytree(run / "step-00000002", run / "step-00000003")
    tensorlift.save_state(state(4), run / "step-00000004")
    ours = set((run / "step-00000002").iterdir())
    tensorlift.save({"w": torch.ones(1)}, run / "step-00000002", stem="ema")
    before = set(tmp_path.rglob("*"))
    fill(History(run, keep=1), 5)
    assert before - set(tmp_path.rglob("*")) == ours


def test_without_the_right_to_delete_each_save_tries_only_so_much(s3, caplog):
    history, deletes = History(f"{s3.url}/run", keep=1, **SHARDED), []

    def deny(request):
        answer = deny_deleting(request)
        deletes[-1] += bool(answer)
        return answer

    s3.proxy.fault = deny
    for step in range(6):
        deletes.append(0)
        fill(history, step)
    assert (history.steps, deletes[-1]) == (list(range(6)), deletes[2])
    assert "Removing old checkpoints" in caplog.text
    s3.proxy.fault = lambda request: None
    fill(history, 6)
    assert {it.split("/")[1] for it in s3.names()} == {"step-00000006"}


def test_store_with_real_folders_keeps_no_empty_ones(tmp_path):
    (tmp_path / "run/step-00000000").mkdir(parents=True)  # As an earlier release left them.
    (tmp_path / "run/logs").mkdir()
    fill(History("run", store=LocalStore(tmp_path), keep=2, **SHARDED), *range(1, 6))
    assert sorted(os.listdir(tmp_path / "run")) == ["logs", "step-00000004", "step-00000005"]


def test_save_reads_no_more_headers_as_the_history_grows(tmp_path, monkeypatch):
    history, opened, real = History(tmp_path), [], Series.open
    fill(history, *range(5))
    monkeypatch.setattr(Series, "open", lambda *it: (opened.append(it[1]), real(*it))[1])
    fill(history, 5)
    assert opened == [4]


def test_old_one_goes_only_after_the_new_one_is_synced(tmp_path, monkeypatch):
    history, events, remove = History(tmp_path, keep=1, durable=False), [], Series.remove
    fill(history, 1)
    monkeypatch.setattr(os, "fsync", lambda it: events.append(os.readlink(f"/proc/self/fd/{it}")))
    monkeypatch.setattr(Series, "remove", lambda *it: (events.append("removal"), remove(*it)))
    fill(history, 2, wait=False)
    assert events[0].endswith(".safetensors")
    assert (events[-2:], history.steps) == ([str(tmp_path), "removal"], [2])


@pytest.mark.parametrize("asked", [None, "result", "exception"])
def test_failure_in_the_background_is_raised_once(asked, tmp_path, monkeypatch):
    history, allowed = History(tmp_path, keep=1), threading.Event()
    fill(history, 1)

    def fail(*_):
        allowed.wait()
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(LocalSink, "commit", fail)
        saving = history.save(state(2), 2, wait=False)
        with pytest.raises(TimeoutError):
            saving.result(0)  # That is no answer.
        assert history.steps == [1]
        allowed.set()
        futures.wait([saving])
    if asked == "exception":
        assert saving.exception()
    else:
        with pytest.raises(OSError, match="the disk is full"):
            saving.result() if asked else history.save(state(3), 3)
    assert history.steps == [1]
    fill(history, 3)
    assert os.listdir(tmp_path) == ["step-00000003"]


def test_load_waits_for_the_background_and_verifies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = History("run", metadata={"note": "mine"})
    monkeypatch.chdir("/")
    history.save(state(1), 1, wait=False)
    assert history.load()["step"] == 1
    file = tmp_path / "run/step-00000001/model.safetensors"
    assert tensorlift.open(file).metadata["note"] == "mine"
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(tensorlift.ChecksumError):
        history.load()


def test_bad_arguments_are_refused_at_once(tmp_path):
    for options in [{"keep": 0}, {"keep": 1.5}, {"kepe": 1}, {"wait": False}, {"stem": "a/b"}]:
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            History(tmp_path, **options)
    with pytest.raises(ValueError, match="one file"):
        History(tmp_path / "run.safetensors")
    for step in (-1, 1.0, True, "1"):
        with pytest.raises((TypeError, ValueError), match="step must be"):
            History(tmp_path).save({}, step)
    assert not os.listdir(tmp_path)
