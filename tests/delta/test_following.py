"""`History.wait`, and what it fetches ahead."""

import shutil
import threading

import pytest
import torch
from support.chains import trained, weights
from support.damage import flip_bit
from support.files import assert_same

from tensorlift import ChecksumError, History
from tensorlift._encodings.delta.codec import DeltaCodec
from tensorlift._load.plan import Planner


def test_wait_returns_only_what_is_newer_than_the_last_load(tmp_path):
    trainer, follower = History(tmp_path / "run", durable=False), History(tmp_path / "run")
    assert follower.wait(0) is None
    for step in (5, 6):
        trainer.save({"w": torch.full((3,), step)}, step)
    assert follower.wait(0) == follower.wait() == 6
    follower.load(6)
    assert follower.wait(0.05) is None

    # The run goes on from an earlier step.
    saving = threading.Timer(0.05, trainer.save, [{"w": torch.full((3,), 9)}, 5])
    saving.start()
    assert follower.wait(60) == 5
    saving.join()
    assert follower.load(5, into={"w": torch.zeros(3, dtype=torch.int64)})["w"].tolist() == [9] * 3

    shutil.rmtree(tmp_path / "run")
    History(tmp_path / "run", durable=False).save({"w": torch.ones(3)}, 0)
    assert follower.wait(0) == 0


@pytest.mark.parametrize("full_every", [1, 3])
def test_wait_notices_a_new_run_that_has_got_as_far(tmp_path, full_every):
    follower = History(tmp_path / "run")
    for value in (1, 2):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        trainer = History(tmp_path / "run", full_every=full_every, durable=False)
        for step in range(2):
            trainer.save({"w": torch.full((3,), value)}, step)
        assert follower.wait(0) == 1
        assert follower.load(1)["w"].tolist() == [value] * 3
        assert follower.wait(0) is None


class Run:
    """A trainer's history of `weights()`, and a follower that holds the first step."""

    def __init__(self, location, place=dict, **options):
        self.trainer = History(location, **options)
        self.follower = History(location, stem=options.get("stem", "model"))
        self.step, self.values = 0, weights()
        self.trainer.save(self.values, 0)
        self.target = place({name: torch.zeros_like(it) for name, it in self.values.items()})
        self.update()

    def train(self, steps=1):
        for _ in range(steps):
            self.step += 1
            self.values = trained(self.values, self.step)
            self.trainer.save(self.values, self.step)

    def update(self):
        assert self.follower.wait(0) == self.step
        self.follower.load(self.step, into=self.target)
        assert_same(self.target, self.values)


@pytest.fixture
def reports(monkeypatch):
    """The tally of each load, without those that it makes of a delta's origins."""

    def plan(*arguments, **options):
        result = real(*arguments, **options)
        made.extend([result.tally] * (options.get("verify") is not False))
        return result

    made, real = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", plan)
    return made


def assert_in_place(reports, values):
    """Only the tensors that change wholly were read whole."""
    nbytes = sum(it.nbytes for it in values.values())
    assert sum(it.unchanged_bytes for it in reports) == nbytes - values["moment"].nbytes - 8
    assert sum(it.bytes_read for it in reports) < nbytes / 8


@pytest.mark.parametrize("options", [{}, {"max_shard_bytes": 5000}, {"pack": True, "stem": "a"}])
@pytest.mark.usefixtures("in_place")
def test_follower_never_reads_a_whole_step(tmp_path, place, reports, options):
    run = Run(tmp_path, place, full_every=3, durable=False, **options)
    for missed in (0, 0, 0, 0, 2, 1, 3):  # The last three end after, at and after a full step.
        run.train(1 + missed)
        reports.clear()
        run.update()
        assert_in_place(reports, run.values)


def test_new_follower_starts_at_a_full_step_that_has_a_side_delta(tmp_path, place):
    run = Run(tmp_path, place, full_every=2)
    run.train(2)
    for tensor in run.target.values():
        tensor.zero_()
    run.update()


def test_new_tensors_are_hashed_only_once_they_are_loaded(tmp_path, device, monkeypatch):
    def spy(codec, file, views):
        hashed.extend(views)
        return real(codec, file, views)

    run = Run(tmp_path, full_every=9, durable=False)
    run.train(3)
    hashed, real = [], DeltaCodec.hash
    monkeypatch.setattr(DeltaCodec, "hash", spy)
    assert_same(History(tmp_path).load(device=device), run.values)
    assert len(hashed) == sum(it.numel() > 0 for it in run.values.values())


def test_side_delta_of_another_save_is_ignored(tmp_path, reports):
    run = Run(tmp_path, full_every=2)
    run.train()
    run.update()
    run.train()
    side = tmp_path / "step-00000002/model.safetensors.delta"
    stale, run.values = side.read_bytes(), trained(run.values, 9)
    run.trainer.save(run.values, 2)
    assert side.read_bytes() == stale
    reports.clear()
    run.update()
    assert {it.unchanged_bytes for it in reports} == {0}


@pytest.mark.parametrize(
    ("file", "name", "steps"),
    [
        ("step-00000002/model.safetensors.delta", "count", 2),
        ("step-00000002/model.safetensors.delta", "matrix", 2),
        ("step-00000002/model.safetensors.delta", "matrix", 3),
        ("step-00000001/model.safetensors", "matrix", 2),
    ],
)
def test_damage_that_a_step_does_not_rest_on_does_not_stop_its_load(
    tmp_path, place, route, caplog, file, name, steps
):
    run = Run(tmp_path, place, full_every=2, durable=False)
    run.train(steps)
    flip_bit(tmp_path / file, name)
    run.update()
    # Without the kernel, a GPU's tensors start from the full step, and meet no damaged changes.
    assert (str(tmp_path / file) in caplog.text) == (route != "framework" or name == "count")

    resumed = place({name: torch.zeros_like(it) for name, it in run.values.items()})
    History(tmp_path).load(into=resumed)
    assert_same(resumed, run.values)


def test_follower_gets_a_sound_step_back_after_a_damaged_one(tmp_path):
    run = Run(tmp_path, full_every=9, durable=False)
    first = run.values
    run.train(2)
    flip_bit(tmp_path / "step-00000001/model.safetensors", "matrix")
    for step in (2, 1):
        assert run.follower.wait(0) == step
        with pytest.raises(ChecksumError, match="it or a step that it rests on is damaged"):
            run.follower.load(step, into=run.target)
    run.step, run.values = 0, first
    run.update()


def test_load_after_wait_puts_nothing_on_the_wire(s3, reports):
    run = Run(s3.url, full_every=4)
    for missed in (0, 1, 0, 1, 2):
        run.train(1 + missed)
        assert run.follower.wait(0) == run.step
        s3.proxy.requests.clear()
        reports.clear()
        run.follower.load(run.step, into=run.target)
        assert [(it.method, it.path) for it in s3.proxy.requests] == []
        assert_same(run.target, run.values)
        assert_in_place(reports, run.values)


@pytest.mark.parametrize("where", ["folder", "bucket"])
def test_keep_removes_what_a_follower_has_waited_for(request, tmp_path, where):
    location = request.getfixturevalue("s3").url if where == "bucket" else tmp_path
    run = Run(location, keep=1, full_every=3)
    for wipes in (False, True):
        run.train()
        step, values = run.follower.wait(0), run.values
        run.train(2)
        assert run.trainer.steps == [run.step]
        if wipes:
            run.target["matrix"].zero_()
            with pytest.raises(FileNotFoundError):
                run.follower.load(step, into=run.target)
        else:
            run.follower.load(step, into=run.target)
            assert_same(run.target, values)
        run.update()


def test_tied_weights_follow_in_place(tmp_path, reports):
    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(300, 64), torch.nn.Linear(64, 300, False))
        model[1].weight = model[0].weight
        return model

    model, served = build(), build()
    trainer, follower = History(tmp_path, full_every=2, durable=False), History(tmp_path)
    for step in range(4):
        model[0].weight.data[step] += 1
        trainer.save({"model": model}, step)
        reports.clear()
        follower.load(follower.wait(0), into={"model": served})
        assert_same(served.state_dict(), model.state_dict())
        assert (sum(it.bytes_read for it in reports) < 1000) == (step > 0)
