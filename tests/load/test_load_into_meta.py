"""`load_into` of modules on the meta device: nothing of the model may be left unfilled."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from support.files import assert_same
from support.pretrained import build, save_small
from support.versions import needs_torch
from torch import nn

import tensorlift
from tensorlift import load_into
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
