"""These are the sections that the pages have only for a training step."""

import streamlit as st

from dashboard import answers, tables, widgets
from dashboard.charts.training import gradient_bars, memory_areas, peak_bars, phase_columns
from dashboard.library import OpenResult
from dashboard.tables import SHARED_TIME
from engine.analysis.training_tables import HELD_PARTS, held_table, layer_phase_table, peak_table
from engine.result.in_pass import shown_source, total_source
from engine.result.schema import Result, Variant
from engine.result.training import HELD_NAMES, gradients_text, peak_text, phases_text, room_text, speed_text

GRADIENTS_HELP = (
    "**Gradient error** is the relative L2 distance from float64 of the gradients of a layer's weights. **fp16 "
    "underflow** is the share of the gradients of its linear layers' outputs that fp16 rounds to zero without loss "
    "scaling, whatever dtype it ran in."
)

_MOST_STEPS = 600


def draw_layers(opened: OpenResult, variant: Variant) -> None:
    method = "Click a heading to sort. Recomputation counts in the backward pass. The times sum the steps' own."
    widgets.heading(f"Layers, {shown_source(variant)}", f"{method}\n\n{GRADIENTS_HELP}")
    draw_phases(variant)
    charted = opened.cached(layer_phase_table, variant, widgets.MAX_LAYERS, False)
    widgets.chart(phase_columns(charted.table, shown_source(variant)), "phases")
    widgets.say_if_cut(charted, "layers")
    error_source = variant.error_coverage.source
    columns: tables.Columns = {
        "layer": "layer",
        "forward_us": ("forward", SHARED_TIME),
        "backward_us": ("backward", SHARED_TIME),
        "time_us": ("total", SHARED_TIME),
        "share": ("share", "%.1f%%"),
        "gradient_error": (f"gradient error, {error_source}", "%.2e"),
        "underflow_share": ("fp16 underflow", "%.2f%%"),
    }
    layers = opened.cached(layer_phase_table, variant, widgets.MAX_ROWS, False)
    tables.table("layers", layers, columns, variant=variant.id, source=shown_source(variant), error_source=error_source)


def draw_phases(variant: Variant) -> None:
    speed = f" {text}." if (text := speed_text(variant)) else ""
    widgets.text(f"The step, {shown_source(variant)}: {phases_text(variant)}.{speed}")


def draw_memory(opened: OpenResult, variant: Variant) -> None:
    assert variant.memory
    widgets.text(f"{peak_text(variant.memory)} {room_text(variant.memory)}")
    if not variant.has_own_memory:
        widgets.chart(peak_bars(variant.memory), "memory")
        return
    held = opened.cached(held_table, variant, _MOST_STEPS)
    widgets.chart(memory_areas(held.table, variant.memory, total_source(variant)), "memory")
    if (passes := max(step.count for step in variant.steps)) > 1:
        st.caption(
            f"Each of the {passes:,} micro-batches rises and falls like this. One is drawn, over the time of all."
        )
    tables.download("held", held.whole, variant=variant.id, unit="GiB", source="computed")


def draw_peaks(result: Result) -> None:
    peaks = peak_table(result.variants)
    names = {**dict(zip(HELD_PARTS, HELD_NAMES, strict=True)), "total": "tensors", "reserved": "reserved"}
    columns: tables.Columns = {
        "variant": "variant",
        "fits": "fits",
        "largest_batch": ("largest batch", "%,d"),
        **{part: (f"{name} GiB", "%,.3f") for part, name in names.items()},
        "step": "peak at",
    }
    with st.expander("Memory at its peak, computed", expanded=bool((peaks["fits"] == "no").any())):
        tables.table("memory", peaks, columns, unit="GiB", source="computed")


def draw_gradients(opened: OpenResult, variant: Variant) -> None:
    layers, source = opened.cached(layer_phase_table, variant, widgets.MAX_LAYERS, False), variant.error_coverage.source
    widgets.heading(f"Gradients against float64{answers.on_sample([variant])}", GRADIENTS_HELP)
    whole = f"{variant.id}: {variant.error:.1e} over all gradients. " if variant.error is not None else ""
    widgets.text(whole + gradients_text(variant))
    titles = {"gradient_error": "Gradient error", "underflow_share": "Unscaled fp16 underflow"}
    for column, (field, title) in zip(st.columns(2, gap="medium"), titles.items(), strict=True):
        with column:
            widgets.chart(gradient_bars(layers.table, field, title, source), field)
    tables.download("gradients", layers.whole[["layer", *titles]], variant=variant.id, source=source)
    widgets.say_if_cut(layers, "layers")
