"""What training programs hold besides plain tensors and numbers."""

import enum
import sys
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from support.states import Scaled, assert_same_tree

import tensorlift
from tensorlift import FormatError, MismatchError, load_state, save_state


class Phase(enum.StrEnum):
    WARM = "warm"
    COOL = "cool"


class Holder:
    def __init__(self, **values):
        vars(self).update(values)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_plain_values(tmp_path, cli):
    state = {
        "dicts": [defaultdict(it, {1: torch.ones(2)}) for it in (None, list, int, Counter)],
        "ranges": [range(3), range(2**70, 0, -5)],
        "paths": [Path("a/b"), Path("/"), Path(), PurePosixPath("a\\b"), PureWindowsPath("C:/a")],
        Path("key"): {range(2): torch.ones(1)},
    }
    save_state(state, tmp_path)
    assert_same_tree(load_state(tmp_path), state)
    assert_same_tree(load_state(tmp_path, into={"ranges": [range(1)], "paths": [Path()]}), state)
    cli("verify", tmp_path)


def test_subclass_of_str_is_a_str_unless_into_has_its_enum(tmp_path):
    words = [torch.__version__, np.str_("a"), Phase.COOL, {(Phase.WARM,): 1}]
    save_state({"words": words, "run": Holder(phase=Phase.COOL)}, tmp_path)
    found = load_state(tmp_path, into={"run": (run := Holder(phase=Phase.WARM))})
    assert_same_tree(found["words"], [str(torch.__version__), "a", "cool", {("warm",): 1}])
    assert run.phase is Phase.COOL


def test_generator_goes_on_where_it_was(tmp_path):
    generator = torch.Generator().manual_seed(5)
    torch.rand(3, generator=generator)
    save_state({"a": generator, "b": generator, "run": Holder(own=generator)}, tmp_path)
    expected, found = torch.rand(3, generator=generator), load_state(tmp_path)
    into = {"a": torch.Generator(), "run": Holder()}
    assert load_state(tmp_path, into=into)["a"] is into["a"]
    assert found["a"] is found["b"]
    for it in (found["a"], into["a"], into["run"].own):
        assert torch.equal(torch.rand(3, generator=it), expected)


@pytest.mark.gpu
def test_generator_of_a_gpu(tmp_path):
    save_state(generator := torch.Generator("cuda").manual_seed(5), tmp_path)
    state, expected = generator.get_state(), torch.rand(3, generator=generator, device="cuda")
    for it in (load_state(tmp_path), load_state(tmp_path, into=torch.Generator("cuda"))):
        assert torch.equal(torch.rand(3, generator=it, device="cuda"), expected)
    assert_same_tree(load_state(tmp_path, device="cpu"), state)
    with pytest.raises(MismatchError, match="generator is for 'cuda"):
        load_state(tmp_path, into=torch.Generator())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "make",
    [
        lambda it: it.to_sparse(),
        lambda it: it.to_sparse(1),
        lambda it: torch.sparse_coo_tensor([[1, 0, 1]], it[0, :3], (5,)),
        lambda it: it.to_sparse_csr(),
        lambda it: it.to_sparse_bsc((2, 2)),
    ],
)
def test_sparse_tensor(make, tmp_path):
    saved, other = make(torch.eye(4)), make(2 * torch.eye(4))
    save_state({"w": saved, "none": torch.zeros(3).to_sparse()}, tmp_path)
    assert_same_tree(load_state(tmp_path), {"w": saved, "none": torch.zeros(3).to_sparse()})
    assert load_state(tmp_path, into={"w": other})["w"] is other
    assert_same_tree(other, saved)
    with pytest.raises(MismatchError, match="has a sparse"):
        load_state(tmp_path, into={"w": torch.ones(4, 4)})


def test_sparse_index_out_of_range_is_refused_before_anything_is_overwritten(tmp_path):
    broken = torch.sparse_coo_tensor([[7]], [1.0], (2,), check_invariants=False)
    save_state({"w": torch.ones(2), "broken": broken}, tmp_path)
    with pytest.raises(FormatError, match=r"cannot read state\['broken'\]"):
        load_state(tmp_path, into=(into := {"w": torch.zeros(2)}))
    assert not into["w"].any()


def scaled(value, bits=8):
    inner = Scaled(torch.full((4,), value, dtype=torch.int8), torch.tensor(value / 2), bits)
    return Scaled(inner, torch.tensor(value / 4), bits)


def holding(value):
    module = torch.nn.Module()
    module.register_buffer("w", scaled(value))
    return {"bare": scaled(value), "module": module, "object": Holder(w=scaled(value))}


def test_subclass_is_filled_in_place(tmp_path):
    save_state(holding(3), tmp_path, wait=False).result()
    into = holding(5)
    codes = into["module"].w.codes.codes
    load_state(tmp_path, into=into)
    assert_same_tree([into["bare"], into["module"].w, into["object"].w], [scaled(3)] * 3)
    assert into["module"].w.codes.codes is codes
    assert tensorlift.load(tmp_path)["module.w.codes.scale"] == 1.5


def test_subclass_outside_of_into_gives_its_parts_and_imports_nothing(tmp_path):
    save_state(scaled(3).codes, tmp_path)
    load_state(tmp_path)
    modules = set(sys.modules)
    assert_same_tree(
        load_state(tmp_path), {"codes": scaled(3).codes.codes, "scale": torch.tensor(1.5)}
    )
    assert set(sys.modules) == modules


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bare": scaled(5, bits=4)}, r"has a Scaled\(.*8\), and into= has a Scaled\(.*4\)"),
        ({"bare": torch.ones(4)}, "no such tensor to fill"),
        ({"object": Holder()}, "no such tensor to fill"),
    ],
)
def test_subclass_needs_its_like(change, message, tmp_path):
    save_state(holding(3), tmp_path)
    with pytest.raises(MismatchError, match=f"(?s)unchanged.*{message}"):
        load_state(tmp_path, into=(into := holding(5) | change))
    assert_same_tree(into["module"].w, scaled(5))
