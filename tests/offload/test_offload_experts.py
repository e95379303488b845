"""Only the experts that a router chooses move, and those used last stay."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.offloading import INPUTS, LAYER_BYTES, Stack, inputs, least, resident, same_bits
from torch import nn

import tensorlift
from tensorlift._offload.cache import Slots

transformers = pytest.importorskip("transformers")

LAYERS, EXPERTS, CHOSEN = 4, 16, 2
EXPERT_BYTES = 3 * 64 * 32 * 2
UNIT_BYTES = EXPERTS * EXPERT_BYTES


def qwen(implementation="grouped_mm"):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        hidden_size=64,
        moe_intermediate_size=32,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        num_key_value_heads=1,
        vocab_size=50,
        num_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        experts_implementation=implementation,
    )
    return transformers.Qwen3MoeForCausalLM(config).bfloat16().eval()


def budget_for(model, slots):
    """All other weights, one layer's experts for the call, and a cache."""
    others = [it for name, it in model.named_parameters() if "experts" not in name]
    return sum(it.nbytes for it in others) + (16 << 10) + UNIT_BYTES + slots * EXPERT_BYTES


def logits(model, tokens):
    return model(torch.tensor([tokens], device=INPUTS), use_cache=False).logits


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("options", [{}, {"host_bytes": 0}, {"pack": True}], ids=str)
def test_a_token_moves_its_experts_once(cuda, sent, weight_bytes, implementation, options):
    model = qwen(implementation)
    expected, budget = resident(model), budget_for(model, 26)
    with tensorlift.offload(model, cuda, gpu_bytes=budget, **options):
        for token, moved in ((3, LAYERS * CHOSEN), (3, 0)):
            sent.clear()
            same_bits(logits(model, [token]), logits(expected, [token]))
            assert sum(sent) == moved * EXPERT_BYTES
        assert weight_bytes() <= budget


@settings(max_examples=8)
@given(
    slots=st.integers(-12, 40),
    prompts=st.lists(st.sampled_from([1, 1, 4, 50]), min_size=3, max_size=6),
    random=st.randoms(),
)
def test_any_prompts_and_writes_with_any_cache(fake_gpu, slots, prompts, random):
    model = qwen()
    expected = resident(model)
    fake_gpu.slow_down(200)
    with tensorlift.offload(model, "cuda", gpu_bytes=max(least(model), budget_for(model, slots))):
        for length in prompts:
            tokens = [random.randrange(50) for _ in range(length)]
            same_bits(logits(model, tokens), logits(expected, tokens))
            name = f"model.layers.{random.randrange(LAYERS)}.mlp.experts.down_proj"
            take = random.choice([nn.Module.get_parameter, lambda it, key: it.state_dict()[key]])
            for it in (model, expected):
                take(it, name).mul_(-1.5)
            same_bits(logits(model, tokens), logits(expected, tokens))


def test_long_prompt_copies_each_layer_ahead_and_keeps_what_fits(cuda, sent):
    model, tokens, seen = qwen(), list(range(50)), []
    expected = logits(resident(model), tokens)
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda *_: seen.append(sum(sent) // UNIT_BYTES))
    with tensorlift.offload(model, cuda, gpu_bytes=budget_for(model, 2 * EXPERTS + 4)):
        for _ in range(2):
            sent.clear(), seen.clear()
            same_bits(logits(model, tokens), expected)
            if seen == [0, 2, 3, 4]:
                first = sum(sent)
        assert sum(sent) <= first - UNIT_BYTES


def test_needless_copy_ends_before_its_slot_is_used_again(fake_gpu):
    """The first layers are pinned and the last are not, so their copies take different streams."""

    def call(model, layer, tokens):
        choices = torch.arange(tokens * CHOSEN).view(tokens, CHOSEN) % EXPERTS
        x, shares = inputs(tokens, 64).bfloat16(), torch.ones(tokens, CHOSEN).bfloat16()
        return model.model.layers[layer].mlp.experts(x, choices, shares)

    model = qwen()
    expected, budget = call(resident(model), 0, 1), budget_for(model, EXPERTS)
    with tensorlift.offload(model, "cuda", gpu_bytes=budget, host_bytes=2 * UNIT_BYTES):
        fake_gpu.slow_down(3000)
        call(model, 1, 50)  # Layer 2 follows it into the cache, slowly.
        fake_gpu.slow_down(0)
        same_bits(call(model, 0, 1), expected)


def test_experts_of_a_state_that_is_held_are_never_stale(cuda):
    model = qwen()
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=budget_for(model, 40)):
        states = [it.state_dict() for it in (model, expected)]
        for tokens in ([3], [3], list(range(50)), list(range(50))):
            same_bits(logits(model, tokens), logits(expected, tokens))
            for state in states:
                state["model.layers.1.mlp.experts.down_proj"].data.neg_()


def test_experts_that_are_modules(cuda, sent):
    model, x = nn.ModuleDict({"experts": Stack().layers}), inputs()
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=4 * LAYER_BYTES):
        for number in (0, 5, 6, 5, 0, 9, 6):
            same_bits(model["experts"][number](x), expected["experts"][number](x))
        assert sent == [LAYER_BYTES] * 4
        stacks = (torch.stack([*it.parameters()]) for it in (model, expected))
        same_bits(*stacks)


def passes(slots, *wanted):
    missed = []
    for experts in wanted:
        slots.begin_pass()
        missed.append([it for expert in experts for it in slots.take([expert])])
    return missed


def test_least_recently_used_expert_leaves():
    assert passes(Slots(3), "a", "b", "c", "a", "d", "ac", "b")[4:] == [["d"], [], ["b"]]


def test_passes_over_all_experts_keep_some():
    assert passes(Slots(4), *["abcdef"] * 3)[1:] == [list("def")] * 2
