"""This finds a GPU's mean power from NVML's counter of energy."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

LEAST_WINDOW_S = 2.0
_POLL_S = 0.004
_LONGEST_TICK_S = 1.0

T = TypeVar("T")


def _next_tick(energy_j: Callable[[], float]) -> tuple[float, float] | None:
    """Return the time and the value of the counter's next change. It moves only every 20 to 100 ms."""
    first, deadline = energy_j(), time.perf_counter() + _LONGEST_TICK_S
    while (now := time.perf_counter()) < deadline:
        if (value := energy_j()) != first:
            return now, value
        time.sleep(_POLL_S)
    return None


def _mean_power_w(energy_j: Callable[[], float]) -> float | None:
    first = _next_tick(energy_j)
    time.sleep(LEAST_WINDOW_S)
    last = _next_tick(energy_j)
    return (last[1] - first[1]) / (last[0] - first[0]) if first and last else None


def power_during(load: Callable[[], T], energy_j: Callable[[], float]) -> tuple[float | None, list[T]]:
    """Repeat the load for at least `LEAST_WINDOW_S`, and return the mean power with what each call gave.

    The power is None if the counter stands still.
    """
    with ThreadPoolExecutor(1) as pool:
        power, results = pool.submit(_mean_power_w, energy_j), []
        while not power.done():
            results.append(load())
    return power.result(), results
