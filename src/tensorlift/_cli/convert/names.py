"""Where a conversion takes each name of the source: of a stored tensor, a tie, or a layer."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from tensorlift._cli.convert.edits import Renaming


class Names:
    def __init__(
        self, location: str, stored: Collection[str], ties: Mapping[str, str], renaming: Renaming
    ) -> None:
        self.old_ties = ties
        self.old = [*stored, *ties]
        self.new = renaming.apply(location, self.old)  # By the old name, for those that stay.
        self.changed = any(self.new.get(name) != name for name in self.old)
        self.ties: dict[str, str] = {}
        # From each name that the result stores to the one that the source stores.
        self.origins = self._share_out(stored) if self.changed or ties else self.new

    def _share_out(self, stored: Collection[str]) -> dict[str, str]:
        """Where a stored name is left out and one tied to it stays, that one takes the data."""
        holders = {name: self.new[name] for name in stored if name in self.new}
        for name, origin in self.old_ties.items():
            if (new := self.new.get(name)) is not None and holders.setdefault(origin, new) != new:
                self.ties[new] = holders[origin]
        return {holders[name]: name for name in stored if name in holders}

    def untie(self) -> None:
        """Each tied name gets a copy of the data."""
        self.origins = self.origins | {name: self.origins[it] for name, it in self.ties.items()}
        self.changed |= bool(self.ties)
        self.ties = {}

    def layer_now(self, layer: str) -> str | None:
        """The name under which a layer's tensors now stand, or None where they have no one."""
        found = self._layers[layer]
        return next(iter(found)) if len(found) == 1 else None

    def is_layer(self, name: str) -> bool:
        return name in self._layers

    def is_left_out(self, layer: str) -> bool:
        return not self._layers[layer]

    def gone_from(self, document: object) -> list[str]:
        """The strings of a JSON document that name a tensor or layer which no longer exists."""
        return list(dict.fromkeys(it for it in _strings_in(document) if it in self._gone))

    @cached_property
    def _gone(self) -> set[str]:
        """The names that no longer exist, except single words, which may mean anything."""
        now = {*self.new.values(), *(it for new in self.new.values() for it in _layers_of(new))}
        return {it for it in (*self.old, *self._layers) if it not in now and not it.isalpha()}

    @cached_property
    def _layers(self) -> dict[str, set[str | None]]:
        """For each old layer, the layers that its tensors are in now. None is for a new ending."""
        layers: dict[str, set[str | None]] = {}
        for old in self.old:
            new = self.new.get(old)
            for layer in _layers_of(old):
                found, ending = layers.setdefault(layer, set()), old.removeprefix(layer)
                if new is not None:
                    found.add(new.removesuffix(ending) if new.endswith(ending) else None)
        return layers


def _layers_of(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _strings_in(document: object) -> Iterator[str]:
    pending = [document]
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case dict(items):
                pending += reversed([*items, *items.values()])
            case list(items):
                pending += reversed(items)
