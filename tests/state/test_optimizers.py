"""Each parameter resumes with its own state, in the dtype and with the bits that were saved."""

import collections
import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from support.states import assert_same_tree, state_dicts
from support.versions import needs_torch

from tensorlift import MismatchError, load_state, save_state


def new_run(names="ab", optimizer=torch.optim.AdamW, dtype=torch.float32, given=None, size=4):
    model = torch.nn.ModuleDict({it: torch.nn.Linear(size, size, dtype=dtype) for it in names})
    return {"model": model, "optimizer": optimizer(given(model) if given else model.parameters())}


def train(run):
    for number, (_, parameter) in enumerate(sorted(run["model"].named_parameters())):
        values = torch.arange(parameter.numel()).add(number).sin().view(parameter.shape)
        parameter.grad = values.to(parameter.dtype)
    run["optimizer"].step()
    return run


def by_name(run):
    named = sorted(run["model"].named_parameters())
    return {name: [it.detach(), run["optimizer"].state.get(it)] for name, it in named}


class WithMaster(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for it in self.param_groups[0]["params"]:
            state = self.state[it]
            state.setdefault("master", it.detach().float()).sub_(it.grad.float() / 999)
            it.data.copy_(state["master"])


class WithAnything(WithMaster):
    def step(self):
        super().step()
        for state in self.state.values():
            past = collections.defaultdict(list, last=[state["master"].double()])
            state.update(past=past, mode="warm", window=range(3), counts=np.arange(3))


class Casting(WithMaster):
    def load_state_dict(self, state):
        for key, it in enumerate(self.param_groups[0]["params"]):
            self.state[it] = {name: one.to(it.dtype) for name, one in state["state"][key].items()}


class Trainer:
    def __init__(self, optimizer):
        self.optimizers = [optimizer]

    def state_dict(self):
        return {"first": self.optimizers[0].state_dict()}

    def load_state_dict(self, state):
        self.optimizers[0].load_state_dict(state["first"])


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("optimizer", [torch.optim.NAdam, torch.optim.ASGD, WithAnything, Casting])
def test_state_beside_bfloat16_keeps_its_bits(optimizer, wrapped, tmp_path):
    def state(run):
        hidden = wrapped and optimizer is not Casting
        return run | {"optimizer": Trainer(run["optimizer"])} if hidden else run

    first, second = (new_run("ab", optimizer, torch.bfloat16) for _ in range(2))
    save_state(state(train(first)), tmp_path)
    for _ in range(2):  # Into a fresh one, and into one that has state.
        load_state(tmp_path, into=state(second))
        assert_same_tree(by_name(second), by_name(first))
        train(second)
    assert_same_tree(by_name(second), by_name(train(first)))


def test_adafactor_of_transformers_keeps_float32(tmp_path):
    from transformers.optimization import Adafactor

    first, second = (new_run("ab", Adafactor, torch.bfloat16) for _ in range(2))
    save_state(state_dicts(train(first)), tmp_path)
    load_state(tmp_path, into=second)
    assert_same_tree(by_name(train(second)), by_name(train(first)))


@pytest.mark.parametrize("saved_as", [dict, state_dicts])
def test_state_follows_a_model_that_now_has_another_dtype(saved_as, tmp_path):
    save_state(saved_as(first := train(new_run("a", torch.optim.NAdam))), tmp_path)
    load_state(tmp_path, into=(second := new_run("a", torch.optim.NAdam, torch.bfloat16)))
    then, now = (by_name(it)["a.weight"][1] for it in (first, second))
    assert_same_tree(now["exp_avg"], then["exp_avg"].bfloat16())
    assert_same_tree([now["step"], now["mu_product"]], [then["step"], then["mu_product"]])
    train(second)


def test_optimizers_own_hooks_run_and_see_the_state(tmp_path):
    def negate(_, saved):
        saved["state"][0]["master"].neg_()

    save_state(first := train(new_run("a", WithMaster, torch.bfloat16)), tmp_path)
    second, seen = new_run("a", WithMaster, torch.bfloat16), []
    optimizer = second["optimizer"]
    optimizer.register_load_state_dict_pre_hook(negate)
    optimizer.register_load_state_dict_post_hook(lambda it: seen.append(len(it.state)))
    load_state(tmp_path, into=second)
    assert_same_tree(
        by_name(second)["a.weight"][1], {"master": -by_name(first)["a.weight"][1]["master"]}
    )
    assert seen == [2]


def by_decay(model):
    return [{"params": [it for it in model.parameters() if it.dim() == n]} for n in (2, 1)]


@pytest.mark.parametrize(
    "given",
    [None, by_decay, pytest.param(torch.nn.Module.named_parameters, marks=needs_torch("2.6"))],
)
@pytest.mark.parametrize("model_as", [lambda it: it, torch.nn.Module.state_dict])
def test_state_follows_its_parameters_name(given, model_as, tmp_path):
    def state(run):
        return {"optimizer": run["optimizer"], "model": model_as(run["model"])}

    first, second = train(new_run("abc", given=given)), new_run("bca", given=given)
    names = second["optimizer"].param_groups[0].get("param_names")
    save_state(state(first), tmp_path)
    load_state(tmp_path, into=state(second))
    assert_same_tree(by_name(train(second)), by_name(train(first)))
    assert second["optimizer"].param_groups[0].get("param_names") == names


@pytest.mark.parametrize("names", ["abc", "bca"])
def test_state_follows_its_name_where_the_model_was_loaded_in_an_earlier_call(names, tmp_path):
    save_state(first := train(new_run("abc")), tmp_path)
    model, other = new_run(names)["model"], new_run("cab")["model"]
    for it in (model, other):
        load_state(tmp_path, select=["model"], into={"model": it})
    second = {"model": model, "optimizer": torch.optim.AdamW([*model.parameters()][::-1])}
    load_state(tmp_path, select=["optimizer"], into=second)
    assert_same_tree(by_name(train(second)), by_name(train(first)))
    gone = weakref.ref(other)
    del it, other
    gc.collect()
    assert gone() is None


def test_parameter_outside_of_the_model_goes_by_position(tmp_path):
    scales = [torch.nn.Parameter(torch.ones(4)) for _ in range(2)]
    first = new_run("ab", given=lambda model: [scales[0], *model.parameters()])
    second = new_run("ba", given=lambda model: [scales[1], *model.parameters()])
    scales[0].grad = torch.full((4,), 7.0)
    save_state(train(first), tmp_path)
    load_state(tmp_path, into=second)
    assert_same_tree(by_name(second), by_name(first))
    assert_same_tree(second["optimizer"].state[scales[1]], first["optimizer"].state[scales[0]])


@pytest.mark.parametrize(
    ("options", "saved_as", "message"),
    [
        ({}, state_dicts, "does not say which state is whose"),
        ({"given": lambda it: [p.detach().clone() for p in it.parameters()]}, dict, "is whose"),
        ({"given": lambda it: next(it.children()).parameters()}, dict, "'model.a.weight' in group"),
        (
            {"given": lambda it: [{"params": part.parameters()} for part in it.children()]},
            dict,
            "'model.a.weight' in group 0",
        ),
        ({"optimizer": torch.optim.LBFGS}, dict, "not filed by parameter"),
    ],
)
def test_another_order_that_cannot_be_followed_is_refused(options, saved_as, message, tmp_path):
    save_state(saved_as(new_run("ab", **options)), tmp_path)
    before = copy.deepcopy(state_dicts(second := new_run("ba", **options)))
    with pytest.raises(MismatchError, match=f"(?s)unchanged.*{message}"):
        load_state(tmp_path, into=second)
    assert_same_tree(state_dicts(second), before)


def test_object_that_numbers_its_state_is_refused_in_another_order(tmp_path):
    first, second = train(new_run("ab")), new_run("ba")
    save_state(first | {"optimizer": Trainer(first["optimizer"])}, tmp_path)
    with pytest.raises(MismatchError, match="which state is whose"):
        load_state(tmp_path, into=second | {"optimizer": Trainer(second["optimizer"])})


def test_parameter_that_was_also_saved_elsewhere_is_found(tmp_path):
    first, second = train(new_run("ab")), new_run("ba")
    save_state({"best": first["model"].state_dict(), **first}, tmp_path)
    load_state(tmp_path, into={"best": copy.deepcopy(second["model"].state_dict()), **second})
    assert_same_tree(by_name(second), by_name(first))


def test_sparse_momentum(tmp_path):
    def new():
        model = torch.nn.Embedding(9, 2, sparse=True)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, 0.9)}

    def step(run):
        run["optimizer"].zero_grad()
        run["model"](torch.tensor([1, 4, 1])).square().sum().backward()
        run["optimizer"].step()
        return run

    save_state(first := step(step(new())), tmp_path)
    second = new()
    for _ in range(2):
        load_state(tmp_path, into=second)
        assert_same_tree(state_dicts(second), state_dicts(first))
        step(second)
    assert_same_tree(state_dicts(second), state_dicts(step(first)))


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchao(name, tmp_path):
    optim = pytest.importorskip("torchao.optim")

    def new(**options):
        return new_run("a", lambda it: getattr(optim, name)(it, **options), torch.bfloat16, size=64)

    first, second = new(), new()
    with torch.compiler.set_stance("force_eager"):
        save_state(train(first), tmp_path)
        for _ in range(2):
            load_state(tmp_path, into=second)
            assert_same_tree(by_name(second), by_name(first))
            train(second)
        assert_same_tree(by_name(second), by_name(train(first)))
    assert type(by_name(second)["a.weight"][1]["exp_avg"]) is not torch.Tensor
    with pytest.raises(MismatchError, match=r"(?s)unchanged.*\['scale'\]: .*another shape"):
        load_state(tmp_path, into=new(block_size=64))
