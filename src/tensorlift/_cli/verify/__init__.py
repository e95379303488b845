"""`tensorlift verify`, which checks a checkpoint's structure and data."""

from typing import Annotated

import typer

from tensorlift._cli.options import AsJson, Locations, MovedBase, Stem, Variant
from tensorlift._cli.output import FINDING, count, on_terminal, say, say_json, warn


def verify(
    locations: Locations,
    variant: Variant = None,
    stem: Stem = None,
    base: MovedBase = None,
    finite: Annotated[bool, typer.Option("--finite", help="Look for NaN and infinity.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check the structure and checksums of a checkpoint, or of all in a folder."""
    from tensorlift._cli.verify.verdict import judge

    verdict = judge(locations, variant, stem, base, finite=finite, progress=on_terminal())
    files, faults, notes = verdict.files, verdict.faults, verdict.notes
    if as_json:
        document = {"ok": not faults, "faults": faults, "files": [it.as_json() for it in files]}
        say_json(document | ({"notes": notes} if notes else {}))
    for file in () if as_json else files:
        found = ["structure is sound"]
        if file.checksummed:
            found.append(count(file.checksummed - len(file.damaged), "matching checksum"))
        else:
            found.append("no checksums to check the data with")
        if file.hashed is not None:
            found.append(f"{count(file.hashed, 'tensor')} rebuilt with the right hash")
        found += ["all values are finite"] * (file.scanned and not file.non_finite)
        say(f"{file.file}: {count(file.tensors, 'tensor')}, {', '.join(found)}")
        for name in file.damaged:
            say(f"  {name}: wrong checksum")
        for name, counts in file.non_finite.items():
            say(f"  {name}: {counts['nan']:,} NaN, {counts['infinite']:,} infinite")
    for note in () if as_json else notes:
        say(note)
    for fault in faults:
        warn(fault)
    if faults:
        raise typer.Exit(FINDING)
