"""Measuring and predicting both report a plan's times in these classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from engine.base.arrays import NonFinite
from engine.plan.steps import Plan, Step
from engine.result.figures import total
from engine.result.schema import Clocks, PassPrediction, Prediction, Roofline, Source, Tuning


@dataclass(frozen=True)
class Timing:
    """A timing is of one step, or of a whole forward pass."""

    time_us: float | None
    kernels: int
    spread_us: float | None = None
    clocks: Clocks | None = None
    kernel_names: tuple[str, ...] | None = None
    other_nodes: int | None = None
    tuning: Tuning | None = None
    failure: str | None = None
    """The way in which the kernel's output was wrong. It then has no time."""
    untimed: str | None = None
    """The reason why a step that the plan is only compared with could not run."""
    energy_j: float | None = None

    @classmethod
    def sum(cls, passes: Sequence[tuple["Timing", int]]) -> Self:
        """Add up forward passes, each with its count. The sum has the lowest of their clocks."""
        return cls(
            time_us=total(None if part.time_us is None else part.time_us * count for part, count in passes),
            kernels=sum(part.kernels * count for part, count in passes),
            spread_us=total(None if part.spread_us is None else part.spread_us * count for part, count in passes),
            clocks=min((part.clocks for part, _ in passes if part.clocks), key=lambda c: c.sm_mhz, default=None),
        )


@dataclass(frozen=True)
class OtherStage:
    """So many of a pipeline's other stages have this plan, whose times are always predicted."""

    plan: Plan
    count: int
    pass_us: float
    predictions: Mapping[Step, Prediction]


@dataclass(frozen=True)
class PlanTiming:
    source: Source
    device: str
    memory_bytes: int
    """The size of the device's memory."""
    roofline: Roofline
    steps: Mapping[Step, Timing]
    """The timings of the plan's steps, and of the unfused and partly fused ones that its savings are against."""
    whole: Timing | None = None
    """The timing of the whole pass. A list of GEMMs has none, and its total is the sum of its steps."""
    summed_blocks: int | None = None
    """The number of distinct blocks that `whole` was summed from, if the model could not run in one piece."""
    convolutions: Mapping[str, Timing] = field(default_factory=dict)
    """The timings of cuDNN's convolutions, by name. They are never predicted."""
    in_pass_us: Mapping[str, float] = field(default_factory=dict)
    """The time of each planned step within the real pass, by step name."""
    sustained: Timing | None = None
    host_time_us: float | None = None
    """The time that the host takes to launch an eager pass."""
    non_finite: Mapping[str, NonFinite] = field(default_factory=dict)
    """The NaNs and Infs that each step gave in a real pass at full size, by step name."""
    predictions: Mapping[Step, Prediction] = field(default_factory=dict)
    transfers: Mapping[Step, Prediction] = field(default_factory=dict)
    """The collectives' predictions. No other time here includes them."""
    other_stages: tuple[OtherStage, ...] = ()
    prediction: PassPrediction | None = None
    """The simulator's prediction, which measured times have beside them too."""
    notes: tuple[str, ...] = ()
    quoted_tflops: Mapping[str, float] = field(default_factory=dict)
    """The device's peaks by dtype, as its datasheet has them."""
