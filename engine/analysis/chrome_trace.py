"""A result in the Chrome trace format, which Perfetto opens: a process for each variant."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from engine.analysis.summary import shape_text
from engine.result.schema import Result, StepResult, Timeline, Variant

Event = dict[str, Any]


class _Slice(NamedTuple):
    """In whole nanoseconds, since Perfetto drops one that rounding makes overlap the one before."""

    lane: str
    name: str
    kind: str
    start_ns: int
    time_ns: int | None
    details: dict[str, Any]


def chrome_trace(result: Result) -> bytes:
    """Raises `IndexError`, `ValueError` or `OverflowError` for a timeline or a count that we cannot have written."""
    events = [event for number, variant in enumerate(result.variants, 1) for event in _events(variant, number)]
    about = {"exported_by": "gemmscope", "workload": result.workload.get("name")}
    return json.dumps({"otherData": about, "displayTimeUnit": "ns", "traceEvents": events}, allow_nan=False).encode()


def description(variant: Variant) -> str:
    """What the variant's time axis means."""
    if variant.timeline is None:
        return f"{variant.id}: {variant.source} steps, laid end to end"
    kept = len(variant.timeline.step)
    which = f"the first {kept:,} of {variant.kernels:,} kernels" if (variant.kernels or 0) > kept else "kernels"
    return f"{variant.id}: {which}, as {variant.source}"


def _events(variant: Variant, process: int) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": description(variant)}}
    lanes: dict[str, int] = {}
    for each in _as_traced(variant, variant.timeline) if variant.timeline else _end_to_end(variant):
        is_new = each.lane not in lanes
        place = {"pid": process, "tid": lanes.setdefault(each.lane, 1000 * process + len(lanes))}
        if is_new:
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": each.lane}}
        extent = {"ph": "i", "s": "t"} if each.time_ns is None else {"ph": "X", "dur": each.time_ns / 1e3}
        yield {**extent, "name": each.name, "cat": each.kind, **place, "ts": each.start_ns / 1e3, "args": each.details}


def _details(step: StepResult) -> dict[str, Any]:
    fields = {"layer": step.layer, "source": step.source, "dtype": step.dtype, "phase": step.phase}
    fields |= {"ops": "+".join(step.ops), "shape": shape_text(step.gemm), "backend": step.backend}
    return {key: value for key, value in fields.items() if value}


def _as_traced(variant: Variant, timeline: Timeline) -> Iterator[_Slice]:
    """A kernel that starts before the last one on its stream has ended goes into a further lane."""
    ends: dict[int, list[int]] = {}
    columns = (timeline.step, timeline.kernel, timeline.stream, timeline.start_us, timeline.time_us)
    for number, kernel, stream, start_us, time_us in zip(*columns, strict=True):
        step, start, time, lanes = (
            variant.steps[number],
            round(start_us * 1e3),
            round(time_us * 1e3),
            ends.setdefault(stream, []),
        )
        lane = next((index for index, end in enumerate(lanes) if end <= start), len(lanes))
        lanes[lane : lane + 1] = [start + time]
        name = f"stream {stream if stream >= 0 else 'unknown'}{f', lane {lane + 1}' * bool(lane)}"
        yield _Slice(
            name, step.name, step.kind, start, time, _details(step) | {"kernel": (step.kernel_names or [])[kernel]}
        )


def _end_to_end(variant: Variant) -> Iterator[_Slice]:
    """A step's calls are one slice, and a step without a time is a mark."""
    now = 0
    for layer, steps in groupby(variant.steps, key=lambda step: step.layer):
        slices, first = [], now
        for step in steps:
            time = None if step.time_us is None else round(step.time_us * step.count * 1e3)
            figures = {"calls": step.count, "us each": step.time_us, "kernels": step.kernels, "status": step.status}
            slices.append(_Slice("steps", step.name, step.kind, now, time, _details(step) | figures))
            now += time or 0
        yield _Slice("layers", layer, "layer", first, now - first, {"source": variant.source})
        yield from slices
