"""This times replays of CUDA graphs, either in bursts with rests between them or under continuous load."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import cupy as cp
import numpy as np

from engine.cuda.context import GpuContext
from engine.cuda.driver import graph_contents
from engine.result.schema import Clocks

SAMPLE_US = 1000.0  # long enough that the few microseconds between replays are under half a percent
REST_FACTOR = 2
_SUSTAINED_WARM_UP_S, _SUSTAINED_WINDOW_S = 2.0, 1.0  # the power limit takes a second or two to settle

T = TypeVar("T")
Burst = tuple[list[float], Clocks | None]
"""A burst has its samples in microseconds, and the clocks halfway through."""


@dataclass(frozen=True)
class Schedule:
    bursts: int
    burst_us: float


WHOLE_MODEL = Schedule(bursts=9, burst_us=30_000)
RIVAL_MODELS = Schedule(bursts=4, burst_us=20_000)
CALIBRATED_PASS = Schedule(bursts=2, burst_us=30_000)
ONE_STEP = Schedule(bursts=3, burst_us=8_000)
TUNING = Schedule(bursts=2, burst_us=3_000)


@dataclass(frozen=True)
class TimeStats:
    median_us: float
    spread_us: float
    """The samples' interquartile range."""
    clocks: Clocks | None
    bursts_us: tuple[float, ...]
    """The median of each burst, in order."""


class Replayable(ABC):
    """A replay repeats some work `calls` times on the current stream. Times are for one call."""

    def __init__(self, context: GpuContext, calls: int = 1) -> None:
        self._context, self.calls, self._stream = context, calls, cp.cuda.get_current_stream()

    @abstractmethod
    def replay(self) -> None: ...

    def estimate_us(self) -> float:
        """Return a rough time for one whole replay, which includes the host's launch."""
        return self.burst(samples=1, replays=1, lead_in=False)[0][0] * self.calls

    def burst(self, samples: int, replays: int, lead_in: bool, is_rested: bool = True) -> Burst:
        """An untimed lead-in keeps the GPU busy while the host enqueues, so that no sample waits for the host."""
        events = [cp.cuda.Event() for _ in range(samples + 1)]
        for index, event in enumerate(events):
            for _ in range(replays if index or lead_in else 0):
                self.replay()
            event.record(self._stream)
        events[samples // 2].synchronize()
        reading = self._context.monitor.read(is_burst=is_rested)
        events[-1].synchronize()
        clocks = Clocks(**reading._asdict()) if reading else None
        return [1e3 * cp.cuda.get_elapsed_time(*pair) / (replays * self.calls) for pair in pairwise(events)], clocks


class CapturedGraph(Replayable):
    """This is a CUDA graph of what `enqueue` launches."""

    def __init__(self, context: GpuContext, enqueue: Callable[[], None], calls: int = 1) -> None:
        super().__init__(context, calls)
        self._stream.begin_capture()
        try:
            enqueue()
        finally:
            self._graph: Any = self._stream.end_capture()

    def contents(self) -> tuple[tuple[str, ...], int]:
        """Return the kernels' names, and the number of other nodes."""
        return graph_contents(self._graph.graph)

    def replay(self) -> None:
        self._graph.launch(self._stream)

    def estimate_us(self) -> float:
        self._graph.upload(self._stream)
        return super().estimate_us()


def time_bursts(graphs: Sequence[Replayable], schedule: Schedule) -> list[TimeStats]:
    """The graphs take turns, so that a drift in temperature falls on all alike."""
    estimates = [_rested(graph.estimate_us) for graph in graphs]
    bursts: list[list[Burst]] = [[] for _ in graphs]
    for _ in range(schedule.bursts):
        for graph, replay_us, taken in zip(graphs, estimates, bursts, strict=True):
            replays = max(1, round(SAMPLE_US / replay_us))
            room = math.floor(schedule.burst_us / (replays * replay_us))
            taken.append(_rested(graph.burst, max(1, room - 1), replays, room > 1))
    return [_summary(taken) for taken in bursts]


def time_sustained(graph: Replayable, is_warm: bool) -> TimeStats:
    """If `is_warm`, another continuous load has only just ended, so the power limit settles sooner."""
    replay_us = graph.estimate_us()
    replays = max(1, round(10 * SAMPLE_US / replay_us))
    samples = max(1, round(0.25e6 / (replays * replay_us)))

    def load(seconds: float) -> list[Burst]:
        deadline, taken = time.perf_counter() + seconds, []
        while time.perf_counter() < deadline:
            taken.append(graph.burst(samples, replays, lead_in=False, is_rested=False))
        return taken

    load(_SUSTAINED_WARM_UP_S / (4 if is_warm else 1))
    return _summary(load(_SUSTAINED_WINDOW_S))


def _rested(work: Callable[..., T], *arguments: object) -> T:
    started = time.perf_counter()
    result = work(*arguments)
    time.sleep(REST_FACTOR * (time.perf_counter() - started))
    return result


def _summary(bursts: Sequence[Burst]) -> TimeStats:
    low, median, high = np.percentile([sample for samples, _ in bursts for sample in samples], [25, 50, 75])
    clocks = sorted((clocks for _, clocks in bursts if clocks), key=lambda reading: reading.sm_mhz)
    bursts_us = tuple(float(np.median(samples)) for samples, _ in bursts)
    return TimeStats(float(median), float(high - low), clocks[len(clocks) // 2] if clocks else None, bursts_us)
