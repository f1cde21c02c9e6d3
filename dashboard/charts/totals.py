"""Totals by variant, by layer and by kind of step."""

from collections.abc import Mapping
from math import isnan

import pandas as pd
import plotly.graph_objects as go

from dashboard.charts.parts import LEGEND_BELOW, drawn, end_labels, hatch, mark, room_for_labels, whiskers
from dashboard.style import (
    LAYER_COLOURS,
    backend_colour,
    bar_height,
    categories,
    kind_colour,
    looks,
    number,
    plain,
    rows_of,
    short,
    titled,
)
from engine.analysis.summary import layer_order

_QUANTITIES = {
    "time_us": ("time (µs)", "{:,.1f} µs"),
    "kernels": ("kernel launches", "{:,.0f}"),
    "error": ("relative L2 error", "{:.1e}"),
}


def variant_bars(variants: pd.DataFrame, field: str, title: str) -> go.Figure:
    """One bar a variant, from a `variant_table`. A predicted time has its interval."""
    axis_title, form = _QUANTITIES[field]
    names, values = list(map(plain, variants["variant"])), variants[field]
    absences = {"wrong": "wrong kernel"} | ({"overflow": "overflow"} if field == "error" else {})
    labels = [
        absences.get(status, "unknown") if isnan(value) else form.format(value)
        for value, status in zip(values, variants["status"], strict=True)
    ]
    summed = variants["summed_blocks"].notna() & (field == "time_us")
    labels = [f"{label} (summed)" if is_summed else label for label, is_summed in zip(labels, summed, strict=True)]
    marker = {"color": list(map(backend_colour, variants["backend"]))}
    bars, ends = go.Bar(y=names, x=drawn(values), orientation="h", marker=marker, hoverinfo="skip"), values
    if field == "time_us" and (is_predicted := variants["source"] == "predicted").any():
        low, high = (variants[end].where(is_predicted) for end in ("low_us", "high_us"))
        bars.error_x, ends, axis_title = (
            whiskers(values, low, high),
            high.fillna(values),
            "time (µs), with its 90% interval",
        )
    figure = go.Figure([bars, end_labels(names, ends, labels)])
    span = room_for_labels(ends, 0.9 if summed.any() else 0.45)
    figure.update_xaxes(title=axis_title, range=span, exponentformat="e" if field == "error" else "none")
    figure.update_yaxes(rows_of(variants["variant"]))
    sources = variants["error_source" if field == "error" else "source"]
    return titled(figure, title, sources, bar_height(len(names))).update_layout(showlegend=False)


def variants_by_kind(totals: pd.DataFrame, title: str) -> go.Figure:
    """Each variant's steps, stacked by kind, from `totals`. One with an unknown part has no bar."""
    is_unknown = totals["value"].isna().groupby(totals["variant"], sort=False).any()
    known = totals[~totals["variant"].map(is_unknown).astype(bool)]
    figure = go.Figure()
    for kind, rows in known.groupby("kind", sort=False):
        names = list(map(plain, rows["variant"]))
        tips = [f"{name}<br>{plain(kind)}: {value:,.1f} µs" for name, value in zip(names, rows["value"], strict=True)]
        bars = go.Bar(y=names, x=list(rows["value"]), name=short(kind), orientation="h", marker_color=kind_colour(kind))
        figure.add_trace(bars.update(hovertext=tips, hoverinfo="text"))
    if unknown := list(map(plain, is_unknown.index[is_unknown])):
        figure.add_trace(end_labels(unknown, pd.Series([0.0] * len(unknown)), ["unknown"] * len(unknown)))
    figure.update_xaxes(title="the steps' time (µs)", exponentformat="none")
    figure.update_yaxes(rows_of(is_unknown.index))
    figure = titled(figure, title, totals["source"], bar_height(len(is_unknown)) + 40)
    return figure.update_layout(barmode="stack", legend=LEGEND_BELOW, showlegend=True)


def layer_map(tree: pd.DataFrame, total_us: float | None, source: str) -> go.Figure:
    """Each step's area is its time, within its layer's, from a `layer_tree`. Shares need the sum of all steps."""
    nodes = []

    def share(time_us: float) -> str:
        return f"{time_us:,.1f} µs" + (f", {time_us / total_us:.0%}" if total_us else "")

    for fold, steps in tree.groupby("fold", sort=False):
        layer, count, time_us = steps["layer"].iloc[0], steps["layers"].iloc[0], steps["time_us"].sum()
        each = f", {time_us / count:,.1f} µs each" * int(count > 1)
        label, tip = short(layer), f"{plain(layer)}<br>{share(time_us)}{each}"
        nodes.append((f"{fold}", "", label, 0, LAYER_COLOURS[0], tip))
        for place, step, kind, own_us in zip(steps.index, steps["step"], steps["kind"], steps["time_us"], strict=True):
            tip = f"{plain(layer)}<br>{plain(step)}<br>{share(own_us)}"
            nodes.append(
                (f"{fold}.{place}", f"{fold}", f"{short(step)}<br>{share(own_us)}", own_us, kind_colour(kind), tip)
            )
    ids, parents, labels, values, colours, tips = ([node[part] for node in nodes] for part in range(6))
    areas = go.Treemap(ids=ids, parents=parents, labels=labels, values=values, hovertext=tips, hoverinfo="text")
    areas.update(marker={"colors": colours, "depthfade": False, "pad": {"l": 2, "r": 2, "b": 2, "t": 22}}, tiling_pad=2)
    areas.update(root_color="rgba(0,0,0,0)", textfont_size=13, outsidetextfont_color="white")
    return titled(go.Figure(areas), "Time by layer and step", [source], 380).update_layout(
        uniformtext={"minsize": 10, "mode": "hide"}
    )


def layers_by_variant(totals: pd.DataFrame, field: str, title: str) -> go.Figure:
    """The variants side by side in each layer, from `layer_totals`."""
    figure = go.Figure()
    for variant, look in looks(totals).items():
        marker = {"color": look.colour, "pattern": hatch(look.pattern)}
        figure.add_trace(_layer_bars(totals[totals["variant"] == variant], field, variant, marker))
    return _layer_axes(figure, totals, field, title, "variant").update_layout(barmode="group")


def layers_by_kind(totals: pd.DataFrame, field: str, title: str) -> go.Figure:
    """One variant's layers, stacked by kind of step, from `layer_totals`."""
    figure = go.Figure()
    for kind, rows in totals.groupby("kind", sort=False):
        figure.add_trace(_layer_bars(rows, field, str(kind), {"color": kind_colour(kind)}))
    return _layer_axes(figure, totals, field, title, "kind").update_layout(barmode="stack")


def kind_bars(totals: pd.DataFrame, field: str, title: str) -> go.Figure:
    """One variant's total for each kind of step, from `totals`."""
    axis_title, form = _QUANTITIES[field]
    names, values = list(map(plain, totals["kind"])), totals["value"]
    colours = list(map(kind_colour, totals["kind"]))
    figure = go.Figure(go.Bar(y=names, x=drawn(values), orientation="h", marker_color=colours, hoverinfo="skip"))
    figure.add_trace(end_labels(names, values, [number(value, form) for value in values]))
    figure.update_xaxes(title=axis_title, range=room_for_labels(values, 0.6), exponentformat="none")
    figure.update_yaxes(rows_of(totals["kind"]))
    return titled(figure, title, totals["source"], bar_height(len(names))).update_layout(showlegend=False)


def _layer_bars(rows: pd.DataFrame, field: str, name: str, marker: Mapping[str, object]) -> go.Bar:
    layers, form = list(map(plain, rows["layer"])), _QUANTITIES[field][1]
    tips = [f"{layer}<br>{plain(name)}: {number(v, form)}" for layer, v in zip(layers, rows["value"], strict=True)]
    return go.Bar(x=layers, y=drawn(rows["value"]), name=short(name), marker=marker, hovertext=tips, hoverinfo="text")


def _layer_axes(figure: go.Figure, totals: pd.DataFrame, field: str, title: str, series: str) -> go.Figure:
    unknown = totals[totals["value"].isna()]
    tips = [
        f"{plain(layer)}<br>{plain(name)}: unknown"
        for layer, name in zip(unknown["layer"], unknown[series], strict=True)
    ]
    mark(figure, list(map(plain, unknown["layer"])), tips, "part unknown, not drawn", "x", 0.97)
    figure.update_layout(
        xaxis=categories(
            layer_order(list(rows["layer"].unique()) for _, rows in totals.groupby("variant", sort=False))
        ),
        yaxis={"title": _QUANTITIES[field][0], "exponentformat": "none"},
        showlegend=True,
    )
    return titled(figure, title, totals["source"], 350)
