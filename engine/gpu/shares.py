"""This divides the time of a pass, or of a list, among its steps. It needs no GPU."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from engine.base.errors import MachineError

Key = TypeVar("Key")


def step_times_us(spans: Sequence[tuple[int, int]], activities: Sequence[int], replays: int) -> list[float]:
    """Return each step's mean time, from the spans of all replays and the number of activities in each step.

    Under programmatic dependent launch a kernel starts while the one before still runs. So a step counts from its
    predecessor's end to its own, which also gives it the gap before it, and the steps add up to the replay.
    """
    if len(spans) != (expected := replays * sum(activities)):
        raise MachineError(f"CUPTI recorded {len(spans):,} activities, where the replays have {expected:,}")
    ordered = np.array(sorted(spans), np.int64).reshape(replays, -1, 2)
    ends = np.maximum.accumulate(np.column_stack([ordered[:, 0, 0], ordered[:, :, 1]]), axis=1)
    times_ns = np.diff(ends[:, np.cumsum([0, *activities])])
    # Medians would not add up, so the replays that something disturbed are left out whole.
    totals = times_ns.sum(axis=1)
    usual = times_ns[totals <= np.percentile(totals, 75)]
    return list(map(float, usual.mean(axis=0) / 1e3))


def sampled_shares(times_us: Mapping[Key, float], most: int) -> dict[Key, float]:
    """Return each one's share of the time. Of too many, take those at evenly spaced points of their summed time."""
    whole_us = sum(times_us.values())
    if len(times_us) <= most:
        return {key: time_us / whole_us for key, time_us in times_us.items()}
    keys, points_us = list(times_us), (np.arange(most) + 0.5) * whole_us / most
    hits = Counter(np.searchsorted(np.cumsum(list(times_us.values())), points_us).tolist())
    return {keys[place]: count / most for place, count in hits.items()}
