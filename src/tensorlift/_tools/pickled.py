"""The one place that reads a pickle, and only through torch's `weights_only` loader."""

import ctypes
import importlib.util
import re
import warnings
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tensorlift._api.save_plan import Target, borrow_tensor, check_names
from tensorlift._format.dtypes import DTYPES
from tensorlift._frameworks import Outgoing, is_instance
from tensorlift._text import listed, printable, quoted
from tensorlift._tools.origins import Origin
from tensorlift._tools.pickle_files import Pickles, path_of
from tensorlift._tools.stored import PIECE_VALUES, Bytes
from tensorlift.errors import FormatError

# Before it, a crafted file could run code under weights_only: CVE-2025-32434 and CVE-2026-24747.
_OLDEST_SAFE_TORCH = "2.10"
# Where trainers keep the weights, beside the optimiser's state.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "module")
_MOST_LEVELS = 32


class PickledOrigin(Origin):
    def __init__(self, pickles: Pickles, key: str | None, held: ExitStack, progress: bool) -> None:
        self.name, self.notes = pickles.sources[0].name, []
        _check_torch(self.name)
        self._tensors: dict[str, Outgoing] = {}
        self._files: dict[str, str] = {}
        held_by_each = []
        for source in pickles.sources:
            content = _unpickled(source.name, path_of(source, held, progress))
            tensors = self._tensors_in(source.name, self._chosen(source.name, content, key))
            check_names(tensors, target := Target(source.name, None))
            if repeated := [name for name in tensors if name in self._tensors]:
                raise FormatError(f"{printable(source.name)}: it repeats {listed(repeated)}.")
            self._tensors |= {name: borrow_tensor(name, it, target) for name, it in tensors.items()}
            self._files |= dict.fromkeys(tensors, source.name)
            held_by_each.append(tensors.keys())
        if pickles.shard_index:
            pickles.shard_index.check(
                dict(zip(pickles.shard_index.files, held_by_each, strict=True))
            )
        self.specs = {name: tensor.spec for name, tensor in self._tensors.items()}
        self._sources = pickles.sources

    def file_of(self, tensor: str) -> str:
        return self._files[tensor]

    def metadata(self, replaced: Collection[str]) -> dict[str, str]:
        return {} if "format" in replaced else {"format": "pt"}

    def read(self, names: Sequence[str]) -> Generator[Iterator[Bytes], None, None]:
        return (self._pieces(self._tensors[name]) for name in names)

    def _pieces(self, tensor: Outgoing) -> Iterator[Bytes]:
        step = PIECE_VALUES * DTYPES[tensor.spec.dtype].bits // 8
        for block in tensor.blocks(from_gpu=False) if tensor.spec.nbytes else ():
            memory: Any = (ctypes.c_char * block.nbytes).from_address(block.address)
            memory.owner = block.owner
            whole = np.frombuffer(memory, np.uint8)
            yield from (whole[at : at + step] for at in range(0, block.nbytes, step))

    def check_unchanged(self) -> None:
        for source in self._sources:
            source.check_unchanged()

    def _chosen(self, file: str, content: Any, key: str | None) -> Any:
        """The part of a training checkpoint that is the weights."""
        entries = content if isinstance(content, Mapping) else {}
        if key is None:
            usual = [it for it in _USUAL_KEYS if isinstance(entries.get(it), Mapping)]
            if len(usual) > 1:
                raise ValueError(
                    f"{printable(file)}: the weights may be in {listed(usual)}. Choose with --key."
                )
            key = next(iter(usual), "")
        if not key:
            return content
        if key not in entries:
            names = listed([str(it) for it in entries])
            raise ValueError(f"{printable(file)}: it has no key {quoted(key)}, only {names}.")
        if others := [str(it) for it in entries if it != key]:
            self.notes.append(f"{printable(file)}: took {quoted(key)}, and left {listed(others)}")
        return entries[key]

    def _tensors_in(self, file: str, content: Any) -> dict[str, Any]:
        tensors: dict[str, Any] = {}
        others: list[str] = []
        seen: set[int] = set()

        def visit(path: tuple[str, ...], value: Any) -> None:
            name = ".".join(path) if path else "tensor"
            if is_instance(value, "torch", "Tensor"):
                if name in tensors:
                    raise FormatError(f"{printable(file)}: two tensors are named {quoted(name)}.")
                tensors[name] = value
            elif isinstance(value, Mapping | list | tuple) and value:
                # A pickle can hold itself, or one list a billion times over.
                if len(path) > _MOST_LEVELS or id(value) in seen:
                    others.append(name)
                    return
                seen.add(id(value))
                for key, it in value.items() if isinstance(value, Mapping) else enumerate(value):
                    visit((*path, str(key)), it)
            else:
                others.append(name)

        visit((), content)
        if not tensors:
            raise FormatError(f"{printable(file)}: it holds no tensors.")
        if others:
            self.notes.append(f"{printable(file)}: left out {listed(others)}: not new tensors")
        return tensors


def _check_torch(file: str) -> None:
    advice = f"pip install 'torch>={_OLDEST_SAFE_TORCH}'"
    if not importlib.util.find_spec("torch"):
        raise ModuleNotFoundError(f"{printable(file)}: reading a pickle needs torch: {advice}")
    import torch

    # This kind of str compares as a version.
    if not torch.__version__ >= _OLDEST_SAFE_TORCH:
        raise ValueError(
            f"{printable(file)}: with torch {torch.__version__}, a crafted pickle can run code "
            f"even under weights_only, so none is read. Upgrade first: {advice}"
        )


def _unpickled(file: str, path: str) -> Any:
    import torch

    with open(path, "rb") as start:
        mappable = start.read(2) == b"PK"
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.sparse.check_sparse_tensor_invariants(),  # type: ignore[no-untyped-call]
        ):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except MemoryError:
        raise
    except Exception as error:
        # torch's own text advises loading without weights_only.
        text = str(error)
    if found := re.search(r"GLOBAL (\S+)", text):
        cause = f"it holds a {quoted(found[1])}, and building that could run code"
    elif "TorchScript" in text:
        cause = "it is a TorchScript program, not weights"
    else:
        detail = text.rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        cause = f"it is damaged, cut short or not from torch.save: {quoted(detail)}"
    raise FormatError(f"{printable(file)}: torch's weights_only loader refuses it: {cause}.")
