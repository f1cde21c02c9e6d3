"""The panel with all that a result holds about one step."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import streamlit as st

from dashboard import tables, url, widgets
from dashboard.style import duration, number, with_dtypes
from engine.analysis.layers import dtypes_by_name
from engine.base.names import told_apart
from engine.base.units import size_text, with_human_times
from engine.result.in_pass import alone_us
from engine.result.optimizer_steps import ops_text
from engine.result.parallel import is_wait
from engine.result.schema import StepResult, Variant

_ORDERS = {"trans_x": "X transposed", "trans_w": "W transposed"}


def draw(variant: Variant, folded: pd.DataFrame) -> None:
    """Draw the step that the user chooses among the rows of a `folded_step_table`."""
    with st.container(border=True):
        names = told_apart(with_dtypes(folded, "step", dtypes_by_name(variant))["step"])
        places = dict(zip(names, folded.index, strict=True))
        row = folded.loc[places[url.select("One step", "step", list(places))]]
        step = variant.steps[int(row["place"])]
        widgets.metrics(_wait_figures(step, row) if is_wait(step) else _work_figures(step, row))
        with st.expander("Its shape, kernels and notes"):
            kernels = [f"Kernel: {name}" for name in step.kernel_names or ()]
            widgets.text("\n".join(_facts(variant, step, int(row["calls"]), row["roofline_share"])))
            widgets.lines([*kernels, *map(with_human_times, step.notes)])
        if step.tuning and step.tuning.candidates[1:] and url.toggle("Autotuning candidates", "candidates"):
            rows = pd.DataFrame([each.model_dump() for each in step.tuning.candidates])
            rows["chosen"] = ["yes" if place == step.tuning.chosen else "" for place in range(len(rows))]
            columns: tables.Columns = {"name": "candidate", "time_us": ("time", tables.TIME), "chosen": "chosen"}
            tables.table("candidates", rows, {**columns, "failure": "failure"}, step=step.name, source=step.source)


def _work_figures(step: StepResult, row: "pd.Series[Any]") -> dict[str, str]:
    return {
        f"One call, {row['source']}": duration(row["time_us"]),
        "TFLOP/s": "none" if step.flops == 0 else number(row["tflops"], "{:,.1f}"),
        "Traffic, computed": "unknown" if step.bytes is None else size_text(step.bytes),
        "Kernels": number(step.kernels, "{:,}"),
    }


def _wait_figures(step: StepResult, row: "pd.Series[Any]") -> dict[str, str]:
    if (sent := step.collective) is None:
        return {"Idle, predicted": duration(row["time_us"])}
    return {
        "One call, predicted": duration(row["time_us"]),
        "Exposed, on average": duration(row["total_us"] / row["calls"]),
        "Message, computed": size_text(sent.bytes),
        "Ranks": f"{sent.ranks:,}",
    }


def _facts(variant: Variant, step: StepResult, calls: int, roofline_share: float) -> Iterator[str]:
    yield f"Step: {step.name}, the first of {calls:,} calls" if calls > 1 else f"Step: {step.name}"
    how = [f"{word} {value}" for word, value in (("in", step.dtype), ("on", step.backend)) if value]
    yield " ".join(["Work:", ops_text(step) or step.kind, *how])
    if step.collective:
        yield f"Among: the {step.collective.among}-parallel ranks"
    if step.weight_format:
        yield f"Weights: {step.weight_format}"
    if gemm := step.gemm:
        orders = [text for field, text in _ORDERS.items() if getattr(gemm, field)]
        yield ", ".join([f"Shape: m {gemm.m:,}, n {gemm.n:,}, k {gemm.k:,}, batch {gemm.batch:,}", *orders])
    if step.bound:
        share = f", at {roofline_share:.0%} of the roofline" if roofline_share > 0 else ""
        yield f"Bound: {step.bound}{share}"
    if time_us := alone_us(variant, step):
        yield f"Timed alone: {duration(time_us)}. The spread and the prediction below are for that time."
    if step.spread_us is not None:
        yield f"Spread: {duration(step.spread_us)}"
    if predicted := step.prediction:
        time, low, high = map(duration, (predicted.time_us, predicted.low_us, predicted.high_us))
        yield f"Predicted: {time}, 90% within {low} to {high}"
        if predicted.outside:
            yield f"Outside the calibration: {predicted.outside}"
    if step.error is not None:
        yield f"Own error: {step.error:.1e}"
    if step.status != "ok":
        yield f"Status: {step.status}"
