"""Which of an optimizer's parameters each saved state belongs to.

An optimizer only numbers its parameters. So a save records each one's places in the tree, such as
its name in a module, and a load looks up what `into` has in those places.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from tensorlift._frameworks import Tensor, UnsupportedError
from tensorlift._state.format import KeyPath, Node, dotted
from tensorlift._state.resumed import remembered_places
from tensorlift._state.tensors import dtype_name, identity_of
from tensorlift._text import quoted

if TYPE_CHECKING:
    from tensorlift._state.modules import ModuleLoad


def record_parameters(
    optimizers: Sequence[tuple[Any, Node]], places: Sequence[tuple[str, Tensor]]
) -> None:
    """Adds to each optimizer's node, for each of its parameters, the dtype and then the places."""
    by_identity: dict[Hashable, list[str]] = {}
    for name, tensor in places:
        by_identity.setdefault(identity_of(tensor), []).append(name)
    for optimizer, node in optimizers:
        own = (it for group in getattr(optimizer, "param_groups", ()) for it in group["params"])
        node["parameters"] = [[dtype_name(it), *by_identity.get(identity_of(it), ())] for it in own]


class Parameters:
    """The tensors of `into` that an optimizer may hold."""

    def __init__(
        self, modules: Sequence["ModuleLoad"], tensors: Sequence[tuple[KeyPath, Any]]
    ) -> None:
        self._modules, self._tensors = modules, tensors

    def real(self, parameter: Tensor) -> Tensor:
        """For one on the meta device, the tensor that will take its place."""
        for module in self._modules if parameter.is_meta else ():
            parameter = module.real(parameter)
        return parameter

    def successor(self, parameter: Tensor) -> Tensor:
        """What its module holds in its place, now that it is loaded."""
        for module in self._modules:
            parameter = module.replaced.get(id(parameter), parameter)
        return parameter

    def stored_dtype(self, parameter: Tensor) -> str | None:
        """The parameter's dtype in the files, for a checkpoint that has no record of it."""
        return self._stored_dtypes.get(id(parameter))

    def order(
        self, groups: Sequence[Sequence[Tensor]], record: Sequence[Sequence[str]]
    ) -> list[list[int]]:
        """For each saved parameter of each group, its position in that group now.

        Raises UnsupportedError where that cannot be known.
        """
        positions: dict[Hashable, tuple[int, int]] = {
            id(it): (number, at)
            for number, group in enumerate(groups)
            for at, it in enumerate(group)
        }
        by_place = self._by_place
        if any(len(row) > 1 and by_place.keys().isdisjoint(row[1:]) for row in record):
            by_place = remembered_places(it for group in groups for it in group) | by_place
        rows, orders, unnamed = iter(record), [], []
        for number, group in enumerate(groups):
            named: dict[int, int] = {}  # From the position now to the saved one.
            for at in range(len(group)):
                places = [it for it in next(rows, ())[1:] if it in by_place]
                if not places:
                    continue
                # What was the same tensor at the save may now be a copy, such as the best weights.
                each = (self._position(by_place[it], groups, positions) for it in places)
                found = next(filter(None, each), None)
                if not found or found[0] != number or named.setdefault(found[1], at) != at:
                    raise UnsupportedError(
                        f"the checkpoint has {quoted(places[0])} in group {number}, and the "
                        "optimizer does not"
                    )
            rest = [at for at in range(len(group)) if at not in named]
            unnamed += [group[at] for at in rest]
            now, others = {old: new for new, old in named.items()}, iter(rest)
            orders.append([now[at] if at in now else next(others) for at in range(len(group))])
        self.check_positions_hold(unnamed)
        return orders

    def _position(
        self, tensor: Tensor, groups: Sequence[Sequence[Tensor]], positions: dict[Hashable, Any]
    ) -> tuple[int, int] | None:
        if id(tensor) not in positions and identity_of(tensor) not in positions:
            # It may be a detached one, as from a `state_dict()`.
            for parameter in (it for group in groups for it in group):
                positions[identity_of(parameter)] = positions[id(parameter)]
        return positions.get(id(tensor)) or positions.get(identity_of(tensor))

    def check_positions_hold(self, unnamed: Iterable[Any]) -> None:
        """Raises where states that go by position alone may be mixed up by a new order."""
        if not (moved := self._moved):
            return
        shapes = Counter(it.shape for it in unnamed)
        if sum(shapes[shape] for shape in {it.shape for _, it in moved}) > 1:
            raise UnsupportedError(
                f"the model now has {quoted(moved[0][0])} in another position, and the checkpoint "
                "does not say which state is whose. Define the layers in the old order. If this "
                "object's own order is unchanged, load it in a call of its own"
            )

    @cached_property
    def _by_place(self) -> dict[str, Tensor]:
        found = {dotted(path): it for path, it in self._tensors if torch.is_tensor(it)}
        for module in self._modules:
            found |= module.by_place()
        return found

    @cached_property
    def _moved(self) -> list[tuple[str, Tensor]]:
        return [it for module in self._modules for it in module.moved()]

    @cached_property
    def _stored_dtypes(self) -> dict[int, str]:
        return {key: it for module in self._modules for key, it in module.stored_dtypes.items()}
