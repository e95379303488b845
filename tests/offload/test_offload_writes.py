"""Every write into an offloaded model is kept or raises, whichever tensor it goes through."""

import ctypes
import operator

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.files import assert_same
from support.offloading import (
    EVERYTHING,
    LAYER_BYTES,
    REAL,
    WIDTH,
    Shifted,
    Stack,
    inputs,
    resident,
    same_bits,
)
from support.versions import needs_torch
from torch import nn

import tensorlift
from tensorlift._frameworks import torch as adapter

BUDGETS = [0, 3 * LAYER_BYTES, 5 * LAYER_BYTES, EVERYTHING]


def member(model, name):
    return operator.attrgetter(name)(model)


def over_storage(tensor):
    made = tensor.new_empty(0)
    return made.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape)


def as_data(tensor):
    made = torch.empty(0, device=tensor.device)
    made.data = tensor
    return made


def shared(tensor):
    """torch leaves a tensor of a GPU alone, but does not know the fake one."""
    return tensor.share_memory_() if adapter.device_of(tensor).kind == "host" else tensor


def through_pointer(tensor):
    """As an extension's kernel would."""
    if tensor.is_cuda:
        over_storage(tensor)[0].zero_()
    else:
        ctypes.memset(tensor.data_ptr(), 0, WIDTH * tensor.itemsize)


TAKE = {
    "member": member,
    "state": lambda model, name: model.state_dict()[name],
}
DERIVE = {
    "itself": lambda it: it,
    "data": lambda it: it.data,
    "detach": lambda it: it.detach(),
    "view": lambda it: it[1:],
    "data of a view": lambda it: it[2:].data,
    "function's view": lambda it: torch.narrow(it, 0, 0, 9).detach(),
    "numpy": lambda it: it.detach().numpy(),
    "array": lambda it: np.asarray(it.detach()[1:]),
    "dlpack": lambda it: torch.from_dlpack(it.detach() if it.requires_grad else it),
    "storage": over_storage,
    "another's data": as_data,
    "parameter": lambda it: nn.Parameter(it.data),
    "shared": shared,
}
EXPORTS = ("numpy", "array", "dlpack", "shared")  # torch cannot forbid writes through these.
WRITE = {
    "in place": lambda it: it.mul_(-0.5),
    "data": lambda it: it.data.add_(0.25),
    "items": lambda it: it.__setitem__([0, 3], 0.125),
    "swap rows": lambda it: it.data[:2].copy_(it[:2].flip(0)),
    "out": lambda it: torch.neg(it, out=it.data),
    "foreach": lambda it: torch._foreach_mul_([it], 0.5),
    "inference": torch.inference_mode()(lambda it: it[3].data.neg_()),
    "pointer": through_pointer,
}


def write(handle, how):
    if isinstance(handle, np.ndarray):
        handle[:3] *= -0.5
    else:
        WRITE[how](handle)


def is_refusal(error):
    """Ours, or torch's own for a GPU's tensor, for a subclass or for memory that takes no write."""
    reasons = ["parked", "removed", "no address", "offloaded weight", "subclass", "data pointer"]
    return any(it in str(error) for it in [*reasons, "to numpy"])


def names(choices):
    return st.sampled_from(list(choices))


class Writes(RuleBasedStateMachine):
    """Does the same to an offloaded model and to a plain one on the CPU."""

    offload, exported = None, False

    @initialize(budget=names(BUDGETS), host_bytes=names([None, 0]), pack=st.booleans())
    def start(self, budget, host_bytes, pack):
        self.model, self.plain, self.handles = Shifted(), Shifted(), []
        options = {"gpu_bytes": budget, "host_bytes": host_bytes, "pack": pack}
        self.offload = tensorlift.offload(self.model, "cuda", **options)

    @rule(
        name=names(["layers.0.weight", "layers.1.weight", "shift"]),
        take=names(TAKE),
        derive=names(DERIVE),
        how=names([None, *WRITE]),
        keep=st.booleans(),
    )
    def take(self, name, take, derive, how, keep):
        if derive == "shared" and self.exported:
            return  # In any model, that frees the memory under an array.
        try:
            handle = DERIVE[derive](TAKE[take](self.model, name))
        except (RuntimeError, TypeError, BufferError) as error:
            assert is_refusal(error), error  # noqa: PT017
            return
        twin = DERIVE[derive](TAKE[take](self.plain, name))
        if how:
            self.write_both(handle, twin, how)
        if keep:
            self.handles.append((handle, twin))
        self.exported |= derive in EXPORTS and (keep or name == "shift")

    @precondition(lambda self: self.handles)
    @rule(number=st.integers(0, 9), how=names(WRITE))
    def write_later(self, number, how):
        self.write_both(*self.handles[number % len(self.handles)], how)

    @precondition(lambda self: self.handles)
    @rule()
    def let_go(self):
        self.handles.pop(0)

    @rule(budget=names(BUDGETS))
    def resize(self, budget):
        try:
            self.offload.resize(budget)
        except RuntimeError as error:
            if not (self.exported and "'shift'" in str(error)):
                raise

    @precondition(lambda self: self.offload.resident_bytes)
    @rule(order=names([None, [0], [1, 0]]))
    def run(self, order):
        expected, x = resident(self.plain), inputs()
        for _ in range(2):  # The next pass's first layers are then in the arena.
            same_bits(self.model(x, order), expected(x, order))
        same_bits(self.model.layers[0](x), expected.layers[0](x))

    def write_both(self, handle, twin, how):
        try:
            write(handle, how)
        except RuntimeError as error:
            assert is_refusal(error), error  # noqa: PT017
        else:
            write(twin, how)

    def teardown(self):
        if self.offload:
            self.offload.remove()
            assert_same(self.model.state_dict(), self.plain.state_dict())
            for handle, twin in () if self.exported else self.handles:
                self.write_both(handle, twin, "data")
            assert_same(self.model.state_dict(), self.plain.state_dict())


def test_any_writes_give_the_plain_model(cuda):
    options = settings(max_examples=40, stateful_step_count=25, phases=["generate"])
    run_state_machine_as_test(Writes, settings=options)


@pytest.mark.parametrize("take", ["member", "state"])
@pytest.mark.parametrize("derive", DERIVE)
@pytest.mark.parametrize("budget", [0, 3 * LAYER_BYTES, EVERYTHING])
@pytest.mark.parametrize("name", ["layers.0.weight", "shift"])
def test_tensor_that_is_kept_through_every_budget(cuda, take, derive, budget, name):
    machine = Writes()
    machine.start(budget, None, pack=take == "state")
    machine.take(name, take, derive, "data", keep=True)
    for later in (3 * LAYER_BYTES, EVERYTHING, 0, 3 * LAYER_BYTES):
        machine.resize(later)
        for how in ("data", "pointer") if machine.handles else ():
            machine.write_later(0, how)
            if machine.offload.resident_bytes:
                machine.run(None)
    machine.teardown()


@pytest.mark.parametrize("pack", [False, True])
def test_state_dict_follows_its_weights_and_never_raises(gpu_bytes, cuda, pack):
    model, x = Shifted(), inputs()
    expected = resident(model)
    expected(x)
    before = gpu_bytes()
    with tensorlift.offload(model, cuda, gpu_bytes=5 * LAYER_BYTES, pack=pack) as offload:
        state = model.state_dict()
        for budget in (EVERYTHING, 0, 3 * LAYER_BYTES, EVERYTHING):
            offload.resize(budget)
            assert gpu_bytes() - before <= budget
            assert bool(offload.streamed_bytes) == (budget == 3 * LAYER_BYTES)
            for it in (*state.values(), *expected.state_dict().values()):
                it.data.mul_(-0.5)
            if budget:
                same_bits(model(x), expected(x))
    assert gpu_bytes() == before
    for it in (*state.values(), *expected.state_dict().values()):
        it.data.add_(1)
    assert_same(model.state_dict(), expected.state_dict())


def test_weight_leaves_the_gpu_with_its_last_view(gpu_bytes, cuda):
    model, expected, before = Stack(3), Stack(3), gpu_bytes()
    with tensorlift.offload(model, cuda, gpu_bytes=EVERYTHING) as offload:
        view = model.layers[1].weight[:5].data
        offload.resize(0)
        assert gpu_bytes() - before == LAYER_BYTES
        view.zero_(), expected.layers[1].weight[:5].zero_()
        del view
        assert gpu_bytes() == before
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("pack", [False, True])
def test_reading_the_state_costs_later_passes_nothing(fake_gpu, pack):
    model, x = Stack(), inputs()

    def copied():
        """With the copies that run ahead, which would otherwise count whenever they land."""
        streamer = offload._manager._streamer
        for slot in streamer._slots.values():
            slot.wait()
        streamer.link.stream.synchronize()
        return fake_gpu.count("copied_bytes")

    def copied_by_a_pass():
        model(x), model(x)
        before = copied()
        model(x)
        return copied() - before

    with tensorlift.offload(model, "cuda", gpu_bytes=7 * LAYER_BYTES, pack=pack) as offload:
        usual = copied_by_a_pass()
        state = model.state_dict()
        assert copied_by_a_pass() == offload.streamed_bytes
        del state
        assert copied_by_a_pass() == usual
        assert len(offload._manager._streamer._slots) > 1


def test_weights_that_were_not_written_stay_off_the_link(cuda, monkeypatch):
    model, written = Stack(), []
    monkeypatch.setattr(
        "tensorlift._offload.weights.Weight.write_back", lambda *it: written.append(it)
    )
    with tensorlift.offload(model, cuda, gpu_bytes=EVERYTHING) as offload:
        model(inputs())
        model.layers[4].weight[7, 7:8].data.neg_()
        offload.resize(0)
    assert [weight.unit for weight, _ in written] == [4]


@pytest.mark.parametrize("size", [1, 2, 3, 4 << 14, (4 << 22) + 4])
@pytest.mark.parametrize("at", [0, -1])
def test_one_bit_of_a_resident_weight_of_any_size(cuda, size, at):
    model = nn.ParameterList([nn.Parameter(torch.zeros(size, dtype=torch.uint8), False)])
    with tensorlift.offload(model, cuda, gpu_bytes=EVERYTHING):
        model[0][at].data.fill_(128)
    assert model[0][at] == 128


@pytest.mark.parametrize("change", [lambda it: it.set_(inputs(WIDTH, WIDTH)), torch.Tensor.t_])
def test_resident_weight_that_is_pointed_elsewhere(cuda, change):
    model, x = Stack(3), inputs()
    expected = resident(model)
    with tensorlift.offload(model, cuda, gpu_bytes=EVERYTHING) as offload:
        change(model.layers[1].weight), change(expected.layers[1].weight)
        for budget in (0, 2 * LAYER_BYTES):
            offload.resize(budget)
        same_bits(model(x), expected(x))
    assert all(type(it) is nn.Parameter and it.is_cpu for it in model.parameters())
    assert_same(model.state_dict(), expected.state_dict())


@needs_torch("2.6")
def test_writes_that_torch_does_not_declare_or_makes_lazily(cuda):
    def build():
        torch.manual_seed(0)
        values = {"mean": torch.zeros(WIDTH), "var": torch.ones(WIDTH)}
        values["wave"] = torch.randn(WIDTH, dtype=torch.complex64)
        return nn.ModuleList(nn.ParameterList([nn.Parameter(it, False)]) for it in values.values())

    model, expected = build(), resident(build())
    with tensorlift.offload(model, cuda, gpu_bytes=8 * WIDTH) as offload:
        assert not offload.resident_bytes
        for mean, var, wave in ([*it.parameters()] for it in (model, expected)):
            nn.functional.batch_norm(inputs(), mean, var, training=True)
            wave.conj().add_(1j)
            wave.conj().imag[:5].sub_(2)
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("through", ["model", "state dict", "training state"])
def test_loading_is_kept(cuda, tmp_path, budget, through):
    model, other, path = Shifted(), Shifted(seed=5), tmp_path / "other.safetensors"
    tensorlift.save(other, path)
    tensorlift.save_state({"model": other}, tmp_path / "state")
    with tensorlift.offload(model, cuda, gpu_bytes=budget) as offload:
        for _ in range(2 * bool(budget)):  # The next pass's first layers are then in the arena.
            model(inputs())
        if through == "training state":
            tensorlift.load_state(tmp_path / "state", into={"model": model})
        else:
            tensorlift.load_into(model if through == "model" else model.state_dict(), path)
        if not budget:
            offload.resize(3 * LAYER_BYTES)
        same_bits(model(inputs()), resident(other)(inputs()))
    assert_same(model.state_dict(), other.state_dict())


def test_write_after_a_pass_does_not_reach_its_queued_copies(cuda):
    model, x = Stack(), inputs()
    expected = resident(model)(x)
    with tensorlift.offload(model, cuda, gpu_bytes=4 * LAYER_BYTES):
        state = model.state_dict()
        if REAL:
            torch.cuda._sleep(200_000_000)
        found = model(x)
        for it in state.values():
            it.zero_()
        same_bits(found, expected)
