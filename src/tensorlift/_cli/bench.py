"""`tensorlift bench`."""

import importlib.util
import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Shape(StrEnum):
    DENSE = "dense"
    MOE = "moe"
    ADAPTER = "adapter"
    FLUX = "flux"
    TINY_20K = "tiny-20k"
    TINY_100K = "tiny-100k"


class JobName(StrEnum):
    CACHED = "cached"
    HOST = "host"
    COLD = "cold"
    SMALL_PAGES = "small-pages"
    SAVE = "save"
    ROWS = "rows"
    COLUMNS = "columns"
    JAX = "jax"
    CPU = "cpu"
    KEYS = "keys"
    INTO = "into"
    CAST = "cast"
    STREAM = "stream"
    MOVE = "move"
    MOVE_BACK = "move-back"
    PRETRAINED = "pretrained"
    PRETRAINED_TO = "pretrained-to"
    SAVE_PRETRAINED = "save-pretrained"
    S3 = "s3"
    S3_LATENCY = "s3-latency"
    S3_ROWS = "s3-rows"
    S3_RANKS = "s3-ranks"


def bench(
    path: Annotated[
        Path | None,
        typer.Argument(help="A file, index or model folder. Without it, one is written."),
    ] = None,
    shape: Annotated[
        Shape | None,
        typer.Option(help="Write this checkpoint: dense 16 GB, moe 10, flux 7.8, adapter 0.26."),
    ] = None,
    job: Annotated[
        list[JobName] | None,
        typer.Option(help="What to measure; repeatable. Default: cached, host and cold."),
    ] = None,
    loader: Annotated[
        list[str] | None,
        typer.Option(help="Only loaders whose name starts like this; repeatable."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed rounds after the warm-up.")] = 3,
    scratch: Annotated[
        Path,
        typer.Option(exists=True, file_okay=False, help="Where to write checkpoints."),
    ] = Path(),
    prefetch_from: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="A folder that holds safetensors 0.9."),
    ] = None,
    minio: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="MinIO's server program, for the s3 jobs."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Time tensorlift beside the link, the disk and every other installed loader."""
    if path and shape:
        raise typer.BadParameter("give PATH or --shape, not both")
    if not importlib.util.find_spec("torch"):
        raise ModuleNotFoundError("the benchmark needs torch: pip install torch")

    # Here, so that --help does not wait for torch.
    from rich.console import Console
    from rich.text import Text

    from tensorlift._bench.run import run_benchmark
    from tensorlift._bench.table import render

    with Console(stderr=True).status("starting", refresh_per_second=2) as status:
        results = run_benchmark(
            path=path,
            shape=shape,
            jobs=job or [],
            loaders=loader or [],
            repeats=repeats,
            scratch=scratch,
            prefetch_from=prefetch_from,
            minio=minio,
            announce=lambda step: status.update(Text(step)),
        )
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        console = Console()
        if not console.is_terminal:
            console.width = 120
        for part in render(results):
            console.print(part)

    rows = [row for result in results["jobs"] for row in result["rows"]]
    if any(row["error"] and row["loader"].startswith("tensorlift") for row in rows):
        raise typer.Exit(1)
