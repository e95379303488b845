"""The download folder, against real servers."""

import errno
import hashlib
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.damage import flip
from support.files import assert_same, random_tensor, write_file, write_sharded
from support.indices import valid_indices

import tensorlift
from tensorlift import IO, Part, TransferError
from tensorlift._storage.downloads import download, journal, warmed

pytestmark = pytest.mark.filterwarnings("error:.*downloads cannot be kept")

WEIGHTS = {
    f"w{number:02}": random_tensor((256, 1024), torch.int16) + number for number in range(16)
}
BYTES = sum(it.nbytes for it in WEIGHTS.values())
SNIFF = 512

# Prints a digest of what it loads. It needs no torch, and so starts quickly.
LOADER = """
import hashlib, sys, tensorlift
print("ready", flush=True)
sys.stdin.readline()
io = tensorlift.IO(chunk_bytes=int(sys.argv[2]), threads=4)
tensors = tensorlift.load(sys.argv[1], framework="numpy", io=io)
print(hashlib.sha256(b"".join(tensors[it].tobytes() for it in sorted(tensors))).hexdigest())
"""


def digest():
    return hashlib.sha256(b"".join(it.numpy().tobytes() for it in WEIGHTS.values())).hexdigest()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_DOWNLOAD_DIR", str(tmp_path / "downloads"))
    return tmp_path / "downloads"


@pytest.fixture
def served(web):
    path = write_file(web.root / "w.safetensors", WEIGHTS, shift=3)
    url = f"{web.url}/w.safetensors"

    def wire(call=lambda: assert_same(tensorlift.load(url), WEIGHTS)):
        """How many bytes a call fetches."""
        web.proxy.requests.clear()
        call()
        return web.proxy.fetched

    return SimpleNamespace(path=path, url=url, size=path.stat().st_size, wire=wire, proxy=web.proxy)


def whole(folder):
    return sorted(folder.glob("*/*.safetensors"))


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def loader(url, chunk_bytes=256 << 10):
    command = [sys.executable, "-c", LOADER, url, str(chunk_bytes)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def go(*processes):
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        print(file=process.stdin, flush=True)


def test_bytes_cross_the_network_once(tmp_path, s3, tensors, device):
    s3.upload(origin := write_sharded(tmp_path / "model", tensors).parent)
    shards = sorted(it.read_bytes() for it in origin.glob("*.safetensors"))
    io = IO(download_dir=tmp_path / "kept")
    with tensorlift.open(s3.url, io=io) as first:
        assert not (tmp_path / "kept").exists()
        assert_same(first.load(device=device), tensors)
        assert s3.proxy.fetched < sum(map(len, shards)) + 20_000
        assert sorted(it.read_bytes() for it in whole(tmp_path / "kept")) == shards
        s3.proxy.requests.clear()
        assert_same(first.load(device=device), tensors)
        assert not s3.proxy.requests
    with tensorlift.open(s3.url, io=io) as second:
        assert_same(second.load(device=device), tensors)
    assert [it.answered for it in s3.proxy.requests if it.path.endswith("tensors")] == [SNIFF] * 3
    assert second.files == first.files


@pytest.mark.native
def test_second_load_takes_the_direct_route(served, folder, cuda):
    for direct in (False, True):
        with tensorlift.open(served.url, io=IO(direct=True)) as checkpoint:
            assert_same(checkpoint.load(device=cuda), WEIGHTS)
        assert bool(checkpoint.report.direct_bytes) == direct


def test_it_is_off_unless_asked_for(served, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert served.wire() == served.wire() == served.size
    monkeypatch.setenv("TENSORLIFT_DOWNLOAD_DIR", str(tmp_path / "cache"))
    tensorlift.load(served.url, io=IO(download_dir=False))
    assert not (tmp_path / "cache").exists()


def test_every_reader_keeps_and_finds(s3, tmp_path):
    model = torch.nn.Linear(700, 700)
    state = dict(model.state_dict())
    tensorlift.save(state, f"{s3.url}/plain", checksums=True)
    tensorlift.save(
        halves := {n: it.bfloat16() for n, it in state.items()}, f"{s3.url}/packed", pack=True
    )
    tensorlift.History(f"{s3.url}/run").save({"model": state}, 1)

    def into(io):
        tensorlift.load_into(other := torch.nn.Linear(700, 700), f"{s3.url}/plain", io=io)
        return other.state_dict()

    readers = [
        (lambda io: dict(tensorlift.stream(f"{s3.url}/plain", io=io)), state),
        (lambda io: tensorlift.load(f"{s3.url}/packed", io=io), halves),
        (into, state),
        (lambda io: tensorlift.load_state(f"{s3.url}/run/step-00000001", io=io)["model"], state),
        (lambda io: tensorlift.History(f"{s3.url}/run", io=io).load()["model"], state),
    ]
    for number, (read, expected) in enumerate(readers):
        for _ in range(2):
            s3.proxy.requests.clear()
            assert_same(read(IO(download_dir=tmp_path / str(number))), expected)
        assert s3.proxy.fetched < 10_000
        assert len(whole(tmp_path / str(number))) == 1


def test_command_line_uses_it(served, folder, tmp_path, cli):
    assert served.wire(lambda: cli("convert", served.url, tmp_path / "copy")) < 1.01 * served.size
    assert served.wire() == SNIFF


def test_part_fetches_only_itself_and_only_once(served, folder):
    def load(index):
        select = {name: Part(0, index, 8) for name in WEIGHTS}
        expected = {name: it[32 * index :][:32] for name, it in WEIGHTS.items()}
        assert_same(tensorlift.load(served.url, select=select), expected)

    header = served.size - BYTES
    assert served.wire(lambda: load(3)) == header + BYTES // 8
    assert served.wire(lambda: load(3)) == header
    assert not whole(folder)
    for index in range(8):
        load(index)
    until(lambda: whole(folder))
    assert served.wire() == SNIFF


def test_few_skipped_tensors_follow(served, folder):
    tensorlift.load(served.url, select=list(WEIGHTS)[1:-1])
    until(lambda: list(folder.glob("*/*.seal")))
    assert served.proxy.fetched == served.size
    assert served.wire() == SNIFF


@settings(max_examples=12)
@given(data=st.data())
def test_any_selections_one_after_another(served, tmp_path_factory, data):
    io = IO(download_dir=tmp_path_factory.mktemp("kept"), chunk_bytes=64 << 10)
    for _ in range(3):
        names = data.draw(st.sets(st.sampled_from(list(WEIGHTS)[:3]), min_size=1))
        select = {name: data.draw(valid_indices((256, 1024))) for name in sorted(names)}
        expected = {n: torch.tensor(np.array(WEIGHTS[n].numpy()[it])) for n, it in select.items()}
        assert_same(tensorlift.load(served.url, select=select, io=io), expected)


def test_new_version_is_fetched_and_a_vanished_one_is_not_served(served, folder):
    served.wire()
    changed = WEIGHTS | {"w07": WEIGHTS["w07"] + 1}
    os.utime(write_file(served.path, changed, shift=3), (2e9, 2e9))
    assert_same(tensorlift.load(served.url), changed)
    served.path.unlink()
    with pytest.raises(FileNotFoundError):
        tensorlift.load(served.url)


@pytest.mark.parametrize("vanishes", [False, True])
def test_object_that_changes_in_the_middle_is_never_mixed(served, folder, vanishes):
    changed = {name: it + 1 for name, it in WEIGHTS.items()}

    def fault(request):
        if len(served.proxy.requests) == 6:
            os.utime(write_file(served.path, changed, shift=3), (2e9, 2e9))
            return vanishes and 404

    served.proxy.fault = fault
    with pytest.raises(TransferError, match="changed after it was opened"):
        tensorlift.load(served.url, io=IO(threads=1, chunk_bytes=1 << 20))
    assert not whole(folder)
    assert_same(tensorlift.load(served.url), changed)
    assert [it.read_bytes() for it in whole(folder)] == [served.path.read_bytes()]


def test_new_weights_with_the_old_size_and_time_are_fetched(served, folder):
    os.utime(served.path, (1, 1))  # As in an image that is built reproducibly.
    served.wire()
    before, newer = served.path.stat(), {name: it + 1 for name, it in WEIGHTS.items()}
    content = write_file(served.path.with_name("new"), newer, shift=3).read_bytes()
    served.path.write_bytes(served.path.read_bytes()[:4096] + content[4096:])
    os.utime(served.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same(tensorlift.load(served.url), tensorlift.load(served.path))


def test_server_that_names_no_version_is_not_kept(served, folder):
    served.proxy.hidden_headers = ["etag", "last-modified"]
    served.wire()
    assert not folder.exists()


def test_files_that_look_alike_are_told_apart(served, web, folder, monkeypatch):
    """They have one size, one header and one ETag, and differ by a query or by their server."""
    from obstore.store import HTTPStore

    served.wire(lambda: tensorlift.load(f"{served.url}?id=1"))
    status, changed = served.path.stat(), {name: it + 1 for name, it in WEIGHTS.items()}
    os.utime(write_file(served.path, changed, shift=3), ns=(0, status.st_mtime_ns))
    assert_same(tensorlift.load(f"{served.url}?id=2"), changed)
    for name, tensors in (("a", WEIGHTS), ("b", changed)):
        (web.root / name).mkdir()
        os.utime(write_file(web.root / name / "w.safetensors", tensors), (2e9, 2e9))
        store = HTTPStore(f"{web.url}/{name}", client_options={"allow_http": True})
        assert_same(tensorlift.load("w.safetensors", store=store), tensors)
    assert len(whole(folder)) == 4


def test_secrets_reach_no_disk_and_a_new_signature_is_the_same_file(served, folder):
    def load(secret):
        url = served.url.replace("//", f"//user:{secret}@")
        tensorlift.load(f"{url}?X-Amz-Signature={secret}&X-Amz-Date={secret}&token=SECRET")

    load("SECRET1")
    assert served.wire(lambda: load("SECRET2")) == SNIFF
    for path in folder.rglob("*"):
        assert "SECRET" not in path.name
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
        assert path.is_dir() or b"SECRET" not in path.read_bytes()


def restart(monkeypatch):
    for module in (download, journal):
        monkeypatch.setattr(module, "boot_id", lambda: "another boot")


def hide_damage(path):
    """As a power loss or a failing disk does: the filesystem says that nothing has changed."""
    seal, now = path.with_suffix(".seal"), path.stat()
    boot = seal.read_text().split()[-1]
    seal.write_text(f"{now.st_ino} {now.st_size} {now.st_mtime_ns} {now.st_ctime_ns} {boot}\n")


@pytest.mark.parametrize(
    "damage", ["bit", "bit and old time", "header", "cut", "longer", "power loss", "all zero"]
)
def test_damaged_file_is_mended(served, folder, monkeypatch, damage, device):
    served.wire()
    (path,) = whole(folder)
    before = path.stat()
    if damage in ("cut", "longer"):
        os.truncate(path, served.size + (1000 if damage == "longer" else -1000))
    elif damage == "all zero":
        path.write_bytes(path.read_bytes()[: served.size - BYTES] + bytes(BYTES))
    else:
        flip(path, 20 if damage == "header" else served.size // 2)
    if damage == "bit and old time":
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    if damage in ("header", "power loss", "all zero"):
        hide_damage(path)
    if damage == "power loss":
        restart(monkeypatch)
    fetched = served.wire(lambda: assert_same(tensorlift.load(served.url, device=device), WEIGHTS))
    assert fetched < BYTES // 2 or damage == "all zero"
    assert served.wire() == SNIFF
    assert path.read_bytes() == served.path.read_bytes()


@pytest.mark.parametrize("suffix", [".journal", ".seal", ".safetensors"])
@pytest.mark.parametrize("content", [None, b"", b"\xff" * 77])
def test_any_of_its_files_may_be_lost(served, folder, suffix, content):
    served.wire()
    path = whole(folder)[0].with_suffix(suffix)
    path.unlink() if content is None else path.write_bytes(content)
    served.wire()
    assert served.wire() == SNIFF


def test_sound_file_is_read_through_only_once_after_a_restart(served, folder, monkeypatch):
    served.wire()
    summed, crc32c = [], download.crc32c
    monkeypatch.setattr(download, "crc32c", lambda it: summed.append(len(it)) or crc32c(it))
    monkeypatch.setattr(download, "_SAMPLES", 0)
    for restarted, checked in [(False, False), (True, True), (True, False)]:
        if restarted:
            restart(monkeypatch)
        summed.clear()
        assert served.wire() == SNIFF
        assert (sum(summed) > BYTES) == checked


@pytest.mark.parametrize("reopened", [False, True])
def test_damage_to_an_unfinished_file_is_not_sealed_in(served, folder, reopened):
    names = list(WEIGHTS)
    with tensorlift.open(served.url) as checkpoint:
        checkpoint.load(select=names[:8])
        time.sleep(0.02)
        flip(next(folder.glob("*/*.part")), 1 << 20)
        if not reopened:
            checkpoint.load(select=names[8:])
    tensorlift.load(served.url, select=names[8:])
    served.wire()


def test_damage_under_an_open_checkpoint_raises(served, folder):
    with tensorlift.open(served.url) as first:
        first.load(), first.load()
        with tensorlift.open(served.url) as second:
            flip(whole(folder)[0], 1 << 20)
            for checkpoint in (first, second):
                with pytest.raises(TransferError, match="changed after it was opened"):
                    checkpoint.load()


@pytest.mark.parametrize("on_the_way", [False, True])
def test_file_that_fails_its_checksums_is_fetched_again(served, folder, monkeypatch, on_the_way):
    def flip_unnoticed():
        flip(served.path, 1 << 20)
        os.utime(served.path, (2e9, 2e9))

    tensorlift.save(WEIGHTS, served.path, checksums=True)
    if on_the_way:
        flip_unnoticed()
    else:
        served.wire()
        flip(path := whole(folder)[0], 1 << 20)
        hide_damage(path)
        monkeypatch.setattr(download, "_SAMPLES", 0)
    with pytest.raises(tensorlift.ChecksumError):
        served.wire()
    if on_the_way:
        flip_unnoticed()
    assert (served.wire(), served.wire()) == (served.path.stat().st_size, SNIFF)


def test_least_recently_used_goes_and_nothing_else(web, folder, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_DOWNLOAD_LIMIT", "2.5MB")

    def is_fetched(name):
        web.proxy.requests.clear()
        tensorlift.load(f"{web.url}/{name}.safetensors")
        return web.proxy.fetched > SNIFF

    for name in "abc":
        write_file(web.root / f"{name}.safetensors", {name: torch.ones(250_000)})
    is_fetched("a")
    theirs = [folder / "model.safetensors", whole(folder)[0].with_name("notes.safetensors")]
    for path in theirs:
        path.write_bytes(b"mine")
    assert list(map(is_fetched, "bacab")) == [True, False, True, False, True]
    assert len(whole(folder)) == 3
    assert all(path.read_bytes() == b"mine" for path in theirs)


def test_checkpoint_over_the_limit_keeps_the_same_shards(web, tmp_path):
    tensorlift.save(WEIGHTS, web.root / "m", max_shard_bytes=2 << 20)
    io = IO(download_dir=tmp_path / "kept", download_limit_bytes=5 << 20)
    with pytest.warns(UserWarning, match="exceed its limit of 5,242,880 bytes") as caught:
        assert_same(tensorlift.load(f"{web.url}/m", io=io), WEIGHTS)
    kept = whole(tmp_path / "kept")
    web.proxy.requests.clear()
    assert_same(tensorlift.load(f"{web.url}/m", io=io), WEIGHTS)
    assert (len(caught), len(kept), whole(tmp_path / "kept")) == (1, 2, kept)
    assert web.proxy.fetched < 0.51 * BYTES


def test_file_that_another_process_has_open_stays(served, web, folder, monkeypatch):
    served.wire()
    script = "import sys, tensorlift; it = tensorlift.open(sys.argv[1]); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    shutil.copy(served.path, web.root / "other.safetensors")
    kept, io = whole(folder), IO(download_limit_bytes=BYTES + (1 << 20))
    with subprocess.Popen([sys.executable, "-c", script, served.url], **pipes) as holder:
        holder.stdout.readline()
        with pytest.warns(UserWarning, match="exceed its limit"):
            tensorlift.load(f"{web.url}/other.safetensors", io=io)
        assert whole(folder) == kept
        holder.kill()
    tensorlift.load(f"{web.url}/other.safetensors", io=io)
    assert len(whole(folder)) == 1
    assert whole(folder) != kept


def streams_with_one_warning(served, cause):
    with pytest.warns(UserWarning, match=f"only streamed: {cause}") as caught:
        assert served.wire() == served.wire() == served.size
    assert len(caught) == 1


def test_disk_that_is_full(served, folder, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=1 << 20)
    )
    streams_with_one_warning(served, "Its disk is too full")


def test_disk_that_fills_up_in_the_middle(served, folder):
    """The kernel itself refuses the writes, past a limit on the size of files."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BYTES // 2, before[1]))
    try:
        with pytest.warns(UserWarning, match="File too large") as caught:
            assert served.wire() == served.size
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert len(caught) == 1
    assert [it.name for it in folder.glob("*/*")] == ["lock"]
    assert (served.wire(), served.wire()) == (served.size, SNIFF)


def make_read_only(monkeypatch):
    """Modes mean nothing to root, and mounting needs more rights than a test has."""
    real_open = os.open

    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    def open_to_read(path, flags, *more, **options):
        if flags & (os.O_WRONLY | os.O_RDWR):
            refuse()
        return real_open(path, flags, *more, **options)

    monkeypatch.setattr(os, "open", open_to_read)
    for name in ("mkdir", "unlink", "rename", "utime"):
        monkeypatch.setattr(os, name, refuse)


def test_read_only_disk(served, folder, monkeypatch):
    with monkeypatch.context() as patch:
        make_read_only(patch)
        streams_with_one_warning(served, "Read-only file system")
    served.wire()
    with monkeypatch.context() as patch:
        make_read_only(patch)
        assert served.wire() == SNIFF
    flip(whole(folder)[0], 1 << 20)
    with monkeypatch.context() as patch:
        make_read_only(patch)
        assert SNIFF < served.wire() < BYTES // 2


def test_folder_that_others_can_write_to_is_not_trusted(served, folder):
    served.wire()
    whole(folder)[0].parent.chmod(0o777)
    streams_with_one_warning(served, ".* is open to another user")


def test_folder_that_is_removed_in_the_middle(served, folder):
    def fault(request):
        if len(served.proxy.requests) == 5:
            shutil.rmtree(folder)

    served.proxy.fault = fault
    assert_same(tensorlift.load(served.url, io=IO(threads=1, chunk_bytes=1 << 20)), WEIGHTS)
    served.proxy.fault = lambda request: None
    assert (served.wire(), served.wire()) == (served.size, SNIFF)


@pytest.mark.parametrize(
    ("options", "variable"),
    [
        ({"download_dir": True}, ""),
        ({"download_dir": ""}, ""),
        ({"download_dir": "s3://bench/kept"}, ""),
        ({"download_limit_bytes": 0}, ""),
        ({}, "plenty"),
    ],
)
def test_bad_settings_are_named(served, folder, monkeypatch, options, variable):
    monkeypatch.setenv("TENSORLIFT_DOWNLOAD_LIMIT", variable)
    with pytest.raises(ValueError, match=r"(?i)download_(dir|limit)"):
        tensorlift.load(served.url, io=IO(**options))


@pytest.mark.slow
def test_four_processes_fetch_each_byte_once(served, folder):
    """Their requests are cut differently, so that they overlap in every way."""
    served.proxy.fault = lambda request: time.sleep(0.03)
    processes = [loader(served.url, size << 10) for size in (256, 256, 700, 1100)]
    go(*processes)
    assert [it.communicate()[0].strip() for it in processes] == [digest()] * 4
    assert served.proxy.fetched <= BYTES + 4 * (served.size - BYTES)
    assert served.wire() == SNIFF


@pytest.mark.slow
def test_killed_download_goes_on_from_where_it_stopped(served, folder):
    chance, kills = random.Random(1), 5
    served.proxy.fault = lambda request: time.sleep(0.01)
    for process in [loader(served.url, 64 << 10) for _ in range(kills)]:
        with process:
            last = len(served.proxy.requests) + chance.randrange(8, 22)
            go(process)
            until(lambda last=last: len(served.proxy.requests) >= last)
            time.sleep(chance.random() / 100)
            process.kill()
        assert not whole(folder)
    so_far = served.proxy.fetched
    in_flight = 4 * (64 << 10) + served.size - BYTES
    assert so_far + served.wire() <= served.size + kills * in_flight
    assert whole(folder)[0].read_bytes() == served.path.read_bytes()


def test_stopped_process_holds_nobody_up(served, folder, monkeypatch):
    monkeypatch.setattr(download, "_PATIENCE_SECONDS", 0.2)
    served.proxy.fault = lambda request: time.sleep(0.03)
    with loader(served.url) as process:
        go(process)
        until(lambda: len(served.proxy.requests) >= 5)
        process.send_signal(signal.SIGSTOP)
        try:
            served.wire()
            with tensorlift.open(served.url) as checkpoint:
                process.send_signal(signal.SIGCONT)
                assert process.communicate()[0].strip() == digest()
                assert_same(checkpoint.load(), WEIGHTS)
        finally:
            process.kill()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(warmed, "_folders", {})
    return tmp_path / "cache" / "tensorlift"


@pytest.mark.parametrize("named", [False, True])
def test_load_joins_the_download_of_warm(served, web, cache, tmp_path, named):
    served.proxy.fault = lambda request: time.sleep(0.03)
    warming = tensorlift.warm(served.url, io=IO(download_dir=tmp_path / "kept") if named else None)
    assert_same(tensorlift.load(served.url), WEIGHTS)
    assert warming.result() is None
    assert served.proxy.fetched <= BYTES + 2 * (served.size - BYTES)
    shutil.copy(served.path, web.root / "other.safetensors")
    tensorlift.load(f"{web.url}/other.safetensors")
    assert len(whole(tmp_path / "kept" if named else cache)) == 1


def test_warm_takes_a_pipeline_in_a_bucket(s3, cache):
    s3.store.put("model_index.json", b"{}")
    for part in ("unet", "vae"):
        tensorlift.save(WEIGHTS, f"{s3.url}/{part}", stem="diffusion_pytorch_model")
    tensorlift.warm(s3.url).result()
    s3.proxy.requests.clear()
    assert_same(tensorlift.load(f"{s3.url}/vae"), WEIGHTS)
    assert (len(whole(cache)), s3.proxy.fetched < 10_000) == (2, True)
    with pytest.raises(FileNotFoundError, match="absent"):
        tensorlift.warm(f"{s3.url}/absent").result()


def test_warm_does_not_hold_up_or_spoil_the_exit(served, folder, run_python):
    served.proxy.spoil("stall", times=9, when=lambda request: len(served.proxy.requests) > 2)
    script = """
        import glob, time, tensorlift
        tensorlift.warm(sys.argv[1])
        while not glob.glob(sys.argv[2] + "/*/*.part"):
            time.sleep(0.01)
    """
    assert not run_python(script, served.url, folder, timeout=15).stderr


@pytest.mark.slow
def test_run_downloads_before_the_program_asks_and_its_forked_worker_joins(served, cache):
    script = f"""if True:
        import glob, os, sys, time
        while not glob.glob({str(cache)!r} + "/*/*.part") + glob.glob({str(cache)!r} + "/*/*.seal"):
            time.sleep(0.01)
        assert "=SECRET" not in str(os.environ)
        if os.fork():
            os.wait(), os.wait()
        else:
            exec({LOADER!r})
    """
    url = f"{served.url}?signature=SECRET"
    command = [sys.executable, "-m", "tensorlift", "run", "--warm", url]
    command += ["python", "-c", script, url, str(1 << 20)]
    ran = subprocess.run(command, input="\n", capture_output=True, text=True, timeout=60)
    assert (ran.stdout.split(), ran.stderr) == (["ready", digest()], "")
    assert served.proxy.fetched <= BYTES + 2 * (served.size - BYTES)
