"""Which tensor of the checkpoint is meant for which name of the target.

`rename` comes first. Only where something is then left over do three kinds of rule get their turn:
the prefixes of wrappers, what transformers says of its models, and the modules' load hooks.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from tensorlift._frameworks import UnsupportedError
from tensorlift._frameworks.sources import Source
from tensorlift._load.into.stored import StoredTensors
from tensorlift._load.into.target import Target
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import MismatchError

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None] | None


class Naming:
    def __init__(self, target: Target, stored: StoredTensors, rename: Rename) -> None:
        self._target, self._stored, self._rename = target, stored, _as_function(rename)
        self.problems: list[str] = []
        self.doubts: list[str] = []  # Problems only for a strict load.
        self.failed: set[str] = set()  # Names that a problem already speaks of.
        self.unexpected: list[str] = []
        given = self._renamed()
        self.sources: Mapping[str, Source] = given  # By the target's names.
        if self._left_over(given, target.state) or self._lacking(given, target.state):
            self._apply_rules(given)

    def in_target(self, stored: str) -> str:
        """For a name that has no tensor in the file."""
        name, names = self._rename(stored) or "", self._target.names
        return names.real.get(names.strip(name), name)

    def ignored(self, missing: Collection[str]) -> list[str]:
        """Those that the model expects a checkpoint to lack."""
        if not (missing and self._target.pretrained):
            return []
        bare = self._target.names.bare
        ignored = self._target.pretrained.ignored(missing=[bare[name] for name in missing])
        return [name for name in missing if bare[name] in ignored]

    def strays(self) -> list[str]:
        """The unexpected names, less those of heads that a transformers model does without."""
        if not (self.unexpected and self._target.pretrained):
            return self.unexpected
        names = self._target.names
        bare = {name: names.strip(name) for name in self.unexpected}
        heads = self._target.pretrained.of_other_heads(self._placeless & set(bare.values()))
        return [name for name in self.unexpected if bare[name] not in heads]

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
        sources = self._as_transformers(stored) if target.pretrained else dict[str, Source](stored)
        if target.module is not None:
            self._run_hooks(sources)
        real = target.names.real
        self.sources = {real[name]: source for name, source in sources.items() if name in real}
        self._placeless = {name for name in sources if name not in real}
        self.unexpected += [as_given.get(name, name) for name in sources if name not in real]

    def _as_transformers(self, stored: Mapping[str, str]) -> dict[str, Source]:
        pretrained, state = self._target.pretrained, self._bare_state()
        assert pretrained
        if not (left_over := self._left_over(stored, state)):
            return dict(stored)
        routes = pretrained.routes(stored, state)
        # In a file of the older layout, a name that the model has too may mean another tensor.
        is_older = any(routes[name].name in state for name in left_over)
        sources: dict[str, Source] = {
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

    def _run_hooks(self, sources: dict[str, Source]) -> None:
        """Of those modules that have something left over, or something lacking."""
        from tensorlift._frameworks.torch.hooks import hooked_modules, run_hooks

        target, state = self._target, self._bare_state()
        open_names = {*self._left_over(sources, state), *self._lacking(sources, state)}
        has_run = False
        for path, module in hooked_modules(target.module) if open_names else ():
            prefix = target.names.strip(f"{path}.") if path else ""
            if not any(name.startswith(prefix) for name in open_names):
                continue
            before = {name: source for name, source in sources.items() if name.startswith(prefix)}
            has_run = True
            try:
                results = run_hooks(module, prefix, before, self._stored)
            except UnsupportedError as error:
                cause = printable(str(error)).removesuffix(".")
                self.doubts.append(
                    f"The load hook of {quoted(path or 'the target')} failed: {cause}."
                )
                continue
            after = {target.names.strip(name): source for name, source in results.items()}
            lost, new = before.keys() - after.keys(), after.keys() - before.keys()
            if not lost.isdisjoint(state) and new and new.isdisjoint(state):
                continue  # It only undoes what a hook of `state_dict` does to the names.
            for name in lost:
                del sources[name]
            sources |= after
            open_names |= self._left_over(after, state)
        if has_run:
            target.look_again()

    def _bare_state(self) -> dict[str, Any]:
        return {bare: self._target.state[name] for bare, name in self._target.names.real.items()}

    def _left_over(self, sources: Mapping[str, Source], state: Mapping[str, Any]) -> set[str]:
        """The names that the target does not have, or has in another shape."""
        return {
            name
            for name, source in sources.items()
            if name not in state or not self._has_shape(source, state[name])
        }

    def _lacking(self, sources: Mapping[str, Source], state: Mapping[str, Any]) -> list[str]:
        """The names that get nothing, not even through a tie."""
        filled = {id(state[name]) for name in sources if name in state}
        optional = {name.rpartition(".")[2] for name in self._target.optional}
        absent = (name for name, tensor in state.items() if id(tensor) not in filled)
        return [name for name in absent if name.rpartition(".")[2] not in optional]

    def _has_shape(self, source: Source, tensor: Any) -> bool:
        request = self._stored.request
        if not isinstance(source, str) or self._target.module is None:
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
