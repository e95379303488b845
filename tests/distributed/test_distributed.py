"""Ranks as real processes. What they run is in the files beside this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.files import assert_same, model_like, read_as_transformers, write_file, write_sharded
from support.fuse import mounted
from support.packed import packable_model

import tensorlift

pytestmark = pytest.mark.slow

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
PROGRAM = Path(__file__).with_name("on_ranks.py")
TENSORS = model_like(4)


@pytest.fixture
def launch(tmp_path, fork_server):
    """Returns how many ranks got through the scenarios.

    Forks start sooner, but only torchrun's ranks differ in their hash seeds, as real ones do.
    """
    write_sharded(tmp_path / "local", TENSORS)

    def run(world, location, *scenarios, backend="gloo", torchrun=False):
        arguments = [PROGRAM, backend, tmp_path, location, *scenarios]
        if torchrun:
            result = under_torchrun(world, arguments)
        else:
            result = as_forks(fork_server, world, arguments)
        assert result.returncode == 0, result.stderr[:9000]
        return result.stdout.count("done")

    return run


def under_torchrun(world, arguments):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={world}"]
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=200,
    )


def as_forks(fork_server, world, arguments):
    """Gives the ranks what torchrun does: their numbers, and a store that outlives them."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = LOOPBACK | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(world),
    }
    ranks = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world)]
    return fork_server.run(*arguments, environments=ranks, timeout=200)


def test_shared_bytes_are_fetched_once(launch, s3):
    tensorlift.save(TENSORS, "", store=s3.store, max_shard_bytes=2 << 20)
    assert launch(3, s3.url, "everything", "columns", "rows_need_no_exchange") == 3
    fetched = s3.proxy.fetched
    s3.proxy.requests.clear()
    tensorlift.open(s3.url)
    wanted = sum(it.nbytes for it in (*TENSORS.values(), TENSORS["embedding"], TENSORS["head"]))
    assert fetched - 3 * 3 * s3.proxy.fetched == pytest.approx(wanted, rel=0.005)


def test_ranks_keep_their_downloads(launch, s3, tmp_path):
    tensorlift.save(TENSORS, "", store=s3.store, max_shard_bytes=2 << 20)
    assert launch(3, s3.url, "download_folders") == 3
    # Rank 1 fetches all, the others a third each, and then all of them together once more.
    assert s3.proxy.fetched < 2.9 * sum(it.nbytes for it in TENSORS.values())
    kept = list(tmp_path.glob("kept by all/*/*.safetensors"))
    assert len(kept) == len(s3.names()) - 1


@pytest.mark.parametrize("world", [3, 4])
def test_from_and_to_a_bucket(launch, s3, world):
    tensorlift.save(TENSORS, "", store=s3.store, max_shard_bytes=2 << 20)
    scenarios = ["any_overlap", "dtensors", "subgroup", "save_to_different_places_changes_nothing"]
    scenarios += ["interrupted_saves_leave_a_whole_checkpoint"] * (world == 3)
    scenarios += ["save_replaces_only_its_own_kind"] * (world == 4)
    tensorlift.save(packable_model(), "packed", store=s3.store, pack=True)
    scenarios += ["packed_file", "one_rank_fails", "silent_store_holds_up_only_the_exit"]
    assert launch(world, s3.url, *scenarios, torchrun=world == 3) == world


def test_checksums(launch, tmp_path):
    scenarios = ["shared_reads_are_checked", "parts_are_checked_where_the_ranks_read_all_of_them"]
    scenarios += ["sharded_resume_is_checked", "dtensors_on_the_meta_device"]
    assert launch(3, tmp_path / "local", *scenarios) == 3


def test_local_files(launch, tmp_path):
    scenarios = ["cached_file_needs_no_exchange", "dtensors", "names_on_some_ranks_only"]
    scenarios += ["files_with_equal_headers_are_not_mixed", "tie_on_a_later_rank_drops_nothing"]
    scenarios += ["gloo_is_left_nothing_to_do_in_python", "interrupted_loads"]
    scenarios += ["interrupted_saves_leave_a_whole_checkpoint", "other_handlers_are_undisturbed"]
    scenarios += ["progress_takes_a_function", "only_buffers_may_differ_between_ranks"]
    backend = "gloo" if torch.backends.cuda.is_built() else ""  # Left to torch, which takes gloo.
    scenarios += ["interrupt_while_the_disk_is_slow_commits_nothing"]
    scenarios += ["second_interrupt_between_steps_leaves_at_once"]
    scenarios += ["stuck_rank_is_named_when_time_runs_out", "files_of_a_failed_rank_are_not_blamed"]
    scenarios += ["one_rank_fails", "second_interrupt_leaves_at_once"]
    assert launch(2, tmp_path / "local", *scenarios, backend=backend, torchrun=True) == 2


def test_packed_cast_and_background_saves(launch, s3, tmp_path):
    scenarios = ["gloo_that_cannot_connect_leaves_the_group_usable"]
    scenarios += ["packed_cast_and_background_saves"]
    scenarios += ["background_save_leaves_the_group_to_the_training"]
    scenarios += ["interrupted_background_saves_run_on_all_ranks_or_none"]
    scenarios += ["failure_in_the_background_reaches_every_future"]
    scenarios += ["rank_that_sees_another_folder_commits_nothing"]
    assert launch(3, s3.url, *scenarios, "background_save_outlives_the_program") == 3
    stages = {f"stage.{rank}": TENSORS["head"] for rank in range(3)}
    assert_same(tensorlift.load(tmp_path / "outliving"), stages)


def test_rank_that_dies_in_a_background_save_is_named(launch, tmp_path):
    assert launch(2, tmp_path / "local", "one_rank_dies_in_a_background_save") == 1
    assert_same(tensorlift.load(tmp_path / "local"), TENSORS)
    assert not list(tmp_path.rglob(".tensorlift-*"))


def test_mounts_that_take_only_sequential_writes(launch, tmp_path):
    (first := tmp_path / "renaming").mkdir()
    (second := tmp_path / "not renaming").mkdir()
    with mounted(first), mounted(second, renames="nothing"):
        assert launch(2, tmp_path, "save_to_sequential_mounts") == 2
    for folder in (first, second):
        assert_same(read_as_transformers(folder / "behind/model"), TENSORS)


def test_first_and_last_moments_of_a_call(launch, tmp_path):
    scenarios = ["interrupt_as_the_heartbeat_starts_or_closes_leaves_no_thread"]
    scenarios += ["interrupt_on_entry_leaves_the_group_usable"]
    scenarios += ["interrupt_while_files_open_stays_an_interrupt"]
    scenarios += ["rank_that_cannot_start_a_thread_tells_the_others"]
    scenarios += ["slow_handler_does_not_prolong_the_wait_for_a_silent_store"]
    assert launch(2, tmp_path / "local", *scenarios, "different_calls_are_refused") == 2


def test_failure_ends_the_long_reads_of_others(launch, web):
    write_file(web.root / "w.safetensors", TENSORS)

    def fault(request):
        if int(request.headers["range"].partition("-")[2]) > 100_000:
            return 400 if request.path.endswith("rank=1") else "stall"

    web.proxy.fault = fault
    assert launch(2, f"{web.url}/w.safetensors", "one_rank_fails_while_the_others_stall") == 2
    assert sum(it.path.endswith("rank=0") for it in web.proxy.requests) == 3  # It never retried.


def test_interrupt_or_loss_of_the_store_ends_the_long_reads_of_others(launch, web, tmp_path):
    write_file(web.root / "w.safetensors", TENSORS)

    def fault(request):
        if int(request.headers["range"].partition("-")[2]) > 100_000 and request.path[-1] == "1":
            (tmp_path / "stalled").touch()
            return "stall"

    web.proxy.fault = fault
    scenarios = ["interrupt_ends_the_long_reads_of_others", "host_of_the_store_dies"]
    assert launch(3, f"{web.url}/w.safetensors", *scenarios) == 2


def test_rank_that_dies_is_named(launch, web):
    write_file(web.root / "w.safetensors", TENSORS)
    assert launch(4, f"{web.url}/w.safetensors", "one_rank_dies") == 3


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", "", "cpu:gloo,cuda:nccl"], ids=repr)
def test_nccl_at_one_rank(launch, tmp_path, backend):
    scenarios = ["everything", "any_overlap", "dtensors", "names_on_some_ranks_only"]
    scenarios += ["one_rank_fails", "interrupted_loads", "packed_cast_and_background_saves"]
    scenarios += ["background_save_leaves_the_group_to_the_training"]
    # Left to torch beside gloo, data would stay on the CPU.
    scenarios += ["unfinished_collective_leaves_the_stream_free"] * bool(backend)
    assert launch(1, tmp_path / "local", *scenarios, backend=backend, torchrun=True) == 1


def test_without_a_process_group(tmp_path):
    assert not torch.distributed.is_initialized()
    with pytest.raises(RuntimeError, match="init_process_group"):
        tensorlift.distributed.load(tmp_path)
