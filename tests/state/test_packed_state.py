"""Training state that is saved packed."""

import pytest
import torch
from support.files import assert_same
from support.packed import PACKED_NAMES, packable_model, weights
from support.states import assert_same_tree

import tensorlift


def packed_names(location):
    with tensorlift.open(location) as checkpoint:
        return {name for name, it in checkpoint.items() if it.stored_nbytes < it.nbytes}


def trained_run(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(700, 400), torch.nn.Linear(400, 700))
    model[1].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(700)).square().mean().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("wait", [True, False])
def test_a_history_resumes_a_run(tmp_path, wait):
    history = tensorlift.History(tmp_path, keep=1, pack=True, checksums=True)
    for step in (1, 2):
        history.save(saved := trained_run(step), step, wait=wait)
    history.load(into=(resumed := trained_run(3)))
    assert history.steps == [2]
    assert len(packed_names(tmp_path / "step-00000002")) == 3  # The weight and its two moments.
    assert_same(resumed["model"].state_dict(), saved["model"].state_dict())
    assert_same_tree(resumed["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_a_background_save_keeps_the_values_of_its_call(tmp_path, place):
    model = packable_model()
    for path in (tmp_path / "first", tmp_path / "second"):  # The second reuses the snapshot.
        changing = {"changing": weights(600, 500)}
        saving = tensorlift.save_state(place(model) | changing, path, pack=True, wait=False)
        changing["changing"].zero_()
        saving.result()
        expected = model | {"changing": weights(600, 500)}
        assert packed_names(path) == {*PACKED_NAMES, "changing"}
        assert_same(tensorlift.load_state(path, device="cpu", select=list(expected)), expected)
        into = place({name: torch.zeros_like(it) for name, it in expected.items()})
        tensorlift.load_state(path, into=into)
        assert_same(into, expected)
