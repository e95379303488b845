"""`tensorlift bench`: its options and its output. The work is in `tensorlift._bench`."""

import importlib.util
import os
import time
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tensorlift._cli.options import AsJson, Variant
from tensorlift._cli.output import FINDING, say_json, stop, warn


class Shape(StrEnum):
    DENSE = "dense"
    MOE = "moe"
    QWEN = "qwen"
    ADAPTER = "adapter"
    FLUX = "flux"
    TINY_20K = "tiny-20k"
    TINY_100K = "tiny-100k"


class JobName(StrEnum):
    CACHED = "cached"
    HOST = "host"
    COLD = "cold"
    SMALL_PAGES = "small-pages"
    PACKED = "packed"
    PACKED_COLD = "packed-cold"
    CHECKSUMS = "checksums"
    SAVE = "save"
    CHECKPOINT = "checkpoint"
    UPDATE = "update"
    UPDATE_PUBLISH = "update-publish"
    UPDATE_CHAIN = "update-chain"
    UPDATE_S3 = "update-s3"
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
    OFFLOAD = "offload"
    OFFLOAD_4BIT = "offload-4bit"
    OFFLOAD_FP8 = "offload-fp8"
    OFFLOAD_EXPERTS = "offload-experts"
    OFFLOAD_LORA = "offload-lora"
    OFFLOAD_COMPILED = "offload-compiled"
    PRETRAINED = "pretrained"
    PRETRAINED_TO = "pretrained-to"
    SAVE_PRETRAINED = "save-pretrained"
    VLLM = "vllm"
    VLLM_RANK = "vllm-rank"
    VLLM_COLD = "vllm-cold"
    REMOTE = "remote"
    S3 = "s3"
    S3_LATENCY = "s3-latency"
    S3_DOWNLOAD = "s3-download"
    S3_START = "s3-start"
    S3_ROWS = "s3-rows"
    S3_RANKS = "s3-ranks"


def bench(
    locations: Annotated[
        list[str] | None,
        typer.Argument(metavar="[LOCATION]...", help="A checkpoint. Without it, one is written."),
    ] = None,
    variant: Variant = None,
    shape: Annotated[
        Shape | None,
        typer.Option(help="Write this one: dense 16 GB, qwen 11, moe 10, flux 7.8, adapter 0.26."),
    ] = None,
    job: Annotated[
        list[JobName] | None,
        typer.Option(
            help="What to measure; repeatable. Default: cached, cold, and with a GPU host."
        ),
    ] = None,
    loader: Annotated[
        list[str] | None,
        typer.Option(help="Only loaders whose name starts like this; repeatable."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed rounds after the warm-up.")] = 3,
    cpus: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Give each timed run only N CPUs; repeatable."),
    ] = None,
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
    link: Annotated[
        int, typer.Option(min=1, metavar="MB/S", help="The link in s3-download and update-s3.")
    ] = 100,
    plot: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Draw the comparison into a .png, .svg or .pdf file."),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Log each step on standard error, with its time.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Time tensorlift beside the hardware and other loaders."""
    if locations and shape:
        raise typer.BadParameter("give LOCATION or --shape, not both")
    if not importlib.util.find_spec("torch"):
        raise ModuleNotFoundError("the benchmark needs torch: pip install torch")

    # Here, so that --help does not wait for torch.
    from rich.console import Console
    from rich.text import Text

    from tensorlift._bench.plot import check_can_draw, draw
    from tensorlift._bench.run import run_benchmark
    from tensorlift._bench.table import render

    if plot:
        check_can_draw(plot)
    started = time.monotonic()

    def announce(step: str) -> None:
        status.update(Text(step))
        if verbose:
            warn(f"{time.monotonic() - started:.1f} s: {step}")

    with Console(stderr=True).status("starting", refresh_per_second=2) as status:
        results = run_benchmark(
            locations=locations or [],
            variant=variant,
            shape=shape,
            jobs=job or [],
            loaders=loader or [],
            repeats=repeats,
            cpus=cpus or [],
            scratch=scratch,
            prefetch_from=prefetch_from,
            minio=minio,
            link=link * 1e6,
            download=partial(_download, locations or [], variant),
            announce=announce,
        )
    if as_json:
        say_json(results)
    else:
        console = Console()
        if not console.is_terminal:
            console.width = 120
        for part in render(results):
            console.print(part)
    if plot:
        draw(results, plot)

    for row in (row for result in results["jobs"] for row in result["rows"]):
        if row["error"] and row["loader"].startswith("tensorlift"):
            stop(f"{results['checkpoint']['name']}: {row['name']}: {row['error']}", FINDING)


def _download(locations: list[str], variant: str | None, folder: str) -> None:
    from tensorlift._cli.convert.rewrite import Conversion, convert
    from tensorlift._cli.raw_checkpoint import RawCheckpoint

    os.environ["TENSORLIFT_DOWNLOAD_DIR"] = "0"  # Or the timed loads would find the files cached.
    with RawCheckpoint(locations, variant) as stored:
        keys = {key for metadata in stored.checkpoint.files.values() for key in metadata or ()}
    convert(locations, folder, Conversion(variant=variant, metadata=dict.fromkeys(keys)))
