"""`load_into` of modules that run code of their own in a load, against `load_state_dict`."""

import pytest
import torch
from support.files import assert_same, write_file
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tensorlift
from tensorlift import ChecksumError, MismatchError, load_into

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tensorlift")


def halve(state, prefix, *_):
    state[f"{prefix}weight"] = state[f"{prefix}weight"] / 2


def halve_in_place(state, prefix, *_):
    state[f"{prefix}weight"].data.div_(2)


def halve_afterwards(module, _):
    module.weight.data.div_(2)


def swap_children(state, prefix, *_):
    one, other = f"{prefix}0.weight", f"{prefix}1.weight"
    state[one], state[other] = state[other], state[one]


def with_hooks(module, pre=None, post=None):
    if pre:
        module._register_load_state_dict_pre_hook(pre)
    if post:
        module.register_load_state_dict_post_hook(post)
    return module


def linear(pre=None, post=None):
    return with_hooks(nn.Linear(3, 3), pre, post)


class HalvesBefore(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        halve(*arguments)
        super()._load_from_state_dict(*arguments)


class HalvesAfter(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.weight.data.div_(2)


class CopiesForItself(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *_):
        self.weight.data.copy_(state[f"{prefix}weight"].T)
        self.bias = nn.Parameter(state[f"{prefix}bias"] + 1)


class Caching(nn.Linear):
    def __init__(self, by_hook):
        super().__init__(3, 3)
        self.register_buffer("squares", torch.zeros(3, 3), persistent=False)
        self.register_buffer("loads", torch.zeros(()))
        self.by_hook = by_hook
        if by_hook:
            self.register_load_state_dict_post_hook(lambda module, _: module.refresh())

    def refresh(self):
        self.squares.data.copy_(self.weight**2)
        self.loads += 1


class CachingOverride(Caching):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.refresh()


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return torch.rand(2, device="cpu")

    def set_extra_state(self, state):
        self.register_buffer("extra", state * 2, persistent=False)


def stored_in_another_form():
    def on_save(module, state, prefix, _):
        state[f"{prefix}kernel"] = state.pop(f"{prefix}weight") * 2

    def on_load(state, prefix, *_):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel") / 2

    module = linear(on_load)
    module._register_state_dict_hook(on_save)
    return module


def tied(first, second):
    second.weight = first.weight
    return nn.Sequential(first, second)


def sum_children(module, _):
    module[0].bias.data += module[1].bias


def looking_back():
    """Its second child's hook reads the first child, which torch has filled by then."""
    first = linear(halve)

    def add_first(state, prefix, *_):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] + first.weight.data + first.bias

    return nn.Sequential(first, linear(add_first))


MODULES = {
    "hook that looks back": looking_back,
    "pre hook": lambda: linear(halve),
    "pre hook in place": lambda: linear(halve_in_place),
    "post hook": lambda: linear(post=halve_afterwards),
    "override before": lambda: HalvesBefore(3, 3),
    "override after": lambda: HalvesAfter(3, 3),
    "override alone": lambda: CopiesForItself(3, 3),
    "all at once": lambda: with_hooks(HalvesAfter(3, 3), halve, halve_afterwards),
    "cache by hook": lambda: Caching(True),
    "cache by override": lambda: CachingOverride(False),
    "extra state": lambda: WithExtraState(3, 3),
    "another form": stored_in_another_form,
    "parent and children": lambda: with_hooks(
        nn.Sequential(linear(halve), HalvesAfter(3, 3)), swap_children, sum_children
    ),
    "tie, hook first": lambda: tied(linear(halve), linear()),
    "tie, hook last": lambda: tied(linear(), linear(halve)),
    "tie, override first": lambda: tied(HalvesAfter(3, 3), linear()),
    "tie, override last": lambda: tied(linear(), HalvesAfter(3, 3)),
    "twice in the model": lambda: nn.Sequential(*[linear(halve, halve_afterwards)] * 2),
    "spectral norm": lambda: nn.utils.spectral_norm(linear()),
}


def everything(model):
    return dict(model.named_buffers()) | dict(model.named_parameters(remove_duplicate=False))


def in_wrappers(model):
    return nn.DataParallel(nn.Sequential(model[0], checkpoint_wrapper(model[1]), model[2]))


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("kind", MODULES)
def test_result_is_that_of_load_state_dict(tmp_path, kind, where):
    def build():
        return nn.Sequential(linear(), MODULES[kind](), nn.BatchNorm1d(3))

    state, theirs = build().state_dict(), build()
    tensorlift.save(state, path := tmp_path / "w.safetensors", durable=False)
    theirs.load_state_dict({name: it.clone() for name, it in state.items()})
    for wrap in (lambda it: it, in_wrappers):
        with torch.device(where):
            ours = build()
        weight = ours[0].weight
        assert load_into(wrap(ours), path, device="cpu") == ([], [])
        assert_same(everything(ours), everything(theirs))
        assert len(list(ours.parameters())) == len(list(theirs.parameters()))
        assert ours[0].weight is weight


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_target_with_its_own_load_state_dict(tmp_path, where):
    class Upgrading(nn.Sequential):
        def load_state_dict(self, state, strict=True):
            halve(state, "0.")
            super().load_state_dict(state, strict)

    def build():
        return Upgrading(linear(post=halve_afterwards), tied(linear(), linear()))

    state, theirs = {name: it.clone() for name, it in build().state_dict().items()}, build()
    path = write_file(tmp_path / "w", {n: it for n, it in state.items() if n != "1.1.weight"})
    theirs.load_state_dict(dict(state))
    with torch.device(where):
        ours = build()
    with pytest.raises(MismatchError, match=r"Missing key.*0\.bias"):
        load_into(ours, path, device="cpu", rename={"0.bias": None})
    assert ours[0].weight.device.type == where
    assert load_into(ours, path, device="cpu") == ([], [])
    assert_same(everything(ours), everything(theirs))


def test_hooks_that_give_a_module_its_shapes(tmp_path):
    saved = nn.Sequential(nn.Linear(3, 4), PerChannelMinMaxObserver())
    saved(torch.rand(5, 3))
    model = nn.Sequential(nn.LazyLinear(4), PerChannelMinMaxObserver())
    assert load_into(model, write_file(tmp_path / "w", saved.state_dict())) == ([], [])
    assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_traced_module(tmp_path):
    saved, model = linear(), torch.jit.trace(linear(), torch.ones(3))
    assert load_into(model, write_file(tmp_path / "w", saved.state_dict())) == ([], [])
    assert_same(model.state_dict(), saved.state_dict())


def test_children_of_a_module_with_hooks_take_the_fast_way(tmp_path, fake_gpu):
    class Parent(nn.Sequential):
        def _load_from_state_dict(self, state, prefix, *others):
            halve(state, f"{prefix}0.")
            super()._load_from_state_dict(state, prefix, *others)

    state = nn.Sequential(linear(), nn.Linear(64, 64), nn.BatchNorm1d(3)).state_dict()
    model = Parent(linear(), nn.Linear(64, 64), nn.BatchNorm1d(3))._apply(fake_gpu.put)
    load_into(with_hooks(model, post=lambda *_: None), write_file(tmp_path / "w", state))
    untouched = sum(it.nbytes for name, it in state.items() if name != "0.weight")
    assert fake_gpu.count("copied_bytes") == untouched
    halve(state, "0.")
    assert_same(model.state_dict(), state)


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize(
    "kind", ["override after", "override alone", "cache by override", "hook that looks back"]
)
def test_mismatch_takes_back_what_modules_loaded_for_themselves(tmp_path, kind, where):
    state = nn.Sequential(MODULES[kind](), nn.Linear(3, 2)).state_dict()
    with torch.device(where):
        model = nn.Sequential(MODULES[kind](), linear())
    objects = everything(model)
    before = {name: it.clone() for name, it in objects.items()}
    with pytest.raises(MismatchError, match=r"'1\.bias': the checkpoint gives shape"):
        load_into(model, write_file(tmp_path / "w", state), device="cpu")
    assert all(it is objects[name] for name, it in everything(model).items())
    if where == "meta":
        assert all(it.is_meta for it in objects.values())
    else:
        assert_same(objects, before)


def test_what_an_override_does_not_write_stays_on_the_meta_device(tmp_path):
    class Lenient(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, strict, missing, *others):
            super()._load_from_state_dict(state, prefix, metadata, strict, [], *others)

    path = write_file(tmp_path / "w", {"weight": torch.ones(3, 3)})
    assert load_into(Lenient(3, 3), path) == ([], [])
    model = Lenient(3, 3, device="meta")
    assert load_into(model, path, device="cpu", strict=False) == (["bias"], [])
    assert (model.bias.is_meta, model.weight.tolist()) == (True, [[1] * 3] * 3)


def test_names_that_hooks_report_and_pardon(tmp_path):
    def pardon(module, keys):
        keys.missing_keys.remove("1.bias")
        keys.unexpected_keys.remove("1.old")

    def report(state, prefix, metadata, strict, missing, unexpected, errors):
        missing.append(f"{prefix}scale")

    state = {"0.weight": torch.ones(3, 3), "0.bias": torch.ones(3)}
    state |= {"1.weight": torch.ones(3, 3), "1.old": torch.ones(1)}
    path = write_file(tmp_path / "w", state)
    assert load_into(nn.Sequential(linear(), linear(post=pardon)), path) == ([], [])
    for model in (nn.Sequential(linear(report), it) for it in (linear(), HalvesAfter(3, 3))):
        ours, theirs = load_into(model, path, strict=False), model.load_state_dict(state, False)
        assert list(map(sorted, ours)) == list(map(sorted, theirs))
    with pytest.raises(MismatchError, match=r"(?s)loaded all the same.*'1\.bias'.*'1\.old'"):
        load_into(nn.Sequential(linear(), linear(post=halve_afterwards)), path)
    model = nn.Sequential(linear(post=halve_afterwards), linear())
    with pytest.raises(MismatchError, match="is unchanged"):
        load_into(model, path)
    assert model[0].bias.tolist() != [1] * 3


def test_recorded_tie_that_a_hook_drops_is_missing(tmp_path):
    tensorlift.save(tied(linear(), linear()), path := tmp_path / "w.safetensors")
    model = nn.Sequential(linear(), linear(lambda state, *_: state.pop("1.weight")))
    assert load_into(model, path, strict=False) == (["1.weight"], [])


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_damaged_tensor_that_a_hook_reads(tmp_path, where):
    state = {"weight": torch.ones(3, 3), "bias": torch.zeros(3)}
    tensorlift.save(state, path := tmp_path / "w.safetensors", checksums=True)
    content = path.read_bytes().replace(state["weight"].numpy().tobytes(), bytes(36))
    with pytest.raises(ChecksumError, match="'weight'") as caught:
        load_into(model := HalvesBefore(3, 3, device=where), content, device="cpu", strict=False)
    assert caught.value.unreliable == []
    assert model.weight.device.type == where
