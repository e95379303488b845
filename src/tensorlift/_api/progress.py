"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(shown: bool, label: str, total: int) -> Iterator[Callable[[int], None] | None]:
    """Gives a function that takes the bytes done so far, or None where no bar is wanted."""
    if not shown:
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=label, total=total, unit="B", unit_scale=True) as bar:

        def report(done: int) -> None:
            bar.update(done - bar.n)

        yield report
