"""A save in which each file is written by one rank. Rank 0 prepares it and commits it.

After another rank has failed, an upload takes up to 5 s more to stop, and a local save first
finishes the writes that it has begun.
"""

import errno
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TypeAlias

import torch

from tensorlift._distributed.gather import writer_of
from tensorlift._distributed.group import Ranks
from tensorlift._format.layout import Layout
from tensorlift._frameworks import Block
from tensorlift._os.files import open_for_writing, sync_file
from tensorlift._pump import IO, File, crc32c, extend_checksum
from tensorlift._save.copier import Copier
from tensorlift._save.replacing import check_replaceable
from tensorlift._storage.local.sink import LocalDestination, SequentialFile
from tensorlift._storage.remote.sink import BucketDestination, BucketSink
from tensorlift._storage.remote.threads import Requests, result_of
from tensorlift._storage.remote.upload import Upload
from tensorlift.errors import TransferError, _system_error

Gathered: TypeAlias = Callable[[], Iterable[tuple[int, str, torch.Tensor]]]
_Fed: TypeAlias = Upload | SequentialFile

_SAME_FOLDER = "Every rank must see the same folder"


def save_locally(
    ranks: Ranks,
    destination: LocalDestination,
    layouts: Sequence[Layout],
    gathered: Gathered,
    io: IO,
    *,
    checksums: bool,
    durable: bool,
) -> None:
    with ExitStack() as held:
        sink = None
        if ranks.rank == 0:
            sink = held.enter_context(closing(destination.open(layouts, durable)))
            check_replaceable(destination, layouts)
        sequential, paths = ranks.gather(sink and (sink.sequential, sink.paths))[0]
        if sequential:
            sums = _checksums(ranks, layouts, gathered, checksums)

            def begin(number: int) -> SequentialFile:
                path, mode = paths[number]
                return SequentialFile(path, mode, destination.name, durable)

            _feed(ranks, layouts, gathered, sums, begin)
        else:
            own = _own_files(ranks, layouts)
            with _looking_for_files(ranks):
                files = {
                    n: held.enter_context(closing(_open(paths[n][0], layouts[n], destination.name)))
                    for n in own
                }
            copier = Copier(io, checksums=checksums, durable=durable)
            _fill(ranks, files, layouts, gathered, copier)
            for file in files.values() if durable else ():
                sync_file(file.fileno())
            for file in files.values():
                file.close()  # A network filesystem shows the bytes to others from then on.
        ranks.gather()
        ranks.gather()  # A rank that was interrupted while it waited for the disks says so now.
        if sink:
            if sequential and not all(os.path.exists(path) for path, _ in paths):
                raise _system_error(errno.ENOENT, "saving", destination.name, _SAME_FOLDER)
            sink.commit()


def _fill(
    ranks: Ranks,
    files: Mapping[int, File],
    layouts: Sequence[Layout],
    gathered: Gathered,
    copier: Copier,
) -> None:
    copier.checksums = {name: 0 for number in files for name in layouts[number].entries}
    offsets = {number: layouts[number].data_start for number in files}
    for number, name, content in gathered():
        block = Block(content, content.data_ptr(), content.nbytes, scratch=True)
        copier.put(files[number], offsets[number], name, block)
        offsets[number] += content.nbytes
    copier.run()
    digests = _digests(ranks, layouts, copier.checksums)
    headers = [layouts[number].header(copier.checksums, digests) for number in files]
    copier.write_headers(list(files.values()), headers)


def _digests(ranks: Ranks, layouts: Sequence[Layout], sums: Mapping[str, int]) -> list[str]:
    """Every file's seal lists all files, and a rank has the sums of only its own."""
    if not layouts[0].checksums:
        return []
    own = [(number, layouts[number].digest(sums)) for number in _own_files(ranks, layouts)]
    return [digest for _, digest in sorted(it for theirs in ranks.gather(own) for it in theirs)]


def _open(path: str, layout: Layout, location: str) -> File:
    try:
        return File.adopt(location, open_for_writing(path), layout.size)
    except OSError as error:
        cause = _SAME_FOLDER if error.errno == errno.ENOENT else None
        raise _system_error(error.errno or errno.EIO, "saving", location, cause) from None


def save_to_bucket(
    ranks: Ranks,
    bucket: BucketDestination,
    layouts: Sequence[Layout],
    gathered: Gathered,
    checksums: bool,
) -> None:
    if ranks.rank == 0:
        result_of(Requests(1).submit(lambda: check_replaceable(bucket, layouts)), ranks.look_around)
    sums = _checksums(ranks, layouts, gathered, checksums)
    first = BucketSink(bucket, layouts) if ranks.rank == 0 else None
    names = ranks.gather(first and first.names)[0]
    with closing(first or BucketSink(bucket, layouts, names)) as sink:
        _feed(ranks, layouts, gathered, sums, lambda number: sink.begin(number, ranks.look_around))
        ranks.gather()
        with _looking_for_files(ranks):
            if first and ranks.world > 1:
                sink.check_all_arrived()
        ranks.gather()  # Rank 0 says here what is missing, before any shard is kept.
        sink.keep()
        ranks.gather()  # Rank 0 commits only once no rank can remove its shards.
        if first:
            sink.commit()


def _checksums(
    ranks: Ranks, layouts: Sequence[Layout], gathered: Gathered, wanted: bool
) -> dict[str, int]:
    """A pass of its own, for files that are written from front to back: they precede the data."""
    sums = {name: 0 for number in _own_files(ranks, layouts) for name in layouts[number].entries}
    for _, name, content in gathered() if wanted else ():
        sums[name] = extend_checksum(sums[name], crc32c(content.numpy().data), content.nbytes)
    return sums


def _feed(
    ranks: Ranks,
    layouts: Sequence[Layout],
    gathered: Gathered,
    sums: Mapping[str, int],
    begin: Callable[[int], _Fed],
) -> None:
    """Writes this rank's files from front to back, one after the other."""
    digests = _digests(ranks, layouts, sums)
    with ExitStack() as held:
        unstarted, current = deque(_own_files(ranks, layouts)), list[_Fed]()

        def begin_up_to(number: int) -> None:  # A file of empty tensors brings no bytes.
            while unstarted and unstarted[0] <= number:
                if current:
                    current.pop().finish()
                current.append(held.enter_context(closing(begin(unstarted[0]))))
                current[0].feed(layouts[unstarted.popleft()].header(sums, digests))

        for number, _, content in gathered():
            begin_up_to(number)
            current[0].feed(content.numpy().tobytes())
        begin_up_to(len(layouts))
        ranks.gather()  # In a bucket, the end of a lone file is its commit.
        if current:
            current.pop().finish()


@contextmanager
def _looking_for_files(ranks: Ranks) -> Iterator[None]:
    """A rank that has failed removes its files. Its failure is then the cause, and comes first."""
    try:
        yield
    except (OSError, TransferError):
        ranks.gather()
        raise
    ranks.gather()


def _own_files(ranks: Ranks, layouts: Sequence[Layout]) -> list[int]:
    return [n for n in range(len(layouts)) if writer_of(n, ranks.world) == ranks.rank]
