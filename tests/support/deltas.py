"""Driving the codec of deltas with tensors, and a reader written from docs/delta-format.md."""

import json

import numpy as np
import torch
from fastcrc.crc32 import iscsi

from tensorlift._encodings.delta.codec import Changes, DeltaCodec, ViewPair, WordView
from tensorlift._encodings.delta.record import TensorDelta, encode_record
from tensorlift._format.dtypes import CODES, header_shape
from tensorlift._format.layout import Layout
from tensorlift._pump import IO, DriverStream, driver_reaches


def code_of(tensor):
    return CODES[str(tensor.dtype).removeprefix("torch.")]


def bytes_of(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def view_of(tensor, shape=None, part=None):
    """`tensor` holds that part of a tensor of this shape."""
    shape, part = shape or tensor.shape, part or list(map(range, tensor.shape))
    return WordView.of_part(tensor.data_ptr(), code_of(tensor), shape, part, tensor.stride())


def stepped(tensor, share, seed=0):
    """As after a step of training: some bytes go up or down by 1, and a few change at random."""
    random = np.random.default_rng(seed)
    raw = np.frombuffer(bytearray(bytes_of(tensor)), np.uint8)
    low = raw[:: tensor.itemsize]
    chosen = random.random(len(low)) < share
    low[chosen] += random.choice(np.array([1, 255], np.uint8), chosen.sum())
    wild = random.integers(0, max(len(raw), 1), int(len(low) * share / 20))
    raw[wild] = random.integers(0, 256, len(wild))
    return torch.from_numpy(raw).view(tensor.dtype).view(tensor.shape) if len(raw) else tensor


class Bench:
    def __init__(self, device="cpu", put=torch.clone):
        self.put, self.codec, self._alive = put, None, []
        if device == "cpu":
            self.codec = DeltaCodec(IO(threads=3))
        elif driver_reaches(0):
            self.codec = DeltaCodec(IO(), DriverStream(0))

    def hash(self, *views):
        return self.codec.hash("file", views)

    def find(self, *pairs, most=None):
        work = [ViewPair("w", before, after, most) for before, after in pairs]
        nbytes = self.codec.scratch_bytes(sum(it.after.words for it in work), len(work))
        scratch = self.put(torch.empty(nbytes, dtype=torch.uint8))
        return self.codec.find("file", work, scratch.data_ptr(), nbytes)

    def changes(self, blocks, content, name="w"):
        """At an odd address, and with nothing after them."""
        self._alive.append(
            self.put(torch.frombuffer(bytearray(b"\0" + content), dtype=torch.uint8))
        )
        return Changes("file", name, self._alive[-1].data_ptr() + 1, blocks)


def write_delta(path, base, old, new, metadata=None):
    bench, tensors, contents = Bench(), {}, {}
    for name, tensor in new.items():
        kind = (code_of(tensor), header_shape(code_of(tensor), tuple(tensor.shape)))
        tensors[name] = TensorDelta(*kind, *bench.hash(view_of(tensor)))
        contents[name] = bytes_of(tensor)
        if name in old and (old[name].dtype, old[name].shape) == (tensor.dtype, tensor.shape):
            [found] = bench.find((view_of(old[name]), view_of(tensor)))
            if found.blocks is not None:
                tensors[name] = TensorDelta(*kind, found.after, found.before, found.blocks)
                contents[name] = found.content
    specs = {name: it.stored for name, it in tensors.items()}
    layout = Layout(specs, (metadata or {}) | encode_record(base, tensors), checksums=True)
    checksums = {name: iscsi(it) for name, it in contents.items()}
    header = layout.header(checksums, [layout.digest(checksums)])
    path.write_bytes(header + b"".join(contents[name] for name in layout.entries))
    return tensors


# From here on, nothing comes from tensorlift.


def hash_by_the_page(words, first=0):
    return int(shares_by_the_page(np.arange(first, first + len(words)), words).sum())


def shares_by_the_page(indices, words):
    x = (indices.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + words
    x ^= x >> np.uint64(32)
    x *= np.uint64(2) * x + np.uint64(1)
    x ^= x >> np.uint64(32)
    x *= np.uint64(2) * x + np.uint64(1)
    return x ^ (x >> np.uint64(32))


def changes_by_the_page(block, words):
    """Each position and difference. Raises ValueError where the block is damaged."""

    def require(rule):
        if not rule:
            raise ValueError("damaged")

    def take(count):
        require(count <= len(bits))
        return sum(bits.pop() << place for place in range(count))

    def code(k):
        z = 0
        while not take(1):
            z += 1
        require(k + z <= 32)
        return 2 ** (k + z - 1) + take(k + z - 1) if z else take(k)

    count = int.from_bytes(block[:4], "little")
    groups = -(-count // 128)
    changes, start = [], 4 + 8 * groups
    require(count and start <= len(block))
    for position, end in np.frombuffer(block[4:start], "<u4").reshape(-1, 2).tolist():
        require(start + 2 <= end <= len(block))
        gap_order, size_order = block[start : start + 2]
        require(gap_order <= 31 and size_order <= 31)
        content = np.frombuffer(block[start + 2 : end], np.uint8)
        bits = np.unpackbits(content, bitorder="little").tolist()[::-1]
        for left in reversed(range(min(128, count - len(changes)))):
            negative, size = take(1), code(size_order)
            require(size < 2**31 and (changes[-1][0] if changes else -1) < position < words)
            changes.append((position, -(size + 1) if negative else size + 1))
            if left:
                position += code(gap_order) + 1
        require(len(bits) < 8)
        start = end
    require(start == len(block))
    return changes


def read_by_the_page(path):
    """The dtype, shape and bytes of each tensor of one file, which is plain or a delta."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    metadata = header.pop("__metadata__", {})
    stored = {name: content[start:][slice(*it["data_offsets"])] for name, it in header.items()}
    if "tensorlift.delta" not in metadata:
        return {name: (it["dtype"], it["shape"], stored[name]) for name, it in header.items()}
    record = json.loads(metadata["tensorlift.delta"])
    assert record["version"] == 1
    assert metadata["tensorlift.packed"] == '{"version":2}'
    named = record["base"]
    place = (path.parent if named["beside"] == "file" else path.parent.parent) / named["name"]
    base = read_by_the_page(place / f"{named['stem']}.safetensors" if "stem" in named else place)

    tensors = {}
    for name, it in record["tensors"].items():
        data, dtype = stored[name], it["dtype"]
        assert header[name]["shape"] == [len(data), 1][: 2 if len(it["shape"]) < 2 else 1]
        width = 2 if dtype.endswith("16") else 4 if dtype.endswith(("32", "64")) else 1
        words = np.frombuffer(base[name][2] if "before" in it else data, f"<u{width}").copy()
        if "before" in it:
            assert base[name][:2] == (dtype, it["shape"])
            assert hash_by_the_page(words) == int(it["before"], 16)
        for first, span, size, checksum in it.get("blocks", []):
            block, data = data[:size], data[size:]
            assert iscsi(block) == checksum
            for position, difference in changes_by_the_page(block, span):
                words[first + position] = (int(words[first + position]) + difference) % 256**width
        assert hash_by_the_page(words) == int(it["after"], 16)
        tensors[name] = (dtype, it["shape"], words.tobytes())
    return tensors
