"""`History(full_every=)`: which steps are deltas, the host copy, and that no kept step breaks."""

import os
import shutil
import signal
import threading

import pytest
import torch
from support.chains import trained, weights
from support.damage import flip_bit
from support.files import assert_same

import tensorlift
from tensorlift import History, TransferError
from tensorlift._encodings.delta import compare, slabs
from tensorlift._encodings.delta.codec import DeltaCodec
from tensorlift._save import run, snapshot
from tensorlift._save.outcome import wait_for_saves
from tensorlift._save.stored_base import StoredBase
from tensorlift._state import publisher
from tensorlift._storage.chain import link_of
from tensorlift._storage.series import Series

VERSIONS = [weights()]
for _step in range(1, 9):
    VERSIONS.append(trained(VERSIONS[-1], _step))


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    for name, nbytes in (("SLAB", 40_000), ("GPU_BATCH", 100_000), ("HOST_BATCH", 100_000)):
        monkeypatch.setattr(slabs, f"{name}_BYTES", nbytes)
    monkeypatch.setattr(snapshot, "PIN_BYTES", 128 << 10)


@pytest.fixture(params=["folder", "bucket"])
def location(request, tmp_path):
    return request.getfixturevalue("s3").url if request.param == "bucket" else tmp_path / "run"


@pytest.fixture
def base_reads(monkeypatch):
    """The tensors that were compared with the base's files."""
    names, real = [], StoredBase.compare
    monkeypatch.setattr(StoredBase, "compare", lambda *a: names.extend(a[2]) or real(*a))
    return names


def bases(location):
    """The step that each step rests on."""
    found = {}
    for step in History(location).steps:
        with tensorlift.open(f"{location}/step-{step:08}") as checkpoint:
            link = link_of(checkpoint._shards)
        found[step] = link and int(link.record.name.removeprefix("step-"))
    return found


def assert_loads(location, versions):
    for step, version in versions.items():
        assert_same(History(location).load(step, device="cpu"), VERSIONS[version])


def copy_bytes(history):
    wait_for_saves()
    homes = history._publisher.memory.copy._homes.values()
    return sum(segment.nbytes for segment in {it.segment for it in homes})


@pytest.mark.parametrize("wait", [True, False])
def test_steps_are_compared_with_the_host_copy(
    tmp_path, place, route, base_reads, monkeypatch, wait
):
    places, find = set(), DeltaCodec.find
    monkeypatch.setattr(DeltaCodec, "find", lambda *a: places.add(a[0]._where[0]) or find(*a))
    sizes, make = [], snapshot.Snapshot.__init__
    monkeypatch.setattr(snapshot.Snapshot, "__init__", lambda *a: sizes.append(a[1]) or make(*a))
    history = History(tmp_path, full_every=3, durable=False, max_shard_bytes=400_000, pack=True)
    for step in range(7):
        live = place({name: it.clone() for name, it in VERSIONS[step].items()})
        history.save(live, step, wait=wait)
        for tensor in live.values():
            tensor.zero_()
    wait_for_saves()

    assert bases(tmp_path) == {0: None, 1: 0, 2: 1, 3: None, 4: 3, 5: 4, 6: None}
    assert_loads(tmp_path, {step: step for step in range(7)})
    assert not base_reads
    assert places == {0 if route == "gpu" else -1}
    nbytes = sum(it.nbytes for it in VERSIONS[0].values())
    assert nbytes <= sum(sizes) < nbytes * 1.02
    assert (tmp_path / "step-00000004/model.safetensors").stat().st_size < nbytes / 20
    assert [it.parent.name[-1] for it in sorted(tmp_path.glob("*/*.delta"))] == ["3", "6"]
    with tensorlift.open(tmp_path / "step-00000003") as full:
        assert full["matrix"].stored_nbytes < full["matrix"].nbytes
    tensorlift.release()
    assert copy_bytes(history) == 0


def test_master_weights_are_published_in_bfloat16(tmp_path, place):
    history, masters = History(tmp_path, full_every=9, dtype="bfloat16"), torch.randn(300, 300)
    for step in range(3):
        masters += 1e-6
        weight = torch.nn.Parameter(place({"w": masters})["w"])
        history.save({"w": weight}, step, wait=False).result()
        assert_same(History(tmp_path).load(device="cpu"), {"w": masters.bfloat16()})
    assert (tmp_path / "step-00000002/model.safetensors").stat().st_size < 4000
    assert copy_bytes(history) < masters.nbytes * 0.51


@pytest.mark.parametrize("wait", [True, False])
def test_moments_are_never_compared(tmp_path, monkeypatch, wait):
    compared, real = set(), compare._Comparison.__init__
    monkeypatch.setattr(
        compare._Comparison, "__init__", lambda *a: compared.update(a[2]) or real(*a)
    )
    model = torch.nn.Linear(200, 200, bias=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    state = {"model": model, "optimizer": optimizer, "table": torch.randn(20_000)}
    history = History(tmp_path, full_every=9, dtype="bfloat16", durable=False)
    for step in range(4):
        history.save(state, step, wait=wait)
        moment = optimizer.state[model.weight]["exp_avg"].clone() if step else None
        model(torch.randn(3, 200)).square().sum().backward()
        optimizer.step()
    assert torch.equal(history.load()["optimizer"]["state"][0]["exp_avg"], moment)
    assert "model.weight" in compared
    assert not any("exp_avg" in name for name in compared)
    assert 0 <= copy_bytes(history) - 160_000 - 320_000 * (not wait) < 5000
    for step in (1, 3):
        with tensorlift.open(tmp_path / f"step-{step:08}") as checkpoint:
            assert checkpoint["table"].stored_nbytes == 0


def test_tensors_come_go_and_grow(tmp_path):
    history = History(tmp_path, full_every=9, durable=False)
    for step in range(6):
        state = {"w": VERSIONS[step]["matrix"], "log": torch.arange(3000 * step), f"k{step}": 1}
        state |= {"cube": VERSIONS[step]["cube"]} if step % 3 else {}
        history.save(state, step, wait=bool(step % 2))
        loaded = History(tmp_path).load(step)
        assert loaded.pop(f"k{step}") == state.pop(f"k{step}")
        assert_same(loaded, state)
        assert copy_bytes(history) < 2 * sum(it.nbytes for it in state.values())


def test_base_is_the_step_that_the_run_goes_on_from(location, base_reads):
    history = History(location, full_every=9)
    for step in range(3):
        history.save(VERSIONS[step], step)
    history = History(location, full_every=9)
    history.save(VERSIONS[3], 3, wait=False)
    assert "matrix" in base_reads
    base_reads.clear()
    history.load()
    history.save(VERSIONS[4], 4)
    assert not base_reads
    history.load(1)
    history.save(VERSIONS[2], 12)
    history.save(VERSIONS[3], 13)
    assert bases(location) == {0: None, 1: 0, 2: 1, 3: 2, 4: 3, 12: 1, 13: 12}
    assert_loads(location, {4: 4, 12: 2, 13: 3})


@pytest.mark.parametrize("wait", [True, False])
def test_failed_save_is_no_base(tmp_path, monkeypatch, wait):
    def fail(*_):
        raise TransferError("no space")

    history = History(tmp_path, full_every=3)
    history.save(VERSIONS[0], 0)
    for step in (1, 3, 5):  # The last is a full one.
        with monkeypatch.context() as patch, pytest.raises(TransferError):  # noqa: PT012
            patch.setattr(run, "commit", lambda *a: fail() if a[0].destination.naming else None)
            history.save(VERSIONS[step], step, wait=wait).result()
        history.save(VERSIONS[step + 1], step + 1, wait=wait)
        wait_for_saves()
    assert bases(tmp_path) == {0: None, 2: 0, 4: 2, 6: None}
    assert_loads(tmp_path, {2: 2, 4: 4, 6: 6})


def test_damaged_base_or_copy_spreads_no_further(tmp_path):
    history = History(tmp_path, full_every=9)
    for step in range(2):
        history.save(VERSIONS[step], step)
    wait_for_saves()
    history._publisher.memory.copy.contents()["matrix"][5] ^= 1
    history.save(VERSIONS[2], 2)
    assert_loads(tmp_path, {2: 2})
    flip_bit(tmp_path / "step-00000000/model.safetensors", "cube")
    History(tmp_path, full_every=9).save(VERSIONS[3], 3)
    assert bases(tmp_path)[3] is None
    assert_loads(tmp_path, {3: 3})


def test_keep_spares_what_kept_steps_rest_on(location, monkeypatch):
    def remove(*arguments):
        real(*arguments)
        assert History(location).steps  # A kill may come here. A broken step would warn.
        removed.append(arguments[1])

    real, removed, seen = Series.remove, [], []
    monkeypatch.setattr(Series, "remove", remove)
    history = History(location, keep=2, full_every=3)
    for step in range(8):
        history.save(VERSIONS[step], step, wait=False).result()
        seen.append(history.steps)
        assert_loads(location, {it: it for it in seen[-1][-2:]})
    assert seen[3:] == [[0, 1, 2, 3], [3, 4], [3, 4, 5], [3, 4, 5, 6], [6, 7]]
    assert removed == [2, 1, 0, 5, 4, 3]
    assert sorted(history._series.listing()) == [6, 7]


def test_base_stays_while_its_delta_cannot_be_removed(tmp_path, monkeypatch):
    def remove(series, number, names):
        if number == 1:
            raise PermissionError("denied")
        real(series, number, names)

    real, history = Series.remove, History(tmp_path, keep=1, full_every=3)
    monkeypatch.setattr(Series, "remove", remove)
    for step in range(4):
        history.save(VERSIONS[step], step)
    assert history.steps == [0, 1, 3]


@pytest.mark.parametrize("full_every", [1, 9])
def test_saving_a_step_again_breaks_no_other(location, full_every):
    history = History(location, full_every=9)
    for step in range(4):
        history.save(VERSIONS[step], step)
    history = History(location, full_every=full_every, max_shard_bytes=400_000)
    history.load(0)
    history.save(VERSIONS[5], 1, wait=False).result()
    assert bases(location) == {0: None, 1: 0 if full_every > 1 else None, 2: None, 3: 2}
    assert_loads(location, {0: 0, 1: 5, 2: 2, 3: 3})
    history.save(VERSIONS[6], 1)
    history.save(VERSIONS[7], 0)
    assert history.latest == 0
    assert_loads(location, {0: 7, 1: 6, 2: 2, 3: 3})


@pytest.mark.parametrize("cause", ["is missing", "was replaced", "is damaged"])
def test_step_with_a_broken_chain_is_damaged(tmp_path, cause):
    history, folder = History(tmp_path, full_every=9), tmp_path / "step-00000001"
    for step in range(4):
        history.save(VERSIONS[step], step)
    if cause == "is missing":
        shutil.rmtree(folder)
    elif cause == "is damaged":
        os.truncate(folder / "model.safetensors", 1000)
    else:
        tensorlift.save_state(VERSIONS[8], folder, metadata={"tensorlift.order": "9"})
    with pytest.warns(UserWarning, match="is damaged, and left out") as warned:
        assert history.steps == [0, 1][: 1 + (cause == "was replaced")]
    assert any(f"its base, step 1, {cause}" in str(it.message) for it in warned)
    history.save(VERSIONS[4], 4)
    assert_loads(tmp_path, {4: 4})


def test_chain_ends_at_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(publisher, "MAX_CHAIN", 2)
    history = History(tmp_path, full_every=1000, durable=False)
    for step in range(4):
        history.save(VERSIONS[step], step)
    assert bases(tmp_path) == {0: None, 1: 0, 2: 1, 3: None}


@pytest.mark.skipif(os.name == "nt", reason="it sends a signal")
def test_handler_may_save_in_the_middle_of_a_save(tmp_path, monkeypatch):
    def agree(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return real(*arguments)

    history, real = History(tmp_path, keep=1, full_every=9), publisher.agree
    history.save(VERSIONS[0], 0)
    monkeypatch.setattr(publisher, "agree", agree)
    before = signal.signal(signal.SIGUSR1, lambda *_: history.save(VERSIONS[5], 0))
    try:
        history.save(VERSIONS[1], 1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_loads(tmp_path, {1: 1})


def test_future_does_not_wait_for_the_host_copy(tmp_path, monkeypatch):
    history, go, real = History(tmp_path, full_every=9), threading.Event(), DeltaCodec.apply
    history.save(VERSIONS[0], 0, wait=False).result()
    monkeypatch.setattr(DeltaCodec, "apply", lambda *a: go.wait(60) and real(*a))
    try:
        history.save(VERSIONS[1], 1, wait=False).result(30)
    finally:
        go.set()
    history.save(VERSIONS[2], 2)
    assert_loads(tmp_path, {2: 2})


def test_options_and_marks(tmp_path):
    for options in ({"full_every": 0}, {"full_every": 2, "checksums": False}, {"base": "a"}):
        with pytest.raises((TypeError, ValueError), match="full_every"):
            History(tmp_path, **options)
    History(tmp_path, full_every=2).save({"w": torch.ones(2)}, 0)
    with tensorlift.open(tmp_path / "step-00000000") as step:
        tensorlift.save(step.load(), tmp_path / "copy", metadata=step.metadata)
        with tensorlift.open(tmp_path / "copy") as copy:
            assert step.metadata.keys() - copy.metadata == {"tensorlift.side", "tensorlift.mark"}


def test_step_is_not_saved_again_while_the_steps_cannot_be_listed(tmp_path, monkeypatch):
    for step in range(2):
        History(tmp_path, full_every=9).save(VERSIONS[step], step)

    def fail(_):
        raise TransferError("no answer")

    with monkeypatch.context() as patch:
        patch.setattr(Series, "listing", fail)
        with pytest.raises(TransferError, match="no answer"):
            History(tmp_path, full_every=9).save(VERSIONS[5], 0)
    assert_same(History(tmp_path).load(1), VERSIONS[1])
