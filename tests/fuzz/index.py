"""Fuzzes the shard index reader: python tests/fuzz/index.py -max_total_time=600"""

import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["tensorlift._format", "tensorlift._storage"]):
    import tensorlift
    import tensorlift.numpy

SEEDS = [
    b'{"metadata":{},"weight_map":{"a":"a.safetensors","b":"sub/b.safetensors"}}',
    b'\xef\xbb\xbf{"a": "a.safetensors"}\r\n',
    '{"weight_map":{"a":"./a.safetensors"}}'.encode("utf-16"),
]


def splice(data):
    if len(data) < 4 or data[0] > 200:
        return data[1:]
    text = SEEDS[data[0] % len(SEEDS)]
    for edit in filter(None, data[1:].split(b"\xff")):
        at, cut = edit[0] % (len(text) + 1), edit[1] % 16 if len(edit) > 1 else 0
        text = text[:at] + edit[2:] + text[at + cut :]
    return text


def check(folder, data):
    (folder / "model.safetensors.index.json").write_bytes(splice(data))
    try:
        with tensorlift.open(folder / "model.safetensors.index.json") as checkpoint:
            assert all(Path(file).resolve().is_relative_to(folder) for file in checkpoint.files)
            assert set(checkpoint) <= {"a", "b"}
    except (tensorlift.FormatError, OSError) as error:
        message = str(error)
    else:
        return
    assert message.isprintable(), message
    assert folder.name in message, message
    assert len(message) < 20_000


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch).resolve() / "model"
        (model / "sub").mkdir(parents=True)
        for file in ("a", "sub/b", "../a"):
            tensorlift.numpy.save_file({file[-1]: np.zeros(1)}, model / f"{file}.safetensors")
        atheris.Setup(sys.argv, lambda data: check(model, data))
        atheris.Fuzz()
