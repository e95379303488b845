"""Showing the progress of a load or a save."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

# Takes the bytes done so far. None where no bar is wanted.
Reporter: TypeAlias = Callable[[int], None] | None


@contextmanager
def progress_bar(shown: bool, label: str, total: int) -> Iterator[Reporter]:
    if not shown:
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=label, total=total, unit="B", unit_scale=True) as bar:

        def report(done: int) -> None:
            bar.update(done - bar.n)

        yield report
