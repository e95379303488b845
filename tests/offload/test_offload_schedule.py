"""The schedule, with no GPU and no tensors."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from tensorlift._offload.schedule import Arena, least_budget, place

SIZES = st.lists(st.integers(1, 100) | st.integers(1, 5000), min_size=1, max_size=30)


def copies(arena, uses):
    """For each use, whether it had been copied ahead, and what was copied then."""
    return [(unit in arena.offsets, arena.advance([unit]).added) for unit in uses]


@given(SIZES, st.floats(0, 1.1), st.randoms())
def test_placement_keeps_the_budget_and_uses_it(sizes, share, random):
    budget = max(least_budget(sizes), int(share * sum(sizes)))
    resident, arena_bytes = place(sizes, [random.randrange(3) for _ in sizes], budget)
    streamed = [size for unit, size in enumerate(sizes) if unit not in resident]
    spare = budget - arena_bytes - sum(sizes[unit] for unit in resident)
    assert spare >= 0
    assert bool(streamed) == (sum(sizes) > budget)
    assert all(spare < size <= arena_bytes for size in streamed)


def test_resident_units_are_spread_through_the_pass():
    resident, arena_bytes = place([10] * 60, [0] * 60, 240)
    assert (len(resident), arena_bytes) == (20, 40)
    assert {b - a for a, b in itertools.pairwise(sorted(resident))} == {3}


def test_embeddings_and_norms_stay_so_that_the_arena_is_small():
    sizes = [100_000, *[10_000, 10_000, 10] * 50, 100_000]
    resident, arena_bytes = place(sizes, [0] * len(sizes), sum(sizes) // 2)
    assert {unit for unit, size in enumerate(sizes) if size != 10_000} < resident
    assert arena_bytes == 40_000


def test_units_that_run_more_often_stay_first():
    assert place([10] * 30, [1] * 10 + [0] * 10 + [1] * 10, 140).resident == set(range(10, 20))


@given(SIZES, st.integers(0, 8000), st.data())
def test_units_in_the_arena_never_overlap(sizes, extra, data):
    units = st.integers(0, len(sizes) - 1)
    arena = Arena(sizes, max(sizes) + extra, data.draw(st.sets(units, max_size=2)))
    operation = st.lists(units, min_size=1, max_size=3, unique=True)
    passes = data.draw(st.lists(st.lists(operation, max_size=12), max_size=3))
    held = {}
    for needed in itertools.chain(*(it * 3 for it in passes)):
        dropped, added = arena.advance(needed)
        held = {unit: at for unit, at in held.items() if unit not in dropped}
        assert held.keys().isdisjoint(added)
        held |= {unit: arena.offsets[unit] for unit in added}
        assert held == arena.offsets
        spans = sorted((at, at + sizes[unit]) for unit, at in held.items())
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
        assert spans[-1][1] <= max(sizes) + extra
        assert held.keys() >= set(needed) or sum(sizes[it] for it in needed) > max(sizes) + extra


def test_order_is_learnt_and_followed_across_the_end_of_a_pass():
    arena, order = Arena([1] * 6, 3, ()), [4, 2, 5, 0, 1, 3]
    assert copies(arena, order) == [(False, [unit]) for unit in order]
    copies(arena, order)
    assert copies(arena, order) == [(True, [unit]) for unit in order[2:] + order[:2]]


def test_unit_that_runs_twice_is_copied_ahead_both_times():
    arena, order = Arena([1] * 6, 2, ()), [0, 1, 2, 0, 3, 4, 5]
    copies(arena, order * 3)
    assert all(ahead for ahead, _ in copies(arena, order))


def test_experts_are_copied_only_when_called():
    arena = Arena([1] * 6, 4, on_demand={2, 3, 4})
    copies(arena, [0, 1, 2, 3, 4, 5] * 3)
    assert [unit for _, added in copies(arena, [0, 1, 3, 5]) for unit in added] == [3, 5, 0, 1]


def test_branch_that_keeps_changing_is_no_longer_copied_ahead():
    arena = Arena([1] * 5, 3, ())
    copies(arena, [0, 1, 2, 0, 1, 3, 0, 1, 4])
    assert copies(arena, [0, 1, 2])[:2] == [(False, [0, 1]), (True, [])]
