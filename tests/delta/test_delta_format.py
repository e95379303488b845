"""The file: its record, what other readers make of it, and a reader written from the page."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support.deltas import (
    Bench,
    bytes_of,
    code_of,
    hash_by_the_page,
    read_by_the_page,
    stepped,
    view_of,
    write_delta,
)

import tensorlift
from tensorlift._encodings.delta.record import (
    DELTA_KEY,
    Base,
    ChangeBlock,
    TensorDelta,
    encode_record,
    read_record,
)
from tensorlift._encodings.packed import record as packing
from tensorlift._format.dtypes import CODES
from tensorlift._format.header import Header, InvalidRecordError

PAGE = (Path(__file__).parents[2] / "docs" / "delta-format.md").read_text(encoding="utf-8")
BASE = Base("file", "base.safetensors")


def stored(path):
    content = bytearray(path.read_bytes())
    header = Header(str(path), len(content), lambda at, length: content[at : at + length])
    return header.metadata, header.entries


def test_reader_from_the_page_follows_a_chain_of_every_dtype(tmp_path):
    raw = torch.randint(256, [40, 64], dtype=torch.uint8, generator=torch.manual_seed(0))
    names = [it for it in CODES if hasattr(torch, it) and not it.startswith("float4")]
    first = {name: raw.clone().view(getattr(torch, name)) for name in names if name != "bool"}
    first |= {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3), "gone": torch.ones(2)}
    second = {name: stepped(it, 0.2) for name, it in first.items() if name != "gone"}
    third = second | {"new": torch.arange(5), "uint8": raw.T.contiguous(), "int8": ~second["int8"]}
    third["bfloat16"] = stepped(second["bfloat16"], 0.01, seed=1)
    for name in "abc":
        (tmp_path / name).mkdir()
    tensorlift.save(first, tmp_path / "a")
    write_delta(tmp_path / "b" / "1.safetensors", Base("folder", "a", "model"), first, second)
    path = tmp_path / "b" / "2.safetensors"
    written = write_delta(path, Base("file", "1.safetensors"), second, third)

    assert read_by_the_page(path) == {
        name: (code_of(it), list(it.shape), bytes_of(it)) for name, it in third.items()
    }
    states = {name: it.state for name, it in written.items() if it.state != "unchanged"}
    assert states == {"new": "whole", "uint8": "whole", "int8": "whole", "bfloat16": "changed"}
    _, record = read_record(*stored(path))
    assert encode_record(*record) == encode_record(Base("file", "1.safetensors"), written)


def test_bytes_and_hashes_are_fixed_for_good():
    [digits] = re.findall("have the hash `(.*)`", PAGE)
    old, new = torch.tensor([[1, 2, 3], [2, 2, -5]], dtype=torch.int16)
    [found] = Bench().find((view_of(old), view_of(new)), most=3)
    assert found.before == hash_by_the_page(np.array([1, 2, 3], "<u2")) == int(digits, 16)
    # +1 is 0 1, the gap of 1 is 01, and -8 is 1 0001 11.
    assert found.content.hex(" ", -4) == "02000000 00000000 10000000 00001a07"


def test_example_on_the_page_is_a_record():
    [example] = re.findall("```json\n(.*?)```", PAGE, re.DOTALL)
    tensors = {
        name: TensorDelta(
            it["dtype"],
            tuple(it["shape"]),
            int(it["after"], 16),
            int(it["before"], 16) if "before" in it else None,
            [ChangeBlock(*block) for block in it.get("blocks", [])],
        )
        for name, it in json.loads(example)["tensors"].items()
    }
    text = encode_record(Base(**json.loads(example)["base"]), tensors)[DELTA_KEY]
    assert text == re.sub(r"\s", "", example)
    assert all(name == it.state for name, it in tensors.items())


@pytest.mark.parametrize("share", [0, 0.1, 1], ids=["unchanged", "changed", "whole"])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (300,), (300, 1), (20, 30)], ids=str)
def test_no_other_reader_takes_it_for_weights(tmp_path, shape, share):
    model = torch.nn.Module()
    model.register_buffer("w", torch.zeros(shape, dtype=torch.uint8))
    path = tmp_path / "delta.safetensors"
    write_delta(path, BASE, {"w": model.w}, {"w": stepped(model.w, share)})
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(safetensors.torch.load_file(path), strict=False)
    # This is all that a release from before deltas makes of it.
    with pytest.raises(InvalidRecordError, match="Upgrade tensorlift"):
        packing.read_record(*stored(path))


def test_transformers_refuses_a_delta_without_changes(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = tensorlift.load(path)
    write_delta(path, BASE, tensors, tensors, {"format": "pt"})
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.GPT2Model.from_pretrained(tmp_path)


@pytest.fixture
def header(tmp_path):
    old = {"w": torch.zeros(30, 20, dtype=torch.int16), "same": torch.ones(3)}
    new = old | {"w": stepped(old["w"], 0.1), "new": torch.ones(2, 2)}
    write_delta(tmp_path / "delta.safetensors", BASE, old, new, {"note": "kept"})
    return stored(tmp_path / "delta.safetensors")


NO_NAMES = ["", ".", "..", ".. ", "../a", "/a", "a/b", "a\\b", "a\0", "a\n", "s3://a", "a" * 256]


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("version", 2, "version 2 of the format.*Upgrade"),
        ("version", 0, "no version 0"),
        ("more", 1, "unknown field"),
        *[
            (f"base.{key}", it, "cannot have the name")
            for it in NO_NAMES
            for key in ("name", "stem")
        ],
        ("base.variant", "fp16", "needs a stem"),
        ("base.beside", "root", "root"),
        ("base.digests", ["x"], "digests"),
        ("tensors", {}, "not both"),
        ("tensors.w.dtype", "F7", "dtype"),
        ("tensors.w.shape", [30, 19], "do not fit"),
        ("tensors.same.shape", [1 << 40, 1 << 40], "impossible"),
        ("tensors.same.shape", [1 << 40, 1 << 40, 0], "impossible"),
        ("tensors.same.dtype", "F4", "impossible"),
        ("tensors.same.after", "0" * 16, "no changes"),
        ("tensors.same.after", "0" * 16 + "\n", "after"),
        ("tensors.new.shape", [2, 3], "does not hold"),
        ("tensors.new.blocks", [[0, 1, 16, 0]], "do not fit"),
        ("tensors.w.blocks", [[0, 600, 15, 0]], "does not hold"),
        ("tensors.w.blocks", [[0, 600, 15]], "length"),
        ("tensors.w.blocks", [[0, 600, 15, 0, 0]], "length"),
        ("tensors.w.blocks", [[-1, 600, 15, 0]], "blocks"),
        ("tensors.w.blocks", [[0, 1 << 32, 15, 0]], "blocks"),
    ],
    ids=lambda it: ascii(it)[:20],
)
def test_record_that_breaks_a_rule_is_refused(header, place, value, message):
    metadata, entries = header
    node = record = json.loads(metadata[DELTA_KEY])
    *path, key = place.split(".")
    for step in path:
        node = node[step]
    node[key] = value
    with pytest.raises(InvalidRecordError, match=message):
        read_record(metadata | {DELTA_KEY: json.dumps(record)}, entries)


@pytest.mark.parametrize("key", ["tensorlift.packed", "tensorlift.seal", "tensorlift.crc32c"])
def test_delta_needs_its_guard_and_its_checksums(header, key):
    metadata, entries = header
    rest, _ = read_record(metadata, entries)
    assert rest.keys() == {"note", "tensorlift.seal", "tensorlift.crc32c"}
    del metadata[key]
    with pytest.raises(InvalidRecordError, match="not valid"):
        read_record(metadata, entries)


def test_part_needs_only_the_blocks_that_span_it():
    blocks = [ChangeBlock(0, 100, 20, 0), ChangeBlock(200, 100, 30, 0), ChangeBlock(50, 200, 40, 0)]
    tensor = TensorDelta("U8", (300,), 1, 2, blocks)
    assert tensor.blocks_between(100, 200) == [(50, blocks[2])]
    assert tensor.blocks_between(99, 201) == list(zip([0, 20, 50], blocks, strict=True))
    assert tensor.blocks_between(60, 60) == []
