"""`Job`, the protocol for running tables of copies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from tensorlift._progress import Reporter
from tensorlift._pump.failures import clear_frames
from tensorlift._pump.table import CopyTable


class Job(Protocol):
    """Runs one call's tables. It raises tensorlift's public errors, and must then be closed."""

    def submit(self, table: CopyTable) -> None:
        """Queues a table without waiting. Tables are numbered from 0."""

    def start(self) -> None:
        """Starts those tables that would otherwise wait for the next `wait`."""

    def wait(self, count: int | None = None, report: Reporter = None) -> None:
        """Returns when the first `count` tables are complete, or by default all of them."""

    def checksums(self, number: int) -> list[int]:
        """The CRC32C of each row of a complete table, for a job that was opened to sum them.

        Where it can, a job sums a GPU's rows on that GPU, so that the sums cover the copy too.
        """

    def close(self) -> None:
        """Abandons what is left. Nothing is still copying when this returns."""


@contextmanager
def closing_on_error(close: Callable[[], None]) -> Iterator[None]:
    """For whatever holds a job, so that after an error nothing copies and no memory is kept."""
    try:
        yield
    except BaseException as error:
        close()
        clear_frames(error)
        raise
