"""Which URLs `warm` was given, so that a load joins their download without being told where."""

import os
import posixpath
import re
from urllib.parse import urlsplit

from tensorlift._pump import IO
from tensorlift._storage.downloads.folder import DownloadFolder

_folders: dict[str, DownloadFolder] = {}  # By what the names of their files start with.


def note_warming(url: str, io: IO) -> None:
    """Without a download folder, the user's cache stands in. The Hub has a cache of its own."""
    start = start_of_names(url)
    if io.download_dir is False or (io.download_dir is None and start.startswith("hf://")):
        return
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tensorlift")
    _folders[start] = DownloadFolder.at(io.download_dir or cache, io)


def folder_of_warming(name: str) -> DownloadFolder | None:
    for start, folder in list(_folders.items()):
        if name == start or name.startswith((f"{start}/", f"{start}@")):
            return folder
    return None


def start_of_names(url: str) -> str:
    """The URL of the file or the folder that holds a location's files, without any secret."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme == "hf":  # The commit follows.
        found = re.match(r"((dataset|space|model)s/)?[\w.-]+/[\w.-]+", rest)
        rest = found[0] if found else ""
    elif scheme in ("http", "https"):
        parts = urlsplit(url)
        rest = parts.netloc.rpartition("@")[2] + parts.path
    if rest.lower().endswith(".json"):
        rest = posixpath.dirname(rest)
    return f"{scheme}://{rest.rstrip('/')}"
