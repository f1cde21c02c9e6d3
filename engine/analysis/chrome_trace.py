"""This module exports a result in the Chrome trace format, which Perfetto opens. Each variant is a process."""

import json
from collections.abc import Iterator
from typing import Any

from engine.analysis.slices import Slice, description, slices
from engine.analysis.summary import shape_text
from engine.result.in_pass import shown_us
from engine.result.optimizer_steps import ops_text
from engine.result.schema import Result, Variant

Event = dict[str, Any]


def chrome_trace(result: Result) -> bytes:
    events = [event for number, variant in enumerate(result.variants, 1) for event in _events(variant, number)]
    about = {"exported_by": "gemmscope", "workload": result.workload.get("name")}
    return json.dumps({"otherData": about, "displayTimeUnit": "ns", "traceEvents": events}, allow_nan=False).encode()


def _events(variant: Variant, process: int) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": description(variant)}}
    lanes: dict[str, int] = {}
    for each in slices(variant):
        is_new = each.lane not in lanes
        place = {"pid": process, "tid": lanes.setdefault(each.lane, 1000 * process + len(lanes))}
        if is_new:
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": each.lane}}
        extent = {"ph": "i", "s": "t"} if each.time_ns is None else {"ph": "X", "dur": each.time_ns / 1e3}
        details = _details(each, variant)
        yield {**extent, "name": each.name, "cat": each.kind, **place, "ts": each.start_ns / 1e3, "args": details}


def _details(each: Slice, variant: Variant) -> dict[str, Any]:
    if (step := each.step) is None:
        return {"source": variant.source}
    fields = {"layer": step.layer, "source": step.source, "dtype": step.dtype, "phase": step.phase}
    fields |= {"ops": ops_text(step), "shape": shape_text(step.gemm), "backend": step.backend}
    known: dict[str, Any] = {key: value for key, value in fields.items() if value}
    if step.collective:
        known |= step.collective.model_dump() | {"us hidden each": step.overlap_us}
    if each.kernel is not None:
        return known | {"kernel": each.kernel}
    return known | {"calls": step.count, "us each": shown_us(step), "kernels": step.kernels, "status": step.status}
