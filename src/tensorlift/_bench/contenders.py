"""What gets timed: tensorlift's calls, and the bare hardware."""

import fnmatch
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch

import tensorlift
import tensorlift.torch
from tensorlift._bench import disk
from tensorlift._bench.probes import link_rate
from tensorlift._frameworks.torch import torch_dtype, torch_shape
from tensorlift._storage.resolve import open_shard

Tensors = dict[str, Any]
CopyKind = Literal["packed", "checksums"]  # The same checkpoint, saved in another way.


@dataclass(frozen=True)
class Task:
    location: Any
    files: list[str]
    device: str
    nbytes: int
    output: str = ""  # An empty folder to write in.
    count: int = 1  # Of the tensors.
    cpus: int | None = None  # For the timed run. None leaves it all that there are.
    load_seconds: float = 0  # What the last plain load of this job took.
    copies: Mapping[CopyKind, list[str]] = field(default_factory=dict)  # The files of each.
    environment: Mapping[str, str] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # From a contender's `prepare`.


@dataclass(frozen=True)
class Contender:
    """One loader at one setting.

    Attributes:
        run: Returns the tensors. A probe of the hardware returns None, or its own timing.
        module: Is imported before the clock starts.
        start: Runs as the process starts, side by side with other processes.
        prepare: Runs alone, before the clock starts.
        collect: After the clock stops, turns the result into torch tensors, or into their digests.
        checked: Whether the tensors must hold the file's bytes.
        oracle: Whether its tensors take the file's place in that, since a library rearranges them.
        copy: Which copy of the checkpoint it reads.
        dtype: It runs only where all of the checkpoint's tensors have this one.
    """

    loader: str
    setting: str
    run: Callable[[Task], Tensors | float | None]
    module: str = "tensorlift"
    environment: Mapping[str, str] = field(default_factory=dict)
    checked: bool = True
    oracle: bool = False
    copy: CopyKind | None = None
    dtype: str | None = None
    start: Callable[[Task], None] | None = None
    prepare: Callable[[Task], None] | None = None
    collect: Callable[[Task, Any], Tensors] | None = None

    @property
    def name(self) -> str:
        return f"{self.loader}, {self.setting}" if self.setting else self.loader


def is_chosen(name: str, patterns: Sequence[str]) -> bool:
    """Whether the name starts like one of the patterns of `--loader`. With none, every name is."""
    return any(fnmatch.fnmatchcase(name.lower(), f"{it.lower()}*") for it in patterns or ["*"])


def by_load_file(module: str, task: Task, **options: Any) -> Tensors:
    """`module` is one of safetensors' or of ours. Only torch's takes a device."""
    load_file = importlib.import_module(module).load_file
    if module.endswith(".torch"):
        options["device"] = task.device
    return {name: it for file in task.files for name, it in load_file(file, **options).items()}


def _by_get_tensor(task: Task) -> Tensors:
    tensors = {}
    for path in task.files:
        with tensorlift.safe_open(path, "pt", device=task.device) as file:
            for name in file.keys():  # noqa: SIM118
                tensors[name] = file.get_tensor(name)
    return tensors


def _link_seconds(task: Task) -> float:
    return task.nbytes / link_rate(task.device)


def allocate_only(task: Task, device: str | None = None) -> Tensors:
    device = device or task.device
    return {
        name: torch.empty(torch_shape(entry), dtype=torch_dtype(entry.dtype), device=device)
        for file in task.files
        for name, entry in open_shard(file).header.entries.items()
    }


def _read_disk(task: Task, threads: int, direct: bool) -> None:
    disk.read_files(task.files, threads, direct=direct)


def _load(
    task: Task, copy: CopyKind | None = None, direct: bool | None = None, verify: bool | None = None
) -> Tensors:
    location = task.copies[copy] if copy else task.location
    io = tensorlift.IO(direct=direct)
    return tensorlift.load(location, device=task.device, verify=verify, io=io)


def _of_copy(setting: str, copy: CopyKind, **options: Any) -> Contender:
    return Contender("tensorlift.load", setting, partial(_load, copy=copy, **options), copy=copy)


LINK = Contender("link", "pinned copy", _link_seconds, checked=False)
ALLOCATION = Contender("torch.empty", "no copy", allocate_only, checked=False)
DISK = [
    Contender("disk", "O_DIRECT", partial(_read_disk, threads=32, direct=True), checked=False),
    Contender("disk", "buffered", partial(_read_disk, threads=16, direct=False), checked=False),
]
LOAD = Contender("tensorlift.load", "", _load)
CHECKSUMS = _of_copy("checksums", "checksums")
RING = Contender("tensorlift.load", "direct=False", partial(_load, direct=False))
WITHOUT_NATIVE = {"TENSORLIFT_NATIVE": "0"}
PORTABLE = Contender("tensorlift.load", "no native module", _load, environment=WITHOUT_NATIVE)
PACKED = [_of_copy("packed", "packed"), _of_copy("packed, direct=False", "packed", direct=False)]
PACKED_UNCHECKED = _of_copy("packed, verify=False", "packed", verify=False)
LOAD_AGAIN = Contender("tensorlift.load in the next process", "", _load)
LOAD_FILE = Contender("tensorlift load_file", "", partial(by_load_file, "tensorlift.torch"))
GET_TENSOR = Contender("tensorlift get_tensor", "", _by_get_tensor)
