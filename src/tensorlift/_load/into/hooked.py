"""The part of a load that modules do with code of their own.

1. Before the check, pre hooks edit the entries under their module. What they leave is filled like
   any other tensor. A module that overrides `_load_from_state_dict` fills its own tensors now.
   If either uses a tensor that torch would have filled by then, that one is filled first.
2. The load fills the rest.
3. Post hooks run, and may pardon missing and unexpected names under their module.
"""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from tensorlift._frameworks import Tensor, UnsupportedError
from tensorlift._load.into.blanks import allocate_blanks
from tensorlift._load.into.damage import tell_of_damage
from tensorlift._load.into.origins import FromHook, Origin
from tensorlift._load.into.stored import StoredTensors
from tensorlift._load.into.target import Target
from tensorlift._load.into.torch import backup, hooks
from tensorlift._load.into.torch.hooks import HookResult, Unread
from tensorlift._load.into.unsaved import DeviceOf, unsaved
from tensorlift._load.into.wrappers import prefix_of
from tensorlift._text import printable, quoted
from tensorlift.errors import SafetensorError

_NamesOfTensor: TypeAlias = list[
    tuple[str, Any]
]  # Of one tensor, each with the module that holds it.


class Hooks:
    """Runs a target's load hooks. They see its own names, and the caller sees bare ones."""

    def __init__(
        self, target: Target, stored: StoredTensors, strict: bool, place: DeviceOf | None
    ) -> None:
        """`place` is None where tensors on the meta device have nowhere to go."""
        self._target, self._stored, self._strict, self._place = target, stored, strict, place
        self.by_root = hooks.loads_everything(target.module)
        # By prefix, in the order of `load_state_dict`.
        self._early: list[tuple[str, Any]] = [("", target.module)] if self.by_root else []
        self._late: list[tuple[str, Any]] = []
        if not self.by_root and any(map(hooks.has_hooks, target.torch.parts_of(target.module))):
            self._find(target.module, "")
        self._fits = False
        self.have_run = False
        self.problems: list[str] = []
        self.loaded: set[str] = set()  # The names that modules have filled themselves.
        self.missing: list[str] = []  # This and `unexpected` are what the hooks report.
        self.unexpected: list[str] = []

    @property
    def run_early(self) -> bool:
        return bool(self._early)

    @property
    def run_late(self) -> bool:
        return bool(self._late)

    def may_mend(self, name: str) -> bool:
        """Whether a post hook has a say about this name."""
        strip = self._target.names.strip
        return any(strip(name).startswith(strip(prefix)) for prefix, _ in self._late)

    def before_the_load(self, sources: Mapping[str, Origin], fits: bool) -> dict[str, Origin]:
        """Returns what is left to fill. `fits` says that no mismatch is to be expected."""
        target = self._target
        loading = dict(target.module.named_modules()) if self.by_root else {}
        loading |= {prefix: it for prefix, it in self._early if hooks.loads_itself(it)}
        own = {id(it) for part in loading.values() for it in target.torch.own_state(part).values()}
        on_meta = [name for name in target.on_meta() if id(target.held(name)) in own]
        self.have_run, self._fits = True, fits
        with self._lending(on_meta):
            if not fits:
                target.on_error(backup.Backup(loading.values(), map(target.held, on_meta)).restore)
            try:
                entries = self._visit_all({name: Unread(it) for name, it in sources.items()})
            except SafetensorError as error:
                tell_of_damage(error, [], in_place=fits and len(own) > len(on_meta))
                raise
        # A hook of `state_dict` may rename or convert what these hooks have just turned back.
        target.look_again(raw=tuple(prefix for prefix, _ in self._early))
        self.loaded -= {target.names.bare[name] for name in target.on_meta()}
        results = {name: _as_source(name, value) for name, value in entries.items()}
        return {name: source for name, source in results.items() if source is not None}

    def after_the_load(self, missing: list[str], unexpected: list[str]) -> None:
        """Edits the two lists as the hooks do."""
        strip = self._target.names.strip
        # torch runs a shared module's hooks once for each time that it fills it.
        prefixes: dict[Any, list[str]] = {}
        for prefix, module in self._late:
            prefixes.setdefault(module, []).append(prefix)
        with self._lending([]):
            for module, own in prefixes.items():
                start = tuple(map(strip, own))
                shown = [
                    [n for n in it if strip(n).startswith(start)] for it in (missing, unexpected)
                ]
                before = [set(it) for it in shown]
                with self._noting_objections(own[0]):
                    hooks.run_post_hooks(module, *shown)
                for names, old, new in zip((missing, unexpected), before, shown, strict=True):
                    pardoned = old.difference(new)
                    names[:] = dict.fromkeys(n for n in (*names, *new) if n not in pardoned)

    def _find(self, module: Any, prefix: str) -> None:
        if hooks.pre_hooks(module) or hooks.loads_itself(module):
            self._early.append((prefix, module))
        for name, child in module._modules.items():
            if child is not None:
                self._find(child, prefix + prefix_of(name))
        if hooks.post_hooks(module):
            self._late.append((prefix, module))

    def _visit_all(self, entries: dict[str, Any]) -> dict[str, Any]:
        """An entry waits at the outermost module above it whose hooks have yet to run."""
        starts = [self._target.names.strip(prefix) for prefix, _ in self._early]
        waiting: dict[str, dict[str, Any]] = {start: {} for start in starts}
        last = {start: number for number, start in enumerate(starts)}  # A wrapper shares one.
        done: dict[str, Any] = {}

        def hand_on(entries: Mapping[str, Any]) -> None:
            for name, value in entries.items():
                above = (waiting[it] for it in _prefixes(name) if it in waiting)
                next(above, done)[name] = value

        hand_on(entries)
        modules, passed = deque(_in_order(self._target.module, "")), dict[int, _NamesOfTensor]()
        watching = hooks.Watching(partial(self._catch_up, passed, done))
        for number, (start, (prefix, module)) in enumerate(zip(starts, self._early, strict=True)):
            own = waiting.pop(start)
            while modules[0] != (prefix, module):
                its_prefix, earlier = modules.popleft()
                for name, tensor in self._target.torch.own_state(earlier).items():
                    passed.setdefault(id(tensor), []).append((its_prefix + name, earlier))
            with self._noting_objections(prefix), watching:
                own = self._visit(module, prefix, start, own)
            if last[start] > number:
                waiting[start] = {}
            hand_on(own)
        return done

    def _catch_up(
        self, passed: dict[int, _NamesOfTensor], done: dict[str, Any], tensor: Tensor
    ) -> None:
        """Fills a tensor that a hook is about to use, if its turn has passed."""
        target = self._target
        for name, owner in passed.pop(id(tensor), ()):
            if (bare := target.names.strip(name)) not in done or name not in target.state:
                continue
            value = done[bare].read(self._stored) if isinstance(done[bare], Unread) else done[bare]
            if getattr(value, "shape", None) != tensor.shape:
                continue  # The check reports it.
            if tensor.is_meta and self._place:
                location = self._stored.request.shards.name
                target.install(allocate_blanks(target, [name], self._place, location))
            elif not self._fits:
                target.on_error(backup.Backup([owner]).restore)
            target.torch.write(target.torch.describe_target(target.held(name)), value)
            target.mark_changed([tensor])
            self.loaded.add(bare)
            del done[bare]

    def _visit(self, module: Any, prefix: str, start: str, bare: dict[str, Any]) -> dict[str, Any]:
        """`start` is the bare form of the prefix. Returns the entries that are left to fill."""
        names, stored = self._target.names, self._stored
        entries = {names.real.get(n) or prefix + n.removeprefix(start): v for n, v in bare.items()}
        copies = self.by_root or hooks.loads_itself(module)
        outcome: HookResult
        if self.by_root:
            outcome = hooks.let_load_everything(module, entries, stored, self._strict)
        elif copies:
            outcome = hooks.let_load_itself(module, prefix, entries, stored)
        else:
            outcome = hooks.run_pre_hooks(module, prefix, entries, stored)
        left = {names.strip(name): value for name, value in outcome.entries.items()}
        missing = [names.strip(name) for name in outcome.missing]
        unexpected = [names.strip(name) for name in outcome.unexpected]
        inside: tuple[str, ...] = (start,)
        if copies:
            children = (name for name, it in module._modules.items() if it is not None)
            inside = tuple(names.strip(prefix + prefix_of(name)) for name in children)
            torch = self._target.torch
            own = torch.raw_state(module) if self.by_root else torch.own_state(module)
            self.loaded |= {names.strip(prefix + name) for name in own}.difference(missing)
        left = {name: value for name, value in left.items() if name.startswith(inside)}
        self.missing += missing
        self.unexpected += [name for name in unexpected if not (copies and name in left)]
        return left

    @contextmanager
    def _lending(self, names: Collection[str]) -> Iterator[None]:
        """A write to the meta device is lost, so these and the unsaved buffers get memory.

        What the hooks do not write goes back there.
        """
        target, place = self._target, self._place
        if place is None:
            yield
            return
        blanks = allocate_blanks(target, names, place, self._stored.request.shards.name)
        buffers = set(map(id, target.module.buffers()))
        spare = [
            (it, place(name).empty_like(it))
            for name, it in unsaved(target, place).items()
            if id(it) in buffers
        ]
        for blank in (*blanks.values(), *(blank for _, blank in spare)):
            backup.mark_unwritten(blank)
        lent = target.install(blanks) if blanks else []
        lent += target.exchange((it, target.torch.in_place_of(it, blank)) for it, blank in spare)
        yield
        target.exchange(pair for pair in lent if backup.is_unwritten(pair[0]))

    @contextmanager
    def _noting_objections(self, prefix: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            owner = quoted(prefix[:-1]) if prefix else "the target"
            cause = printable(" ".join(str(error).split())).removesuffix(".")
            self.problems.append(f"The load hook of {owner} failed: {cause}.")


def _in_order(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _in_order(child, prefix + prefix_of(name))


def _prefixes(name: str) -> Iterator[str]:
    """The prefixes of the modules above a name, the outermost first."""
    yield ""
    end = 0
    while end := name.find(".", end) + 1:
        yield name[:end]


def _as_source(name: str, value: Tensor) -> Origin | None:
    """The origin of what a hook has left. None if it has no values, as on the meta device."""
    if isinstance(value, Unread):
        return value.source
    if not hasattr(value, "is_meta") or value.is_meta:
        return None
    return FromHook(tuple(value.shape), lambda: {name: value}, name)
