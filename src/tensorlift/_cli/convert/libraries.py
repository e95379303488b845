"""Asking transformers and diffusers which of a model's tensors they keep in float32.

A config only picks among the installed library's own classes, whose attributes are read. No model
is built, since a config can make that fetch and run code.
"""

import importlib
import pkgutil
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any


def library_of(config: Mapping[str, object]) -> str | None:
    if "_class_name" in config:
        return "diffusers"
    return "transformers" if "model_type" in config else None


def kept_in_float32(
    config: Mapping[str, object], dtype: str, names: Collection[str]
) -> set[str] | None:
    """The names that a 16-bit load keeps in float32. None if no library knows the model."""
    # A library that is absent or broken can raise anything on import.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if library_of(config) == "diffusers":
            return _kept_by_diffusers(config, names)
        return _kept_by_transformers(config, dtype, names)
    return None


def _kept_by_diffusers(config: Mapping[str, object], names: Collection[str]) -> set[str] | None:
    models = importlib.import_module("diffusers.models")
    if (model := str(config["_class_name"])) not in dir(models):
        return None
    kept = set(getattr(models, model)._keep_in_fp32_modules or ())
    return {name for name in names if not kept.isdisjoint(name.split("."))}


def _kept_by_transformers(
    config: Mapping[str, object], dtype: str, names: Collection[str]
) -> set[str] | None:
    types = list(dict.fromkeys(_model_types(config)))
    if not (classes := [model for it in types for model in _classes_of(it)]):
        return None
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == "F16")]
    globs = {glob for model in classes for it in lists for glob in getattr(model, it, None) or ()}
    if not globs:
        return set()
    pattern = re.compile("|".join(globs).replace("*", ".*"))
    in_model = _renaming([*types, *(model.__name__ for model in classes)])
    return {name for name in names if pattern.search(name) or pattern.search(in_model(name))}


def _model_types(config: Mapping[str, object]) -> Iterator[str]:
    """The types of the model and of those inside it, and of the classes that it reuses."""
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    if isinstance(architectures := config.get("architectures"), list):
        known = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        yield from (model_type for model_type, name in known.items() if name in architectures)
    for key, value in config.items():
        if key == "model_type" and isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            yield from _model_types(value)


def _classes_of(model_type: str) -> Iterator[type]:
    auto = importlib.import_module("transformers.models.auto.configuration_auto")
    if model_type not in auto.CONFIG_MAPPING_NAMES:
        return
    package = f"transformers.models.{auto.model_type_to_module_name(model_type)}"
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if re.match("modeling_(?!tf_|flax_)", found.name):
            members = vars(importlib.import_module(f"{package}.{found.name}")).values()
            yield from (it for it in members if _is_model(it))


def _is_model(value: Any) -> bool:
    return isinstance(value, type) and "_keep_in_fp32_modules" in dir(value)


def _renaming(keys: Collection[str]) -> Callable[[str], str]:
    """A function from a name in the file to that in the model. transformers 4 renames none."""
    with suppress(ImportError, AttributeError):
        loading = importlib.import_module("transformers.core_model_loading")
        mapping = importlib.import_module("transformers.conversion_mapping")
        rules = [it for key in keys for it in mapping.get_checkpoint_conversion_mapping(key) or ()]
        renamings = [it for it in rules if isinstance(it, loading.WeightRenaming)]
        rename = loading.rename_source_key
        return lambda name: str(rename(name, renamings, [])[0])
    return lambda name: name
