"""The times of PyTorch's own kernels, and of the convolutions that it hands to cuDNN."""

import numpy as np

from engine.result.specs import Specs
from engine.simulate.physics import MEMORY, Constants, Parts, memory_us, overlapped
from engine.simulate.work import Floats, Table

_FUNCTIONS = ("divide", "exp", "sigmoid", "erf", "slow", "compare")
STREAMING = MEMORY | {"launch_us": 1.5, "element_clocks": 0.02} | {f"{name}_clocks": 0.05 for name in _FUNCTIONS}


def streaming_parts(work: Table, gpu: Specs, c: Constants) -> Parts:
    clocks = c["element_clocks"] + sum(c[f"{name}_clocks"] * (work.function == name) for name in _FUNCTIONS)
    busy_us = work.m * work.n * clocks / (gpu.sms * gpu.clock_mhz)
    return _parts(np.full(len(work), c["launch_us"]), busy_us, memory_us(work, gpu, c), c)


def _parts(fixed_us: Floats, busy_us: Floats, traffic_us: Floats, c: Constants) -> Parts:
    one = np.ones(len(fixed_us))
    return Parts(fixed_us + overlapped(c["overlap"], busy_us, traffic_us), fixed_us, busy_us, traffic_us, *[one] * 4)
