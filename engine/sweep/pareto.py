"""The points that no other beats."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.sweep.schema import Point

_THROUGHPUTS = ("tokens_per_s", "samples_per_s")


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
    for league in set(map(_league, sound)):
        rivals = [point for point in sound if _league(point) == league]
        indices.update(rivals[place].index for place in undominated([_costs(each, throughput) for each in rivals]))
    return Front(("time_us", throughput, "memory_bytes", *["error"] * has_errors), frozenset(indices))


def _league(point: Point) -> object:
    return point.source, point.values.get("tensor_parallel")


def undominated(costs: Sequence[tuple[float, ...]]) -> list[int]:
    """In sorted order a row can be beaten only by one before it, and then also by one that was kept."""
    kept: list[int] = []
    front = np.empty((len(costs[0]), len(costs)))
    for place in sorted(range(len(costs)), key=costs.__getitem__):
        row, best = np.array(costs[place])[:, None], front[:, : len(kept)]
        if not (best[:, (best <= row).all(axis=0)] < row).any():
            front[:, len(kept)] = costs[place]
            kept.append(place)
    return kept


def _costs(point: Point, throughput: str) -> tuple[float, ...]:
    """An unknown figure is the worst. Past its second digit, an error depends on the data that were drawn."""
    error = math.inf if point.error is None else float(f"{point.error:.1e}")
    return point.time_us or math.inf, -(getattr(point, throughput) or 0), point.memory_bytes or math.inf, error
