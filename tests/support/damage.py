"""Damage to a file, as a disk or another program would do it."""

import json
from pathlib import Path

from support.files import file_bytes, split_file


def flip_bit(path, name):
    """In a tensor's data. Where that is packed, it is in a mantissa, which breaks no frame."""
    text, data = split_file(Path(path).read_bytes())
    begin, end = json.loads(text)[name]["data_offsets"]
    place = min(begin + 1924, end - 1)
    with open(path, "r+b") as file:  # A load that is running never finds the file shorter.
        file.seek(8 + len(text) + place)
        file.write(bytes([data[place] ^ 1]))


def edit_header(path, edit):
    """`edit` changes the parsed header in place."""
    text, data = split_file(Path(path).read_bytes())
    edit(header := json.loads(text))
    Path(path).write_bytes(file_bytes(json.dumps(header, indent=1), data))
