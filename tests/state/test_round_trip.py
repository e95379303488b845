"""A state comes back exactly as it was, or is refused before anything is written."""

import collections
import enum
import io
import json
import math
import os
import random
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import bytes_read_by_process
from support.states import assert_same_tree, new_run, state_dicts, train

import tensorlift
from tensorlift import FormatError, MismatchError, load_state, save_state


def saved_bytes(state, **options):
    save_state(state, file := io.BytesIO(), **options)
    return file.getvalue()


def with_tree(tree, tensors=None, version=1):
    text = tree if isinstance(tree, str) else json.dumps({"version": version, "tree": tree})
    return safetensors.torch.save(tensors or {}, {"tensorlift.state": text})


def every_kind():
    weight, versions = torch.arange(6.0).view(2, 3), collections.OrderedDict(a=1)
    versions._metadata = {"": {"version": 2}}
    return {
        "plain": [None, True, 1, 1.0, -0.0, 1e16, 5e-324, "ü\0", b"\0\xff", (), [], {}],
        "large": [2**53 - 1, 2**53, -(2**200), math.inf, -math.inf, math.nan, -math.nan],
        "keys": {2: 0, "2": 1, None: 2, (1, "a"): 3, 0.5: 4, b"b": 5, np.int64(7): 6, True: 7},
        "dicts": (versions, collections.Counter([3, 3, 5])),
        "torch": [torch.bfloat16, torch.device("cuda", 3), torch.Size([2, 3])],
        "numpy": [np.float64(0.1), np.bool_(True), ml_dtypes.bfloat16(2), np.arange(3, dtype="u4")],
        "tensors": {"w": weight, "tied": weight, "t": weight.T, "none": torch.ones(0, 2)},
        "names": {1: torch.tensor(1), "1": torch.tensor(2), "1~2": torch.tensor(3)},
    }


def test_every_kind_of_value(tmp_path):
    save_state(every_kind(), tmp_path, max_shard_bytes=16, checksums=True)
    found = load_state(tmp_path, verify=True)
    assert_same_tree(found, every_kind())
    assert found["tensors"]["w"] is found["tensors"]["tied"]


def test_version_1_stays_readable():
    assert_same_tree(load_state(Path(__file__).with_name("version-1.safetensors")), every_kind())


KEYS = st.one_of(st.integers(-2, 2), st.text("a.1~2", max_size=3), st.none(), st.binary(max_size=2))
LEAVES = st.one_of(
    KEYS,
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.floats(width=32).map(np.float32),
    st.lists(st.integers(0, 9), max_size=3).map(torch.tensor),
    st.lists(st.floats(), max_size=3).map(np.array),
)


@settings(max_examples=150)
@given(
    st.recursive(
        LEAVES,
        lambda it: st.lists(it) | st.lists(it).map(tuple) | st.dictionaries(KEYS, it),
        max_leaves=12,
    )
)
def test_any_tree(state):
    assert_same_tree(load_state(saved_bytes(state)), state)


@pytest.mark.parametrize("key", ["__metadata__", "format", "tensorlift.state", "tensorlift.crc32c"])
def test_keys_that_the_format_uses(key, tmp_path):
    state = dict.fromkeys(["A", key], torch.ones(2))
    save_state(state, tmp_path, checksums=True)
    assert_same_tree(load_state(tmp_path), state)


def test_random_states_go_on_where_they_were():
    generator, legacy, python = np.random.default_rng(1), np.random.RandomState(2), random.Random(3)
    state = [generator.bit_generator.state, legacy.get_state(), python.getstate()]
    content = saved_bytes([*state, torch.get_rng_state()])

    def draw():
        return generator.random(), legacy.randn(), python.gauss(), torch.rand(()).item()

    expected, found = draw(), load_state(content)
    generator.bit_generator.state = found[0]
    legacy.set_state(found[1])
    python.setstate(found[2])
    torch.set_rng_state(found[3])
    assert draw() == expected


def test_it_is_an_ordinary_checkpoint(tmp_path, cli):
    run, path = train(new_run(0)), tmp_path / "state.safetensors"
    save_state(run, path, metadata={"note": "mine"}, checksums=True)
    assert_same_tree(load_state(path), state_dicts(run))
    tensors = safetensors.torch.load_file(path)
    assert torch.equal(tensors["model.0.weight"], run["model"][0].weight)
    assert tensors["optimizer.state.0.step"] == 2
    assert tensorlift.open(path).metadata["note"] == "mine"
    shown = cli("inspect", path).out
    assert "optimizer" in shown
    assert "param_groups" not in shown  # The tree does not flood the screen.
    cli("verify", path)
    cli("diff", path, path)


def test_select_reads_only_its_keys(tmp_path):
    weight = torch.ones(1000)
    save_state({"ema": weight, "model": {"w": weight}, "rest": torch.ones(4 << 20)}, tmp_path)
    load_state(tmp_path, select="model")
    before = bytes_read_by_process()
    assert_same_tree(load_state(tmp_path, select=["model"]), {"model": {"w": weight}})
    assert bytes_read_by_process() - before < 1 << 20
    with pytest.raises(MismatchError, match=r"no key 'modle'.*'ema', 'model', 'rest'"):
        load_state(tmp_path, select=["modle"])


def test_tensors_return_to_their_devices(cuda, request):
    fake = None if torch.cuda.is_available() else request.getfixturevalue("fake_gpu")

    def on_gpu(tensor):
        return tensor.data_ptr() in fake.blocks if fake else tensor.is_cuda

    weight = fake.put(torch.ones(5)) if fake else torch.ones(5, device=cuda)
    content = saved_bytes([weight, torch.ones(5)])
    for device, expected in [(None, [True, False]), (cuda, [True, False]), ("cpu", [False, False])]:
        found = load_state(content, device=device)
        assert [on_gpu(it) for it in found] == expected
        assert [it.sum().item() for it in found] == [5, 5]
    assert [it.is_meta for it in load_state(content, device="meta")] == [True, False]


@pytest.mark.parametrize("name", ["cuda:99", "hpu", "meta", "os"])
def test_absent_device_says_what_to_do(name):
    content = with_tree([{"tensor": "w", "device": name}], {"w": torch.ones(1)})
    with pytest.raises(MismatchError, match=r'state\[0\] was saved from .* device="cpu"'):
        load_state(content)
    assert load_state(content, device="cpu") == [1]


@pytest.mark.parametrize(
    "value",
    [
        {1},
        1j,
        print,
        torch.nn.Linear,
        Path("\ud800"),
        enum.IntEnum("Kind", "A").A,
        collections.namedtuple("Pair", "a b")(1, 2),
        collections.defaultdict(lambda: 1),
        {torch.ones(1): 1},
        {frozenset(): 1},
        "\ud800",
        np.array(["text"]),
        np.array([print]),
        {torch.Generator(): 1},
        torch.ones(1, device="meta"),
        torch.ones(1, dtype=torch.complex128),
        torch.ones(2).to_mkldnn(),
    ],
    ids=lambda it: type(it).__name__,
)
def test_anything_else_is_refused_with_its_path(value, tmp_path):
    with pytest.raises((TypeError, ValueError), match=r"out: cannot save state\['a'\]\[1\]: "):
        save_state({"w": torch.ones(1), "a": [0, value]}, tmp_path / "out")
    assert not os.listdir(tmp_path)


def nested(levels, copies=1):
    tree = 0
    for _ in range(levels):
        tree = [tree] * copies
    return tree


def test_limits():
    assert load_state(saved_bytes(nested(64))) == nested(64)
    circle = []
    circle.append(circle)
    for state, cause in [
        (nested(65), "64 levels"),
        (circle, "contains itself"),
        ([0] * 1_000_000, "1,000,000 values"),
        (nested(9, copies=100_000), "1,000,000 values"),
        (bytes(32_000_001), "32,000,000 bytes"),
        (bytes(25_000_000), "limit is 32,000,000"),
    ]:
        with pytest.raises(ValueError, match=cause):
            saved_bytes(state)


@pytest.mark.parametrize(
    "tree",
    [
        "{",
        "[]",
        "[" * 100_000,
        '{"version": 1}',
        nested(66),
        {"torch.dtype": "onnx"},
        {"torch.dtype": "load"},
        {"torch.device": "this"},
        {"torch.Size": ["a"]},
        {"this": "s"},
        {"dict": ["ab"]},
        {"dict": 1},
        {"dict": [[[], 1]]},
        {"dict": [[{"array": "w"}, 1]]},
        {"int": "g"},
        {"float": "00"},
        {"bytes": "*"},
        {"scalar": "00", "dtype": "F32"},
        {"scalar": "00", "dtype": "object"},
        {"scalar": "00", "dtype": "F4"},
        {"default_dict": [], "factory": "print"},
        {"default_dict": [], "factory": []},
        {"dict": [], "parameters": 1},
        {"range": [0, 1, 0]},
        {"range": [0, 1, "a"]},
        {"path": "a", "pure": "this"},
        {"generator": 1, "device": "cpu"},
        {"sparse": "this", "shape": [1], "parts": []},
        {"subclass": "this", "parts": [1]},
        {"ranks": 1},
        {"dict": [[{"member": "a", "of": "A"}, 1]]},
        {"array": "absent"},
        [{"array": "w"}, {"array": "w"}],
    ],
    ids=lambda it: str(it)[:30],
)
def test_bad_tree_is_refused_and_imports_nothing(tree):
    load_state(saved_bytes(np.float32(1)))
    modules = set(sys.modules)
    with pytest.raises(FormatError, match="cannot read its state"):
        load_state(with_tree(tree, {"w": torch.ones(1)}))
    assert set(sys.modules) == modules


def test_other_files_say_what_they_are(model_file):
    with pytest.raises(FormatError, match="version 2, which needs a newer tensorlift"):
        load_state(with_tree(None, version=2))
    with pytest.raises(MismatchError, match=r"model\.safetensors: it holds no training state"):
        load_state(model_file)
