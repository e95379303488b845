"""A save that has been laid out, on its way to a path, a bucket or a file object."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain

from tensorlift._api import background
from tensorlift._api.copier import Copier
from tensorlift._api.delivery import deliver
from tensorlift._api.progress import Reporter
from tensorlift._api.save_plan import (
    Destination,
    Target,
)
from tensorlift._format.layout import Layout
from tensorlift._frameworks import Outgoing
from tensorlift._pump import IO, File
from tensorlift._storage.sink import LocalSink

_STREAM_PART_BYTES = 16 << 20


@dataclass(frozen=True)
class Saving:
    location: Destination
    target: Target
    layouts: Sequence[Layout]
    io: IO
    checksums: bool
    durable: bool

    def to_path(
        self,
        tensors: Mapping[str, Outgoing],
        report: Reporter,
        last_check: Callable[[], None] | None = None,
    ) -> None:
        with closing(self._open_sink()) as sink:
            self._copier(self.checksums, report).fill(sink.files, self.layouts, tensors)
            if last_check:
                last_check()
            sink.commit()

    def to_stream(self, tensors: Mapping[str, Outgoing], report: Reporter) -> None:
        first_pass, copier = self._copier(checksums=True), self._copier(report=report)

        def parts_of(number: int) -> Iterator[bytes]:
            layout = self.layouts[number]
            # They stand before the data, and neither a bucket nor every file object can seek back.
            for _ in first_pass.windows(layout, tensors) if self.checksums else ():
                pass
            return chain([layout.header(first_pass.checksums)], copier.windows(layout, tensors))

        deliver(self.location, self.target, self.layouts, parts_of)

    def in_background(self, tensors: Mapping[str, Outgoing], report: Reporter) -> Future[None]:
        background.wait_for_earlier_saves()
        with ExitStack() as held:
            # Locked now, so that saves land in the order of their calls and bad paths raise here.
            sink = held.enter_context(closing(self._open_sink())) if self.target.place else None
            sizes = [layout.size for layout in self.layouts]
            images = background.allocate_images(sizes, self.target.name)
            held.callback(images.clear)
            copier = self._copier(self.checksums, report)
            copier.fill([File.in_memory(image) for image in images], self.layouts, tensors)
            if sink:
                sink.hand_over()
            handed_over = held.pop_all()

        def finish() -> None:
            with handed_over:
                self._write_images(images, sink)

        return background.finish_later(finish, self.target.name)

    def _write_images(self, images: list[memoryview], sink: LocalSink | None) -> None:
        if sink:
            self._copier().seal(sink.files, images)
            sink.commit()
            return

        def parts_of(number: int) -> Iterator[bytes]:
            for at in range(0, len(images[number]), _STREAM_PART_BYTES):
                yield bytes(images[number][at : at + _STREAM_PART_BYTES])

        deliver(self.location, self.target, self.layouts, parts_of)

    def _open_sink(self) -> LocalSink:
        assert self.target.place
        return LocalSink(self.target.place, self.layouts, self.durable)

    def _copier(self, checksums: bool = False, report: Reporter = None) -> Copier:
        return Copier(
            self.target.name, self.io, checksums=checksums, durable=self.durable, report=report
        )
