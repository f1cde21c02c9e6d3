"""What launching a variant's kernels costs, apart from their work."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.analysis.origins import own_profile
from engine.result.schema import Result, StepResult, Variant
from engine.simulate.simulator import Simulator
from engine.simulate.work import Work

HOST_US, QUICK_HOST_US = 20.0, 10.0
"""What Python takes to launch a step: usually, and on a quick host."""

_TRIFLE = Work("pointwise", "own", "fp16", 0, 16, 16, 1, 8, in_place=1)


class Launching(NamedTuple):
    """Predicted, whatever the source of the steps' times. None is unknown."""

    empty_kernel_us: float | None
    """In a CUDA graph, what a kernel that does next to nothing takes."""
    fixed_us: float | None
    """That much of each kernel, which is within the steps' time."""
    waiting_us: float | None
    """How long the GPU would wait, beyond the steps' time, if Python launched a model's steps one by one."""


def launching(result: Result, variant: Variant) -> Launching:
    steps_us, (profile, _) = variant.steps_time_us, own_profile(result, variant)
    empty_us = Simulator(profile).rows([_TRIFLE])[0].time_us if profile else None
    if steps_us is None:
        return Launching(empty_us, None, None)
    fixed_us = empty_us and sum(min(s.time_us or 0, empty_us * (s.kernels or 0)) * s.count for s in variant.steps)
    is_pass = variant.source != "traced" and result.workload.get("kind") != "gemm"
    return Launching(empty_us, fixed_us, eager_pass_us(variant.steps, HOST_US) - steps_us if is_pass else None)


def eager_pass_us(steps: Sequence[StepResult], host_us: float) -> float:
    """A step starts when the host has launched it and the one before has ended."""
    end_us = 0.0
    for launched, step in enumerate(steps, 1):
        end_us = max(end_us, launched * host_us) + (step.time_us or 0)
    return end_us
