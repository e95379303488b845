"""`Writer`, which saves a checkpoint one tensor at a time."""

import math
import operator
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

from tensorlift._encodings.supply import Team
from tensorlift._format.dtypes import DTYPES
from tensorlift._format.entries import MAX_RANK
from tensorlift._format.layout import Spec
from tensorlift._frameworks import UnsupportedError, declare
from tensorlift._os.files import read_at
from tensorlift._progress import Progress, progress_bar
from tensorlift._pump import IO, File
from tensorlift._pump.settings import checked_io
from tensorlift._save.outcome import wait_for_saves
from tensorlift._save.plan import (
    DEFAULT_SHARD_BYTES,
    borrow_tensor,
    check_names,
    copy_metadata,
    plan_save,
    refusal,
)
from tensorlift._save.replacing import check_replaceable
from tensorlift._save.run import commit, open_sink
from tensorlift._save.write import PART_BYTES, SeekableFiles
from tensorlift._storage.destination import SaveLocation, find_destination
from tensorlift._text import listed, printable, quoted
from tensorlift.errors import MismatchError, SafetensorError

_MOST_ELEMENTS = 1 << 56  # Keeps every size in bits, and every offset, within 64 bits.


class Writer:
    """Writes a checkpoint one tensor at a time, in any order, so it can be larger than memory.

    Leaving the `with` block publishes it, if every tensor has been written. Otherwise, and after
    an exception, the location stays as it was.

    Args:
        location: As for `save`, and so are the keywords.
        tensors: Each name's dtype and shape. A dtype is torch's, NumPy's, or a code like "BF16".
    """

    def __init__(
        self,
        location: SaveLocation,
        tensors: Mapping[str, tuple[Any, Sequence[int]]],
        *,
        metadata: Mapping[str, str] | None = None,
        max_shard_bytes: int = DEFAULT_SHARD_BYTES,
        stem: str = "model",
        variant: str | None = None,
        checksums: bool | None = None,
        durable: bool = True,
        progress: Progress = False,
        store: Any = None,
        io: IO | None = None,
    ) -> None:
        destination = find_destination(location, stem, variant, store)
        self._name, self._io = destination.name, checked_io(io)
        if not isinstance(tensors, Mapping):
            raise TypeError("a Writer takes a mapping of each name to its (dtype, shape)")
        check_names(tensors, self._name)
        declared = {name: _declared(name, pair, self._name) for name, pair in tensors.items()}
        self._unwritten = {name: spec for name, (spec, _) in declared.items()}
        self._plan = plan_save(
            self._unwritten,
            copy_metadata(metadata, self._name),
            destination,
            for_torch=any(framework != "numpy" for _, framework in declared.values()),
            max_shard_bytes=max_shard_bytes,
            checksums=checksums,
            durable=durable,
        )
        self._written_bytes = 0
        self._published = False
        self._lock = threading.Lock()

        wait_for_saves(destination.checkpoint_name)  # A bucket has no lock to keep the order.
        with ExitStack() as held:
            self._sink = sink = held.enter_context(closing(open_sink(self._plan, Team())))
            sink.keep_between_calls()
            layouts = self._plan.files_of(Team())
            # Tensors come in any order. A sink that cannot take that gets nothing until the last.
            self._created = {
                number: sink.create(number, layout.size)
                if sink.seekable
                else held.enter_context(closing(_temporary_file(self._name, layout.size)))
                for number, layout in layouts.items()
            }
            self._files = SeekableFiles(self._created, layouts, self._io, durable)
            self._report = held.enter_context(progress_bar(progress, "Saving", self._plan.nbytes))
            self._held: ExitStack | None = held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._end(publish=kind is None)

    def write(self, name: str, tensor: Any) -> None:
        """Writes one declared tensor. The caller may change or drop it on return."""
        with self._lock:
            outgoing = borrow_tensor(name, tensor, self._name)
            self._check(name, outgoing.spec)
            self._files.write((name, block) for block in outgoing.read(self._io))
            self._written_bytes += self._unwritten.pop(name).nbytes
            if self._report:
                self._report(self._written_bytes)

    def close(self) -> None:
        """Publishes the checkpoint, or raises `MismatchError` if a tensor was never written."""
        self._end(publish=True)

    def _check(self, name: str, found: Spec) -> None:
        location = printable(self._name)
        if self._held is None:
            raise SafetensorError(f"File is closed: {location}")
        declared = self._unwritten.get(name)
        if declared is None:
            state = "is written already" if name in self._files else "was not declared"
            raise MismatchError(f"{location}: tensor {quoted(name)} {state}.")
        if found != declared:
            raise MismatchError(
                f"{location}: tensor {quoted(name)} was declared {declared.dtype} of shape "
                f"{list(declared.shape)}, and is {found.dtype} of shape {list(found.shape)}."
            )

    def _end(self, publish: bool) -> None:
        with self._lock:
            held, self._held = self._held, None
            if held:
                with held:
                    if publish:
                        self._publish()
                        self._published = True
            elif publish and not self._published:
                raise SafetensorError(f"{printable(self._name)}: nothing was saved.")

    def _publish(self) -> None:
        if self._unwritten:
            raise MismatchError(
                f"{printable(self._name)}: nothing was saved, since "
                f"{listed(self._unwritten)} had not been written."
            )
        self._files.write_headers(Team())
        # A bucket has no lock, so another save may have landed since this one began.
        check_replaceable(self._plan.destination, self._plan.layouts)
        for number, file in () if self._sink.seekable else self._created.items():
            with closing(self._sink.begin(number, self._plan.layouts[number].size)) as copy:
                offset = 0
                while part := read_at(file.fileno(), PART_BYTES, offset):
                    copy.feed(part)
                    offset += len(part)
                copy.finish()
        commit(self._plan, self._sink, Team())


def _temporary_file(name: str, size: int) -> File:
    with tempfile.TemporaryFile() as file:
        return File.adopt(name, os.dup(file.fileno()), size)


def _declared(name: str, pair: tuple[Any, Sequence[int]], location: str) -> tuple[Spec, str | None]:
    try:
        if not isinstance(pair, Sequence) or len(pair) != 2 or pair[0] is None:
            raise TypeError("it must be declared as (dtype, shape)")
        shape = tuple(map(operator.index, pair[1]))
        if (
            len(shape) > MAX_RANK
            or min(shape, default=0) < 0
            or math.prod(filter(None, shape)) > _MOST_ELEMENTS
        ):
            raise UnsupportedError("its shape is negative or too large")
        spec, framework = declare(pair[0], shape)
        if DTYPES[spec.dtype].name is None or (spec.dtype == "F4" and (spec.shape or (1,))[-1] % 2):
            raise UnsupportedError(f"no framework holds {spec.dtype} values of this shape")
    except (UnsupportedError, TypeError) as error:
        raise refusal(location, name, error) from None
    return spec, framework
