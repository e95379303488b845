"""Sending files front to back, to a bucket or a file object."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

from tensorlift._api.save_plan import Destination, Target
from tensorlift._format.layout import Layout
from tensorlift._storage.remote.sink import BucketSink
from tensorlift._storage.stream import write_stream


def deliver(
    location: Destination,
    target: Target,
    layouts: Sequence[Layout],
    parts_of: Callable[[int], Iterable[bytes]],
) -> None:
    """`parts_of` gives the bytes of the file with that number."""
    if not target.bucket:
        write_stream(location, parts_of(0))
        return
    with closing(BucketSink(target.bucket, layouts)) as sink:
        for number in range(len(layouts)):
            with closing(sink.begin(number)) as upload:
                for part in parts_of(number):
                    upload.feed(part)
                upload.finish()
        sink.commit()
