"""Making what a model holds in place of its own tensors, with their classes and attributes."""

import functools
from typing import Any, NoReturn

import torch

from tensorlift._frameworks.torch.plain import PLAIN_TYPES
from tensorlift._offload.members import own_type
from tensorlift._offload.stand_in import Lender, Resident, StandIn, layout_like, resident_weights
from tensorlift._offload.weights import Weight


@functools.cache
def _stand_in_class(kind: type) -> Any:
    """Libraries know a subclass of `Parameter` by its type or its name, so this has both."""
    if kind in PLAIN_TYPES:
        return StandIn

    def refuse(self: Any, _: Any) -> NoReturn:
        raise TypeError(f"cannot copy or pickle an offloaded {kind.__name__}; call remove() first")

    moves = {name: getattr(torch.Tensor, name) for name in ("to", "cpu", "cuda", "xpu")}
    own = {
        "stands_for": kind,
        "__module__": kind.__module__,
        "__deepcopy__": refuse,
        "__reduce_ex__": refuse,
    }
    return type(kind.__name__, (StandIn, kind), moves | own)


def stand_in_for(
    original: torch.Tensor, weight: Weight, lender: Lender, device: torch.device
) -> torch.Tensor:
    """What a model holds in place of a tensor that has no memory on the GPU. It comes frozen."""
    layout = layout_like(weight.layout, 0, weight.nbytes)
    made = _stand_in_class(type(original))(weight, lender, layout, device)
    if type(original) is torch.nn.Parameter:
        made._is_param = True
    return _dressed(made, original)


def resident_for(original: torch.Tensor, weight: Weight) -> torch.Tensor:
    made = weight.home.follow(Resident(weight.lend(weight.layout), requires_grad=False))
    resident_weights[made] = weight
    return _dressed(made, original)


def real_tensor_for(stand_in: StandIn, plain: torch.Tensor) -> torch.Tensor:
    """A tensor of the kind that the model had, with the memory of `plain`."""
    if not isinstance(stand_in, torch.nn.Parameter):
        return plain
    return _dressed(torch.Tensor._make_subclass(stand_in.stands_for, plain), stand_in)


def _dressed(made: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if own_type(like) in PLAIN_TYPES:
        vars(made).update(vars(like))
    else:  # One dictionary, since the library changes what is attached.
        made.__dict__ = vars(like)
    if made.is_floating_point() or made.is_complex():
        made.requires_grad_(True).register_hook(_refuse_gradient)  # type: ignore[no-untyped-call]
    return made.requires_grad_(False)


def _refuse_gradient(_: torch.Tensor) -> None:
    raise RuntimeError(
        "an offloaded weight cannot be trained. Freeze it with requires_grad_(False). What is to "
        "be trained must be added after offload(), or be all that needs a gradient by then."
    )
