"""Writing one checkpoint anew, through the same atomic save as any other."""

import functools
import os
import posixpath
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tensorlift._cli.convert.casts import CastChoice, may_overflow
from tensorlift._cli.convert.destination import Output, as_folder
from tensorlift._cli.convert.edits import Renaming
from tensorlift._cli.convert.feed import InputTensors, check_packed
from tensorlift._cli.convert.find_pickles import TreeKey, find_pickles
from tensorlift._cli.convert.index_extras import extras_of, why_dropped
from tensorlift._cli.convert.inputs import Input, SafetensorsInput
from tensorlift._cli.convert.metadata import MetadataEdit
from tensorlift._cli.convert.names import Names
from tensorlift._cli.convert.pickle_input import PickleInput
from tensorlift._cli.convert.state import StateEdit, without_state
from tensorlift._cli.output import Flags
from tensorlift._cli.raw_checkpoint import CheckpointRef, RawCheckpoint
from tensorlift._format.header import Header, HeaderForRepair
from tensorlift._format.layout import Spec
from tensorlift._format.names import PICKLE_SUFFIXES
from tensorlift._format.state import STATE_KEY
from tensorlift._save.base import BaseAt
from tensorlift._save.plan import (
    DEFAULT_SHARD_BYTES,
    SavePlan,
    check_names,
    copy_metadata,
    plan_save,
)
from tensorlift._save.replacing import check_replaceable
from tensorlift._save.run import commit, encode, open_sink, write
from tensorlift._storage.local.sink import LocalDestination
from tensorlift._storage.repository import Member
from tensorlift._storage.resolve import locate
from tensorlift._text import listed, printable

InputRef: TypeAlias = CheckpointRef | TreeKey  # The second is a folder's pickle.

FLAGS = Flags(stem="--from-stem", base="--from-base")


@dataclass(frozen=True, kw_only=True)
class Conversion:
    variant: str | None = None
    from_stem: str | None = None
    from_base: str | None = None
    key: str | None = None
    repair: bool = False
    renaming: Renaming = field(default_factory=Renaming)
    dtype: str | None = None  # A header's code.
    allow_overflow: bool = False
    cast_all: bool = False
    metadata: Mapping[str, str | None] = field(default_factory=dict)  # None drops a glob's keys.
    checksums: bool | None = None  # None keeps a plain source's, and gives a packed result some.
    pack: bool | None = None  # None packs where the source is packed.
    base: str | None = None  # Makes the result a delta.
    max_shard_bytes: int = DEFAULT_SHARD_BYTES
    sharded: bool = True  # False where the folder's library reads only one file.
    stem: str | None = None
    keep_stem: bool = False  # Even one that no library looks for.
    new_variant: str | None = None
    force: bool = False
    progress: bool = False

    def without_edits(self) -> "Conversion":
        """For a source that is the result of this conversion already."""
        picked = replace(self, variant=None, from_stem=None, key=None)
        return replace(picked, renaming=Renaming(), dtype=None, metadata={})


@dataclass
class Converted:
    location: str
    files: int
    tensors: int
    bytes: int
    checksums: bool
    notes: list[str]
    packed: bool


def convert(sources: Sequence[str], location: str, how: Conversion) -> Converted:
    """One checkpoint, and nothing that is beside it."""
    with ExitStack() as held:
        return Rewrite(sources, location, how, held).run()


class Rewrite:
    """Making one opens the source, and raises each refusal that needs no data. `run` writes."""

    def __init__(self, source: InputRef, location: str, how: Conversion, held: ExitStack) -> None:
        self.source, self._how = _open_input(source, how, held), how
        self._notes = self.source.notes
        self._stored_sums = {} if how.checksums is False else self.source.checksums()
        self._edit = MetadataEdit(self.source, how.metadata)
        self.matched_globs = self._edit.matched
        ties = self.source.ties()
        self._ties_replaced = sorted(self._edit.replaced.intersection(ties))
        ties = {name: it for name, it in ties.items() if name not in self._ties_replaced}
        self.names = Names(self.source.name, self.source.specs, ties, how.renaming)
        if STATE_KEY in self._edit.replaced:
            self.names.untie()  # A state stores any one of them, and a library may seek another.
        check_names(self.names.new.values(), self.source.name)
        self.target = Output(location, self.source, how.stem, how.new_variant, how.keep_stem)
        self._check_target()
        self._cast = self._plan_cast(source)
        self.specs = self._new_specs()
        self.metadata = self._new_metadata()
        self._plan = self._plan_save(self.metadata)
        self.layouts = self._plan.layouts
        # Not even --force makes a training state take the place of weights, or the reverse.
        check_replaceable(self.target.destination, self.layouts)
        self.target.destination.force = how.force
        index = _index_of(source, self.source)
        self.files_read = [*self.source.files, *([index.tree.name(index.key)] if index else [])]
        self.index_extras = self._index_extras(index)
        if not how.sharded and sum(it.nbytes for it in self.specs.values()) > how.max_shard_bytes:
            self._note("it stays one file, since its library reads no shards")

    def check_data(self) -> None:
        """Raises now for what `run` would find while it reads: damage, or an overflow."""
        sums, specs = self._sums_of_plain_tensors(), {}
        for name, old in self.names.origins.items():
            spec, new = self.source.specs[old], self.specs[name]
            at_risk = may_overflow(spec.dtype, new.dtype) and not self._how.allow_overflow
            if at_risk or old in sums or self.source.bases:
                specs[name] = new if at_risk else spec
        with closing(self._tensors(specs, sums)) as tensors:
            for _ in tensors.read(list(specs)):
                pass

    def run(self, staged_in: str | None = None) -> Converted:
        """`staged_in` is a local folder to write to, which is later to become the target."""
        plan, target = self._plan, self.target.destination
        if staged_in:
            plan = plan._replace(destination=LocalDestination(staged_in, target.naming))
        with ExitStack() as held:
            sums, base = self._sums_of_plain_tensors(), self._how.base
            tensors = held.enter_context(closing(self._tensors(self.specs, sums)))
            supply = BaseAt(base).encode(tensors, target) if base else plan.encoded(tensors)
            sink = held.enter_context(closing(open_sink(plan, tensors.team)))
            plan = encode(plan, supply)
            write(plan, sink, supply, self._how.progress, "Converting")
            if sink.staged:  # Otherwise the check would find the new files.
                self._check_target()
                if self.target.replaces_source_file():  # Windows may not replace an open file.
                    self.source.close()
            commit(plan, sink, supply.team)
        self.target.remove_obsolete(len(self.layouts))
        if tensors.overflowed:
            cause = f"values of {listed(tensors.overflowed)} are too large for {self._how.dtype}"
            self._note(f"{cause}, and became infinite")
        name = as_folder(target.name) if target.naming else target.name
        files, packed = len(self.layouts), bool(plan.encoding) and plan.nbytes < self._plan.nbytes
        return Converted(
            name, files, len(self.specs), plan.nbytes, plan.checksums, self._notes, packed
        )

    def keeps(self, name: str) -> bool:
        """Whether a tensor of the checkpoint that it replaces keeps its name and its values."""
        is_same = (
            self.names.origins.get(name) == name and self.specs[name] == self.source.specs[name]
        )
        return is_same and self.target.replaces_source()

    def _tensors(self, specs: Mapping[str, Spec], sums: Mapping[str, int]) -> InputTensors:
        origins, location = self.names.origins, self.target.destination.name
        return InputTensors(self.source, specs, origins, sums, self._how.allow_overflow, location)

    def _sums_of_plain_tensors(self) -> dict[str, int]:
        return check_packed(self.source, list(self.names.origins.values()), self._stored_sums)

    def _check_target(self) -> None:
        self.target.check(self.names.origins, self._how.force)

    def _plan_cast(self, source: InputRef) -> list[str]:
        if not (dtype := self._how.dtype):
            return []
        cast = CastChoice(self.source.specs, self.names.origins.values(), dtype)
        if not self._how.cast_all:
            cast.spare_float32_of(_config_beside(source))
        self._note(*cast.notes)
        return cast.names

    def _new_specs(self) -> dict[str, Spec]:
        shared, cast, old_specs = functools.cache(Spec), set(self._cast), self.source.specs
        return {
            name: shared(self._how.dtype, old_specs[old].shape) if old in cast else old_specs[old]
            for name, old in self.names.origins.items()
        }

    def _new_metadata(self) -> dict[str, str] | None:
        metadata = self._edit.apply(self.names, self._how.dtype, self._keeps_the_data)
        self._note(*self._edit.notes)
        if metadata and STATE_KEY in self._edit.replaced:
            return without_state(metadata)
        if metadata and STATE_KEY in metadata:
            state = StateEdit(self.source.name, metadata[STATE_KEY])
            state.check_cast(() if self._how.cast_all else self._cast)
            metadata[STATE_KEY] = state.apply(self.names, self._ties_replaced)
            self._note(*state.notes)
        return metadata

    def _index_extras(self, index: TreeKey | None) -> dict[str, Any]:
        """What the result's index is to hold, beside what a save writes there."""
        extras = extras_of(index, self.names)
        if len(self.layouts) == 1:
            self._note(*why_dropped(extras, "one file has no index"))
            return {}
        if gone := self.names.gone_from(extras) if self.names.changed else ():
            self._note(f"its index is stale: it names {listed(gone)}, which the result lacks")
        return extras

    def _keeps_the_data(self) -> bool:
        """Whether one file becomes one with the same tensors, in the same order."""
        first, *others = self._plan_save(None).layouts
        same = (
            self.names.origins[name] == name == old and self.specs[name] == spec
            for name, (old, spec) in zip(first.entries, self.source.specs.items(), strict=True)
        )
        one_to_one = not others and len(self.source.files) == 1
        return one_to_one and len(self.specs) == len(self.source.specs) and all(same)

    def _plan_save(self, metadata: Mapping[str, str] | None) -> SavePlan:
        how, destination = self._how, self.target.destination
        pack = bool(self.source.packed) if how.pack is None else how.pack
        checksums = how.checksums
        if how.base:
            pack, checksums = False, True
        elif checksums is None and self._stored_sums and not self.source.packed:
            checksums = True  # Those of a packed source came with the packing, and go with it.
        elif checksums is None and not pack and not self._stored_sums:
            checksums = False  # Not even a training state gains any.
        return plan_save(
            self.specs,
            copy_metadata(metadata, destination.name),
            destination,
            for_torch=False,
            max_shard_bytes=how.max_shard_bytes if how.sharded else sys.maxsize,
            checksums=checksums,
            durable=True,
            pack=pack,
        )

    def _note(self, *texts: str) -> None:
        self._notes += (f"{printable(self.source.name)}: {text}" for text in texts)


def _place_of(source: InputRef) -> TreeKey:
    """Of its first file or its index, or of a folder that cannot be listed."""
    if isinstance(source, Member):
        return TreeKey(source.folder.tree, source.key)
    return source if isinstance(source, TreeKey) else TreeKey(*locate(source[0]))


def _config_beside(source: InputRef) -> dict[str, object]:
    if isinstance(source, Member):
        return source.folder.tree.config(source.folder.key)
    tree, key = _place_of(source)
    is_file = tree.is_file(key) or key.endswith(PICKLE_SUFFIXES)
    return tree.config(tree.split(key)[0] if is_file else key)


def _index_of(source: InputRef, opened: Input) -> TreeKey | None:
    if (place := _place_of(source)).key.lower().endswith(".json"):
        return place
    name = opened.index and posixpath.basename(opened.index.replace(os.sep, "/"))
    return TreeKey(place.tree, place.tree.inside(place.key, name)) if name else None


def _open_input(source: InputRef, how: Conversion, held: ExitStack) -> Input:
    if isinstance(source, Member | TreeKey):
        places = [_place_of(source)]
    else:
        choosing = how.variant is not None or how.from_stem is not None
        places = [] if choosing else [TreeKey(*locate(it)) for it in source]
    if places and (pickles := find_pickles(places, held)):
        return PickleInput(
            pickles, how.key, held, verify=how.checksums is not False, progress=how.progress
        )
    if isinstance(source, TreeKey):  # A .bin file that is none, or that is safetensors.
        source, how = [source.tree.name(source.key)], replace(how, variant=None)
    parse = HeaderForRepair if how.repair else Header
    stored = held.enter_context(
        RawCheckpoint(source, how.variant, how.from_stem, parse, FLAGS, how.from_base)
    )
    if how.key is not None:
        raise ValueError(f"{printable(stored.name)}: --key is for pickles, and this is none.")
    return SafetensorsInput(stored)
