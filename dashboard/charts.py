"""Each chart is a function from a table of `engine.analysis` to a figure. An unknown value is marked, not drawn."""

from collections.abc import Iterable, Mapping
from math import isnan

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from dashboard.style import (
    ALARM_COLOUR,
    KIND_COLOURS,
    OTHER_COLOUR,
    backend_colour,
    categories,
    looks,
    plain,
    short,
    titled,
)
from engine.analysis.summary import layer_order

_QUANTITIES = {
    "time_us": ("time (µs)", "{:,.1f} µs"),
    "kernels": ("kernel launches", "{:,.0f}"),
    "error": ("relative L2 error", "{:.1e}"),
}
_SAVINGS = {
    "time_us": ("time saved (µs)", 1, "{:,.1f}"),
    "kernels": ("kernel launches saved", 1, "{:,.0f}"),
    "bytes": ("traffic saved (MiB, computed)", 2**20, "{:,.1f}"),
}
_FAILURES = {"overflow": ("overflow", "triangle-up", 0.98), "wrong": ("wrong kernel", "x", 0.93)}
_MAX_TICKS = 30
_LABEL_ROOM = 0.35  # of the longest bar


def variant_bars(variants: pd.DataFrame, field: str, title: str) -> go.Figure:
    """One bar a variant, from a `variant_table`."""
    axis_title, form = _QUANTITIES[field]
    names, look = list(map(plain, variants["variant"])), looks(variants).values()
    absences = {"wrong": "wrong kernel"} | ({"overflow": "overflow"} if field == "error" else {})
    labels = [
        absences.get(status, "unknown") if isnan(value) else form.format(value)
        for value, status in zip(variants[field], variants["status"], strict=True)
    ]
    summed = variants["summed_blocks"].notna() & (field == "time_us")
    labels = [f"{label} (summed)" if mark else label for label, mark in zip(labels, summed, strict=True)]
    span = _room_for_labels(variants[field], 0.8 if summed.any() else _LABEL_ROOM)
    marker = {"color": [each.colour for each in look], "pattern": _hatch([each.pattern for each in look])}
    figure = go.Figure(go.Bar(y=names, x=_values(variants[field]), orientation="h", marker=marker, hoverinfo="skip"))
    figure.add_trace(_end_labels(names, variants[field], labels))
    figure.update_xaxes(title=axis_title, range=span, exponentformat="e" if field == "error" else "none")
    figure.update_yaxes(categories(variants["variant"]), range=[len(names) - 0.5, -0.5])
    sources = variants["error_source" if field == "error" else "source"]
    return titled(figure, title, sources, 110 + 28 * len(names)).update_layout(showlegend=False)


def layers_by_variant(totals: pd.DataFrame, field: str, title: str) -> go.Figure:
    """The variants side by side in each layer, from `layer_totals`."""
    figure = go.Figure()
    for variant, look in looks(totals).items():
        marker = {"color": look.colour, "pattern": _hatch(look.pattern)}
        figure.add_trace(_layer_bars(totals[totals["variant"] == variant], field, variant, marker))
    return _layer_axes(figure, totals, field, title, "variant").update_layout(barmode="group")


def layers_by_kind(totals: pd.DataFrame, field: str, title: str) -> go.Figure:
    """One variant's layers, stacked by kind of step, from `layer_totals`."""
    figure = go.Figure()
    for kind, rows in totals.groupby("kind", sort=False):
        figure.add_trace(_layer_bars(rows, field, str(kind), {"color": KIND_COLOURS.get(str(kind), OTHER_COLOUR)}))
    return _layer_axes(figure, totals, field, title, "kind").update_layout(barmode="stack")


def kind_bars(totals: pd.DataFrame, field: str, title: str) -> go.Figure:
    """One variant's total for each kind of step, from `totals`."""
    axis_title, form = _QUANTITIES[field]
    names, values = list(map(plain, totals["kind"])), totals["value"]
    colours = [KIND_COLOURS.get(kind, OTHER_COLOUR) for kind in totals["kind"]]
    figure = go.Figure(go.Bar(y=names, x=_values(values), orientation="h", marker_color=colours, hoverinfo="skip"))
    figure.add_trace(_end_labels(names, values, [_text(value, form) for value in values]))
    figure.update_xaxes(title=axis_title, range=_room_for_labels(values), exponentformat="none")
    figure.update_yaxes(categories(totals["kind"]), range=[len(names) - 0.5, -0.5])
    return titled(figure, title, totals["source"], 110 + 28 * len(names)).update_layout(showlegend=False)


def savings_bars(saved: pd.DataFrame, title: str, backend: str | None, source: str) -> go.Figure:
    """Gains to the right and losses to the left, labelled with their net, from `saved_by_rule` or `saved_by_site`."""
    figure = make_subplots(cols=len(_SAVINGS), shared_yaxes=True, horizontal_spacing=0.04)
    names = list(map(plain, saved["name"]))
    markers = {"gain": {"color": backend_colour(backend)}, "loss": {"color": ALARM_COLOUR, "pattern": _hatch("/")}}
    for column, (field, (axis_title, scale, form)) in enumerate(_SAVINGS.items(), start=1):
        sides = {side: saved[f"{field}_{side}"] / scale for side in markers}
        for side, values in sides.items():
            tips = [f"{name}<br>{side}: {_text(value, form)}" for name, value in zip(names, values, strict=True)]
            bars = go.Bar(y=names, x=_values(values), name=side, orientation="h", marker=markers[side], hovertext=tips)
            figure.add_trace(bars.update(hoverinfo="text"), row=1, col=column)
        labels = [
            f"{'net ' if gain > 0 > loss else ''}{_text(net, form)}{' (loss)' if net < 0 else ''}"
            for net, gain, loss in zip(saved[field] / scale, *sides.values(), strict=True)
        ]
        figure.add_trace(_end_labels(names, sides["gain"], labels), row=1, col=column)
        span = _room_for_labels(pd.concat(sides.values()))
        figure.update_xaxes(title=axis_title, range=span, exponentformat="none", zeroline=True, row=1, col=column)
    figure.update_yaxes(categories(saved["name"]), range=[len(names) - 0.5, -0.5])
    return titled(figure, title, [source], 110 + 26 * len(names)).update_layout(barmode="overlay", showlegend=False)


def error_by_depth(errors: pd.DataFrame, field: str, title: str, joined: bool) -> go.Figure:
    """From an `error_table`. `joined` draws a line through each variant's steps."""
    figure = go.Figure()
    for variant, look in looks(errors).items():
        rows = errors[errors["variant"] == variant]
        tips = [
            f"{plain(variant)}<br>{plain(name)}: {_text(error, '{:.2e}')}"
            for name, error in zip(rows["name"], rows[field], strict=True)
        ]
        figure.add_scatter(
            x=list(rows["depth"]),
            y=_values(rows[field].where(rows[field] > 0)),
            name=short(variant),
            mode="lines+markers" if joined else "markers",
            line={"color": look.colour, "dash": look.dash, "width": 1.5},
            marker={"color": look.colour, "symbol": look.symbol, "size": 4 if joined else 7},
            hovertext=tips,
            hoverinfo="text",
        )
    for status, (label, symbol, height) in _FAILURES.items():
        rows = errors[errors["status"] == status]
        tips = [f"{plain(v)}, {plain(name)}: {label}" for v, name in zip(rows["variant"], rows["name"], strict=True)]
        _mark(figure, list(rows["depth"]), tips, label, symbol, height)
    ticks = _layer_ticks(errors)
    figure.update_layout(
        xaxis={"title": "depth", "tickvals": list(ticks), "ticktext": list(ticks.values()), "showgrid": True},
        yaxis={
            "title": "relative L2 error (log scale)",
            "type": "log",
            "exponentformat": "e",
            "minorloglabels": "complete",
        },
        showlegend=True,
    )
    return titled(figure, title, errors["source"], 360)


def _hatch(shape: str | list[str]) -> dict[str, object]:
    return {"shape": shape, "fillmode": "overlay", "fgcolor": "white", "size": 6, "solidity": 0.25}


def _layer_ticks(errors: pd.DataFrame) -> dict[int, str]:
    """Each layer's name at its first step, unless that would touch the name before it."""
    starts = errors.sort_values("depth").drop_duplicates("layer")
    gap, free_from = starts["depth"].max() / _MAX_TICKS, 0
    ticks = {}
    for depth, layer in zip(starts["depth"], starts["layer"], strict=True):
        if depth >= free_from:
            ticks[depth], free_from = short(layer), depth + gap
    return ticks


def _values(column: Iterable[float]) -> list[float | None]:
    return [None if isnan(value) else value for value in column]


def _text(value: float, form: str) -> str:
    return "unknown" if isnan(value) else form.format(value)


def _end_labels(names: list[str], ends: "pd.Series[float]", labels: list[str]) -> go.Scatter:
    """Text of its own rather than the bars', since a missing bar needs its label most."""
    text = [f" {label}" for label in labels]
    return go.Scatter(
        y=names,
        x=list(ends.fillna(0)),
        text=text,
        mode="text",
        textposition="middle right",
        hoverinfo="skip",
        cliponaxis=False,
    )


def _room_for_labels(values: "pd.Series[float]", room: float = _LABEL_ROOM) -> list[float]:
    low, high = min(0, values.min()), max(0, values.max())
    return [low, high + room * (high - low) or 1]


def _layer_bars(rows: pd.DataFrame, field: str, name: str, marker: Mapping[str, object]) -> go.Bar:
    layers, form = list(map(plain, rows["layer"])), _QUANTITIES[field][1]
    tips = [f"{layer}<br>{plain(name)}: {_text(v, form)}" for layer, v in zip(layers, rows["value"], strict=True)]
    return go.Bar(x=layers, y=_values(rows["value"]), name=short(name), marker=marker, hovertext=tips, hoverinfo="text")


def _layer_axes(figure: go.Figure, totals: pd.DataFrame, field: str, title: str, series: str) -> go.Figure:
    unknown = totals[totals["value"].isna()]
    tips = [
        f"{plain(layer)}<br>{plain(name)}: unknown"
        for layer, name in zip(unknown["layer"], unknown[series], strict=True)
    ]
    _mark(figure, list(map(plain, unknown["layer"])), tips, "part unknown, not drawn", "x", 0.97)
    figure.update_layout(
        xaxis=categories(
            layer_order(list(rows["layer"].unique()) for _, rows in totals.groupby("variant", sort=False))
        ),
        yaxis={"title": _QUANTITIES[field][0], "exponentformat": "none"},
        showlegend=True,
    )
    return titled(figure, title, totals["source"], 350)


def _mark(figure: go.Figure, x: list[object], tips: list[str], name: str, symbol: str, height: float) -> None:
    """Marks along the top, on a hidden axis, so that their height is not read as a value."""
    if x:
        marker = {"color": ALARM_COLOUR, "symbol": symbol, "size": 11}
        figure.add_scatter(
            x=x,
            y=[height] * len(x),
            yaxis="y2",
            name=name,
            mode="markers",
            marker=marker,
            hovertext=tips,
            hoverinfo="text",
            cliponaxis=False,
        )
        figure.update_layout(
            yaxis_domain=[0, 0.88],
            yaxis2={"domain": [0.88, 1], "range": [0.88, 1], "visible": False, "fixedrange": True},
        )
