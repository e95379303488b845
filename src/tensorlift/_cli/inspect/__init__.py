"""`tensorlift inspect`, which shows a checkpoint's tensors and metadata."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import tensorlift
from tensorlift._cli.options import AsJson, Locations, Variant
from tensorlift._cli.output import count, say, say_json, say_rows, size
from tensorlift._format.checksums import CHECKSUM_KEY

_LONGEST_VALUE = 200


def inspect(
    locations: Locations,
    variant: Variant = None,
    flat: Annotated[bool, typer.Option("--flat", help="List every tensor, unfolded.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a checkpoint's tensors and metadata."""
    from tensorlift._cli.inspect.tree import Line, tree_lines
    from tensorlift._cli.raw_checkpoint import RawCheckpoint

    with RawCheckpoint(locations, variant) as stored:
        name, shards, checkpoint = stored.name, stored.shards, stored.checkpoint
    tensors = list(checkpoint.values())
    dtypes: dict[str, dict[str, int]] = {}
    for tensor in tensors:
        totals = dtypes.setdefault(tensor.dtype, {"tensors": 0, "parameters": 0, "bytes": 0})
        totals["tensors"] += 1
        totals["parameters"] += math.prod(tensor.shape)
        totals["bytes"] += tensor.nbytes
    parameters, nbytes = (sum(it[key] for it in dtypes.values()) for key in ("parameters", "bytes"))
    if as_json:
        whole: dict[str, Any] = {"location": name, "parameters": parameters, "bytes": nbytes}
        whole |= {"dtypes": dtypes, "metadata": checkpoint.metadata, "files": checkpoint.files}
        whole["tensors"] = {
            it.name: {"dtype": it.dtype, "shape": it.shape, "bytes": it.nbytes, "file": it.file}
            for it in tensors
        }
        say_json(whole)
        return

    unfolded = (Line("", it.name, it, math.prod(it.shape), it.nbytes) for it in tensors)
    rows = [("Name", "Dtype", "Shape", "Parameters", "Size")]
    for line in unfolded if flat else tree_lines(tensors):
        dtype, shape = (line.tensor.dtype, list(line.tensor.shape)) if line.tensor else ("", "")
        totals_shown = (f"{line.parameters:,}", size(line.nbytes))
        rows.append((line.branch + line.label, dtype, str(shape), *totals_shown))
    say_rows(rows, "<<<>>")
    say()
    say(
        f"{name}: {count(len(tensors), 'tensor')} in {count(len(shards), 'file')}, "
        f"{count(parameters, 'parameter')}, {size(nbytes)}"
    )
    for dtype, it in sorted(dtypes.items(), key=lambda item: -item[1]["bytes"]):
        amounts = (count(it["tensors"], "tensor"), count(it["parameters"], "parameter"))
        say(f"  {dtype}: {', '.join(amounts)}, {size(it['bytes'])}")
    for text in _metadata_lines(checkpoint):
        say(text)


def _metadata_lines(checkpoint: tensorlift.Checkpoint) -> Iterator[str]:
    files, shared = checkpoint.files, checkpoint.metadata or {}
    if summed := sum(CHECKSUM_KEY in (it or {}) for it in files.values()):
        yield f"Checksums in {count(summed, 'file')}"
    sections = {"Metadata": shared} | {
        f"Metadata of {file} alone": {k: v for k, v in (own or {}).items() if k not in shared}
        for file, own in files.items()
    }
    for title, metadata in sections.items():
        if keys := sorted(metadata.keys() - {CHECKSUM_KEY}):
            yield title
        for key in keys:
            rest = len(value := metadata[key]) - _LONGEST_VALUE
            yield f"  {key}: {value[:_LONGEST_VALUE]}" + f"... ({rest:,} more)" * (rest > 0)
