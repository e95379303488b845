"""Files that people take for safetensors files, known by their first bytes."""

import re

SNIFF_BYTES = 512

_PICKLE_ADVICE = (
    "Loading never unpickles, since that can run code. `tensorlift convert` turns a .bin, .pt or "
    ".ckpt file into safetensors."
)

_LOOKALIKES = [
    (rb"\Z", "the file is empty. Its download or save did not finish."),
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        "this is a git-lfs pointer, not the weights. Run `git lfs pull` in its repository.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
        "this is a web page, not the weights. Check the download's address and your access to it.",
    ),
    (rb"GGUF", "this is a GGUF file. Read it with a GGUF library, or get safetensors weights."),
    (rb"PK\x03\x04", f"this is a zip archive, such as torch.save's pickles. {_PICKLE_ADVICE}"),
    (rb"\x80[\x02-\x05][^\0]", f"this is a pickle. {_PICKLE_ADVICE}"),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd", "this is a compressed file. Unpack it first."),
    (rb"\x89HDF\r\n", "this is an HDF5 file. Get the weights in safetensors format."),
    (rb"\x93NUMPY", "this is a NumPy .npy file. Read it with numpy.load."),
    (
        rb'(\xef\xbb\xbf)?\s*\{\s*"[^\0]*\Z',
        "this is JSON text, such as a shard index or a server's error. tensorlift.load takes an "
        "index whose name ends in .json, or its folder.",
    ),
    (rb"\0{8,}\Z", "the file starts with zeros. Its download or save did not finish."),
]


def recognise(start: bytes) -> str | None:
    """What an invalid file that starts with these bytes really is, and what to do about it."""
    # A length followed by a JSON object is a safetensors file, whatever its first bytes spell.
    if start[4:10] == b'\0\0\0\0{"':
        return None
    return next((cause for pattern, cause in _LOOKALIKES if re.match(pattern, start)), None)
