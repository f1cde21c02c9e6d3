"""Charts of totals by variant, by layer and by kind of step."""

from collections.abc import Callable, Mapping, Sequence
from math import isnan

import pandas as pd
import plotly.graph_objects as go

from dashboard.charts.parts import LOSS, bars, end_labels, mark, nan_to_none, room_for_labels, time_axis, whiskers
from dashboard.style import (
    LAYER_COLOURS,
    backend_colour,
    categories,
    dtype_hatch,
    duration,
    escaped,
    hatch,
    kind_colour,
    looks,
    number,
    rows_of,
    short,
    titled,
    titled_bars,
)
from engine.analysis.summary import layer_order

_FIXED_COLOUR = "#F0E442"  # the one of Okabe and Ito's that is neither a backend's nor a loss's
_AXIS_TITLES = {"time_us": "time", "kernels": "kernel launches", "error": "relative L2 error"}
_TEXTS: dict[str, Callable[[float], str]] = {
    "time_us": duration,
    "kernels": lambda count: number(count, "{:,.0f}"),
    "error": lambda error: number(error, "{:.1e}"),
}


def _axis(field: str, span: Sequence[float], remark: str = "") -> dict[str, object]:
    title = _AXIS_TITLES[field] + remark
    if field == "time_us":
        return time_axis(title, span)
    return {"title": title, "range": span, "exponentformat": "e" if field == "error" else "none"}


def variant_bars(variants: pd.DataFrame, field: str, title: str) -> go.Figure:
    """Chart a `variant_table` with a bar for each variant, hatched by dtype. A predicted time has its interval."""
    names, values = list(map(escaped, variants["variant"])), variants[field]
    absences = {"wrong": "wrong kernel"} | ({"overflow": "overflow"} if field == "error" else {})
    labels = [
        absences.get(status, "unknown") if isnan(value) else _TEXTS[field](value)
        for value, status in zip(values, variants["status"], strict=True)
    ]
    summed = variants["summed_blocks"].notna() & (field == "time_us")
    labels = [f"{label} (summed)" if is_summed else label for label, is_summed in zip(labels, summed, strict=True)]
    marker = {"color": list(map(backend_colour, variants["backend"])), "pattern": dtype_hatch(variants["dtype"])}
    trace, ends, remark = bars(names, values, marker), values, ""
    if field == "time_us" and (is_predicted := variants["source"] == "predicted").any():
        low, high = (variants[end].where(is_predicted) for end in ("low_us", "high_us"))
        trace.error_x = whiskers(values, low, high)
        ends, remark = high.fillna(values), ", with its 90% interval"
    figure = go.Figure([trace, end_labels(names, ends, labels)])
    span = room_for_labels(ends, 0.9 if summed.any() else 0.45)
    figure.update_xaxes(_axis(field, span, remark))
    sources = variants[{"error": "error_source", "time_us": "time_source"}.get(field, "source")]
    return titled_bars(figure, title, sources, rows_of(variants["variant"]))


def variants_by_kind(totals: pd.DataFrame, title: str) -> go.Figure:
    """Chart each variant's `totals`, stacked by kind of step. A variant with an unknown part has no bar."""
    is_unknown = totals["value"].isna().groupby(totals["variant"], sort=False).any()
    known = totals[~totals["variant"].map(is_unknown).astype(bool)]
    figure = go.Figure()
    for kind, rows in known.groupby("kind", sort=False):
        names = list(map(escaped, rows["variant"]))
        tips = [
            f"{name}<br>{escaped(kind)}: {duration(value)}" for name, value in zip(names, rows["value"], strict=True)
        ]
        figure.add_trace(bars(names, rows["value"], {"color": kind_colour(kind)}, tips, name=short(kind)))
    if unknown := list(map(escaped, is_unknown.index[is_unknown])):
        figure.add_trace(end_labels(unknown, pd.Series([0.0] * len(unknown)), ["unknown"] * len(unknown)))
    figure.update_xaxes(time_axis("time of all steps", room_for_labels(known.groupby("variant")["value"].sum(), 0.02)))
    figure = titled_bars(figure, title, totals["source"], rows_of(is_unknown.index), has_legend=True)
    return figure.update_layout(barmode="stack")


def launch_bars(costs: pd.DataFrame, parts: dict[str, str], title: str) -> go.Figure:
    """Stack the columns of a `launch_table` that `parts` names. The first is the work, and the others are overheads."""
    names = list(map(escaped, costs["variant"]))
    work = {"color": list(map(backend_colour, costs["backend"])), "pattern": dtype_hatch(costs["dtype"])}
    markers = [work, {"color": _FIXED_COLOUR}, LOSS]
    figure = go.Figure()
    for place, ((field, label), marker) in enumerate(zip(parts.items(), markers, strict=True)):
        tips = [f"{name}<br>{label}: {duration(us)}" for name, us in zip(names, costs[field], strict=True)]
        is_listed = bool(place and costs[field].notna().any())
        figure.add_trace(bars(names, costs[field], marker, tips, name=label, showlegend=is_listed))
    figure.update_xaxes(time_axis("time", room_for_labels(costs[list(parts)].sum(axis="columns"), 0.02)))
    sources = [
        *costs["source"],
        *costs["fixed_source"][costs["fixed_us"].notna()],
        *costs["idle_source"][costs["idle_us"].notna()],
    ]
    figure = titled_bars(figure, title, sources, rows_of(costs["variant"]), has_legend=True)
    return figure.update_layout(barmode="stack")


def layer_map(tree: pd.DataFrame, total_us: float | None, source: str) -> go.Figure:
    """Chart a `layer_tree` as a treemap of time.

    Shares are shown only if `total_us`, the sum of all steps, is known.
    """
    nodes = []

    def share(time_us: float) -> str:
        return duration(time_us) + (f", {time_us / total_us:.0%}" if total_us else "")

    for fold, steps in tree.groupby("fold", sort=False):
        layer, count, time_us = steps["layer"].iloc[0], steps["layers"].iloc[0], steps["time_us"].sum()
        each = f", {duration(time_us / count)} each" if count > 1 else ""
        label, tip = short(layer), f"{escaped(layer)}<br>{share(time_us)}{each}"
        nodes.append((f"{fold}", "", label, 0, LAYER_COLOURS[0], tip))
        for place, step, kind, own_us in zip(steps.index, steps["step"], steps["kind"], steps["time_us"], strict=True):
            tip = f"{escaped(layer)}<br>{escaped(step)}<br>{share(own_us)}"
            label = f"{short(step)}<br>{share(own_us)}"
            nodes.append((f"{fold}.{place}", f"{fold}", label, own_us, kind_colour(kind), tip))
    ids, parents, labels, values, colours, tips = ([node[part] for node in nodes] for part in range(6))
    areas = go.Treemap(ids=ids, parents=parents, labels=labels, values=values, hovertext=tips)
    areas.update(marker={"colors": colours, "depthfade": False, "pad": {"l": 2, "r": 2, "b": 2, "t": 22}}, tiling_pad=2)
    areas.update(root_color="rgba(0,0,0,0)", textfont_size=13, outsidetextfont_color="white")
    figure = go.Figure(areas, layout={"uniformtext": {"minsize": 10, "mode": "hide"}})
    return titled(figure, "Time by layer and step", [source], 380)


def layers_by_variant(totals: pd.DataFrame, field: str, title: str) -> go.Figure:
    """Chart `layer_totals` with the variants side by side in each layer."""
    figure = go.Figure()
    for variant, look in looks(totals).items():
        marker = {"color": look.colour, "pattern": hatch(look.pattern)}
        figure.add_trace(_layer_bars(totals[totals["variant"] == variant], field, variant, marker))
    return _layer_axes(figure, totals, field, title, "variant").update_layout(barmode="group")


def layers_by_kind(totals: pd.DataFrame, field: str, title: str) -> go.Figure:
    """Chart one variant's `layer_totals`, stacked by kind of step."""
    figure = go.Figure()
    for kind, rows in totals.groupby("kind", sort=False):
        figure.add_trace(_layer_bars(rows, field, str(kind), {"color": kind_colour(kind)}))
    return _layer_axes(figure, totals, field, title, "kind").update_layout(barmode="stack")


def kind_bars(totals: pd.DataFrame, field: str, title: str) -> go.Figure:
    """Chart one variant's `totals` for each kind of step."""
    names, values = list(map(escaped, totals["kind"])), totals["value"]
    colours = list(map(kind_colour, totals["kind"]))
    figure = go.Figure(bars(names, values, {"color": colours}))
    figure.add_trace(end_labels(names, values, list(map(_TEXTS[field], values))))
    figure.update_xaxes(_axis(field, room_for_labels(values, 0.6)))
    return titled_bars(figure, title, totals["source"], rows_of(totals["kind"]))


def _layer_bars(rows: pd.DataFrame, field: str, name: str, marker: Mapping[str, object]) -> go.Bar:
    layers, text = list(map(escaped, rows["layer"])), _TEXTS[field]
    tips = [f"{layer}<br>{escaped(name)}: {text(v)}" for layer, v in zip(layers, rows["value"], strict=True)]
    return go.Bar(x=layers, y=nan_to_none(rows["value"]), name=short(name), marker=marker, hovertext=tips)


def _layer_axes(figure: go.Figure, totals: pd.DataFrame, field: str, title: str, series: str) -> go.Figure:
    unknown = totals[totals["value"].isna()]
    tips = [
        f"{escaped(layer)}<br>{escaped(name)}: unknown"
        for layer, name in zip(unknown["layer"], unknown[series], strict=True)
    ]
    mark(figure, list(map(escaped, unknown["layer"])), tips, "part unknown, not drawn", "x", 0.97)
    layers = layer_order(list(rows["layer"].unique()) for _, rows in totals.groupby("variant", sort=False))
    y_axis = _axis(field, room_for_labels(totals.groupby(["variant", "layer"])["value"].sum(), 0.05))
    figure.update_layout(xaxis=categories(layers), yaxis=y_axis, showlegend=True)
    return titled(figure, title, totals["source"], 350)
