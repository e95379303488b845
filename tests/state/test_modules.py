"""A module resumes as its `load_state_dict` would leave it, also where that cannot be used."""

import copy
import sys

import pytest
import torch
from support.states import assert_same_tree, new_run, state_dicts, train
from torch import nn

from tensorlift import History, MismatchError, load_state, save_state

TOKENS = torch.arange(6).view(1, 6)


def llama(seed, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes, **options)
    return LlamaForCausalLM(config)


def with_optimizer(model):
    trained = [it for it in model.parameters() if it.requires_grad]
    return {"model": model, "optimizer": torch.optim.AdamW(trained, lr=0.01)}


def step(run):
    run["optimizer"].zero_grad()
    (loss := run["model"](TOKENS, labels=TOKENS).loss).backward()
    run["optimizer"].step()
    return loss.item()


@pytest.mark.parametrize("tied", [True, False])
def test_llama_on_the_meta_device(tied, tmp_path):
    step(first := with_optimizer(llama(0, tie_word_embeddings=tied)))
    History(tmp_path).save(first, 1)
    with torch.device("meta"):
        model = llama(1, tie_word_embeddings=tied)
    History(tmp_path).load(into=(second := with_optimizer(model)))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert [step(second), step(second)] == [step(first), step(first)]
    assert_same_tree(state_dicts(second), state_dicts(first))


def test_optimizer_gets_the_parameters_that_a_meta_module_was_given(tmp_path):
    first = with_optimizer(nn.LSTM(2, 2))  # Its parameters cannot be swapped in place.
    first["model"](torch.ones(3, 2))[0].sum().backward()
    first["optimizer"].step()
    save_state(first, tmp_path)
    load_state(tmp_path, into=(second := with_optimizer(nn.LSTM(2, 2, device="meta"))))
    for run in (first, second):
        run["optimizer"].zero_grad()
        run["model"](torch.ones(3, 2))[0].sum().backward()
        run["optimizer"].step()
    assert_same_tree(state_dicts(second), state_dicts(first))


def test_meta_module_goes_to_the_device(cuda, tmp_path, request):
    fake = None if torch.cuda.is_available() else request.getfixturevalue("fake_gpu")
    save_state(first := nn.Linear(2, 2), tmp_path)
    weight = load_state(tmp_path, into=nn.Linear(2, 2, device="meta"), device=cuda).weight
    assert weight.data_ptr() in fake.blocks if fake else weight.is_cuda
    assert torch.equal(weight.cpu(), first.weight)


def test_refused_meta_module_stays_there(tmp_path):
    save_state(nn.Linear(2, 2), tmp_path)
    with pytest.raises(MismatchError, match="unchanged"):
        load_state(tmp_path, into=(module := nn.Linear(2, 3, device="meta")))
    assert module.weight.is_meta


def test_meta_buffer_that_nothing_can_fill_is_refused(tmp_path):
    save_state(nn.Linear(2, 2), tmp_path)
    module = nn.Linear(2, 2, device="meta")
    module.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(MismatchError, match=r"(?s)unchanged.*'table'"):
        load_state(tmp_path, into=module)
    assert module.weight.is_meta


def test_without_strict_the_common_names_load(tmp_path):
    first = train(new_run(0))["model"]
    History(tmp_path).save({"model": first}, 1)
    second = nn.Sequential(nn.Linear(8, 8), nn.PReLU(8), nn.ReLU(), nn.Linear(1, 1, device="meta"))
    History(tmp_path).load(into={"model": second}, strict=False)
    assert_same_tree(second[0].state_dict(), first[0].state_dict())
    assert second[3].weight.is_meta
    with pytest.raises(MismatchError, match="shape"):
        History(tmp_path).load(into={"model": nn.Sequential(nn.Linear(8, 9))}, strict=False)


def halve(module, state, prefix, *_):
    state[prefix + "weight"].mul_(0.5)


def average(module, state, prefix, *_):
    state[prefix + "weight"] = (state[prefix + "weight"] + module.weight) / 2


def keep_own(module, state, prefix, *_):
    state[prefix + "weight"] = module.weight


def rename(module, state, prefix, *_):
    state[prefix + "weight"] = state.pop(prefix + "kernel").T


def hooked(hook):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1]._register_load_state_dict_pre_hook(hook, with_module=True)
    return model


@pytest.mark.parametrize("hook", [halve, average, keep_own, rename])
def test_load_hook_gives_the_result_of_load_state_dict(hook, tmp_path):
    saved = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).state_dict()
    if hook is rename:
        saved["1.kernel"] = saved.pop("1.weight")
    save_state({"model": saved, "twins": list(saved.values())}, tmp_path)
    found = load_state(tmp_path, into={"model": hooked(hook)})
    (expected := hooked(hook)).load_state_dict(copy.deepcopy(saved))
    assert_same_tree(found["model"].state_dict(), expected.state_dict())
    assert_same_tree(found["twins"], list(saved.values()))


@pytest.mark.parametrize("fault", ["name", "shape", "elsewhere"])
def test_module_is_unchanged_where_its_hooks_do_not_mend_a_mismatch(fault, tmp_path):
    saved = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).state_dict()
    saved["1.kernel"] = torch.ones(2, 2 + (fault == "shape"))
    if fault == "name":
        del saved["1.bias"]
    save_state({"model": saved, "w": torch.ones(2 + (fault == "elsewhere"))}, tmp_path)
    with pytest.raises(MismatchError, match="unchanged"):
        load_state(tmp_path, into=(into := {"model": hooked(rename), "w": torch.zeros(2)}))
    assert_same_tree(into["model"].state_dict(), hooked(rename).state_dict())
    assert not into["w"].any()


def test_refused_load_gives_a_sparse_buffer_its_values_back(tmp_path):
    def spoil(module, *_):
        module.mask.mul_(0)

    save_state({"weight": torch.ones(2, 2)}, tmp_path)
    module = nn.Linear(2, 2)
    module.register_buffer("mask", torch.eye(2).to_sparse(), persistent=False)
    module._register_load_state_dict_pre_hook(spoil, with_module=True)
    with pytest.raises(MismatchError, match="unchanged"):
        load_state(tmp_path, into=module)
    assert torch.equal(module.mask.to_dense(), torch.eye(2))


def test_lazy_module_gets_its_shapes(tmp_path):
    first = with_optimizer(nn.Sequential(nn.Linear(3, 2)))
    first["model"](torch.ones(3)).sum().backward()
    first["optimizer"].step()
    save_state(first, tmp_path)
    load_state(tmp_path, into=(second := with_optimizer(nn.Sequential(nn.LazyLinear(2)))))
    assert_same_tree(state_dicts(second), state_dicts(first))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_module(tmp_path):
    first, second = (with_optimizer(torch.jit.script(new_run(it)["model"])) for it in range(2))
    first["model"](torch.rand(4, 8)).square().sum().backward()
    first["optimizer"].step()
    save_state(first, tmp_path)
    load_state(tmp_path, into=second)
    assert_same_tree(state_dicts(second), state_dicts(first))


def test_value_that_a_module_cannot_load_is_refused_first(tmp_path):
    class Derived(nn.Linear):
        def _save_to_state_dict(self, state, prefix, keep_vars):
            super()._save_to_state_dict(state, prefix, keep_vars)
            state[prefix + "total"] = torch.tensor(self.weight.sum().item())

    save_state(first := Derived(2, 2), tmp_path)
    with pytest.raises(MismatchError, match=r"(?s)unchanged.*'total'.*no way to load it"):
        load_state(tmp_path, into=(second := Derived(2, 2)))
    assert not torch.equal(second.weight, first.weight)
    load_state(tmp_path, into=second, strict=False)
    assert torch.equal(second.weight, first.weight)


def test_recomputing_wrapper_may_come_and_go(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    save_state(first := nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))), tmp_path)
    load_state(tmp_path, into=nn.Sequential(checkpoint_wrapper(second := hooked(halve))))
    assert_same_tree(second[0].state_dict(), first[0][0].state_dict())
    assert torch.equal(second[1].weight, first[0][1].weight / 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("bits", "options"),
    [
        (4, {"quant_type": "nf4", "compress_statistics": False}),
        (4, {"quant_type": "nf4", "compress_statistics": True}),
        (8, {"has_fp16_weights": False}),
    ],
)
def test_adapter_on_a_quantized_model(bits, options, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # bitsandbytes would ask the Hub for one.
        from bitsandbytes.nn import Linear4bit, Linear8bitLt
    from peft import LoraConfig, get_peft_model

    def new(seed):
        model = llama(seed)
        for name, old in list(model.model.named_modules()):
            if isinstance(old, nn.Linear):
                layer = (Linear4bit if bits == 4 else Linear8bitLt)(64, 64, bias=False, **options)
                layer.load_state_dict(old.state_dict())
                model.model.set_submodule(name, layer.to("cpu"))
        setattr(model, f"is_loaded_in_{bits}bit", True)
        adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"]))
        assert adapted.model.model.layers[0].mlp.up_proj.weight.itemsize == 1
        return with_optimizer(adapted.train())

    step(first := new(0))
    save_state(first, tmp_path / "state")
    expected, second = [step(first), step(first)], new(1)
    for _ in range(2):  # A pass changes how the layers hold their scales.
        load_state(tmp_path / "state", into=second)
        assert [step(second), step(second)] == expected
    if bits == 4:
        second["model"].model.model.layers[0].mlp.up_proj.weight.quant_state.blocksize *= 2
        with pytest.raises(MismatchError, match=r"(?s)unchanged.*quantized in another way"):
            load_state(tmp_path / "state", into=second)
