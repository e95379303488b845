"""Records what a release promises: its names, signatures, commands and flags, and its files.

At a release, run `python tests/released/snapshot.py COMMIT` with that commit installed. It adds
the folder `tests/released/COMMIT`, which then never changes.
"""

import collections
import dataclasses
import enum
import importlib
import inspect
import json
import sys
import typing
from pathlib import Path

import typer

import tensorlift

SUBMODULES = ["distributed", "errors", "flax", "mlx", "numpy", "paddle", "tensorflow", "torch"]
MODULES = ["tensorlift", *(f"tensorlift.{name}" for name in SUBMODULES)]
# Promised, though `import *` leaves them out. Other libraries import the private ones.
UNLISTED = {
    "tensorlift": ["open", "__version__", "_safe_open_handle"],
    "tensorlift.torch": [
        *("_SIZE", "_TYPES", "_end_ptr", "_find_shared_tensors", "_getdtype", "_is_complete"),
        *("_remove_duplicate_names", "_to_ndarray"),
    ],
}
# Only the library makes these, so their constructors are no promise.
HANDED_OUT = {"Checkpoint", "Enabled", "PrefetchLoader", "PySafeSlice"}
PROTOCOL_METHODS = {"__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__contains__"}


def describe_module(name):
    """From each public name, and each member of a public class, to its description."""
    module, found = importlib.import_module(name), {}
    for key in [*module.__all__, *UNLISTED.get(name, ())]:
        value = getattr(module, key)
        found[key] = _describe(value) if key not in HANDED_OUT else {}
        if inspect.isclass(value):
            found[key]["bases"] = [it.__name__ for it in value.__mro__[1:] if it.__name__[0] != "_"]
            found |= {f"{key}.{member}": _describe(it) for member, it in _members(value)}
    return found


def _members(kind):
    if issubclass(kind, BaseException):
        return []
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = [name for name in dir(kind) if name[0] != "_" or name in PROTOCOL_METHODS]
    return [(it.name, None) for it in fields] + [(name, getattr(kind, name)) for name in names]


def _describe(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return {}
    parameters = inspect.signature(value).parameters.values()
    return {"parameters": [str(it.replace(annotation=it.empty)) for it in parameters]} | {
        "positional": sum(it.kind <= it.POSITIONAL_OR_KEYWORD for it in parameters)
    }


def describe_commands():
    """From each command to each of its flags, and of its arguments by position."""
    from tensorlift._cli import app

    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        found[name], position = {}, 0
        hints = typing.get_type_hints(inspect.unwrap(command.callback))
        for it in command.params:
            flags = [*it.opts, *it.secondary_opts]
            if it.param_type_name == "argument":
                flags, position = [f"argument {position}"], position + 1
            facts = {
                "required": it.required,
                "takes_value": not getattr(it, "is_flag", False),
                "repeats": it.multiple or it.nargs < 0,
                "default": None if it.default is None else str(it.default),
                "choices": _choices_of(hints[it.name]),
            }
            found[name] |= dict.fromkeys(flags, facts)
    return found


def _choices_of(hint):
    if isinstance(hint, enum.EnumType):
        return [it.value for it in hint]
    return [choice for inner in typing.get_args(hint) for choice in _choices_of(inner)]


def stored_tensors():
    """What each checkpoint holds. A later release may add to this, and changes nothing in it."""
    import torch  # Not above: a process that describes another framework's module has no torch.

    counts = torch.arange(24)
    return {
        "embed.weight": (counts / 8).bfloat16().view(6, 4),
        "layers.0.weight": (counts * -0.25).view(2, 3, 4),
        "layers.1.weight": (counts + 0.5).half(),
        "mask": counts % 3 == 0,
        "nothing": torch.empty(0, 3),
        "step": torch.tensor(2**40 + 1),
    }


def packable_tensors():
    """Values near one another, which pack, beside a tensor that stays plain."""
    import torch

    near = (torch.arange(4096) * 7919 % 1021 + 64) / 1024
    near[::500] = 2.0**-40  # These are stored as escapes.
    return {"bf16": near.bfloat16().view(64, 64), "f32": -near, "ids": torch.arange(5)}


def stored_run(step):
    """A tied model and its optimizer after so many steps, in values that every system agrees on."""
    import torch

    model = torch.nn.Sequential(
        torch.nn.Embedding(6, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 6)
    )
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001 * (step + 1))
    for number, parameter in enumerate(model.parameters()):
        values = torch.arange(parameter.numel()).view_as(parameter) / 4 + number + step
        parameter.data.copy_(values)
        if step:
            moments = {"exp_avg": values / 2, "exp_avg_sq": values * 2}
            optimizer.state[parameter] = {"step": torch.tensor(float(step)), **moments}
    model[1].num_batches_tracked += step
    return {"model": model, "optimizer": optimizer}


def stored_leaves():
    """Each kind of container, key and leaf that version 1 of a training state has."""
    import numpy
    import torch

    return {
        "plain": [None, True, -3, 2**70, 0.1, float("nan"), -float("inf"), "ü", b"\0\xff"],
        "containers": ((1, [2]), collections.OrderedDict(b=1, a=2), collections.Counter("aab")),
        "keys": {1: torch.ones(2), "1": torch.zeros(2), (None, 2.5): "tuple", b"k": torch.int8},
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), torch.empty(0, 2)],
        "numpy": [numpy.arange(6, dtype="int16").reshape(2, 3), numpy.float32(1.5)],
    }


def changed_tensors(step):
    """`packable_tensors` after so many steps: one changes a little, one never, and one wholly."""
    tensors = packable_tensors()
    tensors["bf16"][:step, ::9] *= 1.5
    tensors["ids"] += step
    return tensors


def write_checkpoints(folder):
    import torch

    tensors = stored_tensors()
    tensorlift.save(tensors, folder / "single.safetensors", metadata={"note": "ü"})
    tensorlift.save(tensors, folder / "sharded", max_shard_bytes=100)
    tensorlift.save(tensors, folder / "variant", max_shard_bytes=100, variant="fp16")
    tensorlift.save({"other": torch.ones(1)}, folder / "variant")
    tensorlift.save(tensors, folder / "checksums", max_shard_bytes=100, checksums=True)
    tensorlift.save(tensors | {"head.weight": tensors["embed.weight"]}, folder / "ties")
    tensorlift.save(packable_tensors(), folder / "packed.safetensors", pack=True)
    options = {"max_shard_bytes": 10_000, "checksums": True}
    tensorlift.save(packable_tensors(), folder / "packed-checksums", pack=True, **options)

    state = stored_run(3) | {"leaves": stored_leaves()}
    tensorlift.save_state(state, folder / "state.safetensors", checksums=False)
    tensorlift.save_state(state, folder / "state-checksums", max_shard_bytes=300, checksums=True)
    history = tensorlift.History(folder / "history", max_shard_bytes=300)
    for step in (1, 2, 10):
        history.save(stored_run(step) | {"step": step}, step)

    (deltas := folder / "deltas").mkdir()
    tensorlift.save(changed_tensors(0), deltas / "0.safetensors")
    tensorlift.save(changed_tensors(1), deltas / "1.safetensors", base=deltas / "0.safetensors")
    history = tensorlift.History(folder / "history-deltas", full_every=2)
    for step in range(4):
        history.save(changed_tensors(step), step)


if __name__ == "__main__":
    (folder := Path(__file__).with_name(sys.argv[1])).mkdir()
    parts = {name: describe_module(name) for name in MODULES} | describe_commands()
    entries = [
        f"{json.dumps(f'{part} {name}')}: {json.dumps(facts)}"
        for part, described in parts.items()
        for name, facts in described.items()
    ]
    (folder / "interface.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
    write_checkpoints(folder)
