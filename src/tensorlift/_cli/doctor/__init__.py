"""`tensorlift doctor`, which shows the route of a load on this machine, and its limit."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tensorlift._cli.options import AsJson, Stem, Variant
from tensorlift._cli.output import say, say_json, say_rows, warn
from tensorlift._text import size

if TYPE_CHECKING:
    from tensorlift._cli.doctor.diagnose import Diagnosis, Storage

_ROUTES = {
    "gpu": "straight into GPU tensors",
    "host": "straight into host memory",
    "framework": "through host memory, with the framework's own copies",
}
_CACHE_USES = {
    "read": "a load takes plain reads",
    "filled": "a load fills the cache, so the next is fast",
    "bypassed": "a load reads past the cache",
}


def doctor(
    locations: Annotated[
        list[str] | None,
        typer.Argument(metavar="[LOCATION]...", help="A checkpoint whose storage to measure."),
    ] = None,
    variant: Variant = None,
    stem: Stem = None,
    as_json: AsJson = False,
) -> None:
    """Show the route of a load on this machine, and what limits it."""
    from rich.console import Console

    from tensorlift._cli.doctor.diagnose import diagnose
    from tensorlift._cli.raw_checkpoint import RawCheckpoint

    with (
        RawCheckpoint(locations, variant, stem) if locations else nullcontext() as stored,
        Console(stderr=True).status("measuring", refresh_per_second=2),
    ):
        found = diagnose(stored)
    for warning in stored.warnings if stored else ():
        warn(warning)
    if as_json:
        say_json(asdict(found))
        return
    say_rows(list(_rows(found)), "<<")
    for note in found.notes:
        say(note)
    if not locations:
        say("Name a checkpoint to measure its disk, its cache and the limit of its load.")


def _rows(found: "Diagnosis") -> Iterator[tuple[str, str]]:
    yield "tensorlift", found.version
    yield "Machine", f"{found.cpus} usable CPUs, {size(found.available_memory_bytes)} free"
    yield "Pump", "native" if found.native_module else "portable, in Python"
    yield "torch", found.torch or "not installed"
    yield "GPU", found.gpu or "none"
    yield "Driver", found.driver or "none found"
    if found.gpu:
        yield "Link", _rate(found.link_bytes_per_second)
    if found.storage:
        yield from _storage_rows(found.storage)
    yield "Route", f"{found.route}: {_ROUTES[found.route]}"
    if found.limit:
        floor = f"; at least {found.least_seconds:.2g} s" if found.least_seconds else ""
        yield "Limit", found.limit + floor


def _storage_rows(storage: "Storage") -> Iterator[tuple[str, str]]:
    yield "Checkpoint", f"{storage.location}, {size(storage.bytes)}"
    if storage.direct_problem:
        yield "Direct route", f"not taken, since {storage.direct_problem}"
    elif rate := storage.direct_bytes_per_second:
        yield "Direct route", f"{_rate(rate)}; not taken beside NCCL or other Python threads"
    if storage.remote:
        yield "Server", _rate(storage.read_bytes_per_second)
        return
    share = "unknown" if storage.cached_share is None else f"{storage.cached_share:.0%} cached"
    yield "Page cache", f"{share}; {_CACHE_USES[storage.cache]}"
    if storage.read_bytes_per_second:
        yield "Plain reads", _rate(storage.read_bytes_per_second)
    yield "Disk", _rate(storage.disk_bytes_per_second)


def _rate(bytes_per_second: float | None) -> str:
    return f"{size(bytes_per_second)}/s" if bytes_per_second else "not measured"
