"""The tensors in torch's pickles, as the input of a conversion."""

import ctypes
import itertools
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tensorlift._cli.convert.find_pickles import Pickles, path_of
from tensorlift._cli.convert.inputs import Input
from tensorlift._cli.convert.unpickle import check_torch, unpickled
from tensorlift._cli.raw_checkpoint import Bytes, piece_bytes
from tensorlift._frameworks import Outgoing, is_instance
from tensorlift._save.plan import borrow_tensor, check_names
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import FormatError

# Where trainers keep the weights, beside the optimiser's state.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "module")
_OPTIMISER_KEYS = ("optimizer", "optimizer_state_dict", "optim", "opt")
_MOST_LEVELS = 32
_MOST_VALUES = 2_000_000  # A small pickle can hold one list a billion times over.


class PickleInput(Input):
    def __init__(
        self, pickles: Pickles, key: str | None, held: ExitStack, *, verify: bool, progress: bool
    ) -> None:
        self.name, self.notes = pickles.sources[0].name, []
        check_torch(self.name)
        self._tensors: dict[str, Outgoing] = {}
        self._files: dict[str, str] = {}
        held_by_each = []
        for source in pickles.sources:
            path = path_of(source, held, progress)
            held.callback(self._tensors.clear)  # Windows removes no download that is still mapped.
            content = unpickled(source.name, path, verify=verify, progress=progress)
            tensors = self._tensors_in(source.name, self._chosen(source.name, content, key))
            check_names(tensors, source.name)
            if repeated := [name for name in tensors if name in self._tensors]:
                raise FormatError(f"{printable(source.name)}: it repeats {listed(repeated)}.")
            self._tensors |= {
                name: borrow_tensor(name, it, source.name) for name, it in tensors.items()
            }
            self._files |= dict.fromkeys(tensors, source.name)
            held_by_each.append({name: self._tensors[name].spec for name in tensors})
        if index := pickles.shard_index:
            shards = dict(zip(index.files, held_by_each, strict=True))
            self.notes += filter(None, [index.settle(shards, lambda *_: False).warning])
        self.specs = {name: tensor.spec for name, tensor in self._tensors.items()}
        self._sources = pickles.sources
        self.files = [source.name for source in pickles.sources]

    def file_of(self, tensor: str) -> str:
        return self._files[tensor]

    def metadata(self, replaced: Collection[str]) -> dict[str, str]:
        return {} if "format" in replaced else {"format": "pt"}

    def metadata_of_files(self) -> list[dict[str, str]]:
        return [self.metadata(())]

    def read(self, names: Sequence[str]) -> Generator[Iterator[Bytes], None, None]:
        return (self._pieces(self._tensors[name]) for name in names)

    def _pieces(self, tensor: Outgoing) -> Iterator[Bytes]:
        step = piece_bytes(tensor.spec.dtype)
        for block in tensor.blocks(from_gpu=False) if tensor.spec.nbytes else ():
            memory: Any = (ctypes.c_char * block.nbytes).from_address(block.address)
            memory.owner = block.owner
            whole = np.frombuffer(memory, np.uint8)
            yield from (whole[at : at + step] for at in range(0, block.nbytes, step))

    def check_unchanged(self) -> None:
        for source in self._sources:
            source.check_unchanged()

    def close(self) -> None:
        self._tensors.clear()
        for source in self._sources:
            source.close()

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
            if not key and any(isinstance(entries.get(it), Mapping) for it in _OPTIMISER_KEYS):
                cause = "took everything, an optimiser's state too. --key takes one entry"
                self.notes.append(f"{printable(file)}: {cause}")
        if not key:
            return content
        first, _, rest = key.partition(".")
        if key not in entries and first and rest:
            return self._chosen(file, self._chosen(file, content, first), rest)
        if key not in entries:
            names = listed([str(it) for it in entries])
            raise ValueError(f"{printable(file)}: it has no key {quoted(key)}, only {names}.")
        if others := [str(it) for it in entries if it != key]:
            self.notes.append(f"{printable(file)}: took {quoted(key)}, and left {listed(others)}")
        return entries[key]

    def _tensors_in(self, file: str, content: Any) -> dict[str, Any]:
        tensors: dict[str, Any] = {}
        others: list[str] = []
        inside: set[int] = set()
        visits = itertools.count()

        def visit(path: tuple[str, ...], value: Any) -> None:
            if len(path) > _MOST_LEVELS or next(visits) > _MOST_VALUES:
                raise FormatError(
                    f"{printable(file)}: it has over {_MOST_LEVELS} levels or {_MOST_VALUES:,} "
                    "values. Choose a part with --key."
                )
            name = ".".join(path) if path else "tensor"
            if is_instance(value, "torch", "Tensor"):
                if name in tensors:
                    raise FormatError(f"{printable(file)}: two tensors are named {quoted(name)}.")
                tensors[name] = value
            elif isinstance(value, Mapping | list | tuple) and value and id(value) not in inside:
                inside.add(id(value))
                for key, it in value.items() if isinstance(value, Mapping) else enumerate(value):
                    visit((*path, str(key)), it)
                inside.remove(id(value))
            else:
                others.append(name)

        visit((), content)
        if not tensors:
            raise FormatError(f"{printable(file)}: it holds no tensors.")
        if others:
            self.notes.append(f"{printable(file)}: left out {listed(others)}: not tensors")
        # Emptied, since `visit` refers to itself and would keep the file mapped until a collection.
        return {name: tensors.pop(name) for name in list(tensors)}
