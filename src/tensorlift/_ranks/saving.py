"""A save in which each file is written by one rank. Rank 0 prepares it and commits it."""

import errno
import os
import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from typing import TypeAlias

import torch

from tensorlift._api.copier import Copier
from tensorlift._api.save_plan import Target
from tensorlift._format.layout import Layout
from tensorlift._frameworks import Block
from tensorlift._pump import IO, File, crc32c, extend_checksum
from tensorlift._ranks.gathering import writer_of
from tensorlift._ranks.group import Ranks
from tensorlift._storage.remote.sink import Bucket, BucketSink
from tensorlift._storage.remote.threads import Requests
from tensorlift._storage.sink import LocalSink
from tensorlift.errors import TransferError, _system_error

Gathered: TypeAlias = Callable[[], Iterable[tuple[int, str, torch.Tensor]]]


def save_locally(
    ranks: Ranks,
    target: Target,
    layouts: Sequence[Layout],
    gathered: Gathered,
    io: IO,
    *,
    checksums: bool,
    durable: bool,
) -> None:
    assert target.place
    with ExitStack() as held:
        sink = None
        if ranks.rank == 0:
            sink = held.enter_context(closing(LocalSink(target.place, layouts, durable)))
        paths = ranks.gather(sink and sink.paths)[0]
        own = _own_files(ranks, layouts)
        files = {n: held.enter_context(closing(_open(paths[n], layouts[n], target))) for n in own}
        copier = Copier(target.name, io, checksums=checksums, durable=durable)
        copier.checksums = {name: 0 for number in own for name in layouts[number].entries}
        offsets = {number: layouts[number].data_start for number in own}
        for number, name, content in gathered():
            block = Block(content, content.data_ptr(), content.nbytes, scratch=True)
            copier.put(files[number], offsets[number], name, block)
            offsets[number] += content.nbytes
        copier.run()
        copier.seal(list(files.values()), [layouts[n].header(copier.checksums) for n in own])
        for file in files.values() if durable else ():
            os.fsync(file.fileno())
        for file in files.values():
            file.close()  # A network filesystem shows the bytes to others from then on.
        ranks.gather()
        if sink:
            sink.commit()


def _open(path: str, layout: Layout, target: Target) -> File:
    try:
        return File.adopt(os.open(path, os.O_WRONLY), layout.size)
    except OSError as error:
        cause = "Every rank must see the same folder" if error.errno == errno.ENOENT else None
        raise _system_error(error.errno or errno.EIO, "saving", target.name, cause) from None


def save_to_bucket(
    ranks: Ranks, bucket: Bucket, layouts: Sequence[Layout], gathered: Gathered, checksums: bool
) -> None:
    own = _own_files(ranks, layouts)
    sums = {name: 0 for number in own for name in layouts[number].entries}
    for _, name, content in gathered() if checksums else ():  # They stand before the data.
        sums[name] = extend_checksum(sums[name], crc32c(content.numpy().data), content.nbytes)

    first = BucketSink(bucket, layouts) if ranks.rank == 0 else None
    names = ranks.gather(first and first.names)[0]
    with closing(first or BucketSink(bucket, layouts, names)) as sink:
        with closing(_Uploads(sink)) as uploads:
            unstarted = deque(own)

            def begin_up_to(number: int) -> None:  # A file of empty tensors brings no bytes.
                while unstarted and unstarted[0] <= number:
                    uploads.begin(unstarted[0], layouts[unstarted.popleft()].header(sums))

            for number, _, content in gathered():
                begin_up_to(number)
                uploads.feed(content.numpy().tobytes())
            begin_up_to(len(layouts))
            ranks.gather()  # The end of a lone file is its commit.
            uploads.finish()
        ranks.gather()
        sink.keep()
        if first:
            sink.commit()


def _own_files(ranks: Ranks, layouts: Sequence[Layout]) -> list[int]:
    return [n for n in range(len(layouts)) if writer_of(n, ranks.world) == ranks.rank]


class _Uploads:
    """An upload pulls its bytes, and the ranks push them, so it runs on a thread of its own."""

    def __init__(self, sink: BucketSink) -> None:
        self._sink = sink
        self._thread = Requests(1)
        self._parts: queue.Queue[bytes | None] = queue.Queue(1)
        self._upload: Future[None] | None = None
        self._abandoned = False

    def begin(self, number: int, header: bytes) -> None:
        self.finish()
        self._upload = self._thread.submit(lambda: self._sink.upload(number, self._pulled()))
        self.feed(header)

    def feed(self, part: bytes | None) -> None:
        while self._upload and not self._upload.done():
            with suppress(queue.Full):
                return self._parts.put(part, timeout=0.1)
        if self._upload:
            self._upload.result()

    def finish(self) -> None:
        if self._upload:
            self.feed(None)
            self._upload.result()
            self._upload = None

    def close(self) -> None:
        self._abandoned = True
        if self._upload:
            wait([self._upload], timeout=5)

    def _pulled(self) -> Iterator[bytes]:
        while not self._abandoned:
            with suppress(queue.Empty):
                if (part := self._parts.get(timeout=0.1)) is None:
                    return
                yield part
        raise TransferError("the save was abandoned")
