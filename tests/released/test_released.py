"""Programs written against a release keep working, and the files that it saved keep opening."""

import shutil

import pytest
import torch
from released.promises import RELEASES, assert_names_and_signatures_are_kept, is_kept, promised
from released.snapshot import (
    MODULES,
    changed_tensors,
    describe_commands,
    packable_tensors,
    stored_leaves,
    stored_run,
    stored_tensors,
)
from support.files import assert_same
from support.states import assert_same_tree

import tensorlift

# Their frameworks' libraries clash, so tests/frameworks checks each in the process that it starts.
IN_OWN_PROCESS = {f"tensorlift.{name}" for name in ("flax", "mlx", "paddle", "tensorflow")}


@pytest.fixture(params=RELEASES, ids=lambda it: it.name)
def release(request):
    return request.param


def having(name):
    """The earliest releases could not write each kind of file."""
    return [
        pytest.param(it / name, id=f"{it.name}/{name}") for it in RELEASES if (it / name).exists()
    ]


def assert_resumed(run, step):
    expected = stored_run(step)
    assert_same(run["model"].state_dict(), expected["model"].state_dict())
    assert run["model"][2].weight is run["model"][0].weight
    found, wanted = run["optimizer"].state_dict(), expected["optimizer"].state_dict()
    assert_same_tree(found["state"], wanted["state"])
    assert found["param_groups"][0]["lr"] == wanted["param_groups"][0]["lr"]


def test_only_a_default_that_the_changelog_lists_may_change():
    assert is_kept("verify=False", "verify=None")
    assert not is_kept("durable=True", "durable=False")
    assert not is_kept("verify", "verify=None")
    assert not is_kept("check=False", "verify=None")


@pytest.mark.parametrize("module", [it for it in MODULES if it not in IN_OWN_PROCESS])
def test_names_and_signatures_are_kept(module):
    assert_names_and_signatures_are_kept(module)


@pytest.mark.parametrize(
    "command", ["inspect", "verify", "diff", "convert", "doctor", "bench", "run"]
)
def test_commands_and_flags_are_kept(release, command):
    before, now = promised(release, command), describe_commands()[command]
    assert before
    for flag, old in before.items():
        assert set(old["choices"]) <= set(now[flag]["choices"]), flag
        assert now[flag] | {"choices": old["choices"]} == old, flag
    assert not any(now[added]["required"] for added in now.keys() - before.keys())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("single.safetensors", {}),
        ("sharded", {}),
        ("variant", {"variant": "fp16"}),
        ("checksums", {"verify": True}),
        ("ties", {}),
    ],
)
def test_checkpoints_load_whole(release, name, options, device):
    assert_same(tensorlift.load(release / name, device=device, **options), stored_tensors())


def test_metadata_and_the_main_variant_are_kept(release):
    with tensorlift.open(release / "single.safetensors") as checkpoint:
        assert checkpoint.metadata == {"note": "ü"}
    assert_same(tensorlift.load(release / "variant"), {"other": torch.ones(1)})


def test_recorded_tie_fills_its_twin(release):
    expected = stored_tensors() | {"head.weight": stored_tensors()["embed.weight"]}
    target = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    assert tensorlift.load_into(target, release / "ties") == ([], [])
    assert_same(target, expected)


@pytest.mark.parametrize("path", having("packed.safetensors") + having("packed-checksums"))
def test_packed_checkpoints_load_whole(path, device):
    with tensorlift.open(path) as checkpoint:
        assert all(checkpoint[it].stored_nbytes < checkpoint[it].nbytes for it in ("bf16", "f32"))
        assert_same(checkpoint.load(device=device), packable_tensors())


@pytest.mark.parametrize("path", having("state.safetensors") + having("state-checksums"))
def test_training_states_load_and_resume(path):
    state = tensorlift.load_state(path)
    assert_same_tree(state["leaves"], stored_leaves())
    assert_same(state["model"], stored_run(3)["model"].state_dict())
    tensorlift.load_state(path, into=(run := stored_run(0)))
    assert_resumed(run, 3)


@pytest.mark.parametrize("path", having("deltas"))
def test_deltas_load(path, device):
    assert_same(tensorlift.load(path / "1.safetensors", device=device), changed_tensors(1))


@pytest.mark.parametrize("path", having("history-deltas"))
def test_history_of_deltas_is_followed_and_goes_on(path, tmp_path):
    history = tensorlift.History(shutil.copytree(path, tmp_path / "run"), keep=1, full_every=3)
    held = changed_tensors(9)
    for step in range(4):
        history.load(step, into=held)
        assert_same(held, changed_tensors(step))
    history.save(changed_tensors(4), 4)
    assert history.steps == [2, 3, 4]
    assert_same(history.load(), changed_tensors(4))


@pytest.mark.parametrize("path", having("history"))
def test_history_resumes_and_goes_on(path, tmp_path):
    history = tensorlift.History(shutil.copytree(path, tmp_path / "run"), keep=2)
    assert (history.steps, history.latest) == ([1, 2, 10], 10)
    for step in (2, None):
        run = stored_run(0)
        assert history.load(step, into=run)["step"] == (step or 10)
        assert_resumed(run, step or 10)
    history.save(run, 11)
    assert (history.steps, history.latest) == ([10, 11], 11)
