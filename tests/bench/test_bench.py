"""The benchmark measures real loads, and notices wrong bytes."""

import json

import pytest
import safetensors.torch
import torch
from support.files import random_tensor, write_file
from support.servers import program

import tensorlift
from tensorlift._bench import checkpoints, digest, disk
from tensorlift._bench.contenders import LOAD, Task
from tensorlift._bench.jobs import make_job
from tensorlift._bench.rounds import Rounds
from tensorlift._bench.table import render
from tensorlift._bench.update import followers
from tensorlift._bench.update import run as update


@pytest.fixture
def bench(fork_server):
    return lambda *arguments: fork_server.run("-m", "tensorlift", "bench", *arguments, timeout=280)


@pytest.mark.slow
def test_json_table_and_plot_of_a_real_run(bench, model_file, tmp_path):
    loaders = ["--loader", "tensorlift.load", "--loader", "safetensors, load_file"]
    result = bench(
        model_file,
        "--job",
        "host",
        "--repeats",
        2,
        "--json",
        "--cpus",
        1,
        *loaders,
        "--plot",
        tmp_path / "p.svg",
    )
    assert result.returncode == 0, result.stderr
    assert "safetensors, load_file and clone" in (tmp_path / "p.svg").read_text()
    results = json.loads(result.stdout)
    (job,) = results["jobs"]
    assert [row["name"] for row in job["rows"]] == [
        "tensorlift.load",
        "tensorlift.load, no native module",
        "safetensors, load_file and clone",
    ]
    for row in job["rows"]:
        assert (row["bytes_correct"], len(row["seconds"])) == (True, 2)
        assert min(row["seconds"]) <= row["median_seconds"] <= max(row["seconds"])
        assert (job["cpus"], row["cpu_seconds"] > 0, row["pinned_cache_bytes"]) == (1, True, 0)
    assert ("No GPU" in str(next(render(results)))) == (not torch.cuda.is_available())


@pytest.mark.slow
def test_save_job_checks_what_was_written_and_leaves_nothing(bench, model_file, tmp_path):
    options = ["--job", "save", "--repeats", 1, "--scratch", tmp_path, "--json"]
    result = bench(model_file, *options, "--loader", "*checksums", "--loader", "safetensors")
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)["jobs"][0]["rows"]
    correct = {row["loader"]: row["bytes_correct"] for row in rows}
    assert correct == {"disk": None, "tensorlift.save": True, "safetensors": True}
    assert list(tmp_path.iterdir()) == [model_file]


@pytest.mark.slow
def test_ranks_meet_in_a_relative_scratch_folder(bench, model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run #1").mkdir()
    options = ["--minio", program("bin/minio"), "--scratch", "run #1", "--repeats", 1, "--json"]
    result = bench(model_file, "--job", "s3-ranks", *options)
    assert result.returncode == 0, result.stderr
    (row,) = json.loads(result.stdout)["jobs"][0]["rows"]
    assert row["bytes_correct"]


@pytest.mark.slow
def test_download_job_counts_what_crosses_its_link(bench, model_file, tmp_path):
    options = ["--minio", program("bin/minio"), "--scratch", tmp_path, "--repeats", 1, "--json"]
    result = bench(model_file, "--job", "s3-download", "--loader", "*second from", *options)
    assert result.returncode == 0, result.stderr
    (row,) = json.loads(result.stdout)["jobs"][0]["rows"]
    assert row["bytes_correct"]
    assert 0 < row["fetched_bytes"] < 5000
    assert list(tmp_path.iterdir()) == [model_file]


@pytest.mark.slow
def test_each_kind_of_work_is_checked(bench, tmp_path):
    checkpoints.write_checkpoint({"a.weight": (64, 32), "a.bias": (64,)}, tmp_path)
    jobs = ["columns", "jax", "into", "cast", "stream"]
    options = [word for job in jobs for word in ("--job", job)]
    result = bench(tmp_path, *options, "--repeats", 1, "--json", "--loader", "tensorlift.[ls]")
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads(result.stdout)["jobs"]
    assert [job["bytes"] for job in results] == [640, *[4224] * 4]
    rows = [row for job in results for row in job["rows"] if row["loader"] != "link"]
    assert [row["bytes_correct"] for row in rows] == [True] * 7


def test_every_way_to_update_is_checked(device, tmp_path, monkeypatch):
    class Lazy(followers.IndicesAndValues):
        def apply(self, step):
            pass

    monkeypatch.setattr(update, "CHAIN", 4)
    monkeypatch.setattr(followers, "_CHUNK_WORDS", 100_000)
    shapes, jobs = {"a.weight": (900, 500), "a.bias": (64,)}, list(update.TITLES)[:3]
    log = []

    def rows_of(folder, jobs):
        folder.mkdir()
        found = update.UpdateBench(shapes, device, folder, 1, log.append).run(jobs, [], None, 0)
        assert found["versions"]["tensorlift"] != tensorlift.__version__
        return [row for job in found["jobs"] for row in job["rows"] if row["loader"] != "link"]

    rows = rows_of(tmp_path / "all", jobs)
    assert {(it["error"], it["bytes_correct"], len(it["seconds"])) for it in rows} == {
        (None, True, 1)
    }
    bits = {it["loader"]: it["details"]["Bits a change"] for it in rows if it["details"]}
    assert bits["tensorlift.History"] < 16 < 48 < bits["indices and values"] < 50
    monkeypatch.setattr(followers, "IndicesAndValues", Lazy)
    wrong = [it["loader"] for it in rows_of(tmp_path / "lazy", jobs[:1]) if it["error"]]
    assert wrong == ["indices and values"]
    assert "indices and values, through a host copy: wrong or missing tensors" in log


def test_every_turn_finds_small_pages_that_no_loader_has_read(model_file, monkeypatch):
    files, evicted, evict = [str(model_file)], [], disk.evict
    monkeypatch.setattr(disk, "evict", lambda files: (evicted.append(files), evict(files)))
    expected = digest.expected_of_files(files, "cpu")["whole"].digests
    task = Task(files[0], files, "cpu", 1)
    (row,) = Rounds(make_job("small-pages", False), task, expected, 2, None, print).run([LOAD], 1)
    assert (row.summary()["bytes_correct"], evicted) == (True, [files, files])


def test_the_packed_copy_of_a_written_checkpoint_is_smaller_and_right(tmp_path):
    checkpoints.write_checkpoint({"w": (1000, 1000)}, tmp_path)
    files = [str(tmp_path / "model.safetensors")]
    packed = checkpoints.write_copy(files, str(tmp_path / "packed"), "packed")
    assert tensorlift.open(packed)["w"].stored_nbytes < 0.71 * 2_000_000
    task, job = (
        Task("absent", files, "cpu", 1, copies={"packed": packed}),
        make_job("packed", False),
    )
    expected = digest.expected_of_files(files, "cpu")["whole"].digests
    (row,) = Rounds(job, task, expected, 1, None, print).run(job.contenders[-1:], 0)
    assert row.summary()["bytes_correct"] is True


def test_wrong_bytes_fail_the_row(model_file):
    files = [str(model_file)]
    expected = digest.expected_of_files(files, "cpu")["whole"].digests | {"head": "something else"}
    task = Task(files[0], files, "cpu", 1)
    (row,) = Rounds(make_job("host", False), task, expected, 1, None, print).run([LOAD], 1)
    assert row.summary()["bytes_correct"] is False
    assert row.summary()["median_seconds"] is None
    assert "'head'" in row.error


@pytest.mark.parametrize("position", [0, 7, 16 << 20, (16 << 20) + 2])
def test_digest_sees_one_flipped_bit(tmp_path, position):
    tensors = {"w": random_tensor(((16 << 20) + 3,), torch.uint8)}
    expected = digest.expected_of_files([write_file(tmp_path / "w", tensors)], "cpu")["whole"][0]
    assert digest.digests_of_tensors(tensors) == expected
    tensors["w"][position] ^= 0x80
    assert digest.digests_of_tensors(tensors) != expected


@pytest.mark.parametrize(
    ("shape", "gigabytes", "count"),
    [("dense", 16.06, 291), ("moe", 9.97, 3120), ("adapter", 0.26, 2000)],
)
def test_shapes_have_their_documented_sizes(shape, gigabytes, count):
    shapes = checkpoints.SHAPES[shape]()
    assert (round(checkpoints.total_bytes(shapes) / 1e9, 2), len(shapes)) == (gigabytes, count)


def test_written_checkpoint_is_valid_and_fits_its_budget(tmp_path):
    shapes = checkpoints.dense_within(50_000_000)
    assert 0 < checkpoints.total_bytes(shapes) <= 50_000_000
    checkpoints.write_checkpoint(shapes, tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert {name: tuple(tensor.shape) for name, tensor in tensors.items()} == shapes
    assert all(tensor.isfinite().all() and tensor.any() for tensor in tensors.values())
    assert len(tensorlift.open(tmp_path)) == len(shapes)


def test_bad_path_gets_one_line(bench, tmp_path):
    result = bench(tmp_path / "absent")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "absent" in result.stderr
