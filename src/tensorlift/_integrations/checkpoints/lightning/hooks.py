"""What Lightning's plugin interface leaves out: who asks for a save, and who reads without it.

A save goes to the background only where a hook here allows it. So in a Lightning that is not
recognised, every save waits. The hooks change nothing for another plugin.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from tensorlift._integrations.checkpoints.lightning.backlog import backlog
from tensorlift._integrations.checkpoints.lightning.burst import Burst
from tensorlift._integrations.checkpoints.lightning.files import CheckpointFile, is_ours, read
from tensorlift._integrations.checkpoints.lightning.values import encode
from tensorlift._integrations.patches import (
    Patches,
    UnrecognisedError,
    check_version,
    patchable,
    setting,
)
from tensorlift._state.flatten import Flattened

FABRICS = ("lightning.fabric", "lightning_fabric")
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
PARTS = (*FABRICS, *_TRAINERS, *(f"{it}.cli" for it in _TRAINERS))

# The Trainer's hooks in which ModelCheckpoint saves, and after which training goes on.
_DURING_TRAINING = ("on_train_batch_end", "on_train_epoch_end", "on_validation_end")
# Through these, loggers and callbacks find the files of a ModelCheckpoint.
_PATHS = (
    "best_k_models",
    "best_model_path",
    "dirpath",
    "kth_best_model_path",
    "last_model_path",
    "_last_checkpoint_saved",
)
_HARMLESS_METHODS = ("__init__", "format_checkpoint_name", "_format_checkpoint_name")

_burst: ContextVar[Burst | None] = ContextVar("burst", default=None)
# By its path, since a signal's handler may save another in the middle of it.
_background_path: ContextVar[str | None] = ContextVar("background_path", default=None)


def current_burst() -> Burst | None:
    return _burst.get()


def may_go_to_background(path: str | os.PathLike[str]) -> bool:
    return _background_path.get() == os.fspath(path)


def connector_of(package: ModuleType) -> Any:
    """The class that gives a new Trainer or Fabric its strategy and plugins."""
    check_version(package.__name__.partition(".")[0], (2, 4), (3,))
    is_fabric = package.__name__ in FABRICS
    name = "trainer.connectors.accelerator_connector:_AcceleratorConnector"
    connector = _part(package, "connector:_Connector" if is_fabric else name)
    patchable(connector, "_lazy_init_strategy", "self")
    return connector


def has_own_checkpoints(strategy: Any, package: ModuleType) -> bool:
    """Whether it reads them past the plugin, or has another default: FSDP, DeepSpeed or XLA."""
    base, names = package.strategies.Strategy, ("load_checkpoint", "checkpoint_io")
    return any(getattr(type(strategy), it) is not getattr(base, it) for it in names)


def attach_readers(package: ModuleType, patches: Patches) -> None:
    """`load_from_checkpoint` and LightningCLI, which do not ask the plugin."""
    if package.__name__ in _TRAINERS:
        saving = _part(package, "core.saving:")
        load = patchable(saving, "pl_load", "path_or_url", "map_location")
        patches.set(saving, "pl_load", _reading_ours(load, patches))
    elif package.__name__.endswith(".cli") and hasattr(package, "torch"):
        patches.set(package, "torch", _TorchThatReadsOurs(package.torch, patches))


class _TorchThatReadsOurs:
    def __init__(self, torch: Any, patches: Patches) -> None:
        self._torch = torch
        self.load = _reading_ours(lambda *it, **options: torch.load(*it, **options), patches)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torch, name)


def _reading_ours(load: Callable[..., Any], patches: Patches) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_either(source: Any, map_location: Any = None, **options: Any) -> Any:
        if patches.active:
            backlog.wait()
            if is_ours(source):
                return read(source, map_location)
        return load(source, map_location=map_location, **options)

    return load_either


def attach_background(package: ModuleType, patches: Patches, plugin: type) -> None:
    def plugin_of(owner: Any) -> Any:
        found = getattr(owner.strategy, "_checkpoint_io", None)
        return found if isinstance(found, plugin) else None

    if package.__name__ in FABRICS:
        _attach_fabric(package, patches, plugin_of)
    elif package.__name__ in _TRAINERS:
        _attach_trainer(package, patches, plugin_of)


def _attach_fabric(package: ModuleType, patches: Patches, plugin_of: Callable[[Any], Any]) -> None:
    connector_of(package)
    save = patchable(package.Fabric, "save", "self", "path")

    @functools.wraps(save)
    def save_in_background(self: Any, path: Any, *arguments: Any, **options: Any) -> None:
        may = (plugin := plugin_of(self)) and not plugin.wait
        with _new_burst(), _in_background(path) if may else nullcontext():
            save(self, path, *arguments, **options)

    patches.set(package.Fabric, "save", save_in_background)


def _attach_trainer(package: ModuleType, patches: Patches, plugin_of: Callable[[Any], Any]) -> None:
    connector, calling = connector_of(package), _part(package, "trainer.call:")
    callback = _part(package, "callbacks:ModelCheckpoint")
    set_up = connector._lazy_init_strategy
    call_hooks = patchable(calling, "_call_callback_hooks", "trainer", "hook_name")
    save = patchable(callback, "_save_checkpoint", "self", "trainer", "filepath")
    link = patchable(callback, "_link_checkpoint", "trainer", "filepath", "linkpath")
    exists = patchable(callback, "file_exists", "self", "filepath", "trainer")

    @functools.wraps(set_up)
    def set_up_and_check(self: Any) -> None:
        set_up(self)
        reader, usual = type(self.strategy).load_checkpoint, package.strategies.Strategy
        is_lightnings = reader.__module__.startswith(f"{package.__name__}.")
        if plugin_of(self) and is_lightnings and reader is not usual.load_checkpoint:
            raise ValueError(
                f"{type(self.strategy).__name__} reads checkpoints without its plugin, so it "
                "could not resume from those of tensorlift's CheckpointIO."
            )

    @functools.wraps(call_hooks)
    def call_hooks_as_a_burst(trainer: Any, hook_name: str, *arguments: Any, **options: Any) -> Any:
        plugin = plugin_of(trainer)
        if plugin and hook_name in _DURING_TRAINING:
            with _new_burst():
                return call_hooks(trainer, hook_name, *arguments, **options)
        if plugin and hook_name == "on_fit_start" and trainer.checkpoint_callbacks:
            _check_hyperparameters(trainer)
        if plugin and hook_name == "on_train_end":
            backlog.wait()
        return call_hooks(trainer, hook_name, *arguments, **options)

    @functools.wraps(save)
    def save_in_background(self: Any, trainer: Any, filepath: str) -> None:
        plugin = plugin_of(trainer)
        may = plugin and not plugin.wait and _burst.get() and _acts_as(type(self), callback)
        with _in_background(filepath) if may else nullcontext():
            save(self, trainer, filepath)

    @functools.wraps(link)
    def link_once_saved(trainer: Any, filepath: str, linkpath: str) -> None:
        if not plugin_of(trainer):
            link(trainer, filepath, linkpath)
            return
        target, file = CheckpointFile(filepath), CheckpointFile(linkpath)
        if trainer.is_global_zero and target.identity != file.identity:
            backlog.add(functools.partial(file.link_to, target))
            backlog.expected[file.identity] = True
            if not ((burst := _burst.get()) and burst.is_in_background):
                backlog.wait_for_own()
        trainer.strategy.barrier()
        backlog.watch_rank_0()

    @functools.wraps(exists)
    def will_exist(self: Any, filepath: Any, trainer: Any) -> Any:
        filesystem = self._fs
        try:
            self._fs = _AsExpected(filesystem) if backlog.expected else filesystem
            return exists(self, filepath, trainer)
        finally:
            self._fs = filesystem

    patches.set(connector, "_lazy_init_strategy", set_up_and_check)
    patches.set(calling, "_call_callback_hooks", call_hooks_as_a_burst)
    patches.set(callback, "_save_checkpoint", save_in_background)
    patches.set(callback, "_link_checkpoint", staticmethod(link_once_saved))
    patches.set(callback, "file_exists", will_exist)
    for name in _PATHS:
        patches.set(callback, name, _WaitingAttribute(name, callback.__module__))


@contextmanager
def _new_burst() -> Iterator[None]:
    burst = Burst()
    try:
        with setting(_burst, burst):
            yield
    except BaseException:
        burst.end(failed=True)
        raise
    burst.end(failed=False)


@contextmanager
def _in_background(path: Any) -> Iterator[None]:
    """Around a call that all ranks make, and that ends with a barrier."""
    with setting(_background_path, os.fspath(path)):
        yield
    backlog.watch_rank_0()


def _acts_as(kind: type, base: type) -> bool:
    """A method of a subclass may use the file at once, or change the weights between two saves."""
    added = (vars(it).items() for it in kind.__mro__ if it not in base.__mro__)
    return not any(
        inspect.isroutine(value) and name not in _HARMLESS_METHODS
        for members in added
        for name, value in members
    )


def _check_hyperparameters(trainer: Any) -> None:
    """The first save may be hours away."""
    # A hook of the module's may take out whatever cannot be stored.
    hook = type(trainer.lightning_module).on_save_checkpoint
    if trainer.fast_dev_run or not hook.__qualname__.startswith("CheckpointHooks."):
        return
    for owner in filter(None, (trainer.lightning_module, trainer.datamodule)):
        key, name = owner.CHECKPOINT_HYPER_PARAMS_KEY, type(owner).__name__
        Flattened(encode({key: owner.hparams or {}}, name), name)


class _AsExpected:
    """A filesystem as it will be after the background work."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    def exists(self, path: Any) -> bool:
        expected = backlog.expected.get(CheckpointFile(path).identity)
        return bool(self._filesystem.exists(path)) if expected is None else expected


class _WaitingAttribute:
    """An attribute that code outside of its class's module gets only once the files are there."""

    def __init__(self, name: str, module: str) -> None:
        self._name, self._module = name, module

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None or self._name not in vars(owner):
            raise AttributeError(self._name)
        if sys._getframe(1).f_globals.get("__name__") != self._module:
            backlog.wait()
        return vars(owner)[self._name]

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self._name] = value


def _part(package: ModuleType, name: str) -> Any:
    """A module of the package, or what follows the colon in it."""
    module, _, member = name.partition(":")
    found = sys.modules.get(f"{package.__name__}.{module}")
    if found is None or (member and not hasattr(found, member)):
        raise UnrecognisedError(f"it has no {name.removesuffix(':')}")
    return getattr(found, member) if member else found
