"""`bench --job checkpoint` times real saves, and notices a wrong resume."""

import os

import pytest
import torch

import tensorlift

pytestmark = [pytest.mark.gpu] * torch.cuda.is_available()


@pytest.fixture
def bench(cli, tmp_path):
    tensorlift.save({"a": torch.ones(64, 32), "b": torch.ones(7)}, tmp_path / "shapes")
    options = ["--job", "checkpoint", "--repeats", 1, "--scratch", tmp_path, "--json"]
    return lambda *more, **status: cli("bench", tmp_path / "shapes", *options, *more, **status).json


@pytest.mark.slow
def test_every_contender_runs(bench, tmp_path):
    """Except the Trainer, whose rows are tested where transformers is imported anyway."""
    results = bench("--loader", "tensorlift.save", "--loader", "torch", "--loader", "dcp")
    assert results["checkpoint"]["bytes"] == 12 * (64 * 32 + 7) + 8
    rows = [row for job in results["jobs"] for row in job["rows"] if row["loader"] != "link"]
    assert [(row["error"], len(row["seconds"])) for row in rows] == [(None, 1)] * 9
    unchecked = [row["loader"] for row in rows if not row["bytes_correct"]]
    assert unchecked == ["dcp.async_save", "disk"]
    assert os.listdir(tmp_path) == ["shapes"]


def test_resume_that_loads_nothing_gets_no_figure(bench, monkeypatch):
    monkeypatch.setattr(tensorlift, "load_state", lambda *_, **__: None)
    jobs = bench("--loader", "tensorlift.save", status=1)["jobs"]
    ours = [row for job in jobs for row in job["rows"] if row["loader"].startswith("tensorlift")]
    assert [(row["bytes_correct"], row["median_seconds"]) for row in ours] == [(False, None)] * 3
