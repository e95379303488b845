"""Saving to, and loading from, mounts that stand for a bucket or a server."""

import errno
import fcntl
import os
import signal

import pytest
import safetensors.torch
import torch
from support.files import assert_same, model_like, read_as_transformers, write_file
from support.fuse import mounted

import tensorlift
import tensorlift.torch

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

TENSORS = model_like(4)
RENAMING = {
    "refuses at once": {},
    "refuses on close": {"late": True, "refusal": errno.EIO},
    "renames no folder": {"refusal": errno.EINVAL, "renames": "files", "locks": False},
}
NOT_RENAMING = {"renames nothing": {"refusal": errno.EINVAL, "renames": "nothing"}}


@pytest.fixture(params=RENAMING | NOT_RENAMING)
def mount(request, tmp_path):
    with mounted(tmp_path, **(RENAMING | NOT_RENAMING)[request.param]) as point:
        yield point


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_one_by_one(tensors, location, **options):
    declared = {name: (it.dtype, it.shape) for name, it in tensors.items()}
    with tensorlift.Writer(location, declared, **options) as writer:
        for name in reversed(tensors):
            writer.write(name, tensors[name])


def save_in_background(tensors, location, **options):
    tensorlift.save(tensors, location, wait=False, **options).result()


def test_every_kind_of_save_gives_the_usual_files(mount, tmp_path):
    options = {"max_shard_bytes": 2 << 20, "checksums": True}
    tensorlift.save(TENSORS, tmp_path / "plain", **options)
    saves = [tensorlift.save, save_in_background, write_one_by_one]
    for number, save in enumerate(saves):
        save(TENSORS, mount / f"{number}/model", **options)
        identical = contents(tmp_path / f"behind/{number}/model") == contents(tmp_path / "plain")
        assert identical
    assert_same(tensorlift.load(mount / "0/model", verify=True), TENSORS)

    tensorlift.torch.save_file(TENSORS, mount / "w.bin")
    identical = (mount / "w.bin").read_bytes() == safetensors.torch.save(TENSORS)
    assert identical
    assert sorted(os.listdir(mount)) == ["0", "1", "2", "w.bin"]


def test_gpu_tensors(tmp_path, place):
    with mounted(tmp_path) as mount:
        tensorlift.save(place(TENSORS), mount)
    assert_same(read_as_transformers(tmp_path / "behind"), TENSORS)


def test_convert(mount, tmp_path, cli):
    source = write_file(tmp_path / "model.safetensors", TENSORS)
    cli("convert", source, mount / "out", "--max-shard-size", "2MB", "--checksums")
    assert_same(tensorlift.load(tmp_path / "behind/out", verify=True), TENSORS)


def small(version):
    return {name: torch.full((100,), version) for name in "abc"}


@pytest.mark.parametrize("mount", RENAMING, indirect=True)
def test_older_checkpoint_is_replaced(mount):
    for version, (limit, files) in enumerate([(1, 4), (1, 4), (1600, 3), (9999, 1), (9999, 1)]):
        tensorlift.save(small(version), mount, max_shard_bytes=limit)
        assert_same(read_as_transformers(mount), small(version))
        assert [name[:5] for name in os.listdir(mount)] == ["model"] * files


@pytest.mark.parametrize("mount", NOT_RENAMING, indirect=True)
@pytest.mark.parametrize("limit", [1, 9999])
def test_without_rename_nothing_is_replaced_and_a_failure_leaves_nothing(mount, limit):
    def fail(done, total):
        if done == total:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        tensorlift.save(small(1), mount / "model", max_shard_bytes=limit, progress=fail)
    assert not os.listdir(mount)
    tensorlift.save(small(1), mount, max_shard_bytes=limit)
    before = contents(mount)
    with pytest.raises(FileExistsError, match=r"cannot rename.*remove it first"):
        tensorlift.save(small(2), mount)
    assert contents(mount) == before


def test_next_save_follows_a_killed_one(mount):
    def kill(done, total):
        if done > total / 2:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            tensorlift.save(small(1), mount / "model", max_shard_bytes=1, progress=kill)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    with pytest.raises((FileNotFoundError, tensorlift.FormatError)):
        tensorlift.open(mount / "model")
    tensorlift.save(small(2), mount / "model", max_shard_bytes=1)
    assert_same(read_as_transformers(mount / "model"), small(2))
    assert not list(mount.rglob(".tensorlift-*"))


@pytest.mark.parametrize("number", [524, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL])
def test_filesystem_without_locks(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    for version in range(2):
        tensorlift.save(small(version), tmp_path / "model", max_shard_bytes=1)
    assert_same(read_as_transformers(tmp_path / "model"), small(1))
    assert not list(tmp_path.rglob(".tensorlift-*"))


def test_filesystem_that_writes_anywhere_but_does_not_rename(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "No renaming")

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refuse)
    tensorlift.save(small(1), tmp_path / "model", max_shard_bytes=1)
    assert_same(read_as_transformers(tmp_path / "model"), small(1))
    assert not list(tmp_path.rglob(".tensorlift-*"))


def test_ordinary_disk_is_written_side_by_side(tmp_path, monkeypatch):
    monkeypatch.delattr("tensorlift._save.run.write_in_order")
    tensorlift.save(TENSORS, tmp_path / "model", max_shard_bytes=2 << 20)
    assert_same(read_as_transformers(tmp_path / "model"), TENSORS)


def test_load_does_not_fill_the_cache_of_a_mount_through_a_mapping(tmp_path):
    """That would fetch from the start of the huge page, 1 MB before the tensor."""
    tensors = {f"{n:02}": torch.full((300 << 10,), n, dtype=torch.uint8) for n in range(30)}
    with mounted(tmp_path) as mount:
        write_file(tmp_path / "behind/w.safetensors", tensors)
        with tensorlift.open(mount / "w.safetensors") as checkpoint:
            (log := tmp_path / "behind.reads").unlink()
            assert_same(checkpoint.load(select=["10"]), {"10": tensors["10"]})
            assert 0 <= min(map(int, log.read_text().split())) - 10 * (300 << 10) < 4096
            assert_same(checkpoint.load(), tensors)
