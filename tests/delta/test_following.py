"""`History.wait`, and what it fetches ahead."""

import shutil
import threading

import torch

from tensorlift import History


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
