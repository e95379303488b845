"""Telling from a few of its bytes that a tensor changes wholly, as an optimizer's moments do.

Such a tensor is stored whole without a comparison. A wrong guess costs bytes or time, and no more.
"""

from collections.abc import Container, Mapping
from contextlib import closing

from tensorlift._encodings.delta.record import word_bytes
from tensorlift._encodings.supply import Supply
from tensorlift._pump import File
from tensorlift._pump.blocks import BlockWriter

_RUNS, _RUN_BYTES = 4, 4096
_LEAST_BYTES = 64 << 10  # A smaller tensor is simply compared.


def take_samples(supply: Supply, but: Container[str]) -> dict[str, bytes]:
    """Of each large tensor whose bytes can be had without a cast or a copy."""
    names = [
        name
        for name, it in supply.held.items()
        if name not in but and it.contiguous and it.spec.nbytes >= _LEAST_BYTES
    ]
    if not names:
        return {}
    size = _RUNS * _RUN_BYTES
    content = bytearray(len(names) * size)
    with (
        closing(File.in_memory(supply.location, content)) as file,
        closing(BlockWriter(supply.io)) as writer,
    ):
        for number, (name, blocks) in enumerate(supply.own_blocks(names)):
            block = next(blocks)
            step = block.nbytes // _RUNS // 16 * 16
            for run in range(_RUNS):
                at = number * size + run * _RUN_BYTES
                writer.put(
                    file, at, name, block, run * step + step // 2, min(_RUN_BYTES, step // 2)
                )
        writer.run()
    return {name: bytes(content[n * size : (n + 1) * size]) for n, name in enumerate(names)}


def mostly_changed(supply: Supply, old: Mapping[str, bytes], new: Mapping[str, bytes]) -> set[str]:
    import numpy as np

    changed = set()
    for name in old.keys() & new.keys():
        word = f"u{word_bytes(supply.specs[name].dtype)}"
        if (np.frombuffer(old[name], word) != np.frombuffer(new[name], word)).mean() > 0.5:
            changed.add(name)
    return changed
