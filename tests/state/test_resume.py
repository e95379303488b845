"""`load_state(into=)` fills a run's own objects, or finds the mismatch first."""

import copy

import numpy as np
import pytest
import torch
from support.states import assert_same_tree, new_run, state_dicts, train
from support.versions import needs_torch

from tensorlift import ChecksumError, MismatchError, load_state, save_state

OPTIMIZERS = [
    (torch.optim.AdamW, {}),
    (torch.optim.AdamW, {"fused": True}),
    (torch.optim.SGD, {"momentum": 0.9}),
    (torch.optim.Adagrad, {}),
    (torch.optim.LBFGS, {"max_iter": 2}),
]
if hasattr(torch.optim, "Adafactor"):
    OPTIMIZERS.append((torch.optim.Adafactor, {}))


@pytest.mark.parametrize(("optimizer", "options"), OPTIMIZERS)
def test_resumed_run_goes_on_as_the_first_does(optimizer, options, place, tmp_path):
    first = train(new_run(0, place, optimizer, **options))
    save_state({**first, "step": 2}, tmp_path)
    second = new_run(1, place, optimizer, **options)
    addresses = [it.data_ptr() for it in second["model"].parameters()]
    assert load_state(tmp_path, into={**second, "step": 0}) == {**second, "step": 2}
    assert [it.data_ptr() for it in second["model"].parameters()] == addresses
    assert_same_tree(state_dicts(second), state_dicts(first))
    assert_same_tree(state_dicts(train(second)), state_dicts(train(first)))


def test_gpu_never_holds_a_second_copy(cuda, tmp_path, request):
    fake = None if torch.cuda.is_available() else request.getfixturevalue("fake_gpu")
    put = fake.put if fake else lambda it: it.to(cuda)

    def new(value):
        model = torch.nn.ParameterList([put(torch.full((1 << 20,), value))])
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def extra_bytes(into):
        if fake:
            sizes = []
            fake.on_allocate = lambda address, size: sizes.append(size)
            load_state(tmp_path, into=into)
            return sum(sizes)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        load_state(tmp_path, into=into)
        return torch.cuda.max_memory_allocated() - before

    first, second = new(1.0), new(2.0)
    moments = {key: put(torch.rand(1 << 20)) for key in ("exp_avg", "exp_avg_sq")}
    first["optimizer"].state[first["model"][0]] = {"step": torch.tensor(3.0), **moments}
    save_state(first, tmp_path)
    assert 8 << 20 <= extra_bytes(second) <= 10 << 20  # The allocator may round up.
    second["optimizer"].state[second["model"][0]]["exp_avg"].zero_()
    assert extra_bytes(second) == 0  # As when a run is set back.
    assert_same_tree(state_dicts(second), state_dicts(first))


def test_state_has_the_strides_of_its_parameter(tmp_path):
    def new():
        model = torch.nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}

    first, second = new(), new()
    first["model"](torch.rand(1, 4, 5, 5)).sum().backward()
    first["optimizer"].step()
    save_state(first, tmp_path)
    load_state(tmp_path, into=second)
    weight = second["model"].weight
    assert second["optimizer"].state[weight]["exp_avg"].stride() == weight.stride()
    assert_same_tree(state_dicts(second), state_dicts(first))


def fewer_parameters(run):
    return run | {"optimizer": torch.optim.AdamW(run["model"][0].parameters())}


def other_order(run):
    return {"optimizer": torch.optim.AdamW(list(run["model"].parameters())[::-1])}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: {"model": new_run(1, width=9)["model"]}, r"'model\.0\.weight'.*\[9, 8\]"),
        (lambda run: run | {"model": run["model"][:2]}, r"state\['model'\]: .* no '2\.weight'"),
        (lambda run: run | {"model": run["model"].append(torch.nn.PReLU())}, "lacks '3.weight'"),
        (fewer_parameters, r"state\['optimizer'\]: .* \[6\] parameters.* \[2\]"),
        (other_order, r"state\['optimizer'\]\['state'\]\[0\]\['exp_avg'\]: .*\[8, 8\].*\[8\]"),
        (lambda run: new_run(1, optimizer=torch.optim.SGD), "another kind of optimizer"),
        (lambda run: run | {"ema": torch.ones(1)}, r"state\['ema'\]: .* does not have it"),
        (lambda run: run | {"step": torch.ones(1)}, "int cannot fill a Tensor"),
        (lambda run: run | {"step": run["optimizer"]}, "int cannot fill a AdamW"),
        (lambda run: run | {"step": [torch.ones(1)]}, "int cannot fill a list"),
    ],
)
def test_mismatch_changes_nothing(change, message, tmp_path):
    save_state({**train(new_run(0)), "step": 2}, tmp_path)
    into = change(new_run(1))
    objects = {name: it for name, it in into.items() if hasattr(it, "state_dict")}
    before = copy.deepcopy(state_dicts(objects))
    with pytest.raises(MismatchError, match=f"(?s)unchanged.*{message}"):
        load_state(tmp_path, into=into)
    assert_same_tree(state_dicts(objects), before)


def test_what_cannot_be_filled_is_refused(tmp_path):
    save_state({"model": torch.nn.Linear(2, 2), "random": torch.get_rng_state()}, tmp_path)
    with pytest.raises(TypeError, match=r"state\['random'\]: a set has no load_state_dict"):
        load_state(tmp_path, into={"random": set()})
    with pytest.raises(MismatchError, match="tensor cannot fill a Generator"):
        load_state(tmp_path, into={"random": torch.Generator()})


def test_progress_covers_new_and_existing_tensors(tmp_path):
    save_state({"old": torch.ones(100), "new": torch.ones(50)}, tmp_path)
    for dtype in (torch.float32, torch.float16):
        seen = []
        into = {"old": torch.zeros(100, dtype=dtype)}
        load_state(tmp_path, into=into, progress=lambda *it, seen=seen: seen.append(it))
        assert (seen[0], seen[-1], sorted(set(seen))) == ((0, 600), (600, 600), seen)


def test_damage_to_a_new_tensor_shows_before_anything_is_overwritten(tmp_path):
    state, file = {"a": torch.full((4,), 3.0), "b": torch.ones(4)}, tmp_path / "s.safetensors"
    save_state(state, file)
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(ChecksumError, match="'b'"):
        load_state(file, into=(into := {"a": torch.zeros(4)}))
    assert not into["a"].any()
    with pytest.raises(ChecksumError, match="partly loaded") as raised:
        load_state(file, into={"b": torch.zeros(4)})
    assert raised.value.unreliable == ["b"]


def test_tie_that_the_checkpoint_does_not_have_is_refused(tmp_path):
    save_state([torch.ones(2), torch.full((2,), 2.0)], tmp_path)
    with pytest.raises(MismatchError, match="tied in the target, but differ"):
        load_state(tmp_path, into=[shared := torch.zeros(2), shared])
    assert not shared.any()


def test_autograd_notices_a_load(tmp_path):
    save_state(weight := torch.ones(2, requires_grad=True), tmp_path)
    loss = weight.square().sum()
    load_state(tmp_path, into=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_into_may_be_a_part_and_select_leaves_the_rest(tmp_path):
    save_state({"a": (torch.ones(2), np.ones(2), 3), "b": torch.ones(2)}, tmp_path)
    into = {"a": [None, np.zeros(2, "f4")], "b": torch.zeros(2)}
    found = load_state(tmp_path, into=into, select=["a"])
    assert_same_tree(found, {"a": (torch.ones(2), np.ones(2, "f4"), 3)})
    assert found["a"][1] is into["a"][1]
    assert not into["b"].any()


@pytest.mark.parametrize("tied", [True, False])
def test_saved_tie_fills_every_place(tied, tmp_path):
    def new(tied):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
        model[1].weight = model[0 if tied else 1].weight
        return model

    first, second = new(True), new(tied)
    save_state({"best": first[0].weight, "model": first}, tmp_path)  # It is stored as "best".
    load_state(tmp_path, into={"model": second}, select=["model"])
    assert_same_tree(second.state_dict(), first.state_dict())
    assert (second[0].weight is second[1].weight) == tied


@pytest.mark.slow
def test_compiled_model_resumes_in_a_plain_one_and_back(tmp_path):
    first, second, third = (new_run(seed)["model"] for seed in range(3))
    save_state(torch.compile(first, backend="eager"), tmp_path)
    load_state(tmp_path, into=second)
    save_state(second, tmp_path)
    load_state(tmp_path, into=torch.compile(third, backend="eager"))
    assert_same_tree(third.state_dict(), first.state_dict())


def test_extra_state_of_a_module(tmp_path):
    class Counting(torch.nn.Linear):
        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, seen):
            self.seen = seen

    first, second = Counting(2, 2), Counting(2, 2)
    first.seen, second.seen = {"tokens": 7, "scale": torch.ones(3)}, None
    save_state(first, tmp_path)
    assert load_state(tmp_path, into=second) is second
    assert_same_tree(second.state_dict(), first.state_dict())


@pytest.mark.parametrize("way", ["post_hook", "method"])
def test_part_of_a_module_learns_that_it_was_loaded(way, tmp_path):
    class Caching(torch.nn.Linear):
        def refresh(self, *_):
            self.doubled = 2 * self.weight.detach()

    class Overriding(Caching):
        def _load_from_state_dict(self, *arguments):
            super()._load_from_state_dict(*arguments)
            self.refresh()

    first, part = torch.nn.Linear(2, 2), (Overriding if way == "method" else Caching)(2, 2)
    part.refresh()
    if way != "method":
        part.register_load_state_dict_post_hook(Caching.refresh)
    address = part.weight.data_ptr()
    save_state(torch.nn.Sequential(first), tmp_path)
    load_state(tmp_path, into=torch.nn.Sequential(part))
    assert torch.equal(part.doubled, 2 * first.weight)
    assert part.weight.data_ptr() == address


def test_wrapped_module_is_not_taken_for_an_old_version(tmp_path):
    first, second = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    versions = []
    second._register_load_state_dict_pre_hook(lambda *it: versions.append(it[2].get("version")))
    save_state(first, tmp_path)
    load_state(tmp_path, into=torch.nn.ModuleDict({"module": second}))
    assert versions == [second._version]


@needs_torch("2.6")
def test_named_parameters_in_another_order_are_refused(tmp_path):
    named = [(name, torch.nn.Parameter(torch.ones(2))) for name in "ab"]
    save_state(torch.optim.AdamW(named), tmp_path)
    with pytest.raises(
        MismatchError, match="another order: it has 'b' where the checkpoint has 'a'"
    ):
        load_state(tmp_path, into=torch.optim.AdamW(named[::-1]))
    wrapped = torch.optim.AdamW([(f"module.{name}", it) for name, it in named])
    assert load_state(tmp_path, into=wrapped) is wrapped


def test_object_that_refuses_its_state_is_named(tmp_path):
    class Loader:
        def load_state_dict(self, state):
            state["position"]

    save_state({"loader": {}}, tmp_path)
    with pytest.raises(KeyError, match=r"It was loading state\['loader'\]"):
        load_state(tmp_path, into={"loader": Loader()})
