"""What measuring and predicting both hand over for a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from engine.plan.steps import Step
from engine.result.schema import Clocks, Roofline, Source, Tuning


@dataclass(frozen=True)
class Timing:
    """Of one step, or of a whole forward pass."""

    time_us: float | None
    kernels: int
    spread_us: float | None = None
    clocks: Clocks | None = None
    kernel_names: tuple[str, ...] | None = None
    other_nodes: int | None = None
    tuning: Tuning | None = None
    failure: str | None = None
    """How its output was wrong. It then has no time."""


@dataclass(frozen=True)
class PlanTiming:
    source: Source
    device: str
    roofline: Roofline
    steps: Mapping[Step, Timing]
    """The plan's steps, and the unfused and partly fused ones that its savings compare them with."""
    whole: Timing | None = None
    """None where the total is the steps' sum: in a list of GEMMs, and in a prediction."""
    sustained: Timing | None = None
    non_finite: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """By step name, the NaNs and Infs that it gave in a real pass at full size."""
    notes: tuple[str, ...] = ()
