"""Damage to a file, as a disk or another program would do it."""

import json
from pathlib import Path

from support.files import file_bytes, split_file


def flip(path, offset):
    """In place, so that a load that is running never finds the file shorter."""
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)
        file.seek(offset)
        file.write(bytes([byte[0] ^ 1]))


def flip_bit(path, name):
    """In a tensor's data. Where that is packed, it is in a mantissa, which breaks no frame."""
    text, _ = split_file(Path(path).read_bytes())
    begin, end = json.loads(text)[name]["data_offsets"]
    flip(path, 8 + len(text) + min(begin + 1924, end - 1))


def edit_header(path, edit):
    """`edit` changes the parsed header in place."""
    text, data = split_file(Path(path).read_bytes())
    edit(header := json.loads(text))
    Path(path).write_bytes(file_bytes(json.dumps(header, indent=1), data))
