"""URLs in `from_pretrained` and `save_pretrained`, for transformers, diffusers and peft.

Each such method of each of their classes is wrapped, so no library needs code of its own here. The
method gets a local folder in place of the URL: a mirror to load from, or one that is then uploaded.
"""

import atexit
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from urllib.parse import unquote

from tensorlift._integrations.patches import Patches, setting
from tensorlift._storage.mirror import Mirror, local_name, make_mirror
from tensorlift._storage.model_files import Wanted
from tensorlift._storage.resolve import is_url, local_path
from tensorlift._text import URL_START, quoted, without_secrets

_LOADS = ("from_pretrained", "load_adapter", "load_config")
_SAVE = "save_pretrained"
# The keywords for what a call is about, and for other things that it loads.
_SUBJECT = re.compile(r"pretrained_\w+|(peft_)?model(_id)?|save_directory|path")
_OTHER = re.compile(r"config|tokenizer|feature_extractor|(\w+_)?processor")
_WITHOUT_WEIGHTS = re.compile("Config$|Tokenizer|Processor|FeatureExtractor|Scheduler")
_WHOLE_REPOSITORY = re.compile(
    r"(?i)hf://(?!(?:model|dataset|space|bucket)s/)([\w.-]+/[\w.-]+)(?:@(refs/pr/[0-9]+|[^/]+))?/?"
)

# By URL and subfolder. A model remembers its URL without the secret, and libraries then ask for its
# config or its tokenizer by that name.
signed_mirrors: dict[tuple[str, str], Mirror] = {}

_outermost: ContextVar["_Mirrors | None"] = ContextVar("outermost", default=None)


def attach(module: ModuleType, patches: Patches, is_on: Callable[[], bool]) -> None:
    """To what one of a library's modules defines. Where `is_on` is false, calls pass unchanged."""
    names = object.__getattribute__(module, "__dict__")  # A lazy module must not load itself.
    for name, value in list(names.items()):
        if issubclass(type(value), type) and vars(value).get("__module__") == names["__name__"]:
            _attach_to_class(value, patches, is_on)
        elif (names["__name__"], name) == ("transformers.pipelines", "pipeline"):
            patches.rebind(value, _wrapped(value, _load, is_on))


def _attach_to_class(owner: type, patches: Patches, is_on: Callable[[], bool]) -> None:
    for name in vars(owner).keys() & {*_LOADS, _SAVE}:
        method, handle = vars(owner)[name], _save if name == _SAVE else _load
        if isinstance(method, FunctionType):
            patches.set(owner, name, _wrapped(method, handle, is_on))
        elif isinstance(method, classmethod):
            patches.set(owner, name, classmethod(_wrapped(method.__func__, handle, is_on)))


class _Call:
    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function = function
        self.given: dict[Any, Any] = dict(enumerate(args)) | kwargs  # By position or keyword.
        first = args[0] if args else None
        self.owner = first if isinstance(first, type) else type(first)

    @property
    def loads_weights(self) -> bool:
        of_a_model = not _WITHOUT_WEIGHTS.search(self.owner.__name__)
        return of_a_model and self.function.__name__ != "load_config"

    def locations(self) -> list[tuple[Any, bool]]:
        """The arguments that may be paths, and for each whether the call is about it."""
        paths = [key for key, it in self.given.items() if isinstance(it, str | os.PathLike)]
        subjects = [key for key in paths if isinstance(key, int) or _SUBJECT.fullmatch(key)]
        others = [key for key in paths if isinstance(key, str) and _OTHER.fullmatch(key)]
        return [(key, True) for key in subjects] + [(key, False) for key in others]

    def option(self, name: str) -> Any:
        """`pipeline` takes those for its model in a dictionary."""
        return self.given.get(name, (self.given.get("model_kwargs") or {}).get(name))

    def run(self) -> Any:
        args = [value for key, value in self.given.items() if isinstance(key, int)]
        return self.function(*args, **{k: v for k, v in self.given.items() if isinstance(k, str)})


def _wrapped(original: Any, handle: Callable[[_Call], Any], is_on: Callable[[], bool]) -> Any:
    @functools.wraps(original)
    def with_urls(*args: Any, **kwargs: Any) -> Any:
        return handle(_Call(original, args, kwargs)) if is_on() else original(*args, **kwargs)

    return with_urls


def _is_url(location: Any) -> bool:
    """Raises for a URL that `Path` has mangled, of which a library would make a local folder."""
    if not is_url(location) and URL_START.match(os.fsdecode(location)):
        local_path(location)
    return is_url(location)


def _load(call: _Call) -> Any:
    mirrors = _outermost.get() or _Mirrors(call)
    with setting(_outermost, mirrors):
        used: list[Mirror] = []
        for key, is_subject in call.locations():
            if _is_url(call.given[key]) and not (is_subject and _names_repository(call, key)):
                used.append(mirrors.of(call.given[key], call, is_subject))
                call.given[key] = used[-1].path
            if is_subject and (base := _remote_base_of_adapter(call, call.given[key])):
                used.append(mirrors.of(base, call, True))
                options = call.given.get("adapter_kwargs") or {}
                call.given["adapter_kwargs"] = options | {"_adapter_model_path": call.given[key]}
                call.given[key] = used[-1].path
        result = call.run()
    for mirror in used:
        _restore_names(result, mirror)
    return result


def _names_repository(call: _Call, key: Any) -> bool:
    """Replaces the URL of a repository on the Hub by the library's own name, where it can."""
    found = _WHOLE_REPOSITORY.fullmatch(call.given[key])
    if not found or os.path.exists(found[1]):  # The library would prefer that folder.
        return False
    if found[2]:
        if call.function.__name__ == "load_adapter":  # Each library takes its revision otherwise.
            return False
        revision = unquote(found[2])
        if call.given.get("revision") not in (None, revision):
            raise ValueError(f"{quoted(found[0])} names another revision than revision= does")
        call.given["revision"] = revision
    call.given[key] = found[1]
    return True


class _Mirrors:
    """Those of one call and the calls that it makes, which thus see one version of each URL."""

    def __init__(self, outermost: _Call) -> None:
        self._loads_weights = outermost.loads_weights
        self._made: dict[tuple[str, Wanted], Mirror] = {}

    def of(self, url: str, call: _Call, is_subject: bool) -> Mirror:
        weights = is_subject and (self._loads_weights or call.loads_weights)
        named = (call.option("gguf_file"), call.option("config_file_name"))
        wanted = Wanted(
            subfolder=os.fspath(call.option("subfolder") or ""),
            variant=call.option("variant"),
            pickles=weights and call.option("use_safetensors") is not True,
            safetensors=call.option("use_safetensors") is not False,
            named=tuple(map(os.fspath, filter(None, named))),
        )
        if (url, wanted) not in self._made:
            self._made[url, wanted] = _mirror_of(url, wanted, weights)
        return self._made[url, wanted]


def _mirror_of(url: str, wanted: Wanted, weights: bool) -> Mirror:
    try:
        mirror = make_mirror(url, _temporary_folder(os.getpid()), wanted)
    except (FileNotFoundError, PermissionError):
        if weights or (url, wanted.subfolder) not in signed_mirrors:
            raise
        return signed_mirrors[url, wanted.subfolder]
    if without_secrets(url) != url:
        signed_mirrors[mirror.url, wanted.subfolder] = mirror
    return mirror


@functools.cache
def _temporary_folder(owner: int) -> Path:
    """It lasts as long as the process, since a tokenizer reads its files again to save them."""
    folder = tempfile.mkdtemp(prefix="tensorlift-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # And not a fork of it.
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def _remote_base_of_adapter(call: _Call, location: Any) -> str | None:
    """A transformers model goes from an adapter's folder to its base with no call that we see."""
    is_model = any(it.__name__ == "PreTrainedModel" for it in call.owner.__mro__)
    if not (is_model and call.function.__name__ == "from_pretrained"):
        return None
    folder = Path(location, call.option("subfolder") or "")
    if not os.path.isfile(config := folder / "adapter_config.json"):
        return None
    base = json.loads(config.read_bytes()).get("base_model_name_or_path")
    return base if is_url(base) and not (folder / "config.json").exists() else None


def _restore_names(result: Any, mirror: Mirror) -> None:
    """What remembers where it came from gets the URL. peft saves that as an adapter's base."""

    def restored(names: Mapping[str, Any]) -> dict[str, str]:
        found = {key: str(names.get(key)) for key in ("name_or_path", "_name_or_path")}
        return {
            key: mirror.url + path.removeprefix(mirror.path).replace(os.sep, "/")
            for key, path in found.items()
            if path.startswith(mirror.path)
        }

    for part in _parts_of(result, set()):
        names = part if type(part) is dict else vars(part)
        names.update(restored(names))
        if hasattr(type(part), "register_to_config") and (config := restored(part.config)):
            part.register_to_config(**config)


def _parts_of(value: Any, seen: set[int]) -> Iterator[Any]:
    """The modules, configs, tokenizers and processors in a result, with their dictionaries."""
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: list[Any] = []
    if type(value) is tuple:
        inner = list(value)
    elif type(value) is dict:  # As diffusers' `load_config` returns.
        yield value
    elif hasattr(type(value), _SAVE) or hasattr(type(value), "named_children"):
        yield value
        names = vars(value)
        inner = [it for it in names.values() if type(it) not in (dict, tuple)]
        inner += [names.get("init_kwargs"), *names.get("_modules", {}).values()]
    for it in inner:
        yield from _parts_of(it, seen)


def _save(call: _Call) -> Any:
    urls = (key for key, is_subject in call.locations() if is_subject and _is_url(call.given[key]))
    if (key := next(urls, None)) is None:
        return call.run()
    from tensorlift._integrations.uploads import FolderUpload

    upload = FolderUpload(url := call.given[key])
    with tempfile.TemporaryDirectory(prefix="tensorlift-", ignore_cleanup_errors=True) as staging:
        call.given[key] = folder = os.path.join(staging, local_name(url))
        result = call.run()
        upload.upload(Path(folder))
    if type(result) not in (list, tuple):
        return result
    # Tokenizers and processors return the paths of their files.
    return type(result)(
        url.rstrip("/") + it.removeprefix(folder).replace(os.sep, "/")
        if isinstance(it, str)
        else it
        for it in result
    )
