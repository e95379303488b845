"""`load_into` where names differ or ties disagree: wrappers, load hooks and tied tensors."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import assert_same, random_tensor, write_file
from support.versions import needs_torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.parametrizations import weight_norm

import tensorlift
from tensorlift import MismatchError, Part, load_into


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))


def compiled(model):
    return torch.compile(model, backend="eager")


def in_parts(model):
    return nn.Sequential(model[0], compiled(model[1]))


def parallel(model):
    """Has the names of DistributedDataParallel, and needs no process group."""
    return nn.DataParallel(model)


WRAPPINGS = [
    lambda model: model,
    compiled,
    parallel,
    in_parts,
    lambda model: parallel(compiled(model)),
    lambda model: compiled(parallel(in_parts(model))),
    lambda model: nn.Sequential(parallel(model[0]), checkpoint_wrapper(model[1])),
]


@pytest.mark.parametrize("saved_as", range(len(WRAPPINGS)))
def test_wrappers_on_either_side(tmp_path, saved_as):
    path = write_file(tmp_path / "w", WRAPPINGS[saved_as](layers(0)).state_dict())
    for wrap in WRAPPINGS:
        model = layers(1)
        assert load_into(wrap(model), path) == ([], [])
        assert_same(model.state_dict(), layers(0).state_dict())


def test_submodule_that_is_really_called_module(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        return nn.ModuleDict(
            {"block": nn.ModuleDict({"module": layers(seed), "0": nn.Linear(4, 4)})}
        )

    model = build(1)
    load_into(model, write_file(tmp_path / "w", parallel(build(0)).state_dict()))
    assert_same(model.state_dict(), build(0).state_dict())


def test_name_that_matches_comes_before_any_rule(tmp_path):
    stored = {"module.a": torch.zeros(2), "old": torch.ones(2)}
    stored |= {"module.b": torch.ones(2), "_orig_mod.b": torch.ones(2) * 2}
    target = {"a": torch.empty(2), "b": torch.zeros(2)}
    result = load_into(
        target, write_file(tmp_path / "w", stored), rename={"old": "a"}, strict=False
    )
    assert (result[0], set(result[1])) == (["b"], {"module.a", "module.b", "_orig_mod.b"})
    assert_same(target, {"a": torch.ones(2), "b": torch.zeros(2)})


def test_recorded_tie_of_a_compiled_module(tmp_path):
    tied, model = layers(0), layers(1)
    tied[1][0].weight = tied[0].weight
    tensorlift.save(compiled(tied), tmp_path / "w.safetensors")
    load_into(model, tmp_path / "w.safetensors")
    assert_same(model.state_dict(), tied.state_dict())


@pytest.mark.parametrize("on_meta", [False, True])
def test_only_modules_with_hooks_take_the_slow_way(tmp_path, fake_gpu, on_meta):
    def build():
        return nn.Sequential(weight_norm(nn.Conv1d(4, 6, 3)), nn.Linear(64, 64))

    stored = {"0.weight_g": torch.rand(6, 1, 1), "0.weight_v": torch.rand(6, 4, 3).half()}
    plain = {"0.bias": torch.rand(6), "1.weight": torch.rand(64, 64), "1.bias": torch.rand(64)}
    ours, theirs = build(), build()
    ours.to("meta") if on_meta else ours._apply(fake_gpu.put)
    path = write_file(tmp_path / "w", stored | plain)
    assert load_into(compiled(ours), path, device="cuda") == ([], [])
    theirs.load_state_dict(stored | plain)
    assert_same(ours.state_dict(), theirs.state_dict())
    assert all(fake_gpu.device_of(it).kind == "gpu" for it in ours.parameters())
    assert fake_gpu.count("copied_bytes") == sum(it.nbytes for it in plain.values())


class Split(nn.Module):
    """Once had one matrix, which was stored transposed and at half its scale."""

    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(3, 2), nn.Linear(3, 2)

    def _load_from_state_dict(self, state, prefix, *others):
        if f"{prefix}qk" in state:
            halves = (state.pop(f"{prefix}qk").T * 2).chunk(2)
            state[f"{prefix}q.weight"], state[f"{prefix}k.weight"] = halves
        state.setdefault(f"{prefix}k.bias", torch.zeros(2))
        super()._load_from_state_dict(state, prefix, *others)


class CopiesForItself(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *others):
        self.weight.data.copy_(state[f"{prefix}kernel"].T)
        self.bias.data.copy_(state[f"{prefix}bias"])


def test_overrides_that_convert(tmp_path):
    stored = {"0.qk": torch.rand(3, 4), "0.q.bias": torch.rand(2)}
    stored |= {"1.kernel": torch.rand(3, 2), "1.bias": torch.rand(2)}
    ours, theirs = (nn.Sequential(Split(), CopiesForItself(3, 2)) for _ in "ab")
    assert load_into(ours, write_file(tmp_path / "w", stored)) == ([], [])
    theirs.load_state_dict(stored)
    assert_same(ours.state_dict(), theirs.state_dict())
    assert not ours[0]._load_state_dict_pre_hooks


@needs_torch("2.5")
def test_hook_that_mends_a_shape(tmp_path):
    model = nn.Linear(3, 2, bias=False)
    model.register_load_state_dict_pre_hook(
        lambda _, state, *__: state.update(weight=state["weight"].T)
    )
    load_into(model, write_file(tmp_path / "w", {"weight": (stored := torch.rand(3, 2))}))
    assert torch.equal(model.weight, stored.T)


def test_nothing_is_written_where_hooks_leave_a_mismatch(tmp_path):
    model = Split()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(MismatchError, match=r"'q.weight': converting .* shape \[2, 5\]"):
        load_into(model, write_file(tmp_path / "w", {"qk": torch.rand(5, 4)}), strict=False)
    assert_same(model.state_dict(), before)


def test_hook_that_fails_on_part_of_a_checkpoint(tmp_path):
    model = nn.Linear(3, 2)
    model._register_load_state_dict_pre_hook(lambda state, *_: state["weight"])
    path = write_file(tmp_path / "w", {"bias": torch.ones(2)})
    for strict in (True, False):
        with pytest.raises(MismatchError, match=r"load hook .* KeyError: 'weight'"):
            load_into(model, path, strict=strict)
    assert load_into(model.state_dict(), path, strict=False) == (["weight"], [])
    assert model.bias.tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["module", "meta", "mapping", "numpy", "transposed"])
def test_tied_tensors_that_differ_in_the_file(tmp_path, kind):
    one = torch.rand(3, 3)
    memory = nn.Parameter(torch.zeros(3, 3, device="meta" if kind == "meta" else "cpu"))
    target = {"a": memory, "b": memory.T if kind == "transposed" else memory}
    if kind == "numpy":
        target = dict.fromkeys("ab", np.zeros((3, 3), "f4"))
    elif kind in ("module", "meta"):
        target = nn.ParameterDict(target)
    other = (one.T if kind == "transposed" else one).contiguous().double()
    agreeing = write_file(tmp_path / "same", {"a": one, "b": other})
    other[2, 1] += 1
    path = write_file(tmp_path / "w", {"a": one, "b": other})

    with pytest.raises(MismatchError, match="'a' and 'b' are tied in the target, but differ"):
        load_into(target, path, device="cpu")
    assert kind == "meta" or not target["a"].any()
    with pytest.warns(UserWarning, match="'a' and 'b' are tied"):
        load_into(target, path, device="cpu", strict=False)
    assert target["b"].tolist() == other.float().tolist()
    for location, rename in ((agreeing, None), (path, {"b": None})):
        assert load_into(target, location, rename=rename) == ([], [])
        assert target["a"].tolist() == one.tolist()


def test_comparing_reads_only_the_tied_tensors_and_sees_their_last_byte(tmp_path):
    big = random_tensor((3, 3 << 20), torch.uint8)
    stored = {"a": big, "b": big.clone(), "other": torch.ones(1000)}
    target = dict.fromkeys("ab", torch.zeros_like(big)) | {"other": torch.zeros(1000)}
    with tensorlift.open(write_file(tmp_path / "same", stored)) as checkpoint:
        checkpoint.load_into(target)
    assert checkpoint.report.bytes_read == 3 * big.nbytes + 4000
    stored["b"][-1, -1] ^= 1
    with pytest.raises(MismatchError, match="differ"):
        load_into(target, path := write_file(tmp_path / "w", stored))
    parts = dict.fromkeys("ab", torch.zeros(3, 1 << 20, dtype=torch.uint8))
    assert load_into(parts, path, select=dict.fromkeys("ab", Part(1, 1, 3))) == ([], [])


@settings(max_examples=60)
@given(data=st.data())
def test_tiles_of_any_rearrangement_put_each_value_in_its_place(data):
    from tensorlift._load.into.torch.targets import view_for
    from tensorlift._load.into.torch.tracing import Tracer
    from tensorlift._plan.boxes import index_of
    from tensorlift._plan.regions import region_of

    stored, tracer = {name: torch.rand(4, 6) for name in "ab"}, Tracer()
    region = region_of((4, 6), 4, (slice(1, 4), slice(None, None, 2)))
    real = [tensor[index_of(region.box)] for tensor in stored.values()]
    traced = [tracer.placeholder(name, region, torch.float32) for name in stored]
    for _ in range(data.draw(st.integers(1, 4))):
        dim, other = (data.draw(st.integers(-real[0].dim(), real[0].dim() - 1)) for _ in "ab")
        steps = [
            lambda a, b, dim=dim: torch.stack([a, b], dim=dim),
            lambda a, b, dim=dim: torch.cat([b, a], dim),
            lambda a, b, dim=dim: torch.chunk(a, 2, dim=dim)[-1].contiguous(),
            lambda a, b, dim=dim, other=other: torch.transpose(a, dim0=dim, dim1=other),
        ]
        step = data.draw(st.sampled_from(steps))
        real = [step(*real), step(*real[::-1])]
        with tracer:
            traced = [step(*traced), step(*traced[::-1])]
    result = torch.zeros(real[0].shape)
    for tile in tracer.tiles_of(traced[0]):
        view_for(result, tile).copy_(stored[tile.stored][index_of(tile.source)])
    assert torch.equal(result, real[0])
    with tracer:
        traced[0].transpose(0, 1).mul_(2)
    assert tracer.tiles_of(traced[0]) is None
