"""`History` resumes the timeline that was saved last, and never starts anew over damage."""

import os
import shutil
import tempfile
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from obstore.store import MemoryStore

import tensorlift
from tensorlift import ChecksumError, FormatError, History

SHARDED = {"max_shard_bytes": 16}
SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


def state(step):
    return {"step": step, "lr": 0.001, "a": torch.full((4,), float(step)), "b": torch.ones(4)}


def fill(history, *steps):
    for step in steps:
        history.save(state(step), step)
    return history


def replace(file, old, new):
    content = file.read_bytes()
    assert old in content
    file.write_bytes(content.replace(old, new))


def test_going_back_abandons_the_later_steps(tmp_path):
    fill(History(tmp_path, keep=3), 100, 200, 300)
    fill(History(tmp_path, keep=3), 110)
    history = History(tmp_path, keep=3)
    assert (history.latest, history.load()["step"], history.steps) == (110, 110, [110, 200, 300])
    assert history.load(300)["step"] == 300
    assert fill(history, 120, 130).steps == [110, 120, 130]


def test_run_whose_only_file_is_gone_does_not_start_anew(tmp_path):
    fill(History(tmp_path, keep=1), 1, 2)
    (tmp_path / "step-00000002/model.safetensors").unlink()
    with pytest.raises(FormatError, match="Step 2 is damaged: its folder is empty"):
        History(tmp_path, keep=1).latest  # noqa: B018
    (tmp_path / "step-00000002").rmdir()
    assert History(tmp_path, keep=1).latest is None


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.integers(0, 1), st.booleans()), min_size=1, max_size=8
    ),
    st.sampled_from([None, 1, 3]),
    st.booleans(),
)
def test_any_order_of_saves_by_two_objects(saves, keep, in_bucket):
    with tempfile.TemporaryDirectory() as folder:
        where = {"location": "run", "store": MemoryStore()} if in_bucket else {"location": folder}
        histories, order = [History(**where, keep=keep, **SHARDED) for _ in range(2)], []
        for step, who, wait in saves:
            histories[who].save(state(step), step, wait=wait)
            order = [step, *(it for it in order if it != step)][:keep]
        for history in histories:
            assert (history.load()["step"], history.steps) == (order[0], sorted(order))


def test_steps_of_earlier_releases_come_first_by_number(tmp_path):
    for step in (300, 100, 200):
        marks = {"metadata": {"tensorlift.step": str(step)}, "checksums": False}
        tensorlift.save_state(state(step), tmp_path / f"step-{step:08}", **marks)
    history = History(tmp_path, keep=2)
    assert history.latest == 300
    assert (fill(history, 5).latest, history.steps) == (5, [5, 300])


DAMAGE = {
    "lost shard": lambda step: (step / SHARD).unlink(),
    "lost shards": lambda step: [it.unlink() for it in step.glob("*.safetensors")],
    "lost index": lambda step: (step / INDEX).unlink(),
    "cut index": lambda step: os.truncate(step / INDEX, 9),
    "cut shard": lambda step: os.truncate(step / SHARD, (step / SHARD).stat().st_size - 1),
    "empty shards": lambda step: [os.truncate(it, 0) for it in step.glob("*.safetensors")],
    "rate": lambda step: [replace(it, b"0.001", b"0.101") for it in step.glob("*.safetensors")],
    "key": lambda step: replace(step / SHARD, b"tensorlift.state", b"tensorlift.stbte"),
    "mark": lambda step: replace(step / SHARD, b"tensorlift.step", b"tensorlift.steq"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_step_is_named_passed_over_and_aged_out(damage, tmp_path):
    history = fill(History(tmp_path, keep=3, **SHARDED), 30, 10, 20)
    DAMAGE[damage](tmp_path / "step-00000020")
    for it in (history, History(tmp_path)):
        with pytest.warns(UserWarning, match="Step 20 is damaged"):
            assert it.load()["step"] == 10
    with pytest.raises((FormatError, ChecksumError, FileNotFoundError)):
        history.load(20)
    with warnings.catch_warnings(action="ignore"):
        assert fill(history, 21).steps == [10, 21, 30]
    fill(history, 22, 23)
    assert sorted(os.listdir(tmp_path)) == [f"step-{step:08}" for step in (21, 22, 23)]


@pytest.mark.parametrize("damage", DAMAGE)
def test_run_does_not_start_anew_when_no_step_is_sound(damage, tmp_path):
    fill(History(tmp_path, keep=1, **SHARDED), 7)
    DAMAGE[damage](tmp_path / "step-00000007")
    history = History(tmp_path, keep=1)
    for ask in (lambda: history.latest, history.load):
        with pytest.raises(FormatError, match=r"(?s)none of its steps is sound.*Step 7") as raised:
            ask()
        assert isinstance(raised.value, ChecksumError) == (damage in ("rate", "key", "mark"))
    assert (fill(history, 8).latest, os.listdir(tmp_path)) == (8, ["step-00000008"])


def test_damage_to_the_order_does_not_hide_a_step(tmp_path):
    fill(History(tmp_path), 1, 2, 3)
    replace(tmp_path / "step-00000003/model.safetensors", b'order":"3"', b'order":"1"')
    with pytest.warns(UserWarning, match="Step 3 is damaged"):
        assert History(tmp_path).latest == 2


def test_damaged_data_raises_and_the_step_then_no_longer_counts(tmp_path):
    history = fill(History(tmp_path, keep=2), 1, 2)
    file = tmp_path / "step-00000002/model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(ChecksumError, match=r"Step 2 is damaged. .* remove .*step-00000002"):
        history.load()
    assert history.load(2, verify=False)["step"] == 2
    with pytest.warns(UserWarning, match="Step 2 is damaged"):
        assert (history.load()["step"], fill(history, 3).steps) == (1, [1, 3])


def test_demanding_absent_checksums_condemns_no_step(tmp_path):
    history = fill(History(tmp_path, checksums=False), 1)
    with pytest.raises(ChecksumError, match="no checksums"):
        history.load(verify=True)
    assert history.latest == 1


def test_only_a_killed_first_save_lets_a_run_in_a_bucket_start_anew():
    history = History("run", store=(store := MemoryStore()), keep=1, **SHARDED)
    for _ in range(2):
        fill(history, 1)
        store.delete(f"run/step-00000001/{INDEX}")
        assert history.latest is None
    fill(history, 2, 3)
    store.delete(f"run/step-00000003/{INDEX}")
    with pytest.raises(FormatError, match="none of its steps is sound"):
        _ = history.latest


def test_reader_sees_no_damage_in_a_step_that_is_being_replaced(tmp_path, monkeypatch):
    writer = fill(History(tmp_path, keep=1, **SHARDED), 1)
    reader = History(tmp_path)
    listing = reader._series.listing

    def outdated():
        monkeypatch.undo()
        found = listing()
        fill(writer, 2)
        return found

    monkeypatch.setattr(reader._series, "listing", outdated)
    with warnings.catch_warnings(action="error"):
        assert reader.latest == 2


def test_copy_of_a_history_has_the_same_timeline(tmp_path):
    fill(History(tmp_path / "run"), 9, 3)
    for step in ("step-00000003", "step-00000009"):
        shutil.copytree(
            tmp_path / "run" / step, tmp_path / "copy" / step, copy_function=shutil.copy
        )
    assert History(tmp_path / "copy").latest == 3
