"""The division of recorded replays among steps, and the mean power from a counter. Neither needs a GPU."""

import time

import pytest

from engine.base.errors import MachineError
from engine.cuda.power import power_during
from engine.gpu.shares import sampled_shares, step_times_us

# The second kernel starts before the first ends, the third step launches nothing, and a memset opens the fourth.
REPLAY = [(0, 4000), (1000, 9000), (10_000, 10_500), (11_000, 15_000)]
ACTIVITIES = [1, 1, 0, 2]


def replays(*stretches):
    return [(10**6 * n + by * start, 10**6 * n + by * end) for n, by in enumerate(stretches) for start, end in REPLAY]


def test_a_step_counts_from_its_predecessors_end_to_its_own():
    assert step_times_us(replays(1, 1)[::-1], ACTIVITIES, 2) == [4, 5, 0, 6]


def test_a_kernel_that_ends_before_its_predecessor_costs_nothing():
    assert step_times_us([(0, 5000), (1000, 3000), (5000, 6000)], [1, 1, 1], 1) == [5, 0, 1]


def test_a_disturbed_replay_is_left_out():
    assert step_times_us(replays(3, 1, 1, 1), ACTIVITIES, 4) == [4, 5, 0, 6]


def test_lost_records_give_no_times():
    with pytest.raises(MachineError, match="recorded 7 activities, where the replays have 8"):
        step_times_us(replays(1, 1)[1:], ACTIVITIES, 2)


def test_a_long_list_is_sampled_by_its_time():
    assert sampled_shares({"a": 1, "b": 3}, 4) == {"a": 0.25, "b": 0.75}
    shares = sampled_shares({"large": 1000} | dict.fromkeys(range(1000), 1), 10)
    assert shares == {"large": 0.5} | dict.fromkeys((99, 299, 499, 699, 899), 0.1)


def test_power_is_taken_between_two_ticks_of_a_coarse_counter(monkeypatch):
    """Read at the window's own ends, this counter would give 333 or 667 W."""
    monkeypatch.setattr("engine.cuda.power.LEAST_WINDOW_S", 0.75)
    power_w, loads = power_during(lambda: time.sleep(0.01), lambda: 500 * (time.perf_counter() // 0.5 * 0.5))
    assert power_w == pytest.approx(500, rel=0.2) and len(loads) > 20


def test_a_counter_that_stands_still_gives_no_power(monkeypatch):
    monkeypatch.setattr("engine.cuda.power.LEAST_WINDOW_S", 0)
    monkeypatch.setattr("engine.cuda.power._LONGEST_TICK_S", 0.02)
    power_w, loads = power_during(lambda: time.sleep(0.01), lambda: 0.0)
    assert power_w is None and loads
