"""`load_into` of modules on the meta device: nothing of the model may be left unfilled."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from integrations.test_libraries import beside_ours
from support.files import assert_same
from support.pretrained import build, save_small
from support.versions import needs_torch
from torch import nn

import tensorlift
from tensorlift import MismatchError, load_into
from tensorlift._frameworks import open_device
from tensorlift._load.into.blanks import Blanks

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tensorlift")


def everything(model):
    return dict(model.named_buffers()) | model.state_dict()


@contextlib.contextmanager
def mesh_as_rank(rank, world):
    """Its collectives do nothing, which is enough to shard a model."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
    try:
        yield init_device_mesh("cpu", (world,))
    finally:
        dist.destroy_process_group()


def test_optimizer_that_was_made_before_the_load_trains_the_model(tmp_path):
    tensorlift.save(saved := nn.Linear(3, 2), path := tmp_path / "w.safetensors")
    model = nn.Linear(3, 2, device="meta")
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    load_into(model, path, device="cpu")
    model.bias.sum().backward()
    optimizer.step()
    assert torch.equal(model.bias, saved.bias - 1)


def test_recurrent_layer_whose_parameters_torch_cannot_swap(tmp_path):
    tensorlift.save(saved := nn.LSTM(3, 2), path := tmp_path / "w.safetensors")
    load_into(model := nn.LSTM(3, 2, device="meta"), path, device="cpu")
    assert torch.equal(model(torch.ones(4, 3))[0], saved(torch.ones(4, 3))[0])


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
@pytest.mark.parametrize("by_blanks", [False, True])
def test_transformers_model_inside_another_module(tmp_path, name, by_blanks):
    kind = type(save_small(name, tmp_path))
    expected = nn.ModuleDict({"body": kind.from_pretrained(tmp_path, dtype=torch.half)})
    tensorlift.save(expected, path := tmp_path / "outer.safetensors")
    model = nn.ModuleDict({"body": build(kind, tmp_path, dtype=torch.half)})
    before = list(model.parameters())
    if by_blanks:
        blanks = Blanks(model, lambda _: open_device("torch", "cpu"), "")
        load_into(blanks.state, path)
        assert all(it.is_meta and blanks.real(it).is_cpu for it in before)
        blanks.install()
    else:
        load_into(model, path, device="cpu")
    assert_same(everything(model), everything(expected))
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


@pytest.mark.slow
def test_rotary_table_with_the_oldest_transformers(run_python, tmp_path):
    script = """
        import tensorlift, torch
        from support.pretrained import build, save_small

        saved = save_small("LlamaForCausalLM", sys.argv[1]).eval()
        model = build(type(saved), sys.argv[1]).eval()
        tensorlift.load_into(model, sys.argv[1], device="cpu")
        tokens = torch.tensor([[1, 5, 9]])
        assert torch.equal(model(tokens).logits, saved(tokens).logits)
        rotary = model.model.rotary_emb
        assert torch.equal(rotary.original_inv_freq, saved.model.rotary_emb.inv_freq)
    """
    options = {"first_on_path": beside_ours("transformers-4"), "forked": True}
    run_python(script, tmp_path, environment={"USE_TF": "0", "USE_FLAX": "0"}, **options)


class WithTable(nn.Linear):
    def __init__(self, kind):
        super().__init__(2, 2)
        if kind == "attribute":
            self.table = torch.eye(2)
        elif kind == "buffer":
            self.register_buffer("table", torch.eye(2), persistent=False)
        else:
            self.table = nn.Parameter(torch.eye(2))
            self._register_state_dict_hook(lambda _, state, *__: state.__delitem__("table"))


@pytest.mark.parametrize("kind", ["buffer", "attribute", "parameter"])
def test_tensor_that_nothing_fills_is_refused(tmp_path, kind):
    """`x @ table` would return garbage, and raise nothing."""
    tensorlift.save(saved := WithTable(kind), path := tmp_path / "w.safetensors")
    with torch.device("meta"):
        model = WithTable(kind)
    assert "'table'" in Blanks(model, lambda _: open_device("torch", "cpu"), "").problems[0]
    with pytest.raises(MismatchError, match="No checkpoint fills 'table'") as caught:
        load_into(model, path, device="cpu")
    assert model.weight.is_meta
    assert "to_empty" not in str(caught.value)
    with pytest.warns(UserWarning, match="'table'"):
        load_into(model, path, device="cpu", strict=False)
    assert torch.equal(model.weight, saved.weight)


def test_advice_on_an_unsaved_buffer_gives_the_right_model(tmp_path):
    from accelerate import init_empty_weights

    tensorlift.save(saved := WithTable("buffer"), path := tmp_path / "w.safetensors")
    with init_empty_weights():
        model = WithTable("buffer")
    load_into(model, path, device="cpu")
    assert_same(everything(model), everything(saved))


@pytest.mark.parametrize("needs_weight", [False, True])
def test_unsaved_buffer_comes_from_reset_parameters(tmp_path, needs_weight):
    class Resetting(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(2))
            self.register_buffer("table", torch.empty(2), persistent=False)
            self.reset_parameters()

        def reset_parameters(self):
            nn.init.normal_(self.weight)
            self.table.copy_(torch.arange(2))
            if needs_weight:
                self.table.add_(self.weight.detach())

    tensorlift.save(saved := Resetting(), path := tmp_path / "w.safetensors")
    with torch.device("meta"):
        model = Resetting()
    if needs_weight:
        with pytest.raises(MismatchError, match="No checkpoint fills 'table'"):
            load_into(model, path, device="cpu")
    else:
        load_into(model, path, device="cpu")
        assert_same(everything(model), everything(saved))


def test_counter_that_older_files_lack_starts_at_zero(tmp_path):
    state = nn.BatchNorm1d(2).state_dict()
    older = {name: it for name, it in state.items() if name != "num_batches_tracked"}
    tensorlift.save(older, path := tmp_path / "w.safetensors")
    model = nn.BatchNorm1d(2, device="meta")
    assert load_into(model, path, device="cpu") == ([], [])
    assert_same(model.state_dict(), state)


def test_mismatch_leaves_the_rotary_table_on_the_meta_device(tmp_path):
    model = build(type(save_small("LlamaForCausalLM", tmp_path)), tmp_path)
    with pytest.raises(MismatchError, match="Missing"):
        load_into(model, tmp_path, device="cpu", rename={"model.norm.weight": None})
    assert all(it.is_meta for it in everything(model).values())


@pytest.mark.parametrize("device", [None, "cpu"])
def test_model_that_accelerate_has_offloaded_is_refused(tmp_path, device):
    from accelerate import cpu_offload

    tensorlift.save(nn.Linear(2, 2), path := tmp_path / "w.safetensors")
    model = cpu_offload(nn.Linear(2, 2), "cpu")
    with pytest.raises(MismatchError, match="accelerate has offloaded") as caught:
        load_into(model, path, device=device)
    assert "device=" not in str(caught.value)


@needs_torch("2.6")
@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize(("rank", "world"), [(1, 3), (3, 4)])
def test_hooks_of_a_sharded_module_see_whole_tensors(tmp_path, where, rank, world):
    from torch.distributed.fsdp import fully_shard

    def centre(state, prefix, *_):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] - state[f"{prefix}weight"].mean()

    class Centring(nn.Linear):
        def _load_from_state_dict(self, *arguments):
            centre(*arguments)
            super()._load_from_state_dict(*arguments)

    def make():
        model = nn.Sequential(Centring(2, 5), nn.Linear(2, 5))
        model[1]._register_load_state_dict_pre_hook(centre)
        return model

    tensorlift.save(saved := make(), path := tmp_path / "w.safetensors")
    saved.load_state_dict(tensorlift.load(path))
    with mesh_as_rank(rank, world) as mesh:
        with torch.device(where):
            model = make()
        assert load_into(fully_shard(model, mesh=mesh), path, device="cpu") == ([], [])
        parts = {name: it.to_local() for name, it in model.state_dict().items()}
    assert_same(parts, {name: it[2 * rank :][:2] for name, it in saved.state_dict().items()})


@needs_torch("2.6")
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
@pytest.mark.parametrize(("rank", "world"), [(0, 1), (4, 5)])
def test_fsdp_model_gets_its_shards_and_its_unsaved_buffers(tmp_path, name, rank, world):
    from torch.distributed.fsdp import fully_shard

    saved = save_small(name, tmp_path).eval()
    with mesh_as_rank(rank, world) as mesh:
        model = build(type(saved), tmp_path).eval()
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
        with tensorlift.open(tmp_path) as checkpoint:
            assert checkpoint.load_into(model, device="cpu") == ([], [])
        parts = {name: it.to_local() for name, it in model.named_parameters()}
        assert checkpoint.report.bytes_read == sum(it.nbytes for it in parts.values())
        for name, whole in saved.named_parameters():
            size = -(-len(whole) // world)
            assert torch.equal(parts[name], whole[rank * size : (rank + 1) * size])
        assert_same(dict(model.named_buffers()), dict(saved.named_buffers()))
        if world == 1:
            tokens = torch.tensor([[1, 5, 9]])
            logits = model(tokens).logits
            assert torch.equal(logits, saved(tokens).logits)
            logits.sum().backward()
            assert all(it.grad is not None for it in model.parameters())
