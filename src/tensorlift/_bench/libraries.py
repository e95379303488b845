"""The contenders that load through transformers and diffusers, with and without `enable`."""

import importlib
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensorlift
from tensorlift._bench.contenders import Contender, Task, Tensors
from tensorlift._bench.saving import load_saved


def import_library(enabled: bool, task: Task) -> None:
    os.environ["USE_HUB_KERNELS"] = "0"  # Or transformers would also time a download.
    config = json.loads(Path(task.location, "config.json").read_text())
    if "_class_name" in config:
        library, name, options = "diffusers", config["_class_name"], {"torch_dtype": torch.bfloat16}
    else:
        library, name, options = "transformers", config["architectures"][0], {}
    model_class = getattr(importlib.import_module(library), name)
    if enabled and library not in tensorlift.enable().hosts:
        raise RuntimeError(f"tensorlift is not attached to {library}")
    task.state["load"] = partial(model_class.from_pretrained, task.location, **options)


def _with_device_map(task: Task) -> Any:
    return task.state["load"](device_map=task.device.removesuffix(":0"))


def _to_meta(task: Task) -> None:
    task.state["load"](device_map={"": "meta"})


def _then_to(task: Task) -> Any:
    return task.state["load"]().to(task.device)


def _state(task: Task, model: Any) -> Tensors:
    return dict(model.state_dict())


def _build(task: Task) -> None:
    with tensorlift.enable():
        task.state["model"] = _with_device_map(task)
    tensorlift.release()


def _save(task: Task) -> None:
    task.state["model"].save_pretrained(task.output)


def _pair(setting: str, run: Callable[[Task], Any], **steps: Any) -> list[Contender]:
    return [
        Contender(loader, setting, run, oracle=not on, start=partial(import_library, on), **steps)
        for loader, on in (("the host alone", False), ("tensorlift.enable", True))
    ]


_NO_BYTES = Contender(
    "the host's Python", "no bytes", _to_meta, checked=False, start=partial(import_library, False)
)
WITH_DEVICE_MAP = [*_pair("device_map", _with_device_map, collect=_state), _NO_BYTES]
THEN_TO = _pair("then to", _then_to, collect=_state)
SAVING = _pair("save_pretrained", _save, prepare=_build, collect=load_saved)
