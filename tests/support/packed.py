"""Weights that pack, and a reader of packed files that follows docs/packing.md and nothing else."""

import json
from pathlib import Path

import numpy as np
import torch

from support.files import file_bytes, random_tensor, split_file

KEY = "tensorlift.packed"
FRAME = 1 << 18


def weights(*shape, dtype=torch.bfloat16, seed=0):
    """As trained weights are, but one value in a hundred is random bits, NaNs included."""
    generator = torch.Generator().manual_seed(seed)
    values = (0.02 * torch.randn(shape, generator=generator)).to(dtype)
    integers = torch.int16 if dtype == torch.bfloat16 else torch.int32
    odd = values.view(integers).view(-1)[::101]
    odd.copy_(random_tensor(odd.shape, integers, seed))
    return values


def packable_model():
    return {
        "embedding": weights(1100, 1021),
        "exact": weights(2, FRAME, seed=1),
        "master": weights(5, 61, 1001, dtype=torch.float32, seed=2),
        "norm": weights(4097, seed=3),
        "bias": weights(100, seed=4),
        "noise": random_tensor((300, 300), torch.bfloat16),
        "half": weights(300, 300).half(),
        "step": torch.tensor(7),
        "nothing": torch.empty(0, 3, dtype=torch.bfloat16),
    }


PACKED_NAMES = {"embedding", "exact", "master", "norm"}


class StoredFile:
    """A packed file taken apart, to be read or to be damaged."""

    def __init__(self, path):
        text, data = split_file(Path(path).read_bytes())
        self.header, self.data = json.loads(text), bytearray(data)
        self.record = json.loads(self.header["__metadata__"][KEY])

    def bytes_of(self, name):
        return np.frombuffer(self.data, np.uint8)[slice(*self.header[name]["data_offsets"])]

    def write(self, path):
        compact = json.dumps(self.record, separators=(",", ":"))  # As it was sealed.
        text = self.record if isinstance(self.record, str) else compact
        self.header["__metadata__"][KEY] = text
        Path(path).write_bytes(file_bytes(self.header, bytes(self.data)))
        return path

    def decode(self, name):
        """The bytes of the real tensor."""
        assert self.record["version"] == 1
        tensor, stored = self.record["tensors"][name], self.bytes_of(name)
        left, parts = int(np.prod(tensor["shape"])), []
        for frame in np.split(stored, np.cumsum(tensor["frames"])[:-1]):
            parts.append(_decode_frame(frame, min(left, 262_144), tensor["dtype"]))
            left -= 262_144
        return b"".join(parts)


def _decode_frame(frame, n, dtype):
    count, size = -(-n // 1024), {"BF16": 1408, "F32": 3456}[dtype]
    table, ends = frame[:8], frame[8 : 8 + 4 * count].view("<u4")
    start = -(-(8 + 4 * count) // 16) * 16
    blocks = frame[start : start + count * size].reshape(count, size)
    escapes = frame[start + count * size :]

    planes = np.unpackbits(blocks[:, :384], axis=1, bitorder="little").reshape(count, 3, 1024)
    codes = planes[:, 0] | planes[:, 1] << 1 | planes[:, 2] << 2
    assert (np.cumsum((codes == 0).sum(axis=1)) == ends).all()
    assert len(escapes) == -(-int(ends[-1]) // 16) * 16
    exponents = table[codes].astype("<u4")
    exponents[codes == 0] = escapes[: ends[-1]]
    rests = blocks[:, 384:1408].astype("<u4")
    tops = (rests & 0x80) << 8 | exponents << 7 | rests & 0x7F

    # What the page asks of a writer.
    counts = np.bincount(exponents.ravel()[:n], minlength=256)
    assert table.tolist() == [0, *np.argsort(-counts, kind="stable")[:7]]
    assert ((codes == 0) == ~np.isin(exponents, table[1:])).all()
    assert (codes.ravel()[n:] == 1).all()
    assert not rests.ravel()[n:].any()
    assert not frame[8 + 4 * count : start].any()
    assert not escapes[ends[-1] :].any()

    if dtype == "BF16":
        return tops.astype("<u2").ravel()[:n].tobytes()
    return (tops << 16 | blocks[:, 1408:].copy().view("<u2")).ravel()[:n].tobytes()
