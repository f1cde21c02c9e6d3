"""The Layers page shows where one variant's time goes."""

import streamlit as st

from dashboard import (
    answers,
    library,
    missing,
    parallel_view,
    step_view,
    tables,
    trace_view,
    training_view,
    url,
    widgets,
)
from dashboard.charts.timeline import timeline
from dashboard.charts.totals import kind_bars, layer_map, layers_by_kind, layers_by_variant
from dashboard.library import OpenResult
from dashboard.style import duration, saved_text, with_dtypes
from dashboard.tables import TIME
from engine.analysis.breakdown import Largest, convolution_table, folded_step_table, layer_totals, totals
from engine.analysis.convolutions import CONVOLUTION_NOTE, convolution_lines, fold_convolutions, saved_by_cudnn_us
from engine.analysis.folding import is_block
from engine.analysis.layers import dtypes_by_name, layer_table, layer_tree, with_blocks_folded
from engine.analysis.slices import description
from engine.analysis.summary import borrows_backends
from engine.analysis.timeline import timeline_table, window
from engine.base.units import with_human_times
from engine.result.in_pass import shown_source, shown_sum_us
from engine.result.programs import kept_text, unknown_text
from engine.result.schema import Variant
from engine.result.training import is_planned_training, is_training, phases_text
from engine.tools.standing import subject

VIEWS = {"folded": "Repeated layers folded", "each": "Each layer", "all": "Each layer, in all variants"}
MAX_AREAS = 300
MAX_SLICES = 1500


def draw_table(opened: OpenResult, variant: Variant) -> None:
    layers = opened.cached(layer_table, opened.steps_of(variant), widgets.MAX_ROWS)
    method = (
        "Click a heading to sort. **Error added** is the largest error of one of the layer's steps against float64, "
        "given the exact input. **Accumulated** is the error of the layer's output in the real pass."
    )
    if variant.time_us and (summed_us := shown_sum_us(variant)) and variant.time_us != summed_us:
        whole = "its blocks, measured one at a time, to" if variant.summed_blocks else "the whole pass takes"
        how = "predicted alone" if variant.source == "predicted" else shown_source(variant)
        method += f"\n\nEach step is {how}. They sum to {duration(summed_us)}, and {whole} {duration(variant.time_us)}."
    widgets.heading(f"Layers, {shown_source(variant)}", method)
    worst = answers.slowest_layer(layers.whole), answers.least_accurate_layer(layers.whole)
    widgets.text(" ".join(filter(None, [*worst, answers.where_error_stops(opened.result, variant)])))
    if is_training(variant):
        widgets.text(f"All its kernels, {shown_source(variant)}: {phases_text(variant)}.")
    error_source = variant.error_coverage.source
    other = f", {error_source}" if error_source != variant.source else ""
    columns: tables.Columns = {
        "layer": "layer",
        **({} if variant.status == "ok" else {"status": "status"}),
        "dtype": "dtype",
        "time_us": ("time", TIME),
        "share": ("share", "%.1f%%"),
        "kernels": ("kernels", "%,d"),
        "error": (f"error added{other}", "%.2e"),
        "accumulated_error": ("accumulated", "%.2e"),
    }
    if any(is_block(layer.name) for layer in variant.layers):
        layers = opened.cached(with_blocks_folded, layers.whole, widgets.MAX_ROWS)
    tables.table("layers", layers, columns, variant=variant.id, error_source=error_source)


def draw_charts(opened: OpenResult, variant: Variant) -> None:
    view = url.select("Chart", "view", VIEWS, width=260)
    steps, dtypes = opened.steps_of(variant), opened.cached(dtypes_by_name, variant)
    left, right = st.columns([5, 2], gap="medium") if view == "folded" else (st.container(), st.container())
    with left:
        if view == "folded":
            tree = with_dtypes(opened.cached(layer_tree, variant, MAX_AREAS), "layer", dtypes)
            widgets.chart(layer_map(tree, shown_sum_us(variant), shown_source(variant)), "layers")
        else:
            if view == "all" and any(each.dtype != variant.dtype for each in opened.result.variants):
                dtypes = {}  # the legend tells them apart
            shown, by, chart = (
                (opened.steps, (), layers_by_variant) if view == "all" else (steps, ("kind",), layers_by_kind)
            )
            layers = opened.cached(layer_totals, shown, "time_us", widgets.MAX_LAYERS, *by)
            widgets.chart(chart(with_dtypes(layers.table, "layer", dtypes), "time_us", "Time per layer"), "layers")
            widgets.say_if_cut(layers, "layers")
    with right:
        widgets.chart(kind_bars(opened.cached(totals, steps, "time_us", "kind"), "time_us", "By kind"), "kinds")


def draw_timeline(opened: OpenResult, variant: Variant) -> None:
    slices = opened.cached(timeline_table, variant)
    if not (end_us := float((slices["start_us"] + slices["time_us"]).max())) > 0:
        return
    chart, start, end = st.container(), 0.0, 100.0
    if len(slices) > MAX_SLICES:
        start, end = url.span("Part of the timeline", "window", (start, end), 0.0, 100.0, step=0.1, format="%.1f%%")
    ends_us = start / 100 * end_us, max(end, start + 0.1) / 100 * end_us
    shown = window(slices, *ends_us, MAX_SLICES)
    named = with_dtypes(shown, "name", opened.cached(dtypes_by_name, variant))
    with chart:
        widgets.chart(timeline(named, *ends_us, shown_source(variant)), "timeline")
    is_merged = bool((shown["merged"] > 1).any())
    widgets.text(f"{description(variant)}.{' Short ones are merged.' if is_merged else ''}")


def draw_steps(opened: OpenResult, variant: Variant, folded: Largest) -> None:
    widgets.heading(
        f"Steps, {shown_source(variant)}",
        "A step is one op, or several that are fused. Steps that do the same work in different layers share a row. "
        + ("" if variant.in_pass_us is None else "A prediction is for the step alone, whose time the panel below has. ")
        + ("A collective's total has only what is exposed of its calls. " if variant.parallel else "")
        + ("" if variant.source == "traced" else widgets.ROOFLINE_NOTE),
    )
    if lines := list(filter(None, (kept_text(variant), unknown_text(variant)))):
        widgets.lines(lines)
    tables.table(
        "steps",
        folded,
        {
            "step": "step",
            **({} if variant.status == "ok" else {"status": "status"}),
            "dtype": "dtype",
            "total_us": ("total time", TIME),
            "share": ("share", "%.1f%%"),
            "ops": "ops",
            **({"backend": "backend"} if opened.cached(borrows_backends, variant) else {}),
            "shape": "m x n x k",
            "calls": ("calls", "%,d"),
            "time_us": ("one call", TIME),
            **tables.prediction_columns(variant),
            "tflops": ("TFLOP/s", "%,.1f"),
            "roofline_share": ("roofline", "%.0f%%"),
            "bound": "bound",
        },
        variant=variant.id,
    )


def draw_convolutions(variant: Variant) -> None:
    source = variant.convolutions[0].source
    method = f"Equal convolutions share a row. {CONVOLUTION_NOTE}"
    widgets.heading(f"im2col + GEMM against cuDNN, {source}", method)
    if (cudnn_us := saved_by_cudnn_us(variant)) is not None:
        widgets.text(f"Against cuDNN, over all convolutions: {saved_text(-cudnn_us)}.")
    with st.expander("Where it wins and loses", expanded=cudnn_us is None):
        widgets.lines(list(map(with_human_times, convolution_lines(fold_convolutions(variant), "us"))))
    columns: tables.Columns = {
        "site": "convolution",
        "kernel": "kernel",
        "shape": "m x n x k",
        "verdict": "im2col",
        "calls": ("calls", "%,d"),
        "im2col_us": ("im2col time", TIME),
        "gemm_us": ("GEMM time", TIME),
        "cudnn_us": ("cuDNN time", TIME),
        "saved_us": ("saved against cuDNN", TIME),
    }
    tables.table(
        "convolutions", convolution_table(variant, widgets.MAX_ROWS), columns, variant=variant.id, source=source
    )


opened = library.chosen_result()
variant = widgets.choose_variant(opened.result.variants, subject(opened.result))
if not variant.steps:
    missing.in_result("This variant has no steps.", "Run it again", opened.result)
    st.stop()
if variant.status == "wrong":
    st.error("A kernel's output is wrong, so its step has no time.")

if variant.source == "traced":
    trace_view.draw_ranking(opened, variant)
if is_planned_training(variant):
    training_view.draw_layers(opened, variant)
    training_view.draw_memory(opened, variant)
else:
    draw_table(opened, variant)
parallel_view.draw_collectives(variant)
draw_charts(opened, variant)
folded = opened.cached(folded_step_table, variant, widgets.MAX_ROWS)
draw_steps(opened, variant, folded)
step_view.draw(variant, folded.table)
draw_timeline(opened, variant)
if variant.convolutions:
    draw_convolutions(variant)
