"""Which tensor of the checkpoint is meant for which name of the target.

`rename` comes first. Only where something is then left over do two kinds of rule get their turn:
the prefixes of wrappers, and what transformers says of its models. Load hooks come last. The file
of a peft adapter has rules of its own instead, which are in `adapters.py`.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorlift._frameworks import UnsupportedError
from tensorlift._load.into.adapters import AdapterLoad, adapter_load
from tensorlift._load.into.origins import Origin
from tensorlift._load.into.stored import StoredTensors
from tensorlift._load.into.target import Target
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import MismatchError

if TYPE_CHECKING:
    from tensorlift._load.into.hooked import Hooks

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None] | None


class NameMapping:
    def __init__(
        self, target: Target, stored: StoredTensors, rename: Rename, hooks: "Hooks | None"
    ) -> None:
        self._target, self._stored, self._rename = target, stored, _as_function(rename)
        self._hooks = hooks if hooks and hooks.run_early else None
        self.problems: list[str] = []
        self.failed: set[str] = set()  # Names that a problem already speaks of.
        self.loaded: set[str] = set()  # Names that their modules have filled.
        self.unexpected: list[str] = []
        self._placeless: set[str] = set()
        self._offered: set[str] = set()  # Recorded ties, of which the hooks have had their pick.
        selected = stored.request.indices
        given = dict(zip(selected, selected, strict=True)) if rename is None else self._renamed()
        self.sources: dict[str, Origin] = dict(given)  # By the target's names.
        # Where all names are there, only transformers has a rule that a shape could call for.
        is_plain = given.keys() == target.state.keys() and not target.pretrained
        fits = not self._hooks and (is_plain or self._fits(given, target.state))
        self.adapter: AdapterLoad | None = None
        if not (fits or is_plain) and (adapter := adapter_load(target, stored, given)):
            self.adapter, self.sources = adapter, adapter.sources
            self.unexpected = adapter.unexpected
            self.problems += adapter.problems
        elif not fits:
            self._apply_rules(given)

    def recorded_ties(self) -> dict[str, str]:
        """From a name in the target that has no tensor in the file, to the one that stands in."""
        ties = {}
        for dropped, kept in self._stored.recorded_ties():
            try:
                name, names = self._rename(dropped) or "", self._target.names
            except LookupError:  # A function need only know the stored names.
                continue
            ties[names.real.get(names.strip(name), name)] = kept
        return {name: kept for name, kept in ties.items() if name not in self._offered}

    def ignored(self, missing: Collection[str]) -> list[str]:
        """The missing names that the model expects a checkpoint to lack."""
        if not (missing and self._target.pretrained):
            return []
        bare = self._target.names.bare
        ignored = self._target.pretrained.ignored(missing=[bare[name] for name in missing])
        return [name for name in missing if bare[name] in ignored]

    def strays(self, unexpected: list[str]) -> list[str]:
        """These names, less those of heads that a transformers model does without."""
        if not (unexpected and self._target.pretrained):
            return unexpected
        bare = {name: self._target.names.strip(name) for name in unexpected}
        heads = self._target.pretrained.of_other_heads(self._placeless & set(bare.values()))
        return [name for name in unexpected if bare[name] not in heads]

    def _renamed(self) -> dict[str, str]:
        sources: dict[str, str] = {}
        for stored in self._stored.request.indices:
            name = self._rename(stored)
            if name is not None and not isinstance(name, str):
                raise TypeError(f"rename= must give a str or None, not {type(name).__name__}")
            if name is not None and (first := sources.setdefault(name, stored)) != stored:
                both = f"{quoted(first)} and {quoted(stored)}"
                self.problems.append(f"{quoted(name)}: both {both} are renamed to it.")
        return sources

    def _apply_rules(self, given: Mapping[str, str]) -> None:
        """The rules see bare names, which are those without any wrapper's prefix."""
        target = self._target
        bare = {name: target.names.strip(name) for name in given}
        claims = Counter(bare.values())
        self.unexpected = [it for it in given if claims[bare[it]] > 1 and it not in target.state]
        as_given = {bare[it]: it for it in given if claims[bare[it]] == 1 or it in target.state}
        stored = {it: given[name] for it, name in as_given.items()}
        sources = self._as_transformers(stored) if target.pretrained else dict[str, Origin](stored)
        if self._hooks:
            sources = self._through_hooks(self._hooks, sources)
        real = target.names.real
        self.sources = {real[name]: source for name, source in sources.items() if name in real}
        self._placeless = {name for name in sources if name not in real}
        self.unexpected += [as_given.get(name, name) for name in sources if name not in real]
        if self._hooks:
            reported = (as_given.get(name, name) for name in self._hooks.unexpected)
            self.unexpected = list(dict.fromkeys([*self.unexpected, *reported]))
            self._leave_loaded({real[name] for name in self._hooks.loaded if name in real})

    def _as_transformers(self, stored: Mapping[str, str]) -> dict[str, Origin]:
        pretrained, state = self._target.pretrained, self._bare_state()
        assert pretrained
        if not (left_over := self._left_over(stored, state)):
            return dict(stored)
        routes = pretrained.routes(stored, state)
        # In a file of the older layout, a name that the model has too may mean another tensor.
        is_older = any(routes[name].name in state for name in left_over)
        sources: dict[str, Origin] = {
            name: stored[name]
            for name, route in routes.items()
            if name not in left_over and not (is_older and (route.name != name or route.converter))
        }
        conversions: dict[str, dict[str, Any]] = {}
        for name, route in [it for it in routes.items() if it[0] not in sources]:
            if route.name in sources and route.name in state:
                self.unexpected.append(name)
            elif route.converter and route.name in state:
                conversions.setdefault(route.name, {})[stored[name]] = route
            else:
                sources[name if route.converter else route.name] = stored[name]
        for name, inputs in conversions.items():
            try:
                sources = pretrained.convert(inputs, state[name].dtype, self._stored) | sources
            except UnsupportedError as error:
                cause = f"it cannot be made of {listed(inputs)}: {printable(str(error))}"
                self.problems.append(f"{quoted(name)}: {cause.removesuffix('.')}.")
                self.failed.add(self._target.names.real[name])
        ignored = pretrained.ignored(unexpected=[name for name in sources if name not in state])
        return {name: source for name, source in sources.items() if name not in ignored}

    def _through_hooks(self, hooks: "Hooks", sources: dict[str, Origin]) -> dict[str, Origin]:
        """Runs the pre hooks on the saved state, including the ties that the save left out."""
        state, bare = self._bare_state(), self._target.names.bare
        for name, kept in self.recorded_ties().items():
            if name in bare and self._has_shape(kept, state[bare[name]]):
                sources.setdefault(bare[name], kept)
                self._offered.add(name)
        if hooks.by_root:  # It would call a tied weight missing.
            twins = {id(state[name]): source for name, source in sources.items() if name in state}
            sources = {n: twins[id(it)] for n, it in state.items() if id(it) in twins} | sources
        return hooks.before_the_load(sources, self._fits(sources, state))

    def _leave_loaded(self, loaded: set[str]) -> None:
        """Drops the sources that come before a tied name which its module has loaded."""
        state = self._target.state
        tensors, seen = {id(state[name]) for name in loaded}, set()
        for name in reversed(state) if loaded else ():
            if name in loaded:
                seen.add(id(state[name]))
            if id(state[name]) in (seen if name in self.sources else tensors):
                self.sources.pop(name, None)
                self.loaded.add(name)

    def _fits(self, sources: Mapping[str, Origin], state: Mapping[str, Any]) -> bool:
        return not (self._left_over(sources, state) or self._lacking(sources, state))

    def _bare_state(self) -> dict[str, Any]:
        return {bare: self._target.state[name] for bare, name in self._target.names.real.items()}

    def _left_over(self, sources: Mapping[str, Origin], state: Mapping[str, Any]) -> set[str]:
        """The names that the target does not have, or has in another shape."""
        if self._target.module is None:
            return sources.keys() - state.keys()
        return {
            name
            for name, source in sources.items()
            if name not in state or not self._has_shape(source, state[name])
        }

    def _lacking(self, sources: Mapping[str, Origin], state: Mapping[str, Any]) -> list[str]:
        """The names that get nothing, not even through a tie."""
        if not (unnamed := [name for name in state if name not in sources]):
            return []
        filled = {id(state[name]) for name in sources if name in state}
        optional = {name.rpartition(".")[2] for name in self._target.optional}
        absent = (name for name in unnamed if id(state[name]) not in filled)
        return [name for name in absent if name.rpartition(".")[2] not in optional]

    def _has_shape(self, source: Origin, tensor: Any) -> bool:
        request = self._stored.request
        if not isinstance(source, str):
            return True
        try:
            if request.indices[source] is ...:
                return bool(
                    request.shards.holding[source].header.entries[source].shape == tensor.shape
                )
            return bool(self._stored.region(source).shape == tensor.shape)
        except (AttributeError, RuntimeError, MismatchError):
            return True  # Pairing reports it, together with all else that is wrong.


def _as_function(rename: Rename) -> Callable[[str], str | None]:
    if rename is None or isinstance(rename, Mapping):
        table = rename or {}
        return lambda name: table.get(name, name)
    if not callable(rename):
        raise TypeError(f"rename= takes a mapping or a function, not {type(rename).__name__}")
    return rename
