"""These figures and sentences say what is special about a training step's result, alike in every view."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from engine.base.units import size_text, time_text
from engine.result.figures import total
from engine.result.in_pass import shown_us
from engine.result.schema import LayerResult, Memory, StepResult, Variant

PHASES = ("forward", "backward", "optimizer")
NO_PHASE = "other"
"""A trace's kernels outside any op are listed under this."""
TRACED_STEPS = "training_steps"
"""This option of a traced variant is the number of training steps that it holds."""


def is_training(variant: Variant) -> bool:
    return any(step.phase == "backward" for step in variant.steps)


def is_planned_training(variant: Variant) -> bool:
    """Tell whether the variant is one training step that was measured or predicted, with its memory."""
    return bool(variant.memory and variant.memory.timeline)


def whole_name(variant: Variant) -> str:
    """Return what the variant's time is of."""
    return "training step" if is_training(variant) else "pass"


def phase_of(step: StepResult) -> str:
    return step.phase if step.phase in PHASES else NO_PHASE


def phase_times(steps: Iterable[StepResult]) -> dict[str, float | None]:
    """Return the time of each phase that has steps, over all their calls. It is None if a step has no time."""
    times = defaultdict(list)
    for step in steps:
        times[phase_of(step)].append((time_us := shown_us(step)) and time_us * step.count)
    return {phase: total(times[phase]) for phase in (*PHASES, NO_PHASE) if phase in times}


def phases_text(variant: Variant) -> str:
    """Return words such as `forward 3.10 ms (30%), backward 6.80 ms (65%), optimizer 499 us (5%)`."""
    times = phase_times(variant.steps)
    whole_us = total(times.values())

    def text(time_us: float | None) -> str:
        if time_us is None:
            return "unknown"
        share = time_us / whole_us if whole_us else 0
        return f"{time_text(time_us)} ({'<1%' if 0 < share < 0.01 else format(share, '.0%')})"

    return ", ".join(f"{phase} {text(time_us)}" for phase, time_us in times.items())


def speed_text(variant: Variant) -> str:
    """Return the tokens a second and the MFU, or nothing if both are unknown."""
    tokens = [f"{variant.tokens_per_s:,.0f} tokens/s"] if variant.tokens_per_s else []
    return ", ".join([*tokens, *([f"MFU {percent_text(variant.mfu)}"] if variant.mfu else [])])


def percent_text(share: float) -> str:
    """Format a share, without rounding a small one to none."""
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"


class HeldBytes(NamedTuple):
    """These are the bytes that a training step holds during one of its steps."""

    weights: int
    optimizer: int
    gradients: int
    saved: int
    other: int


HELD_NAMES = ("weights", "optimizer", "gradients", "saved activations", "other")


def held_bytes(memory: Memory | None) -> list[HeldBytes]:
    """Return what is held during each of the variant's steps, or nothing if it does not train."""
    if memory is None or (live := memory.timeline) is None:
        return []
    changing = zip(live.gradients, live.saved, live.other, strict=True)
    return [HeldBytes(memory.weights_bytes, memory.optimizer_bytes or 0, *each) for each in changing]


def at_peak(memory: Memory | None) -> HeldBytes | None:
    return max(held_bytes(memory), key=sum, default=None)


def missing_bytes(memory: Memory) -> int:
    """Return by how much the variant misses the GPU's memory, or 0 if it fits."""
    return max(0, memory.total_bytes + (memory.reserved_bytes or 0) - memory.device_bytes)


def peak_parts_text(memory: Memory) -> str:
    parts = zip(HELD_NAMES, at_peak(memory) or (), strict=False)
    return ", ".join(f"{name} {size_text(nbytes)}" for name, nbytes in parts if nbytes)


def peak_text(memory: Memory) -> str:
    whose, peak = f" of stage {memory.stage}" if memory.stage else "", size_text(memory.total_bytes)
    return f"Memory{whose}, computed, peaks at {peak} in {memory.peak_step}: {peak_parts_text(memory)}."


def room_text(memory: Memory) -> str:
    """Say by how much the step misses, if it does, and which batch fits."""
    miss = [] if memory.fits else [f"It is {size_text(missing_bytes(memory))} too large."]
    if memory.largest_batch is None:
        return " ".join(miss)
    batch = f"The largest batch that fits is {memory.largest_batch:,}." if memory.largest_batch else "No batch fits."
    return " ".join([*miss, batch])


def most_underflowing(variant: Variant) -> LayerResult | None:
    layers = (layer for layer in variant.layers if layer.underflow_share)
    return max(layers, key=lambda layer: layer.underflow_share or 0, default=None)


def gradients_text(variant: Variant) -> str:
    """Name the layers whose gradients err most and underflow most, or return nothing without an error pass."""
    known = [(layer.gradient_error, layer.name) for layer in variant.layers if layer.gradient_error is not None]
    if not known:
        return ""
    error, name = max(known)
    text = f"Gradients err most in {name}, {error:.1e} against float64, {variant.error_coverage.source}."
    if (layer := most_underflowing(variant)) and layer.underflow_share:
        share = percent_text(layer.underflow_share)
        return f"{text} Without loss scaling, {share} of those in {layer.name} underflow in fp16."
    return text


def training_lines(variant: Variant) -> Iterator[str]:
    """Yield the sentences on a training step's memory and gradients."""
    if is_planned_training(variant) and (memory := variant.memory):
        yield from filter(None, (f"{peak_text(memory)} {room_text(memory)}".strip(), gradients_text(variant)))
