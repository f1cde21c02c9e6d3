"""This divides the recorded replays of a pass among its steps. It needs no GPU."""

from collections.abc import Sequence

import numpy as np

from engine.base.errors import MachineError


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
