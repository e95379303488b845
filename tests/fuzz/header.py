"""Fuzzes the header reader against safetensors: python tests/fuzz/header.py -max_total_time=600"""

import re
import sys

import atheris
import safetensors

with atheris.instrument_imports(include=["tensorlift._format"]):
    import tensorlift

SEEDS = [
    b'{"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}',
    b'{"__metadata__":{"k":"v"},"a":{"dtype":"F4","shape":[2,2],"data_offsets":[0,2]}}',
    b' {"b":{"x":[1.5,{"y":null}],"dtype":"I16","shape":[],"data_offsets":[0,2]},'
    b'"\\u00e9":{"dtype":"F64","shape":[0,9],"data_offsets":[2,2]},"__metadata__":null}\n',
]
# The differences that docs/migrating.md lists: an entry as an array, and a dtype as an object.
KNOWN = re.compile(rb':\s*\[\s*["{]|"dtype"\s*:\s*\{|e\+?0*30[0-9]', re.IGNORECASE)


def accepts(read, content, refusal):
    try:
        return read(content)
    except refusal as error:
        message = str(error)
    assert refusal is not tensorlift.FormatError or message.isprintable()
    return None


def splice(data):
    """Most inputs edit a valid header, since random bytes rarely get past the JSON parser."""
    if len(data) < 4 or data[0] > 200:
        return data[1:]
    text = SEEDS[data[0] % len(SEEDS)]
    for edit in filter(None, data[1:].split(b"\xff")):
        at, cut = edit[0] % (len(text) + 1), edit[1] % 8 if len(edit) > 1 else 0
        text = text[:at] + edit[2:] + text[at + cut :]
    return text


def check(data):
    header = splice(data)
    framed = len(header).to_bytes(8, "little") + header
    for content in (data, framed, framed + b"\1\2"):
        ours = accepts(tensorlift.deserialize, content, tensorlift.FormatError)
        theirs = accepts(safetensors.deserialize, content, safetensors.SafetensorError)
        if ours is not None and theirs is not None:
            assert dict(ours) == dict(theirs), content
        else:
            assert ours == theirs or KNOWN.search(content), content


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
