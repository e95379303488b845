"""Programs written against a release keep working, and the files that it saved keep opening."""

import pytest
import torch
from released.promises import RELEASES, assert_names_and_signatures_are_kept, promised
from released.snapshot import MODULES, describe_commands, stored_tensors
from support.files import assert_same

import tensorlift

# Their frameworks' libraries clash, so tests/frameworks checks each in the process that it starts.
IN_OWN_PROCESS = {f"tensorlift.{name}" for name in ("flax", "mlx", "paddle", "tensorflow")}


@pytest.fixture(params=RELEASES, ids=lambda it: it.name)
def release(request):
    return request.param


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
