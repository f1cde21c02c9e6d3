"""These figures and sentences say where the time of a model that is split over GPUs goes, alike in every view."""

import math
from collections.abc import Iterator

from engine.base.units import time_text
from engine.result.in_pass import waited_us
from engine.result.schema import StepResult, Variant
from engine.result.training import percent_text

UNTIMED = "Figures are one rank's, and its all-reduces are not timed."
"""This is said of what an earlier release stored for a tensor-parallel model."""


def is_wait(step: StepResult) -> bool:
    """Tell whether the step is a timed collective or a pipeline's bubble, and so none of the rank's own work."""
    return step.collective is not None or step.kind == "bubble"


def own_steps(variant: Variant) -> list[StepResult]:
    return [step for step in variant.steps if not is_wait(step)]


def has_untimed_collectives(variant: Variant) -> bool:
    return bool(variant.all_reduce and not variant.all_reduce.timed)


def gpu_count(variant: Variant) -> int:
    return variant.parallel.gpus if variant.parallel else 1


def exposed_end_us(step: StepResult, end: str) -> float | None:
    """Return the `low_us` or `high_us` of a step's interval, less any overlap. A hidden collective stays hidden."""
    if step.prediction is None:
        return None
    end_us: float = getattr(step.prediction, end)
    return (waited_us(step) and max(0.0, end_us - (step.overlap_us or 0))) if step.collective else end_us


def mean_kernel_us(variant: Variant) -> float | None:
    """Return the mean time of the rank's own kernels."""
    time_us = variant.parallel.compute_us if variant.parallel else variant.time_us
    kernels = (variant.kernels or 0) - sum((step.kernels or 0) * step.count for step in variant.steps if is_wait(step))
    return time_us / kernels if time_us and kernels > 0 else None


def parallel_lines(variant: Variant) -> Iterator[str]:
    """Yield the sentences on a split. Each is short enough for Python's prompt, which shows only the first two."""
    if (split := variant.parallel) is None:
        return

    def part(time_us: float) -> str:
        return time_text(time_us) + (f" ({percent_text(time_us / variant.time_us)})" if variant.time_us else "")

    stage = f" (stage {split.stage} of {split.pipeline_parallel})" if split.pipeline_parallel > 1 else ""
    work = "an unknown time" if split.compute_us is None else f"{time_text(split.compute_us)}, {variant.source}"
    fullest = variant.memory and variant.memory.stage
    memory = f"; memory is that of stage {fullest}, the fullest" if fullest else ""
    yield f"The busiest of {split.gpus:,} GPUs{stage} computes for {work}{memory}."
    overlaps = not math.isclose(split.exposed_us, split.communication_us)
    communication = part(split.exposed_us) + ", all of it exposed"
    if overlaps:
        communication = f"{time_text(split.communication_us)}, of which {part(split.exposed_us)} is exposed"
    bubble = f"; the pipeline's bubble is {part(split.bubble_us)}" if split.bubble_us else ""
    yield f"Communication, predicted, takes {communication}{bubble}."
    if overlaps:
        yield "Data-parallel collectives run beside the kernels until a step needs their result."
