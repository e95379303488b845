"""Hypothesis strategies for shapes and their indices."""

from hypothesis import strategies as st

shapes = st.lists(st.integers(0, 6), max_size=4).map(tuple)
# Long enough for gaps on both sides of the size that is read through, and for many chunks.
wide_shapes = st.sampled_from([(300, 1031), (37, 9001), (5, 61, 700), (3, 150_001), (400_003,)])


def slices(reach, steps=(None, 1, 2, 3, 7)):
    bounds = st.none() | st.integers(-reach, reach)
    return st.builds(slice, bounds, bounds, st.sampled_from(steps))


@st.composite
def valid_indices(draw, shape):
    """Integers, slices, None and at most one ellipsis."""
    items = [
        draw(slices(size + 2) | st.integers(-size, size - 1) if size else slices(2))
        for size in shape
    ]
    start = draw(st.integers(0, len(items)))
    stop = draw(st.integers(start, len(items)))
    if draw(st.booleans()):
        items[start:stop] = [...]
    if draw(st.integers(0, 4)) == 0:
        items.insert(start, None)
    return items[0] if len(items) == 1 and draw(st.booleans()) else tuple(items)


def any_indices(*more_items):
    item = st.one_of(
        st.integers(-7, 7), slices(8, (None, None, 1, 2, 0, -1)), st.just(...), *more_items
    )
    return item | st.lists(item, max_size=4).map(tuple)
