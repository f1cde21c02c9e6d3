"""This module lays a variant out in time: a trace's kernels as they ran, and other steps end to end."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from engine.result.in_pass import has_waits, shown_source, shown_us
from engine.result.schema import StepResult, Variant
from engine.result.traced_records import Timeline
from engine.result.training import is_training, phase_of

LAYER = "layer"
"""The kind of a slice that spans a layer's steps."""


class Slice(NamedTuple):
    """A span in a lane. Times are whole nanoseconds, since Perfetto drops a slice that rounding makes overlap."""

    lane: str
    name: str
    kind: str
    start_ns: int
    time_ns: int | None
    step: StepResult | None = None
    kernel: str | None = None


def slices(variant: Variant) -> Iterator[Slice]:
    return _as_traced(variant, variant.timeline) if variant.timeline else _end_to_end(variant)


def description(variant: Variant) -> str:
    """Describe what the variant's time axis means."""
    if variant.timeline is None:
        exposed = "; a collective has only its exposed time" if has_waits(variant) else ""
        return f"{variant.id}: steps, {shown_source(variant)}, laid end to end{exposed}"
    kept = len(variant.timeline.step)
    which = f"the first {kept:,} of {variant.kernels:,} kernels" if (variant.kernels or 0) > kept else "kernels"
    return f"{variant.id}: {which}, as {variant.source}"


def _as_traced(variant: Variant, timeline: Timeline) -> Iterator[Slice]:
    """Yield a slice for each kernel. One that starts before the last on its stream has ended takes a further lane."""
    ends: dict[int, list[int]] = {}
    columns = (timeline.step, timeline.kernel, timeline.stream, timeline.start_us, timeline.time_us)
    for number, kernel, stream, start_us, time_us in zip(*columns, strict=True):
        step, lanes = variant.steps[number], ends.setdefault(stream, [])
        start, time = round(start_us * 1e3), round(time_us * 1e3)
        lane = next((index for index, end in enumerate(lanes) if end <= start), len(lanes))
        lanes[lane : lane + 1] = [start + time]
        name = f"stream {stream if stream >= 0 else 'unknown'}" + (f", lane {lane + 1}" if lane else "")
        yield Slice(name, step.name, step.kind, start, time, step, (step.kernel_names or [])[kernel])


def _end_to_end(variant: Variant) -> Iterator[Slice]:
    """Yield one slice for each layer and one for all of a step's calls. A step without a time is a mark.

    A training step also has a slice for each phase.
    """
    now, ends = 0, dict[str, int]()
    for (phase, layer), steps in groupby(variant.steps, key=lambda step: (phase_of(step), step.layer)):
        own, first = [], now
        for step in steps:
            time = None if (each_us := shown_us(step)) is None else round(each_us * step.count * 1e3)
            own.append(Slice("steps", step.name, step.kind, now, time, step))
            now += time or 0
        yield Slice("layers", layer, LAYER, first, now - first)
        yield from own
        ends[phase] = now
    if is_training(variant):
        for (phase, end), start in zip(ends.items(), (0, *ends.values()), strict=False):
            yield Slice("phases", phase, LAYER, start, max(0, end - start))
