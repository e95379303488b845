"""`tensorlift verify`, which checks a checkpoint's structure and data."""

from dataclasses import asdict
from typing import Annotated

import typer

from tensorlift._cli.options import AsJson, Locations, Variant
from tensorlift._cli.output import FINDING, cause_of, count, on_terminal, say, say_json, stop
from tensorlift._format.index import MISSING_SHARD
from tensorlift._format.names import NO_CHECKPOINT
from tensorlift._text import listed
from tensorlift.errors import ChecksumError, FormatError


def verify(
    locations: Locations,
    variant: Variant = None,
    finite: Annotated[bool, typer.Option("--finite", help="Look for NaN and infinity.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check a checkpoint's structure and checksums."""
    from tensorlift._cli.raw_checkpoint import RawCheckpoint
    from tensorlift._cli.verify.check import check

    try:
        with RawCheckpoint(locations, variant) as stored:
            files = check(stored, finite=finite, progress=on_terminal())
    except (FormatError, ChecksumError, FileNotFoundError) as error:
        cause = cause_of(error)
        absent = isinstance(error, FileNotFoundError) and MISSING_SHARD not in cause
        if absent or cause.startswith(NO_CHECKPOINT):
            raise
        files, faults = [], [cause]
    else:
        faults = [
            f"{it.file}: the data of {listed(it.damaged)} does not match its checksum."
            for it in files
            if it.damaged
        ]
        faults += [
            f"{it.file}: NaN or infinity in {listed(it.non_finite)}."
            for it in files
            if it.non_finite
        ]
    if as_json:
        say_json({"ok": not faults, "faults": faults, "files": list(map(asdict, files))})
    for file in () if as_json else files:
        found = ["structure is sound"]
        if file.checksummed:
            found.append(count(file.checksummed - len(file.damaged), "matching checksum"))
        else:
            found.append("no checksums to check the data with")
        found += ["all values are finite"] * (finite and not file.non_finite)
        say(f"{file.file}: {count(file.tensors, 'tensor')}, {', '.join(found)}")
        for name in file.damaged:
            say(f"  {name}: wrong checksum")
        for name, counts in file.non_finite.items():
            say(f"  {name}: {counts['nan']:,} NaN, {counts['infinite']:,} infinite")
    if faults:
        stop(
            faults[0] + f" And {count(len(faults) - 1, 'more fault')}." * (len(faults) > 1), FINDING
        )
