"""The points that no other beats."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import neg

from engine.sweep.schema import Point

_THROUGHPUTS = ("tokens_per_s", "samples_per_s")

Costs = tuple[float, float, float, float]
"""The time, the throughput negated, the memory and the error."""


@dataclass(frozen=True)
class Front:
    objectives: tuple[str, ...]
    """Fields of a point. The second is the throughput, which is the only one to be high."""
    indices: frozenset[int]


def pareto_front(points: Sequence[Point]) -> Front:
    """Measured and predicted points do not compete, since a prediction's miss could push a real time off the front.
    Nor do those on different numbers of GPUs, whose figures are one rank's and lack its all-reduces."""
    sound = [point for point in points if point.status == "ok" and point.time_us is not None]
    known = (name for name in _THROUGHPUTS if sound and all(getattr(point, name) is not None for point in sound))
    throughput = next(known, "tflops")
    has_errors = any(point.error is not None for point in sound)
    indices: set[int] = set()
    leagues = defaultdict(list)
    for point in sound:
        leagues[point.source, point.values.get("tensor_parallel")].append(point)
    for rivals in leagues.values():
        indices.update(rivals[place].index for place in undominated([_costs(each, throughput) for each in rivals]))
    return Front(("time_us", throughput, "memory_bytes", *["error"] * has_errors), frozenset(indices))


def undominated(costs: Sequence[Costs]) -> list[int]:
    """In sorted order a row can be beaten only by one before it, which settles the time. Errors have few values."""
    kept: list[int] = []
    by_error: defaultdict[float, _Staircase] = defaultdict(_Staircase)
    order = sorted(range(len(costs)), key=costs.__getitem__)
    for (_, slowness, memory, error), places in groupby(order, key=costs.__getitem__):
        if not any(level <= error and stairs.covers(memory, slowness) for level, stairs in by_error.items()):
            by_error[error].add(memory, slowness)
            kept += places
    return kept


class _Staircase:
    """Pairs of which none is at most another in both parts, so that x rises as y falls."""

    def __init__(self) -> None:
        self._xs: list[float] = []
        self._ys: list[float] = []

    def covers(self, x: float, y: float) -> bool:
        place = bisect_right(self._xs, x)
        return place > 0 and self._ys[place - 1] <= y

    def add(self, x: float, y: float) -> None:
        """One that it does not cover, in place of those that this one does."""
        start = bisect_left(self._xs, x)
        stop = bisect_right(self._ys, -y, start, key=neg)
        self._xs[start:stop], self._ys[start:stop] = [x], [y]


def _costs(point: Point, throughput: str) -> Costs:
    """An unknown figure is the worst. Past its second digit, an error depends on the data that were drawn."""
    error = math.inf if point.error is None else float(f"{point.error:.1e}")
    return point.time_us or math.inf, -(getattr(point, throughput) or 0), point.memory_bytes or math.inf, error
