"""The arena's allocators, on random sequences of requests."""

from itertools import pairwise
from random import Random

import pytest

from engine.plan.allocators import BestFit, SameSizes


@pytest.mark.parametrize("kind", [SameSizes, BestFit])
def test_live_buffers_never_overlap_and_lie_within_the_arena(kind):
    random, allocator, live = Random(0), kind(), {}
    for _ in range(3000):
        if len(live) > random.randrange(12):
            offset = random.choice(list(live))
            allocator.free(offset, live.pop(offset))
        else:
            size = 256 * random.randint(1, 20)
            offset = random.choice((allocator.take,) * 20 + (allocator.fresh,))(size)
            assert offset not in live
            live[offset] = size
        assert all(start + live[start] <= end for start, end in pairwise([*sorted(live), allocator.end]))


def test_best_fit_joins_neighbours_and_grows_the_last_gap():
    allocator = BestFit()
    first, middle, last = (allocator.take(256) for _ in range(3))
    for offset in (first, last, middle):
        allocator.free(offset, 256)
    assert (allocator.take(1024), allocator.end) == (0, 1024)
