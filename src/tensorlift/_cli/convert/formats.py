"""Telling from its name whether a file is a model's weights in another format."""

import posixpath
import re
from collections.abc import Collection

from tensorlift._format.names import UNFINISHED_SUFFIXES

_FORMATS = "|".join(
    """safetensors sft bin pt pth ckpt distcp h5 hdf5 keras pb tflite msgpack npz onnx ort ot gguf
    ggml mlmodel mlpackage mlmodelc pdparams pdiparams engine plan nemo pte""".split()  # noqa: SIM905
)
# Also their indexes and side deltas, and the data beside an ONNX graph or a TensorFlow index.
_WEIGHTS = re.compile(
    rf"(?is)(?P<stem>.*?)\.(?P<format>{_FORMATS})"
    r"((\.\w+)?\.index(\.\w+)?\.json|[._]data(_\d+|-\d+-of-\d+)?|\.index|\.meta|\.tar|\.delta)?"
)
# What libraries call a whole model, with any variant, precision or shard number after it.
_MODEL_STEM = re.compile(
    r"(?is)(((diffusion_|open_clip_)?(pytorch|flax)|tf|rust|openvino|adapter|saved|bert)_)?model"
    r"([-_.](\d.*|(b?fp?|b?float|u?int|q|bnb|o)\d.*|quantized|ema|non_ema))?"
    r"|(consolidated|weights)([-.]\d.*)?"
)
_EXPORT_FOLDERS = {"onnx", "openvino", "coreml", "gguf", "original", "tflite"}
_FOLDER_FORMATS = (".mlpackage", ".mlmodelc")
_FOREIGN = re.compile(
    rf"(?i)\.({_FORMATS}|safetensor|st|dduf|pt2|pkl|pickle|npy|json|zip|tar|gz)\Z"
)


def foreign_suffix(location: str) -> str | None:
    """The suffix, where a name asks for a file of another format."""
    found = _FOREIGN.search(location)
    return found[0] if found else None


def is_model_stem(stem: str) -> bool:
    return _MODEL_STEM.fullmatch(stem) is not None


def is_folder_of_weights(path: str) -> bool:
    return path.lower().endswith(_FOLDER_FORMATS)


def is_another_form(path: str, converted_stems: Collection[str]) -> bool:
    """`converted_stems` are those of the checkpoints that are converted in the file's folder.

    The format alone says nothing: `tokenizer.bin` and `voices/a.pt` are parts of their model.
    """
    folder, name = posixpath.split(path)
    if name.endswith(UNFINISHED_SUFFIXES):
        return _WEIGHTS.fullmatch(name.rpartition(".")[0]) is not None
    if not (found := _WEIGHTS.fullmatch(name)):
        return False
    is_exported = not _EXPORT_FOLDERS.isdisjoint(folder.lower().split("/"))
    if is_exported or found["format"].lower() in ("gguf", "ggml"):
        return True
    stem = found["stem"]
    return stem in converted_stems or bool(converted_stems and is_model_stem(stem))
