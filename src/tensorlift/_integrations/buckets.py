"""Starting vLLM and SGLang from a bucket: they get the path of a mirror in place of the URL.

It lies in the server's own cache, at `root`/scheme/bucket/key/version/name. So the server's caches
of compiled code stay valid from one start to the next, and a worker that knows only the path, on
any machine, can open the same version of the same files.
"""

import functools
import importlib
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote, unquote

from tensorlift._integrations.patches import Patches
from tensorlift._storage.mirror import make_mirror
from tensorlift._storage.model_files import Wanted
from tensorlift._text import printable
from tensorlift.errors import TransferError

_BUCKET = re.compile("(s3|gs|az)://", re.IGNORECASE)


class Buckets:
    def __init__(self, cache: str) -> None:
        self._root = Path(os.path.abspath(os.path.expanduser(cache)), "tensorlift")
        self._opened: set[str] = set()
        self._update: TemporaryDirectory[str] | None = None

    def for_launch(self, location: str) -> str:
        """The mirror of a bucket's URL. Any other location stays as it is.

        Another process makes it: the workers may be forks, and those could make no request if this
        one had.
        """
        if not _BUCKET.match(location):
            return location
        script = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as it; it._answer()"
        question = pickle.dumps((location, self._folder_of(location)))
        command = [sys.executable, "-c", script]
        child = subprocess.run(command, input=question, stdout=subprocess.PIPE, check=True)
        if isinstance(answer := pickle.loads(child.stdout), Exception):
            raise answer
        return str(answer)

    def for_loading(self, location: str, *, newest: bool = False) -> str:
        """The folder to load, whose placeholders now work in this process.

        A mirror's bucket must still hold its version, unless the caller takes the `newest`. A URL
        always gives that.
        """
        if not (url := location if _BUCKET.match(location) else self._url_of(location)):
            return location
        _open_placeholders_with_safetensors()
        if newest or location == url:
            # A server may be updated thousands of times, so each mirror replaces the last.
            if self._update:
                self._update.cleanup()
            self._update = TemporaryDirectory(prefix="tensorlift-")
            return make_mirror(url, Path(self._update.name), Wanted()).path
        if location not in self._opened:
            if make_mirror(url, self._folder_of(url), Wanted()).path != location:
                raise TransferError(
                    f"{printable(url)}: it changed after the server had read its config, so the "
                    "weights may be another model's. Start the server again."
                )
            self._opened.add(location)
        return location

    def _folder_of(self, url: str) -> Path:
        scheme, _, rest = url.rstrip("/").partition("://")
        parts = (re.sub(r"^\.", "%2E", quote(it, safe="")) for it in rest.split("/"))
        return self._root.joinpath(scheme.lower(), *parts)

    def _url_of(self, location: str) -> str | None:
        path = Path(location)
        parts = path.relative_to(self._root).parts[:-2] if path.is_relative_to(self._root) else ()
        url = f"{parts[0]}://{'/'.join(map(unquote, parts[1:]))}" if len(parts) > 1 else ""
        return url if _BUCKET.match(url) else None


@functools.cache
def _open_placeholders_with_safetensors() -> None:
    """Beside their loaders, the servers open files to list names, or to take a single tensor."""
    from tensorlift._integrations.safetensors import attach_to_placeholders

    attach_to_placeholders(importlib.import_module("safetensors"), Patches())


def _answer() -> None:
    """The other process of `for_launch`."""
    url, folder = pickle.load(sys.stdin.buffer)
    answer: object
    try:
        answer = make_mirror(url, folder, Wanted()).path
    except Exception as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer)
