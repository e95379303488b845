"""Gathering the faults of every checkpoint at a location, and what is left over beside them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorlift._cli.output import cause_of
from tensorlift._cli.raw_checkpoint import CheckpointRef, RawCheckpoint
from tensorlift._cli.verify.check import Findings
from tensorlift._cli.verify.deltas import DeltaChecks
from tensorlift._format.choice import NO_CHECKPOINT
from tensorlift._format.index import MISSING_SHARD
from tensorlift._format.names import HIDDEN_PREFIX, SHARD_NUMBERS
from tensorlift._format.state import STATE_KEY
from tensorlift._load.verify import mismatch
from tensorlift._state.parse import parse_tree
from tensorlift._storage.repository import Member, find_repository
from tensorlift._text import listed
from tensorlift.errors import ChecksumError, FormatError


@dataclass
class Verdict:
    files: list[Findings] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def judge(
    locations: Sequence[str],
    variant: str | None,
    stem: str | None,
    base: str | None = None,
    *,
    finite: bool,
    progress: bool,
) -> Verdict:
    verdict = Verdict()
    deltas = DeltaChecks(finite, progress)
    sources: Sequence[CheckpointRef] = [locations]
    if repository := find_repository(locations, variant, stem):
        sources = [it for member in repository.all_members() for it in _with_its_rival(member)]
        verdict.notes += repository.notes + repository.pickles()
        verdict.faults += repository.without_weights()
        for folder in repository.folders:
            if cause := folder.unfinished():
                of_the_model = folder is repository.top or repository.is_component(folder)
                (verdict.faults if of_the_model else verdict.notes).append(cause)
            else:
                verdict.notes += folder.leftovers()
        if not sources and not verdict.faults:
            raise repository.refusal()
    for source in sources:
        try:
            with RawCheckpoint(source, variant, stem, base=base) as stored:
                _judge_structure(stored, verdict)
                _judge_data(deltas.check_with_chain(stored), verdict)
                if isinstance(source, Member):
                    _judge_data(deltas.check_side_delta(source, stored), verdict)
                _judge_state(stored, verdict)
        except (FormatError, ChecksumError, FileNotFoundError) as error:
            cause = cause_of(error)
            absent = isinstance(error, FileNotFoundError) and MISSING_SHARD not in cause
            if not repository and (absent or cause.startswith(NO_CHECKPOINT)):
                raise
            verdict.faults.append(cause)
    _judge_data(deltas.other_bases(), verdict)
    # The deltas of one chain all meet the same fault.
    verdict.faults = list(dict.fromkeys(verdict.faults + deltas.faults))
    verdict.notes += deltas.notes
    return verdict


def _with_its_rival(member: Member) -> list[Member]:
    """Where a load takes an index in place of a single file, both must be sound."""
    loaded = member.folder.listing.loaded_for(member.candidate)
    return [member] if loaded == member.candidate else [member._replace(candidate=loaded), member]


def _judge_structure(stored: RawCheckpoint, verdict: Verdict) -> None:
    verdict.faults += stored.warnings + stored.lost_packing()
    names = (os.path.basename(shard.source.name) for shard in stored.shards)
    if stored.index and (hidden := [it for it in names if it.startswith(HIDDEN_PREFIX)]):
        verdict.faults.append(
            f"{stored.index}: a save was cut off, and the weights are still in the hidden files "
            f"{listed(hidden)}, which a copy of the folder may leave out. To finish it, run "
            "`tensorlift convert FOLDER FOLDER --force`."
        )
    for shard in stored.shards:
        if len(own := stored.names_in(shard)) < len(shard.header.entries):
            unused = sorted(shard.header.entries.keys() - own)
            cause = "a load takes another shard's copy"
            verdict.notes.append(f"{shard.source.name}: leftover {listed(unused)}: {cause}.")


def _judge_state(stored: RawCheckpoint, verdict: Verdict) -> None:
    """A training state must parse, and have every tensor that its tree names."""
    files = stored.checkpoint.files
    if not any(STATE_KEY in (it or {}) for it in files.values()):
        return
    if STATE_KEY not in (stored.checkpoint.metadata or {}):
        verdict.faults.append(f"{stored.name}: its files disagree on the training state.")
    elif not stored.index and all(re.search(SHARD_NUMBERS, os.path.basename(it)) for it in files):
        verdict.notes.append(f"{stored.name}: to check the whole training state, pass its folder.")
    else:
        try:
            parse_tree(stored.checkpoint, stored.name)
        except ImportError as error:
            verdict.notes.append(f"{stored.name}: checking its training state needs {error.name}.")


def _judge_data(files: Sequence[Findings], verdict: Verdict) -> None:
    verdict.files += files
    for it in files:
        if it.damaged:
            verdict.faults.append(str(mismatch(it.file, it.damaged)))
        if it.non_finite:
            verdict.faults.append(f"{it.file}: NaN or infinity in {listed(it.non_finite)}.")
