"""`tensorlift diff`, which compares two checkpoints."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorlift._cli.options import AsJson
from tensorlift._cli.output import (
    FINDING,
    Flags,
    count,
    on_terminal,
    say,
    say_json,
    say_rows,
    stop,
    warn,
)
from tensorlift._text import listed

if TYPE_CHECKING:
    from tensorlift._cli.diff.compare import Change, Comparison

_LocationArgument = Annotated[str, typer.Argument(help="A file, index, folder or URL.")]


def diff(
    a: _LocationArgument,
    b: _LocationArgument,
    variant_a: Annotated[str | None, typer.Option(help="Picks a checkpoint in A.")] = None,
    variant_b: Annotated[str | None, typer.Option(help="Picks a checkpoint in B.")] = None,
    stem_a: Annotated[str | None, typer.Option(help="Picks a checkpoint in A by stem.")] = None,
    stem_b: Annotated[str | None, typer.Option(help="Picks a checkpoint in B by stem.")] = None,
    base_a: Annotated[str | None, typer.Option(help="Where A's base is, if it has moved.")] = None,
    base_b: Annotated[str | None, typer.Option(help="Where B's base is, if it has moved.")] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="Accept values this far apart, and in other dtypes."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare the tensors of two checkpoints, or of two whole repositories."""
    from tensorlift._cli.diff.pairs import Side, compare_sides

    first = Side(a, variant_a, stem_a, base_a, Flags("--variant-a", "--stem-a", "--base-a"))
    second = Side(b, variant_b, stem_b, base_b, Flags("--variant-b", "--stem-b", "--base-b"))
    found = compare_sides(first, second, progress=on_terminal())
    for note in dict.fromkeys(first.notes + second.notes):
        warn(note)
    unequal = len(found.only_in_a) + len(found.only_in_b)
    unequal += sum(not change.within(tolerance) for change in found.changes)
    gaps = {
        it.a.name: it.values.largest
        for it in found.changes
        if it.values and it.values.largest is not None
    }
    largest = max(gaps.values(), default=0)
    if as_json:
        document = {"a": first.name, "b": second.name, "same": not unequal}
        say_json(document | _as_json(found) | {"largest_difference": _number(largest)})
    else:
        _show(found, tolerance)
        if largest:
            say(f"Largest difference: {largest:.6g}, in {max(gaps, key=gaps.__getitem__)}")
    if unequal:
        stop(f"{first.name} and {second.name} differ in {count(unequal, 'tensor')}.", FINDING)


def _show(found: "Comparison", tolerance: float | None) -> None:
    rows = [(name, "only in A") for name in found.only_in_a]
    rows += [(name, "only in B") for name in found.only_in_b]
    say_rows(
        rows + [(change.a.name, _in_words(change, tolerance)) for change in found.changes], "<<"
    )
    if found.metadata_keys:
        say(f"The metadata differs in {listed(found.metadata_keys)}")
    say(f"{count(found.identical, 'tensor')} identical")


def _in_words(change: "Change", tolerance: float | None) -> str:
    a, b, words = change.a, change.b, []
    if a.dtype != b.dtype:
        words.append(f"dtype {a.dtype} -> {b.dtype}")
    if not change.values:
        words.append(f"shape {list(a.shape)} -> {list(b.shape)}")
    elif change.values.differing is None:
        words.append("other bytes")
    elif change.values.differing:
        share = f"{change.values.differing:,} of {count(math.prod(a.shape), 'value')}"
        words.append(f"differs in {share}, by up to {change.values.largest:.6g}")
    if change.within(tolerance):
        words.append("accepted")
    return ", ".join(words)


def _as_json(found: "Comparison") -> dict[str, Any]:
    changed = {
        it.a.name: {
            "dtypes": [it.a.dtype, it.b.dtype],
            "shapes": [it.a.shape, it.b.shape],
            "differing_values": it.values.differing if it.values else None,
            "largest_difference": _number(it.values.largest) if it.values else None,
        }
        for it in found.changes
    }
    lists = {"only_in_a": found.only_in_a, "only_in_b": found.only_in_b, "changed": changed}
    return lists | {"identical": found.identical, "changed_metadata": found.metadata_keys}


def _number(value: float | None) -> float | str | None:
    """JSON has no infinity."""
    return "inf" if value == math.inf else value
