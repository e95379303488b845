"""`tensorlift inspect`, which shows a checkpoint's tensors and metadata."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tensorlift
from tensorlift._cli.options import AsJson, Locations, MovedBase, Stem, Variant
from tensorlift._cli.output import cause_of, count, drawable, say, say_json, say_rows, warn
from tensorlift._format.casting import is_quantised
from tensorlift._format.checksums import CHECKSUM_KEY, CHECKSUM_KEYS, SEAL_KEY
from tensorlift._text import size
from tensorlift.errors import ChecksumError, FormatError

if TYPE_CHECKING:
    from tensorlift._cli.inspect.chain import Chain
    from tensorlift._cli.raw_checkpoint import RawCheckpoint

_LONGEST_VALUE = 200


def inspect(
    locations: Locations,
    variant: Variant = None,
    stem: Stem = None,
    base: MovedBase = None,
    flat: Annotated[bool, typer.Option("--flat", help="List every tensor, unfolded.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the tensors and metadata of a checkpoint, or of all in a folder."""
    from tensorlift._cli.raw_checkpoint import RawCheckpoint
    from tensorlift._storage.repository import find_repository

    repository = find_repository(locations, variant, stem)
    members = repository.all_members() if repository else []
    if repository and not members:
        raise repository.refusal()
    for note in repository.skipped() if repository else ():
        warn(note)
    for dispute in filter(None, (it.folder.listing.dispute(it.candidate) for it in members)):
        warn(dispute)
    if not repository or (len(members) == 1 and repository.choice):
        with RawCheckpoint(
            members[0] if members else locations, variant, stem, base=base
        ) as stored:
            chain = _look_over(stored)
        say_json(_as_json(stored, chain)) if as_json else _show(stored, chain, flat)
        return

    shown: dict[str, dict[str, Any]] = {}
    for member in members:
        try:
            with RawCheckpoint(member, base=base) as stored:
                chain = _look_over(stored)
        except (FormatError, FileNotFoundError) as error:
            if not repository.choice or member is members[0]:
                raise
            warn(cause_of(error))  # The folder's own checkpoint can still be shown.
            continue
        shown[member.path] = _as_json(stored, chain)
        if not as_json:
            say(f"== {member.path}")
            _show(stored, chain, flat)
            say()
    totals = {key: sum(it[key] for it in shown.values()) for key in ("parameters", "bytes")}
    if as_json:
        whole = {"location": repository.top.name, **totals}
        say_json((shown[members[0].path] if repository.choice else whole) | {"checkpoints": shown})
    else:
        noun = _noun(any(it["quantised"] for it in shown.values()))
        amounts = f"{count(totals['parameters'], noun)}, {size(totals['bytes'])}"
        say(f"{repository.top.name}: {count(len(shown), 'checkpoint')}, {amounts}")


def _noun(quantised: bool) -> str:
    """Only its library knows how many parameters a quantised tensor holds."""
    return "stored value" if quantised else "parameter"


def _look_over(stored: "RawCheckpoint") -> "Chain | None":
    """Warns of the faults that show without reading the data, and follows a delta's chain."""
    from tensorlift._cli.inspect.chain import chain_of

    for warning in stored.warnings + stored.lost_packing():
        warn(warning)
    try:
        stored.check_records()
    except ChecksumError as error:
        warn(cause_of(error))
    if (chain := chain_of(stored)) and chain.fault:
        warn(chain.fault)
    return chain


def _by_dtype(tensors: Iterable[tensorlift.TensorInfo]) -> dict[str, dict[str, int]]:
    dtypes: dict[str, dict[str, int]] = {}
    for tensor in tensors:
        totals = dtypes.setdefault(tensor.dtype, {"tensors": 0, "parameters": 0, "bytes": 0})
        totals["tensors"] += 1
        totals["parameters"] += math.prod(tensor.shape)
        totals["bytes"] += tensor.nbytes
    return dtypes


def _as_json(stored: "RawCheckpoint", chain: "Chain | None") -> dict[str, Any]:
    checkpoint = stored.checkpoint
    dtypes = _by_dtype(checkpoint.values())
    whole: dict[str, Any] = {"location": stored.name}
    whole |= {key: sum(it[key] for it in dtypes.values()) for key in ("parameters", "bytes")}
    whole["quantised"] = is_quantised(checkpoint)
    whole["stored_bytes"] = sum(it.stored_nbytes for it in checkpoint.values())
    whole |= {"dtypes": dtypes, "metadata": checkpoint.metadata, "files": checkpoint.files}
    if chain:
        whole["delta"] = asdict(chain)
    whole["tensors"] = {
        it.name: {"dtype": it.dtype, "shape": it.shape, "bytes": it.nbytes, "file": it.file}
        for it in checkpoint.values()
    }
    return whole


def _show(stored: "RawCheckpoint", chain: "Chain | None", flat: bool) -> None:
    from tensorlift._cli.inspect.tree import Line, tree_lines

    name, shards, checkpoint = stored.name, stored.shards, stored.checkpoint
    tensors = list(checkpoint.values())
    dtypes = _by_dtype(tensors)
    parameters, nbytes = (sum(it[key] for it in dtypes.values()) for key in ("parameters", "bytes"))
    unfolded = (Line("", it.name, it, math.prod(it.shape), it.nbytes) for it in tensors)
    noun = _noun(is_quantised(checkpoint))
    rows = [("Name", "Dtype", "Shape", f"{noun.capitalize()}s", "Size")]
    for line in unfolded if flat else tree_lines(tensors):
        dtype, shape = (line.tensor.dtype, list(line.tensor.shape)) if line.tensor else ("", "")
        totals_shown = (f"{line.parameters:,}", size(line.nbytes))
        rows.append((drawable(line.branch) + line.label, dtype, str(shape), *totals_shown))
    say_rows(rows, "<<<>>")
    say()
    say(
        f"{name}: {count(len(tensors), 'tensor')} in {count(len(shards), 'file')}, "
        f"{count(parameters, noun)}, {size(nbytes)}"
    )
    for dtype, it in sorted(dtypes.items(), key=lambda item: -item[1]["bytes"]):
        amounts = (count(it["tensors"], "tensor"), count(it["parameters"], noun))
        say(f"  {dtype}: {', '.join(amounts)}, {size(it['bytes'])}")
    if packed := sum(map(stored.is_packed, checkpoint)):
        in_files = sum(it.stored_nbytes for it in tensors)
        stored_size = f"{size(in_files)} ({in_files / nbytes:.1%})"
        say(f"Packed: {count(packed, 'tensor')}, so the files hold {stored_size}")
    for text in [*(chain.lines() if chain else ()), *_metadata_lines(checkpoint)]:
        say(text)


def _metadata_lines(checkpoint: tensorlift.Checkpoint) -> Iterator[str]:
    files, shared = checkpoint.files, checkpoint.metadata or {}
    if summed := sum(CHECKSUM_KEY in (it or {}) for it in files.values()):
        sealed = all(SEAL_KEY in (it or {}) for it in files.values())
        covered = "the data and the headers" if sealed else "the data alone"
        yield f"Checksums in {count(summed, 'file')}, of {covered}"
    sections = {"Metadata": shared} | {
        f"Metadata of {file} alone": {k: v for k, v in (own or {}).items() if k not in shared}
        for file, own in files.items()
    }
    for title, metadata in sections.items():
        if keys := sorted(metadata.keys() - CHECKSUM_KEYS):
            yield title
        for key in keys:
            rest = len(value := metadata[key]) - _LONGEST_VALUE
            yield f"  {key}: {value[:_LONGEST_VALUE]}" + f"... ({rest:,} more)" * (rest > 0)
