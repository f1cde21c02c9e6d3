"""These charts show a training step: its layers' phases, its memory, and its gradients' errors."""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

from dashboard.charts.cards import few_bars
from dashboard.charts.parts import GUIDE, bars, nan_to_none, room_for_labels, time_axis
from dashboard.style import (
    ALARM_COLOUR,
    GUIDE_COLOUR,
    LEGEND_BELOW,
    OTHER_COLOUR,
    categories,
    duration,
    escaped,
    number,
    rows_of,
    short,
    titled,
    titled_bars,
)
from engine.analysis.training_tables import HELD_PARTS
from engine.base.units import size_text
from engine.result.schema import Memory
from engine.result.training import HELD_NAMES, PHASES, at_peak

PHASE_COLOURS = dict(zip(PHASES, ("#4477AA", "#EE7733", "#AA3377"), strict=True))

_HELD_COLOURS = ("#117733", PHASE_COLOURS["optimizer"], PHASE_COLOURS["backward"], "#88CCEE", OTHER_COLOUR)
_GIB = 2**30
_NEAR_LIMIT = 0.5  # of the GPU's memory; a limit further above the peak would flatten the chart


def _phase_series(layers: pd.DataFrame, names: list[str]) -> Iterator[tuple[str, str, "pd.Series[float]", list[str]]]:
    """Yield each phase that takes any time, with its colour, and each layer's time and tooltip."""
    for phase, colour in PHASE_COLOURS.items():
        if (times := layers[f"{phase}_us"]).any():
            tips = [f"{name}<br>{phase}: {duration(time_us)}" for name, time_us in zip(names, times, strict=True)]
            yield phase, colour, times, tips


def phase_bars(layers: pd.DataFrame, title: str, source: str) -> go.Figure:
    """Chart a `layer_phase_table`, with each layer's phases end to end."""
    figure, names = go.Figure(), list(map(escaped, layers["layer"]))
    for phase, colour, times, tips in _phase_series(layers, names):
        figure.add_trace(bars(names, times, {"color": colour}, tips, name=phase))
    figure.update_xaxes(time_axis("time", room_for_labels(layers["time_us"], 0.02), 4))
    return titled_bars(figure, title, [source], rows_of(layers["layer"]), True).update_layout(barmode="stack")


def phase_columns(layers: pd.DataFrame, source: str) -> go.Figure:
    """Chart a `layer_phase_table`, with each layer's phases side by side."""
    figure, names = go.Figure(), list(map(escaped, layers["layer"]))
    for phase, colour, times, tips in _phase_series(layers, names):
        figure.add_bar(x=names, y=nan_to_none(times), name=phase, marker_color=colour, hovertext=tips)
    longest = layers[[f"{phase}_us" for phase in PHASES]].max()
    figure.update_xaxes(categories(layers["layer"])).update_yaxes(time_axis("time", room_for_labels(longest, 0.05)))
    return titled(figure, "Each layer's phases", [source], 340).update_layout(barmode="group", showlegend=True)


def memory_areas(held: pd.DataFrame, memory: Memory, source: str) -> go.Figure:
    """Chart a `held_table` as stacked areas, with the peak named, and the GPU's limit if it is near."""
    figure, peak = go.Figure(), held.iloc[int(held["total"].to_numpy().argmax())]
    unit, scale = ("GiB", 1) if peak["total"] >= 1 else ("MiB", 1024)
    edges = held[["start_us", "end_us"]].to_numpy().ravel().tolist()
    for part, name, colour in zip(HELD_PARTS, HELD_NAMES, _HELD_COLOURS, strict=True):
        steps = zip(held["step"], held["phase"], held[part], strict=True)
        tips = [f"{escaped(step)}, {phase}<br>{name}: {size_text(gib * _GIB)}" for step, phase, gib in steps]
        figure.add_scatter(
            x=edges,
            y=(held[part].repeat(2) * scale).tolist(),
            name=name,
            mode="lines",
            stackgroup="held",
            line={"width": 0, "color": colour},
            fillcolor=colour,
            hovertext=[tip for tip in tips for _ in range(2)],
        )
    top, end_us = peak["total"] * scale, float(held["end_us"].max())
    middle_us = (peak["start_us"] + peak["end_us"]) / 2
    figure.add_scatter(
        x=[middle_us],
        y=[top],
        mode="markers+text",
        text=[f"peak: {short(peak['step'])}"],
        textposition="top right" if middle_us < end_us / 2 else "top left",
        marker={"color": ALARM_COLOUR, "size": 7},
        hovertext=[f"{escaped(peak['step'])}<br>peak: {size_text(memory.total_bytes)}"],
        cliponaxis=False,
        showlegend=False,
    )
    if top > _NEAR_LIMIT * (limit := (memory.device_bytes - (memory.reserved_bytes or 0)) / _GIB * scale):
        line, top = GUIDE | {"dash": "dash"}, max(top, limit)
        figure.add_scatter(x=[0, end_us], y=[limit] * 2, mode="lines", line=line, name="GPU's limit", hoverinfo="skip")
    for start_us in held.groupby("phase", sort=False)["start_us"].min().iloc[1:]:
        figure.add_vline(x=start_us, line={"color": GUIDE_COLOUR, "width": 1, "dash": "dot"})
    figure.update_xaxes(time_axis(f"time, {source}", [0, end_us], 4))
    figure.update_yaxes(title=unit, range=[0, 1.25 * top], fixedrange=True)
    return titled(figure, "Memory through the step", ["computed"], 340).update_layout(legend=LEGEND_BELOW)


def peak_bars(memory: Memory) -> go.Figure:
    """Chart what a pipeline's fullest stage holds at its peak. Its steps are not listed, so it has no time axis."""
    sizes, title = at_peak(memory) or (), f"Stage {memory.stage} at its peak"
    return few_bars(HELD_NAMES, sizes, list(map(size_text, sizes)), {"color": _HELD_COLOURS}, title, "computed")


def gradient_bars(layers: pd.DataFrame, field: str, title: str, source: object) -> go.Figure:
    """Chart the `gradient_error` or the `underflow_share` of a `layer_phase_table`."""
    rows, form = layers[layers[field].notna()], ".1e" if field == "gradient_error" else ".2%"
    names = list(map(escaped, rows["layer"]))
    tips = [f"{name}<br>{number(value, f'{{:{form}}}')}" for name, value in zip(names, rows[field], strict=True)]
    figure = go.Figure(go.Bar(x=names, y=list(rows[field]), marker_color=PHASE_COLOURS["backward"], hovertext=tips))
    figure.update_xaxes(categories(rows["layer"])).update_yaxes(tickformat=form, rangemode="nonnegative")
    return titled(figure, title, [source], 280)
