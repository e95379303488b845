"""Which contenders meet, and in what state they find the page cache."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from tensorlift._bench import contenders as ours
from tensorlift._bench import downloads, drop_in, libraries, models, peers, remote, vllm
from tensorlift._bench.contenders import Contender
from tensorlift._bench.saving import SAVERS


@dataclass(frozen=True)
class BenchJob:
    name: str
    title: str
    device: str
    cache: Literal["cached", "cold", "small-pages", "s3", "remote"]
    contenders: list[Contender]
    cut: str = "whole"
    # Where the job makes new tensors, whose memory is not counted as extra.
    makes: Literal["device", "host", "nothing"] = "device"
    latency: float | None = None  # Of the relay to an S3 server, in seconds.
    # How fast that relay is: unlimited, as `--link` says, or such that the checkpoint takes as long
    # as a program's imports.
    link: Literal["free", "given", "imports"] = "free"

    @property
    def fills_host(self) -> bool:
        return self.makes == "host" or (self.makes == "device" and self.device == "cpu")

    @property
    def fills_gpu(self) -> bool:
        return self.makes == "device" and self.device != "cpu"


def make_job(name: str, gpu: bool) -> BenchJob:
    device, place = ("cuda:0", "the GPU") if gpu else ("cpu", "host memory")
    link = [ours.LINK] if gpu else []
    cached = partial(BenchJob, name, device=device, cache="cached")
    from_s3 = partial(BenchJob, name, device="cpu", cache="s3")
    match name:
        case "remote":
            return BenchJob(name, f"from its URL, to {place}", device, "remote", [*link, ours.LOAD])
        case "s3":
            return from_s3("from S3", contenders=remote.LOADERS)
        case "s3-latency":
            return from_s3("from S3 with 30 ms of latency", contenders=remote.LOADERS, latency=0.03)
        case "s3-download":
            title = f"from S3 and from a download folder, to {place}"
            return BenchJob(name, title, device, "s3", downloads.LOADERS, latency=0, link="given")
        case "s3-start":
            title = f"a whole process up to its first token, loading to {place}"
            field = downloads.STARTERS
            return BenchJob(
                name, title, device, "s3", field, makes="nothing", latency=0, link="imports"
            )
        case "s3-rows":
            return from_s3(
                "one eighth of the rows, from S3", contenders=remote.ROWS, cut="rows", latency=0
            )
        case "s3-ranks":
            return from_s3("every rank loads all, from S3", contenders=remote.TOGETHER, latency=0)
        case "packed":
            field = [*link, ours.LOAD, *ours.PACKED[: 1 + gpu]]
            return cached(f"plain and packed, cached, to {place}", contenders=field)
        case "packed-cold":
            field = [ours.LOAD, ours.PACKED[0]]
            return BenchJob(
                name, f"plain and packed, not cached, to {place}", device, "cold", field
            )
        case "checksums":
            field = [*link, ours.LOAD, ours.CHECKSUMS, ours.PACKED[0], ours.PACKED_UNCHECKED]
            return cached(f"without and with checksums, to {place}", contenders=field)
        case "vllm":
            field = [*link, *vllm.WHOLE, vllm.PACKED, *(vllm.peers(cold=False) if gpu else ())]
            return cached(f"vLLM's load_weights, to {place}", contenders=field, makes="nothing")
        case "vllm-rank":
            title = f"vLLM's load_weights for one rank of eight, to {place}"
            return cached(title, contenders=vllm.ONE_RANK, cut="rows", makes="nothing")
        case "vllm-cold":
            field = [*ours.DISK, *vllm.WHOLE[:2], *(vllm.peers(cold=True) if gpu else ())]
            title = f"vLLM's load_weights, not cached, to {place}"
            return BenchJob(name, title, device, "cold", field, makes="nothing")
        case "save":
            return cached(f"saving from {place}", contenders=SAVERS, makes="nothing")
        case "rows" | "columns":
            field = [*link, *drop_in.slicers(("rows", "columns").index(name))]
            return cached(f"one eighth of the {name}, to {place}", contenders=field, cut=name)
        case "jax":
            return cached(f"into JAX, to {place}", contenders=[*link, *drop_in.INTO_JAX])
        case "cpu":
            return BenchJob(name, "load_file on the CPU", "cpu", "cached", drop_in.ON_THE_CPU)
        case "keys":
            return BenchJob(name, "listing the names", "cpu", "cached", drop_in.LISTERS)
        case "into":
            field = [*link, *models.FILLERS]
            return cached(f"filling a model in {place}", contenders=field, makes="nothing")
        case "cast":
            return cached(f"cast, to {place}", contenders=[*link, *models.CASTERS], cut="fp16")
        case "stream":
            field = [ours.LOAD, models.OUR_STREAM, *(models.PEER_STREAMS if gpu else ())]
            return cached(f"streaming to {place}", contenders=field, makes="nothing")
        case "pretrained":
            field = [*link, *libraries.WITH_DEVICE_MAP]
            return cached(f"from_pretrained, to {place}", contenders=field)
        case "pretrained-to":
            return cached(f"from_pretrained, then to {place}", contenders=libraries.THEN_TO)
        case "save-pretrained":
            return cached(
                f"save_pretrained from {place}", contenders=libraries.SAVING, makes="nothing"
            )
        case "move" | "move-back" if not gpu:
            raise ValueError(f"the job {name} needs a GPU")
        case "move":
            return cached("moving a model to the GPU", contenders=[*link, *models.movers(False)])
        case "move-back":
            return cached(
                "moving a model from the GPU", contenders=models.movers(True), makes="host"
            )
    return _plain_load(name, gpu)


def _plain_load(name: str, gpu: bool) -> BenchJob:
    if name == "host" or not gpu:
        device, target, probes = "cpu", "into host memory", []
        calls, others = [ours.LOAD], peers.TO_HOST
    else:
        device, target, probes = "cuda:0", "to the GPU", [ours.LINK]
        calls, others = (
            [ours.ALLOCATION, ours.LOAD, ours.RING, ours.LOAD_FILE, ours.GET_TENSOR],
            peers.TO_GPU,
        )

    if name == "cold":
        # These settings only spare CPU time, which is not what a load from disk waits for.
        others = [contender for contender in others if "threads" not in contender.setting]
        field = [*probes, *ours.DISK, ours.LOAD, ours.LOAD_AGAIN, *others]
        return BenchJob(name, f"not cached, {target}", device, "cold", field)
    if name == "small-pages":
        field = [*probes, ours.LOAD, *others]
        return BenchJob(name, f"cached in small pages, {target}", device, "small-pages", field)
    return BenchJob(
        name, f"cached, {target}", device, "cached", [*probes, *calls, ours.PORTABLE, *others]
    )
