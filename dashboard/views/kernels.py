"""The Kernels page shows which kernels are launched, how often, and what the launches cost."""

import pandas as pd
import streamlit as st

from dashboard import library, missing, tables, widgets
from dashboard.charts.totals import kind_bars, launch_bars, layers_by_kind, variant_bars
from dashboard.style import duration, number, with_dtypes
from engine.analysis.breakdown import kernel_name_table, layer_totals, totals, variant_table
from engine.analysis.launch_table import launch_table
from engine.analysis.launches import HOST_US
from engine.analysis.layers import dtypes_by_name
from engine.analysis.trace_summary import gap_lines
from engine.base.units import with_human_times
from engine.result.parallel import mean_kernel_us
from engine.result.programs import host_text
from engine.result.schema import Variant
from engine.tools.standing import subject


def share(part_us: float, whole_us: float | None) -> str:
    return duration(part_us) + (f" ({part_us / whole_us:.0%})" if whole_us and part_us >= 0 else "")


def draw_overhead(variants: list[Variant], variant: Variant, costs: pd.DataFrame) -> None:
    own, is_traced = costs[costs["variant"] == variant.id].iloc[0], variant.source == "traced"
    fixed = "Launch cost, predicted"
    figures = {
        f"Launches, {variant.source}": number(variant.kernels, "{:,}"),
        "Mean kernel time": duration(mean_kernel_us(variant)),
        fixed: share(own["fixed_us"], variant.steps_time_us),
    }
    idle = "GPU idle, traced" if is_traced else "Eager wait, predicted"
    if variant.host_time_us is not None:
        figures[f"Host's time, {variant.source}"] = duration(variant.host_time_us)
    own_idle = idle.replace("predicted", own["idle_source"])
    if pd.notna(own["idle_us"]):
        figures[own_idle] = share(own["idle_us"], variant.span_us if is_traced else None)
    fixed_help = (
        f"Part of the kernels' time: {duration(own['empty_kernel_us'])} for each, which is what an empty one takes in "
        "a CUDA graph. Programmatic dependent launch hides some of it."
    )
    widgets.metrics(figures, {fixed: fixed_help, own_idle: idle_help(variant)})
    if variant.parallel:
        widgets.text("The launches include the collectives', predicted. The mean and the work leave out all waits.")
    if verdict := host_text(variant):
        widgets.text(verdict)
    if lines := list(gap_lines(variant, "us")):
        with st.expander("Where the GPU waits"):
            widgets.lines(list(map(with_human_times, lines)))
    if (costs["idle_source"] == "measured").any():
        idle = "Eager wait, measured for torch/eager and else predicted"
    parts = {"work_us": "work", "fixed_us": fixed, "idle_us": idle}
    typed = costs.assign(dtype=[str(each.dtype) for each in variants])
    widgets.chart(launch_bars(typed, parts, "Launch overhead beside each variant's work"), "overhead")
    tables.download("launches", costs)
    if pd.isna(own["empty_kernel_us"]):
        widgets.needs("This GPU has no profile, so no launch cost.", "gemmscope calibrate")


def idle_help(variant: Variant) -> str:
    if variant.passes:
        return "This is a capture of gemmscope's, which leaves gaps between its steps on purpose."
    if variant.source == "traced":
        return "The idle time between launches, without long pauses and copies. Its share is of the trace's span."
    if variant.host_time_us is not None:
        return "How much longer the host takes to launch the pass than the GPU takes to run it."
    return (
        "How long the GPU would wait in eager mode, where Python launches each step in about "
        f"{duration(HOST_US)}. The other times are in a CUDA graph, which waits for nothing."
    )


opened = library.chosen_result()
variants = opened.result.variants
variant = widgets.choose_variant(variants, subject(opened.result))
steps = opened.steps_of(variant)
draw_overhead(variants, variant, opened.cached(launch_table, opened.result))

left, right = st.columns(2, gap="medium")
with left:
    widgets.chart(variant_bars(variant_table(variants), "kernels", "Kernels of each variant"), "variants")
with right:
    by_kind = opened.cached(totals, steps, "kernels", "kind")
    widgets.chart(kind_bars(by_kind, "kernels", "Kernels by kind of step"), "kinds")

layers = opened.cached(layer_totals, steps, "kernels", widgets.MAX_LAYERS, "kind")
named = with_dtypes(layers.table, "layer", opened.cached(dtypes_by_name, variant))
widgets.chart(layers_by_kind(named, "kernels", "Kernels per layer"), "layers")
widgets.say_if_cut(layers, "layers")

names = opened.cached(kernel_name_table, variant, widgets.MAX_ROWS)
if names.total:
    widgets.heading(f"Kernel names, {variant.source}")
    columns: tables.Columns = {
        "launches": ("launches", "%,d"),
        "steps": ("steps", "%,d"),
        "first_step": "first step",
        "kernel": "kernel",
    }
    tables.table("kernels", names, columns, variant=variant.id, source=variant.source)
else:
    missing.in_result("Kernel names come from a GPU.", "Measure it", opened.result, needs_gpu=True)
