"""A view of where the time goes shows each step's time within the pass, or its time alone if it has no other."""

from collections.abc import Iterable

from engine.result.floors import floors_us
from engine.result.schema import EAGER, Figures, Roofline, StepResult, Variant

WITH_WAITS = ", with predicted waits"


def shown_us(figures: Figures) -> float | None:
    """Return the time to show for a step or a layer."""
    return waited_us(figures) if figures.in_pass_us is None else figures.in_pass_us


def waited_us(figures: Figures) -> float | None:
    """Return the time alone, less any part of a collective that runs beside the rank's own kernels."""
    if isinstance(figures, StepResult) and figures.collective and figures.time_us:
        return max(0.0, figures.time_us - (figures.overlap_us or 0))
    return figures.time_us


def shown_sum_us(variant: Variant) -> float | None:
    """Return the sum of the times that are shown for the variant's steps."""
    return variant.steps_time_us if variant.in_pass_us is None else variant.in_pass_us


def shown_source(variant: Variant) -> str:
    """Say how the times that are shown for the variant's steps were found."""
    if variant.source != "measured":
        return variant.source
    own = "measured alone" if variant.in_pass_us is None and variant.fusion != EAGER else "measured in the pass"
    return own + waits_remark(variant)


def total_source(variant: Variant) -> str:
    """Say how the variant's whole time was found."""
    return variant.source + waits_remark(variant)


def waits_remark(variant: Variant) -> str:
    """Return the words that keep a measured time from passing its collectives off as measured."""
    return WITH_WAITS if variant.source == "measured" and has_waits(variant) else ""


def has_waits(variant: Variant) -> bool:
    """Tell whether the variant's time includes collectives."""
    return bool(variant.parallel and variant.parallel.communication_us)


def alone_source(variant: Variant) -> str:
    """Say how the times were found that savings rest on. They are of steps alone, even where others are shown."""
    return "measured alone" if variant.source == "measured" and variant.fusion != EAGER else variant.source


def alone_us(variant: Variant, step: StepResult) -> float | None:
    """Return the step's time alone, if another is shown. `torch/eager` is only ever timed within its pass."""
    return None if step.in_pass_us is None or variant.fusion == EAGER else step.time_us


def shown_sources(variants: Iterable[Variant]) -> str:
    return " or ".join(dict.fromkeys(map(shown_source, variants)))


def with_time(step: StepResult, time_us: float, roofline: Roofline | None = None) -> StepResult:
    """Return the step with another time, and the rates that follow from it."""
    least_us = step.roofline_share and step.time_us and step.roofline_share * step.time_us
    if step.roofline_share == 1 and roofline and step.bytes:  # the share was capped, so it understates the least time
        least_us = max(floors_us(step.useful_flops or 0, step.bytes, step.dram_bytes, step.dtype, roofline))
    share = least_us and min(1.0, least_us / time_us)
    tflops = step.useful_flops and step.useful_flops / time_us / 1e6
    return step.model_copy(update={"time_us": time_us, "tflops": tflops, "roofline_share": share, "spread_us": None})


def without_in_pass(variant: Variant) -> Variant:
    if variant.in_pass_us is None:
        return variant
    steps = [step.model_copy(update={"in_pass_us": None}) for step in variant.steps]
    return variant.model_copy(update={"in_pass_us": None, "steps": steps})
