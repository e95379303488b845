"""The ways to bring a server's weights up to date. Each does all it can before the pause."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import tensorlift
from tensorlift._bench.update.weights import Weights, words
from tensorlift._os.machine import usable_cpus

_CHUNK_WORDS = 4 << 20


class TrainingStep(NamedTuple):
    number: int
    old: Weights
    new: Weights
    folder: Path  # In the trainer's history.


class Updater(ABC):
    """It is made while the server holds the history's first step."""

    loader: str
    setting: str = ""
    held_bytes = 0  # Of host memory, which it takes as it is made.

    def __init__(self, server: Weights, history: Path, scratch: Path) -> None:
        self._server, self._file = server, scratch / f"{type(self).__name__}.safetensors"

    def publish(self, step: TrainingStep) -> list[Path]:
        """The trainer's side. Returns the files that hold the update."""
        return list(step.folder.glob("*.safetensors"))

    @abstractmethod
    def fetch(self, step: TrainingStep) -> None:
        """What can be done while the server goes on serving."""

    @abstractmethod
    def apply(self, step: TrainingStep) -> None:
        """The pause."""


class FromHistory(Updater):
    loader, setting = "tensorlift.History", "wait, then load"

    def __init__(self, server: Weights, history: Path, scratch: Path) -> None:
        super().__init__(server, history, scratch)
        self._history = tensorlift.History(history)
        self._history.load(into=server)

    def fetch(self, step: TrainingStep) -> None:
        self._history.wait(timeout=0)

    def apply(self, step: TrainingStep) -> None:
        self._history.load(step.number, into=self._server)


class FromDelta(Updater):
    loader, setting = "tensorlift.load_into", "a delta"

    def fetch(self, step: TrainingStep) -> None:
        pass

    def apply(self, step: TrainingStep) -> None:
        tensorlift.load_into(self._server, step.folder)


class XorAndZstd(Updater):
    """Every core decompresses into a small pinned buffer, and the GPU does the XOR."""

    loader, setting = "XOR and zstd", "level 1"

    def __init__(self, server: Weights, history: Path, scratch: Path) -> None:
        super().__init__(server, history, scratch)
        self._zstd = importlib.import_module("zstandard")
        on_gpu = next(iter(server.values())).is_cuda
        self._chunks = [
            (name, slice(at, at + _CHUNK_WORDS))
            for name, it in server.items()
            for at in range(0, it.numel(), _CHUNK_WORDS)
        ]
        self._buffers = [
            torch.zeros(_CHUNK_WORDS, dtype=torch.int16, pin_memory=on_gpu)
            for _ in range(usable_cpus())
        ]
        new_stream: Any = torch.cuda.Stream
        self._streams = [new_stream() if on_gpu else None for _ in self._buffers]
        self._frames: dict[str, Any] = {}
        self.held_bytes = sum(it.nbytes for it in self._buffers)

    def publish(self, step: TrainingStep) -> list[Path]:
        frames = {}

        def compress(number: int, buffer: torch.Tensor) -> None:
            name, part = self._chunks[number]
            changes = words(step.old[name])[part] ^ words(step.new[name])[part]
            content = buffer[: len(changes)].copy_(changes).numpy()
            frame = self._zstd.ZstdCompressor(level=1).compress(content)
            frames[str(number)] = np.frombuffer(frame, np.uint8)

        self._for_each_chunk(compress)
        tensorlift.save(frames, self._file, durable=False)
        return [self._file]

    def fetch(self, step: TrainingStep) -> None:
        self._frames = tensorlift.load(self._file, framework="numpy")

    def apply(self, step: TrainingStep) -> None:
        def patch(number: int, buffer: torch.Tensor) -> None:
            name, part = self._chunks[number]
            target = words(self._server[name])[part]
            changes, frame = buffer[: len(target)], self._frames.pop(str(number))
            self._zstd.ZstdDecompressor().stream_reader(frame.data).readinto(changes.numpy())
            target ^= changes.to(target.device)

        self._for_each_chunk(patch)

    def _for_each_chunk(self, work: Callable[[int, torch.Tensor], None]) -> None:
        numbers = iter(range(len(self._chunks)))

        def take_turns(buffer: torch.Tensor, stream: Any) -> None:
            with torch.cuda.stream(stream) if stream is not None else nullcontext():
                for number in numbers:
                    work(number, buffer)

        _side_by_side(take_turns, self._buffers, self._streams)


class IndicesAndValues(Updater):
    """vLLM's way. Here the host copy is pinned, and is patched by every core before the pause."""

    loader, setting = "indices and values", "through a host copy"

    def __init__(self, server: Weights, history: Path, scratch: Path) -> None:
        super().__init__(server, history, scratch)
        self._copy = {
            name: torch.empty(it.shape, dtype=it.dtype, pin_memory=it.is_cuda).copy_(it)
            for name, it in server.items()
        }
        self.held_bytes = sum(it.nbytes for it in server.values())

    def publish(self, step: TrainingStep) -> list[Path]:
        changes = {}
        for name, new in step.new.items():
            places = (words(new) != words(step.old[name])).nonzero()[:, 0]
            changes[f"{name}.indices"] = places.int()
            changes[f"{name}.values"] = words(new)[places]
        tensorlift.save(changes, self._file, durable=False)
        return [self._file]

    def fetch(self, step: TrainingStep) -> None:
        changes = tensorlift.load(self._file, framework="numpy")

        def patch(name: str) -> None:
            words(self._copy[name]).numpy()[changes[f"{name}.indices"]] = changes[f"{name}.values"]

        _side_by_side(patch, list(self._copy))

    def apply(self, step: TrainingStep) -> None:
        for name, tensor in self._server.items():
            tensor.copy_(self._copy[name], non_blocking=True)


def _side_by_side(work: Callable[..., None], *arguments: Sequence[Any]) -> None:
    with ThreadPoolExecutor(usable_cpus()) as pool:
        list(pool.map(work, *arguments))
