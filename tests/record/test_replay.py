"""Whatever a loader does, an update in place leaves what it would have made of real tensors."""

import logging
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chains import save_delta
from support.deltas import stepped
from support.files import assert_same
from support.libraries import logged

import tensorlift
from tensorlift._integrations import updates
from tensorlift._pump.compiled import NATIVE_PROBLEM
from tensorlift._record.recording import Recording
from tensorlift._storage.shards import Shards

SHAPE = (256, 512)


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Each file with its values."""
    folder, generator = tmp_path_factory.mktemp("steps"), torch.Generator().manual_seed(0)
    values = {name: torch.randn(SHAPE, generator=generator).bfloat16() for name in "abc"}
    made = [(folder / "0.safetensors", values)]
    tensorlift.save(values, made[0][0], checksums=True)
    for step in (1, 2, 3):
        values = {name: stepped(it, 0.01, step).nan_to_num() for name, it in values.items()}
        save_delta(values, path := folder / f"{step}.safetensors", made[-1][0])
        made.append((path, values))
    return made


def new_model(place=lambda it: it):
    tensors = {name: torch.ones(2, *SHAPE, dtype=torch.bfloat16) for name in "xy"}
    model = torch.nn.Module()
    for name, tensor in place(tensors | {"wide": torch.ones(SHAPE)}).items():
        model.register_buffer(name, tensor)
    return model


def update(model, path, loader, wanted="abc"):
    """Returns the megabytes that were updated in place, and those that were read."""
    log = logging.getLogger("replay")
    with Recording() as recording, logged(log.name) as lines:
        recording.open(files := [str(path)])
        weights = updates.weights_of(Shards(files[0], recording.shards(files)), recording, None)
        weights = (it for it in weights if it[0] in wanted)
        updates.load_in_place(model, recording, log, lambda it: loader(model, dict(it)), weights)
    in_place, _, read = map(float, re.findall(r"([0-9.]+) MB", lines[0]))
    return in_place, read


def fuses_and_shards(model, it):
    model.x[0].copy_(torch.cat([it["a"][128:], it["b"][128:]]))
    model.x[1].view(512, 256)[:256].copy_(it["c"][:, 256:])
    model.y[0].copy_(it["c"])
    model.y[1].copy_(it["c"])


def derives(model, it):
    model.x[0].copy_(it["a"])
    model.y[0].copy_(model.x[0] * 2)


def transforms(model, it):
    model.x[0].copy_(-it["a"])
    model.x[1].copy_(it["b"].t().reshape(SHAPE))
    model.y[0].copy_(it["c"].mul_(2))
    model.y[1].copy_(it["a"])


def changes_the_target_afterwards(model, it):
    model.x[0].copy_(it["a"]).neg_()
    model.x[1].copy_(it["b"])


def clears_the_target_before(model, it):
    model.x.zero_()
    model.x[0].copy_(it["a"])
    model.y[0].copy_(model.x[0] + 1)


def copies_twice(model, it):
    model.x[0].copy_(it["a"])
    model.x[0].copy_(it["a"])
    model.y[0].copy_(it["b"])
    model.y[0, 100:].copy_(it["c"][100:])


def casts_and_strides(model, it):
    model.wide.copy_(it["a"])
    model.x.view(256, 2, 512)[:, 1].copy_(it["b"])
    model.y[0].copy_(torch.empty_like(model.y[0]).copy_(it["c"]))


def takes_experts_one_by_one(model, it):
    for expert in range(8):
        rows = slice(expert * 32, expert * 32 + 32)
        model.x[0, rows].copy_(it["a"][rows])
        model.x[1].view(16, 16, 512)[expert].copy_(it["b"][rows][16:])
        model.y[0].view(512, 256)[rows].copy_(it["c"][rows, 256:])
        model.y[1, rows].copy_(it["c"].view(8, 32, 512)[[0, 1, 3, 5, 4, 6, 7, 2][expert]])
        model.wide[rows].copy_(it["b"][rows])


LOADERS = [
    takes_experts_one_by_one,
    fuses_and_shards,
    derives,
    transforms,
    changes_the_target_afterwards,
    clears_the_target_before,
    copies_twice,
    casts_and_strides,
]


def cloned(values):
    return {name: it.clone() for name, it in values.items()}


@pytest.mark.parametrize("loader", LOADERS)
def test_each_update_gives_what_the_loader_makes_of_real_tensors(steps, place, loader):
    model, expected = new_model(place), new_model()
    for path, values in (*steps, steps[3], steps[1]):
        update(model, path, loader)
        loader(expected, cloned(values))
        assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.skipif(bool(NATIVE_PROBLEM), reason="needs the native module")
def test_fused_and_sharded_tensors_take_only_the_changes_and_one_run_of_the_loader(steps, place):
    model, runs = new_model(place), []

    def loader(model, it):
        runs.append(fuses_and_shards(model, it))

    assert update(model, steps[0][0], loader)[0] == 0
    for path, _ in (steps[1], steps[3]):
        in_place, read = update(model, path, loader)
        assert in_place == 0.9
        assert read < 0.05
    assert len(runs) == 2 + 1 + 1


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=8))
@settings(max_examples=25)
def test_any_copies_of_blocks_in_any_order(steps, copies):
    def loader(model, it):
        for place, (row, column, gap) in enumerate(copies):
            block = it["a"][row * 8 : row * 8 + 16, column * 128 : column * 128 + 128]
            model.x.view(-1, 128)[place * 16 - 8 * (place and gap == 3) :][:16].copy_(block)

    model, expected = new_model(), new_model()
    for path, values in steps[:2]:
        update(model, path, loader)
        loader(expected, values)
        assert_same(model.state_dict(), expected.state_dict())


def test_a_loader_that_changes_its_mind_or_gets_fewer_tensors(steps, place):
    def moving(slots):
        return lambda model, it: [model.x[slots[name]].copy_(it[name]) for name in it]

    model = new_model(place)
    for step, slots in enumerate([{"a": 0, "b": 1}, {"a": 1, "b": 0}, {"a": 1, "b": 0}]):
        update(model, steps[step][0], moving(slots), "ab")
        assert_same(
            {k: model.x[at] for k, at in slots.items()}, {k: steps[step][1][k] for k in "ab"}
        )
    update(model, steps[3][0], moving(slots), "a")
    assert_same({"a": model.x[1], "b": model.x[0]}, {"a": steps[3][1]["a"], "b": steps[2][1]["b"]})


def test_memory_that_has_left_the_model_is_not_written(steps, place):
    update(model := new_model(place), steps[0][0], derives)
    model.other, model.x = model.x, new_model(place).x
    model.register_buffer("now_another", model.other)
    update(model, steps[1][0], derives)
    expected = {"old": steps[0][1]["a"], "new": steps[1][1]["a"]}
    assert_same({"old": model.other[0], "new": model.x[0]}, expected)


@pytest.mark.skipif(bool(NATIVE_PROBLEM), reason="needs the native module")
def test_a_damaged_delta_writes_nothing(steps, place, tmp_path):
    tensorlift.save(steps[0][1], base := tmp_path / "0.safetensors", checksums=True)
    save_delta(steps[1][1], delta := tmp_path / "1.safetensors", base)
    content = bytearray(delta.read_bytes())
    content[-100] ^= 1
    delta.write_bytes(content)
    update(model := new_model(place), base, fuses_and_shards)
    before = cloned(model.state_dict())
    with pytest.raises(tensorlift.ChecksumError):
        update(model, delta, fuses_and_shards)
    assert_same(model.state_dict(), before)
