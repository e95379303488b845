"""Making safetensors files, and comparing what loads from them."""

import contextlib
import json
import math
import os
from pathlib import Path

import torch
from safetensors.torch import load_file, save, save_file

DTYPE_NAMES = """uint64 int64 float64 complex64 float32 uint32 int32 bfloat16 float16 uint16 int16
    float8_e5m2fnuz float8_e4m3fnuz float8_e8m0fnu float8_e4m3fn float8_e5m2 int8 uint8
    float4_e2m1fn_x2 bool"""
DTYPES = [getattr(torch, name) for name in DTYPE_NAMES.split() if hasattr(torch, name)]
FP4 = getattr(torch, "float4_e2m1fn_x2", None)


def random_tensor(shape, dtype=torch.float32, seed=0):
    """Random bits, NaNs included."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    high = 2 if dtype == torch.bool else 256
    bits = torch.randint(high, (size,), dtype=torch.uint8, generator=generator)
    return bits.view(dtype).view(shape)


def model_like(megabytes=12, seed=0):
    """Large tensors that span many chunks, among small ones that share a chunk."""
    tensors = {
        "embedding": random_tensor((megabytes << 7, 1021), torch.float32, seed),
        "head": random_tensor((megabytes << 8, 1024), torch.bfloat16, seed + 1),
        "step": random_tensor((), torch.int64, seed + 2),
        "nothing": random_tensor((0, 3)),
        "mask": random_tensor((7,), torch.bool, seed + 3),
    }
    for layer in range(150):
        tensors[f"layer.{layer}"] = random_tensor((layer % 5 + 1, 256), torch.half, seed + layer)
    return tensors


def file_bytes(header, data=b""):
    if isinstance(header, dict):
        header = json.dumps(header, separators=(",", ":"))
    text = header.encode() if isinstance(header, str) else header
    return len(text).to_bytes(8, "little") + text + data


def split_file(content):
    length = int.from_bytes(content[:8], "little")
    return content[8 : 8 + length], content[8 + length :]


def write_file(path, tensors, *, shift=0, metadata=None):
    """As safetensors writes it, with the data moved `shift` bytes off its alignment."""
    header, data = split_file(save(tensors, metadata))
    Path(path).write_bytes(file_bytes(header + b" " * shift, data))
    return path


def write_sharded(folder, tensors, shards=3, stem="model", variant=""):
    folder.mkdir(exist_ok=True)
    weight_map = {}
    for shard in range(shards):
        file = f"{stem}{variant}-{shard + 1:05}-of-{shards:05}.safetensors"
        names = list(tensors)[shard::shards]
        save_file({n: tensors[n] for n in names}, folder / file, {"format": "pt", "n": str(shard)})
        weight_map |= dict.fromkeys(names, file)
    index = folder / f"{stem}.safetensors.index{variant}.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index


def read_as_transformers(folder):
    """By its rule, with safetensors' reader: the single file, or else the index's shards."""
    files = {"model.safetensors"}
    if not (folder / "model.safetensors").exists():
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        files = set(index["weight_map"].values())
    return {name: t for file in files for name, t in load_file(folder / file).items()}


def raw(tensor):
    if not isinstance(tensor, torch.Tensor):
        return tensor.tobytes()
    if tensor.numel() == 0:
        return b""
    packed = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return packed.view(-1).view(torch.uint8).numpy().tobytes()


def _same_bytes(one, other):
    """A block at a time, since whole copies of large tensors spend their time on page faults."""
    one, other, block = _bytes_of(one), _bytes_of(other), 1 << 16
    return len(one) == len(other) and all(
        bytes(one[at : at + block]) == bytes(other[at : at + block])
        for at in range(0, len(one), block)
    )


def _bytes_of(tensor):
    plain = isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.is_contiguous()
    if not plain or tensor.numel() < 2 or tensor.is_conj() or tensor.is_neg():
        return memoryview(raw(tensor))
    return memoryview(tensor.detach().view(-1).view(torch.uint8).numpy())


def assert_same(found, expected):
    """Names, dtypes, shapes and every bit."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        identical = _same_bytes(found[name], tensor)
        assert identical, name


def bytes_read_by_process():
    return int(Path("/proc/self/io").read_text().split()[1])


def open_descriptors():
    """Without sockets, which the clients of earlier tests close in their own time."""
    count = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += not os.readlink(link).startswith("socket:")
    return count


def pump_threads():
    """A joined thread stays listed for a moment, while the kernel takes it apart."""
    exiting, count = 4, 0  # The kernel's PF_EXITING.
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            head, _, fields = (task / "stat").read_text().rpartition(")")
            count += head.endswith("(tensorlift") and not int(fields.split()[6]) & exiting
    return count
