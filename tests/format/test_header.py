"""Headers get safetensors' verdict, and a message that helps."""

import gzip
import io
import json
import pickle

import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import file_bytes, split_file

import tensorlift


def entry(dtype='"U8"', shape="[1]", offsets="[0,1]", extra=""):
    return f'{{"dtype":{dtype},"shape":{shape},"data_offsets":{offsets}{extra}}}'


def one(**fields):
    return f'{{"a":{entry(**fields)}}}'


def verdict_of_reference(content):
    """The tensors, or the leading words of the refusal."""
    try:
        tensors = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        return ": ".join(str(error).split(": ")[:2])
    return {name: (t["dtype"], tuple(t["shape"]), len(t["data"])) for name, t in tensors}


def verdict(content):
    try:
        with tensorlift.open(content) as checkpoint:
            return {name: (t.dtype, t.shape, t.nbytes) for name, t in checkpoint.items()}
    except tensorlift.FormatError as error:
        return ": ".join(str(error).split(": ")[:2])


EMPTY = entry(shape="[0]", offsets="[0,0]")
ACCEPTED = [
    ("{}", 0),
    (f" \t\r\n{one()} \t\r\n", 1),
    ('{"a": {"data_offsets": [0, 1], "shape": [], "dtype": "BOOL"}}', 1),
    (f'{{"b":{entry(offsets="[1,2]")},"a":{entry()}}}', 2),
    *[(f'{{"__metadata__":{m},"a":{entry()}}}', 1) for m in ("null", "{}", '{"k":"1","k":"2"}')],
    (f'{{"a":{entry()},"__metadata__":{{"dtype":"U8"}}}}', 1),
    ('{"__metadata__":{"shape":"x"}}', 0),
    (f'{{"":{entry()},"\\u0000":{EMPTY},"\\ud83d\\ude00é":{EMPTY}}}', 1),
    (one(extra=',"x":1,"x":-0,"y":{"dtype":[1e300,null]}'), 1),
    (one(extra=',"x":' + "9" * 308), 1),
    (one(extra=',"x":' + "[" * 125 + "]" * 125), 1),
    (f'{{"a":{entry(offsets="[9,1]")},"a":{entry()}}}', 1),
    (one(shape=f"[0,{2**40},{2**40}]", offsets="[0,0]"), 0),
    (one(shape=f"[0,{2**64 - 1}]", offsets="[0,0]"), 0),
    (one(shape=str([1] * 1024)), 1),
    (one(dtype='"F4"', shape="[2]"), 1),
    (one(dtype='"F6_E3M2"', shape="[4]", offsets="[0,3]"), 3),
]
REFUSED = [
    ("", 0),
    ("[]", 0),
    (b'{"\xff":1}', 0),
    ("\ufeff{}", 0),
    *[("{}" + padding, 0) for padding in ("\0", "\f", "x")],
    (f'{{"a":{entry()},}}', 1),
    ('{"__metadata__":{},}', 0),
    ('{"a":1}', 0),
    (f'{{"a":1,"a":{entry()}}}', 1),
    (f'{{"a\n":{entry()}}}', 1),
    (f'{{"\\ud800":{entry()}}}', 1),
    *[(one(extra=f',"x":{x}'), 1) for x in ("NaN", "-Infinity", "1e999", "9" * 309, '"\\udc00"')],
    (one(extra=',"x":' + "[" * 126 + "]" * 126), 1),
    (one(extra=',"x":' + "[" * 100_000), 1),
    (one(extra=',"dtype":"U8"'), 1),
    ('{"a":{"dtype":"U8","shape":[1]}}', 1),
    ('{"__metadata__":null,"__metadata__":{}}', 0),
    (f'{{"__metadata__":{{}},"a":{entry()},"__metadata__":{EMPTY}}}', 1),
    *[(f'{{"__metadata__":{m}}}', 0) for m in ('{"k":1}', '{"k":null}', '{"k":1,"k":""}', "[]")],
    *[(one(dtype=dtype), 1) for dtype in ('"u8"', '"F128"', "null", "[]")],
    *[(one(shape=f"[{n}]"), 1) for n in ("-1", "1.0", "1e0", '"1"', "true", 2**64)],
    *[(one(offsets=pair), 1) for pair in ("[-0,1]", "[0]", "[0,1,1]", "[1,0]", "[1,2]")],
    (one(), 0),
    (one(), 2),
    (one(shape="[2]"), 1),
    (f'{{"a":{entry()},"b":{entry(shape="[2]", offsets="[0,2]")}}}', 2),
    (f'{{"a":{entry(shape="[2]", offsets="[0,2]")},"b":{entry(shape="[0]", offsets="[1,1]")}}}', 2),
    (one(shape=f"[{2**40},{2**40},0]", offsets="[0,0]"), 0),
    (one(dtype='"U64"', shape=f"[{2**60}]"), 1),
    (one(shape=f"[{2**60}]", offsets=f"[0,{2**60}]"), 1),
    (one(dtype='"F4"'), 1),
]


@pytest.mark.parametrize(("header", "data_bytes"), ACCEPTED, ids=lambda value: ascii(value)[:60])
def test_accepted_like_the_reference(header, data_bytes):
    content = file_bytes(header, bytes(data_bytes))
    assert isinstance(verdict(content), dict)
    assert verdict(content) == verdict_of_reference(content)


@pytest.mark.parametrize(("header", "data_bytes"), REFUSED, ids=lambda value: ascii(value)[:60])
def test_refused_with_the_references_leading_words(header, data_bytes):
    content = file_bytes(header, bytes(data_bytes))
    assert isinstance(verdict(content), str)
    assert verdict(content) == verdict_of_reference(content)


TOKENS = [*'{}[],:" \\-0129e.', "null", '"dtype"', '"shape"', '"__metadata__"', '"F32"', "\\u00e9"]


@settings(max_examples=1500)
@given(
    compact=st.booleans(),
    edits=st.lists(
        st.tuples(st.integers(0, 400), st.integers(0, 12), st.sampled_from(["", *TOKENS])),
        min_size=1,
        max_size=2,
    ),
)
def test_mutated_headers_get_the_references_verdict(compact, edits):
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
        "b": {"dtype": "U8", "shape": [0], "data_offsets": [8, 8]},
        "c": {"dtype": "I16", "shape": [], "data_offsets": [8, 10]},
    }
    text = json.dumps(header, separators=(",", ":") if compact else None)
    for position, removed, inserted in edits:
        position %= len(text)
        text = text[:position] + inserted + text[position + removed :]
    content = file_bytes(text, bytes(10))
    assert verdict(content) == verdict_of_reference(content)


@pytest.mark.parametrize(("written", "read"), [("null", None), ("{}", {}), ('{"é":""}', {"é": ""})])
def test_metadata_keeps_empty_apart_from_absent(written, read):
    content = file_bytes(f'{{"__metadata__":{written},"a":{entry()}}}', b"x")
    assert tensorlift.open(content).metadata == read


def torch_archive():
    archive = io.BytesIO()
    torch.save({"w": torch.ones(2)}, archive)
    return archive.getvalue()


VALID = file_bytes(one(shape="[100]", offsets="[0,100]"), bytes(100))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (VALID[:5], "only 5 bytes.*cut short"),
        (VALID[:20], "has 20 bytes.*cut short"),
        (VALID[:-5], f"describes {len(VALID)} bytes but it has {len(VALID) - 5}.*cut short"),
        (VALID + bytes(16), "16 extra bytes"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git-lfs pointer"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (pickle.dumps({"w": 1}), "pickle"),
        (torch_archive(), "torch.save"),
        (b"GGUF\3\0\0\0" + bytes(40), "GGUF"),
        (gzip.compress(VALID, mtime=1), "compressed"),
        (b'{"metadata": {}, "weight_map": {}}', "JSON text"),
        (bytes(4096), "starts with zeros"),
        (b"\xff" * 64, "probably not a safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_message_names_the_file_and_what_it_is(tmp_path, content, cause):
    path = tmp_path / "weights.safetensors"
    path.write_bytes(content)
    with pytest.raises(tensorlift.FormatError, match=rf"weights\.safetensors: .*{cause}") as caught:
        tensorlift.load(path)
    with pytest.raises(safetensors.SafetensorError) as theirs:
        safetensors.safe_open(path, "np")
    assert str(caught.value).split(": ")[:2] == str(theirs.value).split(": ")[:2]


def test_header_length_that_spells_another_format_still_loads():
    header, data = split_file(VALID)
    assert list(tensorlift.open(file_bytes(header.ljust(0x010280), data))) == ["a"]


def test_names_from_a_file_cannot_steer_a_terminal(tmp_path):
    path = tmp_path / "\x1b[2J.safetensors"
    path.write_bytes(file_bytes(f'{{"\\u001b[31m\\n":{entry(offsets="[1,2]")}}}', b"xx"))
    with pytest.raises(tensorlift.FormatError) as caught:
        tensorlift.open(path)
    assert str(caught.value).isprintable()


def test_rank_past_the_limit_is_refused():
    with pytest.raises(tensorlift.FormatError, match="more than 1024 dimensions"):
        tensorlift.open(file_bytes(one(shape=str([1] * 1025)), b"x"))
