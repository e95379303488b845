"""Files that people take for safetensors files, known by their first bytes."""

import re

from tensorlift._text import quoted

SNIFF_BYTES = 512

TAR_ARCHIVE = (
    "this is a tar archive. If it holds a model's files, unpack it. If torch.save wrote it, it has "
    "torch's oldest format, which cannot be read safely: torch's weights_only loader does not take "
    "it. If you trust the file, load it in your own program and call tensorlift.save."
)

_QUOTED_CHARACTERS = 120
_CHECK_ADDRESS = "Check the download's address and your access to it."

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
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--|meta|script|title|h1|div)",
        f"this is a web page, not the weights. {_CHECK_ADDRESS}",
    ),
    (rb"(?s).{257}ustar(\x0000|  \0)", TAR_ARCHIVE),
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
    cause = next((cause for pattern, cause in _LOOKALIKES if re.match(pattern, start)), None)
    if not (text := _as_text(start)):
        return cause
    cause = cause or f"this is text, not the weights. {_CHECK_ADDRESS}"
    return f"{cause} It starts with {quoted(text[:_QUOTED_CHARACTERS])}."


def _as_text(start: bytes) -> str | None:
    """On one line, and without the query of any URL, which may hold a signature."""
    encoding = "utf-16" if start.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    text = " ".join(start.decode(encoding, "replace").split())
    # One byte may be the start of a header's length. Some may be of another encoding.
    if len(text) < 2 or not text.isprintable() or text.count("\ufffd") > len(text) // 8:
        return None
    return re.sub(r"\?[^\s\"'<>=]+=[^\s\"'<>]*", "?...", text)
