"""A digest of every byte of a tensor, which a GPU computes faster than it could copy them out."""

import functools
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import torch

from tensorlift._bench.cuts import CUTS
from tensorlift._format.entries import Entry
from tensorlift._frameworks.torch import torch_dtype, torch_shape
from tensorlift._os.files import read_into
from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.resolve import open_shard
from tensorlift._storage.tree import Shard

_BLOCK_BYTES = 16 << 20


class Expected(NamedTuple):
    digests: dict[str, str]
    nbytes: int


def digests_of_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    return {name: _digest(tensor) for name, tensor in tensors.items()}


def expected_of_files(
    files: Sequence[str], device: str, cuts: Collection[str] = ("whole",)
) -> dict[str, Expected]:
    """What a loader must produce under each cut, from plain reads that owe nothing to the pump."""

    def describe(shard: Shard, entry: Entry) -> dict[str, tuple[str, int]]:
        tensor = _read(shard, entry, device)
        return {cut: (_digest(made := CUTS[cut](tensor)), made.nbytes) for cut in cuts}

    found: dict[str, dict[str, tuple[str, int]]] = {}
    for shard in map(open_shard, files):
        with closing(shard.source), ThreadPoolExecutor(8) as pool:
            entries = shard.header.entries
            described = pool.map(functools.partial(describe, shard), entries.values())
            found.update(zip(entries, described, strict=True))
    return {
        cut: Expected(
            {name: each[cut][0] for name, each in found.items()},
            sum(each[cut][1] for each in found.values()),
        )
        for cut in cuts
    }


def _read(shard: Shard, entry: Entry, device: str) -> torch.Tensor:
    assert isinstance(shard.source, LocalSource)
    first = shard.header.data_start + entry.data_offsets[0]
    whole = torch.empty(entry.nbytes, dtype=torch.uint8, device=device)
    buffer = torch.empty(min(entry.nbytes, _BLOCK_BYTES), dtype=torch.uint8)
    for at in range(0, entry.nbytes, _BLOCK_BYTES):
        block = buffer[: entry.nbytes - at]
        if read_into(shard.source.file.fileno(), block.numpy().data, first + at) != len(block):
            shard.source.check_unchanged()
        whole[at : at + len(block)].copy_(block)
    return (
        whole.as_strided((entry.nbytes,), (1,))
        .view(torch_dtype(entry.dtype))
        .view(torch_shape(entry))
    )


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (_BLOCK_BYTES // 8,), generator=generator) | 1).to(device)


def _digest(tensor: torch.Tensor) -> str:
    """Each step is one-to-one, so a change within any one 8-byte word changes the result."""
    flat = tensor.reshape(-1).view(torch.uint8) if tensor.numel() else tensor
    sums = []
    for at in range(0, tensor.nbytes, _BLOCK_BYTES):
        block = flat[at : at + _BLOCK_BYTES]
        if len(block) % 8 or block.data_ptr() % 8 or block.storage_offset() % 8:
            block = torch.cat([block, block.new_zeros(-len(block) % 8)])
        words = block.view(torch.int64)
        mixed = words * _weights(block.device)[: len(words)]
        mixed ^= (mixed >> 32).bitwise_and_(0xFFFF_FFFF)
        sums.append(mixed.sum())
    return f"{tensor.dtype} {tuple(tensor.shape)} {torch.stack(sums).tolist() if sums else []}"
