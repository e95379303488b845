"""An adapter on an offloaded model trains as it does on a resident one."""

import gc
from types import SimpleNamespace

import pytest
import torch
from support.files import assert_same
from support.offloading import INPUTS, LAYER_BYTES, Stack, inputs, least, resident, same_bits
from support.quantised import MAKERS, llama, on_gpu, run
from test_offload_experts import budget_for, qwen
from test_offload_loans import Block, by_method, extended
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tensorlift

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def with_gradients(without_gradients):
    with torch.enable_grad():
        yield


def adapt(model, targets=("q_proj", "v_proj", "down_proj")):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


def trained(model):
    return {name: it for name, it in model.named_parameters() if it.requires_grad}


def step(model, optimizer):
    optimizer.zero_grad()
    torch.manual_seed(2)
    run(model).float().square().mean().backward()
    optimizer.step()
    return {name: it.grad for name, it in trained(model).items()}


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def recompute(model, reentrant):
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    return model


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("first", ["optimizer", "adapter", "offload"])
def test_order_of_setting_up(cuda, weight_bytes, first, reentrant):
    expected, model = adapt(recompute(llama(), reentrant)).to(INPUTS), recompute(llama(), reentrant)
    theirs, budget = optimizer_of(expected), 400_000
    model = model if first == "offload" else adapt(model)
    ours = optimizer_of(model) if first == "optimizer" else None
    with tensorlift.offload(model, cuda, gpu_bytes=budget) as offload:
        if first == "offload":
            model = adapt(model)
            peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(expected))
        ours, before = ours or optimizer_of(model), trained(model)
        for later in (None, None, 0, None):
            assert_same(step(model, ours), step(expected, theirs))
            if later == 0:
                offload.resize(0), offload.resize(budget)
        adapter = sum(it.nbytes for it in before.values())
        assert offload.resident_bytes >= adapter
        weight_bytes()
        assert weight_bytes() + adapter <= budget
    assert all(it is before[name] and it.grad.is_cpu for name, it in trained(model).items())
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_every_use_is_copied_ahead(cuda, monkeypatch, reentrant):
    from tensorlift._offload.schedule import Arena

    model, late, advance = adapt(recompute(llama(), reentrant)), [], Arena.advance

    def watched(arena, needed):
        late.extend(it for it in needed if it not in arena.offsets)
        return advance(arena, needed)

    monkeypatch.setattr(Arena, "advance", watched)
    with tensorlift.offload(model, cuda, gpu_bytes=400_000):
        for number in range(3):
            assert bool(late) == (number > 0)
            late.clear()
            step(model, optimizer_of(model))
        assert not late


class Matrices(TorchDispatchMode):
    """Notes each result that is as large as a decoded weight."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_new = type(result) is torch.Tensor and not (func.is_view or func._schema.is_mutable)
        if is_new and result.numel() >= 128 * 128:
            self.made.append(StorageWeakRef(result.untyped_storage()))
        return result

    def held(self):
        gc.collect(0)
        storages = (torch.UntypedStorage._new_with_weak_ptr(it.cdata) for it in self.made)
        return sum(it.nbytes() for it in storages if it is not None)


@pytest.mark.usefixtures("fp8_kernel")
@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("kind", ["nested fp4", "int8", "torchao int8", "fp8"])
def test_quantised_base(cuda, tmp_path, weight_bytes, kind, reentrant):
    pytest.importorskip("bitsandbytes"), pytest.importorskip("torchao")
    model, expected = (adapt(recompute(MAKERS[kind](tmp_path / it), reentrant)) for it in "ab")
    ours, theirs = optimizer_of(model), optimizer_of(on_gpu(expected))
    with tensorlift.offload(model, cuda, gpu_bytes=(budget := least(model))):
        for _ in range(2):
            assert_same(step(model, ours), step(expected, theirs))
        # The step that starts a recomputation has its own weights meanwhile.
        assert weight_bytes() <= budget + (reentrant is not None) * (40 << 10)
        with Matrices() as matrices:
            output = run(model)
        assert output.requires_grad
        assert matrices.held() <= 40 << 10


def test_autograd_holds_no_copy_that_autocast_made(cuda):
    model, expected = adapt(llama().float()), adapt(llama().float()).to(INPUTS)
    ours, theirs = optimizer_of(model), optimizer_of(expected)
    with tensorlift.offload(model, cuda, gpu_bytes=900_000):
        for _ in range(2):
            outputs = []
            for it, optimizer in ((expected, theirs), (model, ours)):
                with torch.autocast(INPUTS, torch.bfloat16), Matrices() as matrices:
                    outputs.append(run(it))
                held = matrices.held()
                outputs[-1].float().square().mean().backward()
                optimizer.step()
        assert held <= 128 << 10
    assert_same(trained(model), trained(expected))


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("tokens", [3, 50])
def test_base_with_experts(cuda, reentrant, tokens):
    model, expected = (adapt(recompute(qwen(), reentrant), ["q_proj"]) for _ in range(2))
    prompt = torch.arange(tokens, device=INPUTS)[None]
    with tensorlift.offload(model, cuda, gpu_bytes=budget_for(model, 20)):
        for it in (model, expected.to(INPUTS)):
            it(prompt, use_cache=False).logits.float().square().mean().backward()
    assert_same(*({n: it.grad for n, it in trained(m).items()} for m in (model, expected)))


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("names", [["down_proj"], ["gate_up_proj", "down_proj"]], ids=len)
def test_adapter_on_fused_experts(cuda, reentrant, names):
    def adapted():
        targets = [f"experts.{it}" for it in names]
        options = {"target_modules": [], "target_parameters": targets, "init_lora_weights": False}
        return peft.get_peft_model(recompute(qwen(), reentrant), peft.LoraConfig(r=1, **options))

    model, expected = adapted().train(), adapted().train().to(INPUTS)
    with tensorlift.offload(model, cuda, gpu_bytes=budget_for(model, 20)) as offload:
        assert offload.streamed_bytes
        for tokens in (3, 50):
            prompt = torch.arange(tokens, device=INPUTS)[None]
            for it in (model, expected):
                it(prompt, use_cache=False).logits.float().square().mean().backward()
    assert_same(*({n: it.grad for n, it in trained(m).items()} for m in (model, expected)))


def test_autocast_that_begins_between_a_forward_and_its_backward_pass(cuda, monkeypatch):
    from tensorlift._offload.manager import Manager

    model, x, resizes = extended(Own).requires_grad_(False), inputs().requires_grad_(), []
    expected, resize = resident(model), Manager.resize
    with tensorlift.offload(model, cuda, gpu_bytes=2 * LAYER_BYTES):
        monkeypatch.setattr(Manager, "resize", lambda *it: resizes.append(resize(*it)))
        for step in range(3):
            found = []
            for it in (expected, model):
                first = it(x)
                with torch.autocast(INPUTS, torch.bfloat16):
                    second = it(x)
                found += torch.autograd.grad((first + second).sum(), x)
            same_bits(*found)
            assert len(resizes) == (step > 0)


def test_compiled_blocks(cuda):
    model, x = extended(Block).requires_grad_(False), inputs().requires_grad_()
    expected = torch.autograd.grad(resident(model)(x).sum(), x)[0]
    by_method(model, backend="aot_eager", fullgraph=True)
    with tensorlift.offload(model, cuda, gpu_bytes=5 * LAYER_BYTES):
        same_bits(torch.autograd.grad(model(x).sum(), x)[0], expected)
    torch.compiler.reset()


class Own(torch.nn.Linear):
    def __init__(self):
        super().__init__(256, 256, bias=False)

    def forward(self, x):
        return x @ self.weight


def into_its_input(module, x):
    return x.mul_(module.weight[0])


def into_a_view(module, x):
    x = x.sin()
    x[:, :9] *= module.weight[0, :9]
    return x


def into_a_list(module, x):
    module.losses = [x @ module.weight]
    return x + 1


def into_an_object(module, x):
    return SimpleNamespace(value=x @ module.weight)


@pytest.mark.parametrize("use", [into_its_input, into_a_view, into_a_list, into_an_object])
def test_backward_pass_finds_its_weight_wherever_the_result_went(cuda, use):
    model = extended(type("Using", (Own,), {"forward": use})).requires_grad_(False)
    expected, x, found = resident(model), inputs().requires_grad_(), []
    with tensorlift.offload(model, cuda, gpu_bytes=2 * LAYER_BYTES):
        for it in (model, expected):
            y = x.clone()
            for layer in it.layers:
                y = getattr(result := layer(y), "value", result)
            loss = y + sum(sum(getattr(layer, "losses", ())) for layer in it.layers)
            found += torch.autograd.grad(loss.sum(), x)
    same_bits(*found)


def test_recomputation_that_uses_a_weight_outside_its_layer(cuda):
    def block(layers, x):
        return layers[2](layers[1](layers[0](x @ layers[2].weight)))

    model, x, found = extended(Own).requires_grad_(False), inputs().requires_grad_(), []
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=2 * LAYER_BYTES):
        for it in (model, expected):
            output = checkpoint(block, it.layers, x, use_reentrant=False)
            found += torch.autograd.grad(output.sum(), x)
    same_bits(*found)


def test_view_that_a_layer_keeps_from_a_training_pass(cuda):
    class Keeping(Own):
        def forward(self, x):
            self.transposed = self.weight.t()
            return x @ self.transposed

    model = extended(Keeping).requires_grad_(False)
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=2 * LAYER_BYTES):
        model(inputs().requires_grad_())
        same_bits(model.layers[1].transposed, expected.layers[1].weight.t())


def test_gradient_of_a_gradient(cuda, weight_bytes):
    model, x, found = extended(Own).requires_grad_(False), inputs().requires_grad_(), []
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=2 * LAYER_BYTES):
        for it in (model, expected):
            [slope] = torch.autograd.grad(it(x).sum(), x, create_graph=True)
            found += torch.autograd.grad(slope.square().sum(), x)
        model(x), weight_bytes(), model(x)
        assert weight_bytes() == 2 * LAYER_BYTES
    same_bits(*found)


def test_layer_that_takes_a_gradient_through_earlier_ones(cuda):
    x, threads = inputs().requires_grad_(), []

    class Force(Own):
        def forward(self, hidden):
            threads.append(torch.autograd.is_multithreading_enabled())
            return torch.autograd.grad((hidden @ self.weight).sum(), x)[0]

    model = torch.nn.Sequential(Stack(3), Force()).requires_grad_(False)
    expected = resident(model)(x)
    with tensorlift.offload(model, cuda, gpu_bytes=2 * LAYER_BYTES):
        same_bits(model(x), expected)
    assert threads == [True, False]  # Only a real GPU has the thread that would hang.


def test_error_in_a_backward_pass_or_a_resize_before_it(cuda):
    model, x = extended(Own).requires_grad_(False), inputs().requires_grad_()
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=2 * LAYER_BYTES) as offload:
        output = model.layers[3](x)
        output.grad_fn.register_prehook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            output.sum().backward()
        with torch.no_grad():
            for it in (model, expected):
                it.layers[3].weight.mul_(2)
        same_bits(*(torch.autograd.grad(it(x).sum(), x)[0] for it in (model, expected)))
        output = model(x)
        offload.resize(3 * LAYER_BYTES)
        with pytest.raises(RuntimeError, match="resized or removed between"):
            output.sum().backward()


def test_model_that_nobody_froze_has_no_adapter(cuda, tmp_path):
    for model in (Stack(), MAKERS["nf4"](tmp_path)):
        before = trained(model)
        with tensorlift.offload(model, cuda, gpu_bytes=least(model)):
            assert not any(it is before[name] for name, it in trained(model).items())


@pytest.mark.parametrize("kind", ["plain", "nested fp4", "torchao int8"])
def test_history_resumes(cuda, tmp_path, kind):
    make = MAKERS.get(kind, lambda _: llama())
    history, results = tensorlift.History(tmp_path / "run"), []
    for _ in range(2):
        model = adapt(make(tmp_path / "base"))
        state = {"model": model, "optimizer": (optimizer := optimizer_of(model))}
        with tensorlift.offload(model, cuda, gpu_bytes=2 * least(model)):
            if history.latest is None:
                step(model, optimizer)
                history.save(state, 1, wait=False).result()
            else:
                history.load(into=state)
            step(model, optimizer)
        results.append(trained(model))
    assert_same(*results)


@pytest.mark.parametrize("kind", ["plain", "nf4"])
def test_trainer(cuda, tmp_path, kind):
    make, results = MAKERS.get(kind, lambda _: llama()), []
    rows = [{"input_ids": [it, 5, 7], "labels": [it, 5, 7]} for it in range(8)]
    for offloaded in (False, True):
        model = adapt(make(tmp_path / "base"))
        if offloaded:
            offload = tensorlift.offload(model, cuda, gpu_bytes=2 * least(model))
        arguments = transformers.TrainingArguments(
            tmp_path / str(offloaded),
            max_steps=3,
            save_steps=2,
            per_device_train_batch_size=2,
            gradient_checkpointing=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model.to(INPUTS), arguments, train_dataset=rows)
        trainer.train()
        trainer.train(resume_from_checkpoint=str(tmp_path / str(offloaded) / "checkpoint-2"))
        results.append(trained(model))
    assert offload.streamed_bytes
    assert_same(*results)
    offload.remove()
