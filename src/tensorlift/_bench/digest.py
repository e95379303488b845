"""A digest of every byte of a tensor, which a GPU computes faster than it could copy them out."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import torch

from tensorlift._format.entries import Entry
from tensorlift._frameworks.torch import torch_dtype, torch_shape
from tensorlift._storage.shards import Shard, open_shard

_BLOCK_BYTES = 16 << 20


def digests_of_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    def digest(tensor: torch.Tensor) -> str:
        flat = tensor.reshape(-1).view(torch.uint8) if tensor.numel() else tensor
        blocks = (flat[at : at + _BLOCK_BYTES] for at in range(0, tensor.nbytes, _BLOCK_BYTES))
        return _digest(tensor.dtype, tensor.shape, blocks)

    return {name: digest(tensor) for name, tensor in tensors.items()}


def digests_of_files(files: Sequence[str], device: str) -> dict[str, str]:
    """What a loader must produce, from plain reads that owe nothing to the pump."""

    def digest(shard: Shard, entry: Entry) -> str:
        begin, end = (shard.header.data_start + offset for offset in entry.data_offsets)
        starts = range(begin, end, _BLOCK_BYTES)
        blocks = (_read(shard, at, min(_BLOCK_BYTES, end - at)).to(device) for at in starts)
        return _digest(torch_dtype(entry.dtype), torch_shape(entry), blocks)

    digests: dict[str, str] = {}
    for shard in map(open_shard, files):
        with closing(shard.source), ThreadPoolExecutor(8) as pool:
            entries = shard.header.entries
            found = pool.map(functools.partial(digest, shard), entries.values())
            digests.update(zip(entries, found, strict=True))
    return digests


def _read(shard: Shard, offset: int, length: int) -> torch.Tensor:
    block = torch.empty(length, dtype=torch.uint8)
    if os.preadv(shard.source.file.fileno(), [block.numpy().data], offset) != length:
        shard.source.check_unchanged()
    return block


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (_BLOCK_BYTES // 8,), generator=generator) | 1).to(device)


def _digest(dtype: torch.dtype, shape: Sequence[int], blocks: Iterable[torch.Tensor]) -> str:
    """Each step is one-to-one, so a change within any one 8-byte word changes the result."""
    sums = []
    for block in blocks:
        if len(block) % 8 or block.data_ptr() % 8 or block.storage_offset() % 8:
            block = torch.cat([block, block.new_zeros(-len(block) % 8)])
        words = block.view(torch.int64)
        mixed = words * _weights(block.device)[: len(words)]
        mixed ^= (mixed >> 32).bitwise_and_(0xFFFF_FFFF)
        sums.append(mixed.sum())
    return f"{dtype} {tuple(shape)} {torch.stack(sums).tolist() if sums else []}"
