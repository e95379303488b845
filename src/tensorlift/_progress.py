"""Showing the progress of a load or a save."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

# What `progress=` takes: whether to show a bar, or a function of the bytes done and in all.
Progress: TypeAlias = bool | Callable[[int, int], object]
# Takes the bytes done so far. None where nobody wants to know.
Reporter: TypeAlias = Callable[[int], None] | None


@contextmanager
def progress_bar(progress: Progress, label: str, total: int) -> Iterator[Reporter]:
    if callable(progress):
        yield _calling(progress, total)
        return
    if not progress:
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=label, total=total, unit="B", unit_scale=True) as bar:

        def report(done: int) -> None:
            bar.update(done - bar.n)

        yield report


def _calling(function: Callable[[int, int], object], total: int) -> Reporter:
    """Reports to a function, with numbers that only grow even if a job repeats some bytes."""
    reported = 0
    function(reported, total)

    def report(done: int) -> None:
        nonlocal reported
        if min(done, total) > reported:
            reported = min(done, total)
            function(reported, total)

    return report
