"""`enable` and `disable`, which attach tensorlift to other libraries as they are imported."""

import contextlib
import importlib
import sys
import threading
import warnings
from types import ModuleType
from typing import Self

from tensorlift._integrations.checkpoints.switch import TRAINERS, CheckpointPatches
from tensorlift._integrations.import_hook import ImportWatcher
from tensorlift._integrations.patches import Patches, UnrecognisedError

# From a library's module to the function that patches it, in our file for that library.
_SEAMS = {
    "safetensors": "attach",
    "safetensors.torch": "attach_saving",
    "accelerate.utils.modeling": "attach",
    "transformers.modeling_utils": "attach",
    "diffusers.models.modeling_utils": "attach",
    "peft.peft_model": "attach",
}

# Any module of these may define a class whose `from_pretrained` should take URLs.
_WITH_URLS = ("transformers.", "diffusers.", "peft.")

_lock = threading.RLock()
_warned: set[str] = set()


def _is_watched(name: str) -> bool:
    return name in _SEAMS or name in TRAINERS or name.startswith(_WITH_URLS)


class _Session:
    def __init__(self) -> None:
        self.patches = Patches()
        self.watcher = ImportWatcher(_is_watched, self.imported)
        self.attached: set[str] = set()
        self.refused: dict[str, str] = {}
        self.checkpoints: CheckpointPatches | None = None
        self._taking_urls: set[str] = set()

    def catch_up(self) -> None:
        """A library imports its parts lazily, so its patchable may not be there yet."""
        for name in _SEAMS:
            library = name.partition(".")[0]
            if sys.modules.get(library) is None or library in self.refused:
                continue
            try:
                if name != "safetensors.torch" or name in sys.modules:
                    importlib.import_module(name)
            except Exception as error:
                self._refuse(library, f"{name} cannot be imported ({error})")
            if name in sys.modules:
                self.attach(name)
        for name in [it for it in list(sys.modules) if it.startswith(_WITH_URLS)]:
            if name not in self._taking_urls:
                self._attach_urls(name)
        if checkpoints := self.checkpoints:
            checkpoints.catch_up()

    def imported(self, name: str) -> None:
        if name in _SEAMS:
            self.attach(name)
        if name.startswith(_WITH_URLS):
            self._attach_urls(name)
        if name in TRAINERS and (checkpoints := self.checkpoints):
            checkpoints.attach(name)

    def end_checkpoints(self) -> None:
        with _lock:
            checkpoints, self.checkpoints = self.checkpoints, None
            if checkpoints:
                checkpoints.patches.undo()

    def attach(self, name: str) -> None:
        library = name.partition(".")[0]
        # Before the lock, which a thread that is in the middle of an import may be waiting for.
        adapter = importlib.import_module(f"{__package__}.{library}")
        with _lock:
            if not self.patches.active or name in self.attached or library in self.refused:
                return
            try:
                getattr(adapter, _SEAMS[name])(sys.modules[name], self.patches)
            except UnrecognisedError as error:
                self._refuse(library, str(error))
            else:
                self.attached.add(name)

    def _attach_urls(self, name: str) -> None:
        library, module = name.partition(".")[0], sys.modules.get(name)
        urls = importlib.import_module(f"{__package__}.urls")

        def is_on() -> bool:
            return self.patches.active and library not in self.refused

        with _lock:
            if is_on() and isinstance(module, ModuleType):
                self._taking_urls.add(name)
                urls.attach(module, self.patches, is_on)

    def _refuse(self, library: str, cause: str) -> None:
        self.refused[library] = cause
        self.patches.leave_alone(library)
        if library not in _warned:
            _warned.add(library)
            message = f"tensorlift leaves {library} alone, so it loads at its own speed: {cause}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


_session: _Session | None = None


class Enabled:
    """What `enable` did. Leaving it as a context manager undoes that."""

    def __init__(self, session: _Session, began: bool, began_checkpoints: bool) -> None:
        self._session, self._began, self._began_checkpoints = session, began, began_checkpoints

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._began and _session is self._session:
            disable()
        elif self._began_checkpoints:
            self._session.end_checkpoints()

    @property
    def hosts(self) -> tuple[str, ...]:
        """The libraries that are attached now. Others attach when they are imported."""
        if not self._session.patches.active:
            return ()
        self._session.catch_up()
        attached = (name.partition(".")[0] for name in _SEAMS if name in self._session.attached)
        return tuple(dict.fromkeys(attached))

    def __repr__(self) -> str:
        if not self._session.patches.active:
            return "tensorlift is disabled"
        attached = ", ".join(self.hosts) or "nothing yet"
        refused = (
            f"; not to {library}: {cause}" for library, cause in self._session.refused.items()
        )
        return f"tensorlift is attached to {attached}{''.join(refused)}"


def enable(*, checkpoints: bool = False) -> Enabled:
    """Speeds up safetensors, transformers, diffusers, accelerate and peft, until `disable`.

    Each is attached now if it has been imported, and otherwise when it is. `from_pretrained` then
    also takes a URL, and `save_pretrained` that of a bucket.

    Args:
        checkpoints: Also takes over the checkpoints of transformers' Trainer, accelerate and
            Lightning. They are then atomic and hold no pickle, and trainers write them in the
            background. Resuming from one needs tensorlift. A later plain `enable()` leaves this on.
    """
    global _session
    with _lock:
        began = _session is None
        session = _session = _session or _Session()
        if began:
            sys.meta_path.insert(0, session.watcher)
        if began_checkpoints := checkpoints and not session.checkpoints:
            session.checkpoints = CheckpointPatches()
    enabled = Enabled(session, began, began_checkpoints)
    try:
        session.catch_up()
    except BaseException:
        enabled.__exit__()
        raise
    return enabled


def disable() -> None:
    """Restores all that `enable` changed."""
    global _session
    with _lock:
        session, _session = _session, None
        if session:
            with contextlib.suppress(ValueError):
                sys.meta_path.remove(session.watcher)
            session.end_checkpoints()
            session.patches.undo()
