"""Whatever happens during a save, the location holds a whole checkpoint."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support.files import assert_same, read_as_transformers
from support.versioned import NAMES, NEW, NEXT, OLD, save, version_of

import tensorlift

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

BYSTANDERS = {"config.json", "model-00009-of-00009.safetensors"}
CHANGES = [(0, 1), (0, 3), (1, 1), (1, 3), (3, 1), (3, 3), (3, 2)]


def prepare(folder, shards, size=100):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name in BYSTANDERS:
        (folder / name).write_text("someone else's")
    if shards:
        save(folder, OLD, shards, size, durable=False)


def check_whole(folder, had_old):
    """Returns the version that both readers find."""
    for path in folder.iterdir():
        with contextlib.suppress(safetensors.SafetensorError):
            # Any file that loads at all is a finished one.
            assert all(t.min() == t.max() != 0 for t in safetensors.numpy.load_file(path).values())
    try:
        version = version_of(read_as_transformers(folder))
    except FileNotFoundError:
        assert not had_old
        with pytest.raises(tensorlift.FormatError):
            tensorlift.open(folder)
        return None
    assert version_of(tensorlift.load(folder)) == version
    return version


def files_of_checkpoint(folder):
    with tensorlift.open(folder) as checkpoint:
        return set(map(os.path.basename, checkpoint.files))


def check_next_save_clears_up(folder):
    save(folder, NEXT, 6, durable=False)
    shards = {f"model-0000{n}-of-00006.safetensors" for n in range(1, 7)}
    assert set(os.listdir(folder)) == shards | BYSTANDERS | {"model.safetensors.index.json"}
    assert version_of(read_as_transformers(folder)) == NEXT


def in_child(action):
    """Returns the child's process id. It exits with 0 only if `action` returns."""
    if (child := os.fork()) == 0:
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def at_call(number, strike):
    """Strikes just before the save's nth call that can change the disk."""
    changing = {"open", "replace", "link", "unlink", "fsync", "mkdir", "fchmod", "write", "flock"}
    calls = itertools.count()

    def watch(frame, event, function):
        in_pump = event == "call" and frame.f_code.co_name == "run"
        changes = event == "c_call" and function.__name__ in changing
        if (in_pump or changes) and next(calls) == number:
            sys.setprofile(None)
            strike()

    sys.setprofile(watch)
    return calls


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("before", "after"), CHANGES)
def test_kill_before_each_step(tmp_path, before, after):
    folder, versions = tmp_path / "model", []
    for step in itertools.count():
        prepare(folder, before)
        child = in_child(lambda step=step: (at_call(step, kill_self), save(folder, NEW, after)))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        versions.append(check_whole(folder, before))
        check_next_save_clears_up(folder)
        if status != -signal.SIGKILL:
            break
    assert status == 0
    commit = versions.index(NEW)
    assert commit > 10
    assert set(versions[:commit]) == {OLD if before else None}
    assert set(versions[commit:]) == {NEW}


def what_kills_would_leave(folder, version, shards):
    """Copies of the folder from before each change of a name, and from after the last."""
    copies = []

    def copy():
        copies.append(folder.with_name(f"{folder.name}-{len(copies)}"))
        shutil.copytree(folder, copies[-1])

    def watch(frame, event, function):
        if event == "c_call" and function in (os.replace, os.link, os.unlink):
            copy()

    sys.setprofile(watch)
    try:
        save(folder, version, shards, durable=False)
    finally:
        sys.setprofile(None)
    copy()
    return copies


@pytest.mark.filterwarnings("ignore:.*also holds 'extra")
@pytest.mark.parametrize("after", [1, 3])
def test_kill_where_an_old_shard_has_the_name_of_a_single_file(tmp_path, after):
    prepare(folder := tmp_path / "model", 0)
    files = {name: "extra.safetensors" if name > "d" else "model.safetensors" for name in NAMES}
    for file in set(files.values()):
        part = {name: np.full(100, OLD, np.uint8) for name in NAMES if files[name] == file}
        safetensors.numpy.save_file(part, folder / file)
    (index := folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    left = what_kills_would_leave(folder, NEW, after)
    versions = [version_of(tensorlift.load(it)) for it in left]
    assert versions == sorted(versions)
    assert set(versions) == {OLD, NEW}
    assert set(os.listdir(folder)) - files_of_checkpoint(folder) <= BYSTANDERS | {index.name}
    assert check_whole(folder, had_old=True) == NEW
    # The old file is still there, and the next save is killed too.
    again = what_kills_would_leave(left[versions.index(NEW)], NEXT, 2)
    assert {version_of(tensorlift.load(it)) for it in again} == {NEW, NEXT}


@pytest.mark.parametrize("seed", range(3))
def test_repeated_kills_at_random_moments(tmp_path, seed):
    folder, size, chance = tmp_path / "model", 1 << 20, random.Random(seed)
    prepare(folder, 3, size)

    def keep_saving():
        for version in itertools.cycle(range(2, 200)):
            save(folder, version, chance.choice([1, 2, 3, 3]), size, durable=False)

    for _ in range(25):
        child = in_child(keep_saving)
        time.sleep(chance.uniform(0, 0.06))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        check_whole(folder, had_old=True)
    check_next_save_clears_up(folder)


def test_next_save_of_one_file_clears_what_a_killed_one_left(tmp_path):
    path = tmp_path / "weights.safetensors"
    save(path, OLD, 1)
    os.waitpid(
        in_child(lambda: (tensorlift.Writer(path, {"w": ("U8", [9])}).write, kill_self())), 0
    )
    assert len(os.listdir(tmp_path)) == 3
    assert version_of(tensorlift.load(path)) == OLD
    save(path, NEW, 1)
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "Full")], ids=repr)
@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 3), (3, 1), (3, 3)])
def test_error_before_each_step(tmp_path, before, after, error):
    folder = tmp_path / "model"

    def fail():
        raise error

    for step in itertools.count():
        prepare(folder, before)
        listed, raised = set(os.listdir(folder)), False
        calls = at_call(step, fail)
        try:
            save(folder, NEW, after)
        except type(error):
            raised = True
        finally:
            sys.setprofile(None)
        version = check_whole(folder, had_old=True)
        assert version == NEW or raised
        assert not any(name.startswith(".") for name in files_of_checkpoint(folder))
        if (before, after) != (1, 3) and version == OLD:
            # A save that never got the lock may not remove its file.
            assert {name for name in os.listdir(folder) if not name.endswith(".lock")} == listed
        check_next_save_clears_up(folder)
        if next(calls) <= step:
            break
    assert step > 10


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1), (3, 3), (3, 2)])
def test_ctrl_c_before_each_step_finishes_the_commit_or_undoes_it(tmp_path, before, after):
    folder, outcomes = tmp_path / "model", {}
    for version, shards in {OLD: before, NEW: after}.items():
        prepare(folder, shards)
        outcomes[version] = set(os.listdir(folder))

    def press_twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    versions = []
    for step in itertools.count():
        prepare(folder, before)
        calls = at_call(step, press_twice)
        try:
            save(folder, NEW, after)
        except KeyboardInterrupt:
            versions.append(version_of(read_as_transformers(folder)))
        else:
            break
        finally:
            sys.setprofile(None)
        # A save that never got the lock may not remove its file.
        names = {it for it in os.listdir(folder) if versions[-1] == NEW or it[-5:] != ".lock"}
        assert names == outcomes[versions[-1]]
    assert next(calls) <= step  # No interrupt was swallowed.
    assert versions == sorted(versions)
    assert set(versions) == {OLD, NEW}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(("place", "shards"), [("step-200", 1), ("step-200/unet", 3)])
def test_first_save_killed_before_each_step_leaves_no_folder(tmp_path, place, shards):
    outcomes = []
    for step in itertools.count():
        (run := tmp_path / str(step)).mkdir()

        def first_save(step=step, run=run):
            at_call(step, kill_self)
            save(run / place, NEW, shards, durable=False)

        status = os.waitstatus_to_exitcode(os.waitpid(in_child(first_save), 0)[1])
        outcomes.append(any(not name.startswith(".") for name in os.listdir(run)))
        if outcomes[-1]:
            assert version_of(read_as_transformers(run / place)) == NEW
        save(run / place, NEXT, 1, durable=False)
        assert [it.name for it in run.rglob("*")] == [*place.split("/"), "model.safetensors"]
        if status != -signal.SIGKILL:
            break
    assert status == 0
    assert outcomes == sorted(outcomes)
    assert outcomes.count(False) > 10


def test_killed_background_save_leaves_no_folder_and_the_next_step_clears_up(tmp_path):
    def killed_while_writing():
        os.fsync = lambda _: kill_self()
        save(tmp_path / "step-200", NEW, 3, wait=False).result()

    assert os.waitstatus_to_exitcode(os.waitpid(in_child(killed_while_writing), 0)[1]) < 0
    assert {(it.name[:12], it.is_dir()) for it in tmp_path.iterdir()} == {(".tensorlift-", False)}
    save(tmp_path / "step-300", NEXT, 3)
    assert os.listdir(tmp_path) == ["step-300"]


@pytest.mark.parametrize("made", ["run", "run/step"])
def test_folder_that_is_made_during_a_first_save_keeps_its_files(tmp_path, made):
    writer = open_writer(folder := tmp_path / "run/step")
    (tmp_path / made).mkdir(parents=True)
    (tmp_path / made / "config.json").write_text("{}")
    save(tmp_path / made, OLD, 1, stem="optimizer")
    writer.close()
    assert version_of(read_as_transformers(folder)) == NEW
    assert {"config.json", "optimizer.safetensors"} < set(os.listdir(tmp_path / made))
    assert not list(tmp_path.rglob(".tensorlift-*"))


def test_later_save_waits_for_a_first_save_even_if_the_folder_is_made_meanwhile(tmp_path):
    writer = open_writer(folder := tmp_path / "run/step")
    folder.mkdir(parents=True)
    with pytest.raises(tensorlift.SafetensorError, match="has a Writer open"):
        save(folder, NEXT, 3)
    rival = in_child(lambda: save(folder, NEXT, 3))
    time.sleep(0.3)
    writer.close()
    assert os.waitpid(rival, 0)[1] == 0
    assert version_of(tensorlift.load(folder)) == NEXT


@pytest.mark.parametrize("path", ["link/a/b/", "link/../real/./a", "a/../b", "a/."])
def test_first_save_to_an_odd_path(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    os.mkdir("real")
    os.symlink("real", "link")
    save(path, NEW, 3)
    assert version_of(tensorlift.load(path)) == NEW
    assert not list(tmp_path.rglob(".tensorlift-*"))


def test_filesystem_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    for version in (OLD, NEW):
        save(tmp_path, version, 3)
    assert version_of(read_as_transformers(tmp_path)) == NEW
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.parametrize("moment", ["at the start", "in the middle"])
def test_real_write_failure(tmp_path, run_python, moment):
    save(tmp_path, OLD, 3)
    listed = sorted(os.listdir(tmp_path))
    script = """
        import resource, numpy, tensorlift
        limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, 5 << 20))
        if sys.argv[2] == "at the start":
            limit()
        try:
            with tensorlift.Writer(sys.argv[1], {"w": ("F64", [2 << 20])}) as writer:
                limit()
                writer.write("w", numpy.ones(2 << 20))
        except tensorlift.SafetensorError as error:
            print(error.errno, error.filename, "'w'" in str(error))
    """
    expected = f"{errno.EFBIG} {tmp_path} {moment == 'in the middle'}\n"
    assert run_python(script, tmp_path, moment).stdout == expected
    assert sorted(os.listdir(tmp_path)) == listed
    assert version_of(read_as_transformers(tmp_path)) == OLD


def test_really_full_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("cannot mount a small filesystem")
    try:
        save(tmp_path, OLD, 3, size=1 << 20)
        with pytest.raises(OSError, match="No space left") as caught:
            save(tmp_path, NEW, 3, size=1 << 20)
        assert caught.value.errno == errno.ENOSPC
        assert len(os.listdir(tmp_path)) == 4
        assert version_of(tensorlift.load(tmp_path)) == OLD
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("cause", ["failed copy", "Ctrl-C"])
def test_interrupted_copy_keeps_the_old_checkpoint(tmp_path, tensors, fake_gpu, cause):
    save(tmp_path, OLD, 1)
    on_gpu = {name: fake_gpu.put(tensor) for name, tensor in tensors.items()}
    if cause == "Ctrl-C":
        fake_gpu.slow_down(100_000)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        raises = pytest.raises(KeyboardInterrupt)
    else:
        fake_gpu.fail("cuMemcpyDtoHAsync_v2", after=30)
        raises = pytest.raises(tensorlift.TransferError, match=r"save tensor 'embedding'.*ILLEGAL")
    with raises:
        tensorlift.save(on_gpu, tmp_path, io=tensorlift.IO(chunk_bytes=64 << 10))
    assert fake_gpu.count("copied_bytes") < tensors["head"].nbytes
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert version_of(tensorlift.load(tmp_path)) == OLD
    fake_gpu.reset()
    tensorlift.save(on_gpu, tmp_path)
    assert_same(tensorlift.load(tmp_path), tensors)


def test_loads_that_race_with_two_savers_never_mix(tmp_path):
    save(tmp_path, OLD, 3)

    def keep_saving(versions):
        for version in versions:
            save(tmp_path, version, [3, 3, 3, 1, 2][version % 5], durable=False)

    savers = [in_child(lambda n=n: keep_saving(range(n, n + 120))) for n in (2, 130)]
    seen = set()
    while savers:
        with contextlib.suppress(tensorlift.SafetensorError, FileNotFoundError):
            seen.add(version_of(tensorlift.load(tmp_path, framework="numpy")))
        child, status = os.waitpid(savers[0], os.WNOHANG)
        assert status == 0
        savers = savers[1:] if child else savers
    assert len(seen) > 3
    assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]


def test_save_between_two_shards_of_a_load_is_noticed(tmp_path, monkeypatch):
    save(tmp_path, OLD, 3)
    real_open = os.open

    def open_late(path, *arguments):
        if str(path).endswith("00002-of-00003.safetensors"):
            monkeypatch.undo()
            save(tmp_path, NEW, 3)
        return real_open(path, *arguments)

    monkeypatch.setattr(os, "open", open_late)
    with pytest.raises(tensorlift.TransferError, match="a save replaced the checkpoint"):
        tensorlift.load(tmp_path)


def test_other_checkpoints_in_the_folder_stay(tmp_path):
    save(tmp_path, OLD, 3, variant="fp16")
    save(tmp_path, OLD, 2, stem="adapter")
    others = set(os.listdir(tmp_path))
    for shards in (3, 2, 1):
        save(tmp_path, NEW, shards)
    assert set(os.listdir(tmp_path)) == others | {"model.safetensors"}


@pytest.mark.parametrize("durable", [True, False])
def test_data_is_synced_before_it_is_published(tmp_path, monkeypatch, durable):
    save(tmp_path, OLD, 3)
    synced, renamed = set(), []
    fsync, replace = os.fsync, os.replace

    def noting_fsync(descriptor):
        synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def noting_replace(source, target):
        renamed.append(os.stat(source).st_ino in synced)
        synced.discard(tmp_path.stat().st_ino)
        replace(source, target)

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(os, "replace", noting_replace)
    save(tmp_path, NEW, 3, durable=durable)
    assert renamed == [durable] * 5
    assert (tmp_path.stat().st_ino in synced) == durable


def open_writer(folder):
    writer = tensorlift.Writer(folder, dict.fromkeys(NAMES, ("U8", [100])), max_shard_bytes=200)
    for name in NAMES:
        writer.write(name, np.full(100, NEW, np.uint8))
    return writer


def test_lock_survives_a_backup_of_the_folder(tmp_path):
    save(folder := tmp_path / "model", OLD, 3)
    writer = open_writer(folder)
    shutil.copytree(folder, tmp_path / "backup")
    rival = in_child(lambda: save(folder, NEXT, 3))
    time.sleep(0.3)
    assert version_of(tensorlift.load(folder)) == OLD
    writer.close()
    assert os.waitpid(rival, 0)[1] == 0
    assert version_of(tensorlift.load(folder)) == NEXT


def test_without_locks_an_overtaken_save_fails_and_harms_nothing(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "No locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    save(tmp_path, OLD, 3)
    writer = open_writer(tmp_path)
    assert os.waitpid(in_child(lambda: save(tmp_path, NEXT, 3)), 0)[1] == 0
    with pytest.raises(tensorlift.TransferError, match="took over"):
        writer.close()
    with pytest.raises(tensorlift.SafetensorError, match="nothing was saved"):
        writer.close()
    assert version_of(read_as_transformers(tmp_path)) == NEXT


def test_ctrl_c_at_any_line_lets_its_handler_save(tmp_path):
    save(tmp_path, OLD, 2, durable=False)
    for line in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, line=line, lines=lines):
            if not frame.f_code.co_filename.endswith(
                ("lock.py", "sink.py", "staging.py", "replacement.py")
            ):
                return None
            if event == "line" and frame.f_code.co_name != "__del__" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            save(tmp_path, NEW, 2, durable=False)
            break
        except KeyboardInterrupt:
            check_whole(tmp_path, had_old=True)
            save(tmp_path, OLD, 2, durable=False)
        finally:
            sys.settrace(None)
        assert len(os.listdir(tmp_path)) == 3
    assert line > 100


def test_save_under_another_name_clears_up_after_a_kill_but_not_a_running_save(tmp_path):
    def start(name):
        return tensorlift.Writer(tmp_path / name, {})

    running = start("running.safetensors")
    os.waitpid(in_child(lambda: (start("step100.safetensors"), kill_self())), 0)
    assert len(os.listdir(tmp_path)) == 4
    save(tmp_path / "step200.safetensors", NEW, 1)
    running.close()
    assert sorted(os.listdir(tmp_path)) == ["running.safetensors", "step200.safetensors"]


def test_damaged_index_of_another_checkpoint_keeps_no_old_shard(tmp_path):
    save(tmp_path, OLD, 3)
    (tmp_path / "other.safetensors.index.json").write_text("{")
    save(tmp_path, NEW, 1)
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", "other.safetensors.index.json"]


@pytest.mark.skipif(os.getuid() != 0, reason="needs to become another user")
def test_another_user_can_follow_a_killed_save():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        save(folder, OLD, 3)
        os.waitpid(in_child(lambda: (open_writer(folder), kill_self())), 0)
        assert os.waitpid(in_child(lambda: (os.setuid(65534), save(folder, NEXT, 1))), 0)[1] == 0
        assert os.listdir(folder) == ["model.safetensors"]
