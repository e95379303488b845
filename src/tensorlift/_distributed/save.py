"""A save in which each file is written by one rank. Rank 0 prepares it and commits it.

After another rank has failed, an upload takes up to 5 s more to stop, and a local save first
finishes the writes that it has begun.
"""

import errno
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TypeAlias

import torch

from tensorlift._distributed.gather import writer_of
from tensorlift._distributed.group import Ranks
from tensorlift._format.layout import Layout
from tensorlift._frameworks import Block
from tensorlift._os.files import sync_file
from tensorlift._pump import IO, File, crc32c, extend_checksum
from tensorlift._save.copier import Copier
from tensorlift._storage.local.sink import LocalDestination
from tensorlift._storage.remote.sink import BucketDestination, BucketSink
from tensorlift._storage.remote.upload import Upload
from tensorlift.errors import TransferError, _system_error

Gathered: TypeAlias = Callable[[], Iterable[tuple[int, str, torch.Tensor]]]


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
        paths = ranks.gather(sink and sink.paths)[0]
        own = _own_files(ranks, layouts)
        with _looking_for_files(ranks):
            files = {
                n: held.enter_context(closing(_open(paths[n], layouts[n], destination.name)))
                for n in own
            }
        copier = Copier(io, checksums=checksums, durable=durable)
        copier.checksums = {name: 0 for number in own for name in layouts[number].entries}
        offsets = {number: layouts[number].data_start for number in own}
        for number, name, content in gathered():
            block = Block(content, content.data_ptr(), content.nbytes, scratch=True)
            copier.put(files[number], offsets[number], name, block)
            offsets[number] += content.nbytes
        copier.run()
        copier.seal(list(files.values()), [layouts[n].header(copier.checksums) for n in own])
        for file in files.values() if durable else ():
            sync_file(file.fileno())
        for file in files.values():
            file.close()  # A network filesystem shows the bytes to others from then on.
        ranks.gather()
        ranks.gather()  # A rank that was interrupted while it waited for the disks says so now.
        if sink:
            sink.commit()


def _open(path: str, layout: Layout, location: str) -> File:
    try:
        return File.adopt(location, os.open(path, os.O_WRONLY), layout.size)
    except OSError as error:
        cause = "Every rank must see the same folder" if error.errno == errno.ENOENT else None
        raise _system_error(error.errno or errno.EIO, "saving", location, cause) from None


def save_to_bucket(
    ranks: Ranks,
    bucket: BucketDestination,
    layouts: Sequence[Layout],
    gathered: Gathered,
    checksums: bool,
) -> None:
    own = _own_files(ranks, layouts)
    sums = {name: 0 for number in own for name in layouts[number].entries}
    for _, name, content in gathered() if checksums else ():  # They stand before the data.
        sums[name] = extend_checksum(sums[name], crc32c(content.numpy().data), content.nbytes)

    first = BucketSink(bucket, layouts) if ranks.rank == 0 else None
    names = ranks.gather(first and first.names)[0]
    with closing(first or BucketSink(bucket, layouts, names)) as sink:
        with ExitStack() as held:
            unstarted, uploads = deque(own), list[Upload]()

            def begin_up_to(number: int) -> None:  # A file of empty tensors brings no bytes.
                while unstarted and unstarted[0] <= number:
                    if uploads:
                        uploads.pop().finish()
                    upload = held.enter_context(
                        closing(sink.begin(unstarted[0], ranks.look_around))
                    )
                    upload.feed(layouts[unstarted.popleft()].header(sums))
                    uploads.append(upload)

            for number, _, content in gathered():
                begin_up_to(number)
                uploads[0].feed(content.numpy().tobytes())
            begin_up_to(len(layouts))
            ranks.gather()  # The end of a lone file is its commit.
            if uploads:
                uploads.pop().finish()
        ranks.gather()
        with _looking_for_files(ranks):
            if first and ranks.world > 1:
                sink.check_all_arrived()
        ranks.gather()  # Rank 0 says here what is missing, before any shard is kept.
        sink.keep()
        ranks.gather()  # Rank 0 commits only once no rank can remove its shards.
        if first:
            sink.commit()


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
