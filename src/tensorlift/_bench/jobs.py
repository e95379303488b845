"""Which contenders meet, and in what state they find the page cache."""

from dataclasses import dataclass
from typing import Literal

from tensorlift._bench import contenders as ours
from tensorlift._bench import peers
from tensorlift._bench.contenders import Contender
from tensorlift._bench.saving import SAVERS


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    device: str
    cache: Literal["cached", "cold", "small-pages"]
    contenders: list[Contender]


def make_job(name: str, gpu: bool) -> Job:
    if name == "save":
        device, origin = ("cuda:0", "the GPU") if gpu else ("cpu", "host memory")
        return Job(name, f"saving from {origin}", device, "cached", SAVERS)
    if name == "host" or not gpu:
        device, target, probes = "cpu", "into host memory", []
        calls, others = [ours.LOAD, ours.VERIFY], peers.TO_HOST
    else:
        device, target, probes = "cuda:0", "to the GPU", [ours.LINK]
        calls, others = (
            [ours.ALLOCATION, ours.LOAD, ours.VERIFY, ours.LOAD_FILE, ours.GET_TENSOR],
            peers.TO_GPU,
        )

    if name == "cold":
        # These settings only spare CPU time, which is not what a load from disk waits for.
        others = [contender for contender in others if "threads" not in contender.setting]
        field = [*probes, *ours.DISK, ours.LOAD, ours.LOAD_AGAIN, *others]
        return Job(name, f"not cached, {target}", device, "cold", field)
    if name == "small-pages":
        field = [*probes, ours.LOAD, *others]
        return Job(name, f"cached in small pages, {target}", device, "small-pages", field)
    return Job(name, f"cached, {target}", device, "cached", [*probes, *calls, *others])
