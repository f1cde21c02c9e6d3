"""These are the Overview's cards for a training step."""

from dashboard import answers
from dashboard.cards import Card
from dashboard.charts.cards import MAX_BARS, few_bars, small_with_legend
from dashboard.charts.training import memory_areas, peak_bars, phase_bars
from dashboard.style import dtype_colour, duration, number
from engine.analysis.trace_summary import brief
from engine.analysis.training_tables import held_table, layer_phase_table
from engine.base.units import size_text
from engine.result.in_pass import total_source
from engine.result.schema import Result, Variant
from engine.result.training import gradients_text, peak_parts_text, phases_text, room_text, speed_text

_MOST_STEPS = 200


def step_time(variant: Variant) -> Card:
    layers = layer_phase_table(variant, MAX_BARS, folds=True)
    title = "Layers" if layers.shown == layers.total else "Slowest layers"
    chart = small_with_legend(phase_bars(layers.table, title, total_source(variant)))
    line = ". ".join(filter(None, (phases_text(variant).capitalize(), speed_text(variant))))
    return Card(duration(variant.time_us), f"{line}.", chart)


def memory(variant: Variant) -> Card:
    assert variant.memory
    held = variant.memory
    if variant.has_own_memory:
        chart = small_with_legend(memory_areas(held_table(variant, _MOST_STEPS).table, held, total_source(variant)))
    else:
        chart = peak_bars(held)
    who = f"Stage {held.stage}" if held.stage else "It"
    line = f"{who} peaks in {brief(held.peak_step or '')}: {peak_parts_text(held)}. {room_text(held)}".strip()
    return Card(f"{size_text(held.total_bytes)} of {size_text(held.device_bytes)}", line, chart)


def gradient_error(result: Result, variant: Variant) -> Card:
    layers = layer_phase_table(variant, MAX_BARS, folds=False).whole
    rows = layers[layers["gradient_error"].notna()].nlargest(MAX_BARS, "gradient_error")
    line = " ".join(filter(None, (gradients_text(variant), answers.what_precision_costs(result))))
    labels, title = [f"{error:.1e}" for error in rows["gradient_error"]], "Largest gradient errors"
    marker, source = {"color": dtype_colour(variant.dtype)}, variant.error_coverage.source
    chart = few_bars(
        rows["layer"], rows["gradient_error"], labels, marker, title + answers.on_sample([variant]), source
    )
    return Card(number(variant.error, "{:.1e}"), line, chart)
