"""`Mirror`: a local folder that a library can load in place of a remote one.

It has copies of the small files, and a placeholder for each safetensors file. Its path comes from
the versions of them all, so it never changes, and processes that see the same files share one.
"""

import hashlib
import os
import re
import shutil
import tempfile
import weakref
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tensorlift._format.header import LENGTH_BYTES, MAX_HEADER_BYTES
from tensorlift._format.lookalikes import SNIFF_BYTES
from tensorlift._format.names import SUFFIX
from tensorlift._os.paths import is_ordinary
from tensorlift._pump import IO
from tensorlift._storage.chain import DeltaShard, looks_like_delta
from tensorlift._storage.downloads import keeping
from tensorlift._storage.local.source import LocalSource
from tensorlift._storage.model_files import ModelFiles, Wanted
from tensorlift._storage.placeholders import add_placeholder, opener_of, remove_placeholder
from tensorlift._storage.remote.source import RemoteSource
from tensorlift._storage.remote.threads import side_by_side
from tensorlift._storage.resolve import locate, shard_of
from tensorlift._storage.tree import Shard, Source
from tensorlift._text import without_secrets

_PIECE_BYTES = 8 << 20
# Libraries also take the path of a config or a vocabulary.
_FILE_SUFFIXES = (SUFFIX, ".json", ".bin", ".model", ".txt")


class Mirror(NamedTuple):
    url: str  # Without secrets.
    path: str  # What stands for it: a folder, or a file in one.


def make_mirror(url: str, root: Path, wanted: Wanted) -> Mirror:
    """Of what the URL holds now. It lies at `root`/version/name, for its owner alone."""
    tree, key = locate(url)
    folder, name = tree.split(key.rstrip("/"))
    if is_file := key.endswith(_FILE_SUFFIXES) and not url.endswith("/"):
        try:
            (files := ModelFiles(tree, folder, wanted)).add_file(name)
        except FileNotFoundError:
            if not tree.names(key):  # A folder may have such a name too.
                raise
            is_file = False
    if not is_file:
        (files := ModelFiles(tree, key, wanted)).add_folder()
    version, label = root / _version_of(files), local_name(url)
    if not version.is_dir():
        _write_whole(files, version, label)
    for path, source in files.sources.items():
        local = version / label / path
        if path.endswith(SUFFIX) and (local.stat().st_size < source.size or _is_delta(local)):
            add_placeholder(str(local), partial(_open_remote, files, path, local))
    files.contents.clear()  # The placeholders keep `files`, and need only their own sources.
    files.sources = {path: it for path, it in files.sources.items() if path.endswith(SUFFIX)}
    return Mirror(without_secrets(url).rstrip("/"), str(version / label / (name * is_file)))


def local_name(url: str) -> str:
    """The last part of a URL, from which libraries name a model's code and its repository."""
    name = re.sub(r"[^\w.-]", "_", without_secrets(url).rstrip("/").rpartition("/")[2], flags=re.A)
    return name[:100] if name.strip(".") and is_ordinary(name[:100]) else "model"


def download_in_place(path: str) -> None:
    """Turns a placeholder into the file itself. Any other file stays as it is."""
    if (opener := opener_of(path)) and not _is_delta(Path(path)):
        with tempfile.TemporaryDirectory(dir=os.path.dirname(path), prefix=".") as staging:
            shard = opener()
            _download(shard.source, whole := Path(staging, "file"))
            whole.replace(path)
        remove_placeholder(path)


def _version_of(files: ModelFiles) -> str:
    digest = hashlib.sha256()
    for path, source in sorted(files.sources.items()):
        # Some servers count only whole seconds, so what has been read anyway counts too.
        start = files.contents.get(path) or bytes(source.read(0, min(source.size, SNIFF_BYTES)))
        version = source.remote_version  # The name of a file on the Hub holds its commit.
        if isinstance(source, RemoteSource) and source.size and not source.identity:
            version = os.urandom(16).hex()  # The server names none.
        digest.update(ascii((path, source.name, version, start)).encode())
    return digest.hexdigest()[:16]


def _write_whole(files: ModelFiles, version: Path, label: str) -> None:
    def write(path: str) -> None:
        source, local = files.sources[path], staging / label / path
        local.parent.mkdir(parents=True, exist_ok=True)
        if path.endswith(SUFFIX):
            local.write_bytes(_header_of(source))
        elif path in files.contents:
            local.write_bytes(files.contents[path])
        else:
            _download(source, local)

    version.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(dir=version.parent, prefix="."))
    try:
        side_by_side(write, files.sources)
        staging.rename(version)
    except OSError:
        if not version.is_dir():  # Or another process was first.
            raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _header_of(source: Source) -> bytearray:
    """Unparsed, since a broken file matters only to a load that opens it."""
    start = source.read(0, min(source.size, LENGTH_BYTES))
    length = int.from_bytes(start, "little")
    sound = length <= min(MAX_HEADER_BYTES, source.size - LENGTH_BYTES)
    return source.read(0, LENGTH_BYTES + length) if sound else start


def _is_delta(path: Path) -> bool:
    """A delta always stays a placeholder, since its base is beside the remote file."""
    with closing(LocalSource.from_path(str(path))) as source:
        return looks_like_delta(source)


def _download(source: Source, path: Path) -> None:
    def copy_piece(offset: int) -> None:
        length = min(_PIECE_BYTES, source.size - offset)
        with path.open("r+b") as file:
            file.seek(offset)
            if isinstance(source, RemoteSource):
                file.writelines(source.fetch(offset, offset + length))
            else:
                file.write(source.read(offset, length))

    path.touch()
    side_by_side(copy_piece, range(0, source.size, _PIECE_BYTES))
    source.check_unchanged()


def _open_remote(files: ModelFiles, path: str, placeholder: Path) -> Shard:
    source = files.reopen(path)
    if isinstance(source, RemoteSource):
        source.start = max(source.start, placeholder.read_bytes(), key=len)
    shard = shard_of(keeping(source, IO()), files.place_of(path))
    # As a local file closes with its last user. A download that is open cannot be removed.
    weakref.finalize(shard.header, shard.source.close).atexit = False
    if isinstance(shard, DeltaShard):
        weakref.finalize(shard.header, shard.link.close).atexit = False
    return shard
