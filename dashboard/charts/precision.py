"""Charts of error along a model's depth, and against time."""

from dataclasses import replace
from math import log10

import pandas as pd
import plotly.graph_objects as go

from dashboard.charts.parts import log_axis, mark, nan_to_none, room_for_labels
from dashboard.style import SeriesStyle, dtype_colour, duration, escaped, number, open_symbol, short, titled
from engine.base.units import size_text, time_unit

_FAILURES = {"overflow": ("overflow", "triangle-up", 0.98), "wrong": ("wrong kernel", "x", 0.93)}
_MAX_TICKS = 20
_MARKER, _LARGEST_MARKER = 11, 24
# The labels of errors that are within so many decades of each other take these places in turn.
_LABEL_DECADES, _LABEL_PLACES = 0.15, ("middle left", "top left", "bottom left")


def error_by_depth(
    errors: pd.DataFrame, looks: dict[str, SeriesStyle], field: str, title: str, joined: bool
) -> go.Figure:
    """Chart an `error_table`, with each dtype named at its end.

    `joined` draws a line through each variant's steps. Without it, a variant that mixes dtypes has a series for each.
    """
    figure, named = go.Figure(), set()
    dtypes = (errors["dtype"] if joined else errors["step_dtype"].fillna(errors["dtype"])).fillna("other")
    counts = dtypes.groupby(errors["variant"]).nunique()
    for (variant, dtype), rows in errors.groupby([errors["variant"], dtypes], sort=False):
        look, positive = looks[str(variant)], rows[field].where(rows[field] > 0)
        if (counts > 1).any():
            look = replace(look, colour=dtype_colour(dtype), symbol=open_symbol(len(figure.data)))
        tips = [
            f"{escaped(variant)}<br>{escaped(name)}: {number(error, '{:.2e}')}"
            for name, error in zip(rows["name"], rows[field], strict=True)
        ]
        figure.add_scatter(
            x=list(rows["depth"]),
            y=nan_to_none(positive),
            name=f"{short(variant)}: {short(dtype)}" if counts[str(variant)] > 1 else short(variant),
            mode="lines+markers" if joined else "markers",
            line={"color": look.colour, "dash": look.dash, "width": 1.5},
            marker={"color": look.colour, "symbol": look.symbol, "size": 4 if joined else 7},
            hovertext=tips,
        )
        last = rows[positive.notna()].tail(1)
        if not last.empty and dtype not in named:
            named.add(dtype)
            place = {"x": last["depth"].item(), "y": log10(last[field].item()), "xanchor": "right", "yshift": 14}
            figure.add_annotation(text=short(dtype), showarrow=False, **place)
    for status, (label, symbol, height) in _FAILURES.items():
        rows = errors[errors["status"] == status]
        tips = [
            f"{escaped(v)}, {escaped(name)}: {label}" for v, name in zip(rows["variant"], rows["name"], strict=True)
        ]
        mark(figure, list(rows["depth"]), tips, label, symbol, height)
    ticks, trains = _layer_ticks(errors), (errors["phase"] == "backward").any()
    axis_title = "layer, forward and then backward" if trains else "layer"
    figure.update_layout(
        xaxis={"title": axis_title, "tickvals": list(ticks), "ticktext": list(ticks.values()), "showgrid": True},
        yaxis=_error_axis(errors[field]),
        showlegend=True,
    )
    return titled(figure, title, errors["source"], 340)


def speed_against_error(variants: pd.DataFrame, looks: dict[str, SeriesStyle], title: str) -> go.Figure:
    """Chart `known_errors`. A variant that overflows has a time but no error, so it is marked along the top.

    Where the weights differ in size, a label has theirs, and a marker's area follows it.
    """
    figure, named = go.Figure(), dict[str, float]()
    unit, scale = time_unit(variants["time_us"].max())
    known = variants[variants["time_us"].notna() & (variants["error"] > 0)]
    sizes = known["weights_bytes"]
    shows_sizes = sizes.nunique() > 1 and (sizes > 0).all()
    for row in known.sort_values("time_us").to_dict("records"):
        size = f", {size_text(int(row['weights_bytes']))}" if shows_sizes else ""
        diameter = _LARGEST_MARKER * (row["weights_bytes"] / sizes.max()) ** 0.5 if shows_sizes else _MARKER
        look, label = looks[row["variant"]], "" if row["dtype"] in named else short(row["dtype"]) + size
        crowd = sum(abs(log10(row["error"] / error)) < _LABEL_DECADES for error in named.values())
        named.setdefault(row["dtype"], row["error"])
        figure.add_scatter(
            x=[row["time_us"] / scale],
            y=[row["error"]],
            name=short(row["variant"]),
            mode="markers+text",
            text=[label and f"{label} "],
            textposition=_LABEL_PLACES[crowd % len(_LABEL_PLACES)],
            marker={"color": look.colour, "symbol": look.symbol, "size": diameter, "line_width": 2},
            hovertext=f"{escaped(row['variant'])}<br>{duration(row['time_us'])}, error {row['error']:.2e}{size}",
            cliponaxis=False,
        )
    lost = variants[(variants["status"] == "overflow") & variants["time_us"].notna()]
    tips = [f"{escaped(variant)}: overflow" for variant in lost["variant"]]
    mark(figure, list(lost["time_us"] / scale), tips, "overflow", "triangle-up", 0.97)
    figure.update_layout(
        xaxis={"title": f"time ({unit})", "range": room_for_labels(variants["time_us"] / scale, 0.05)},
        yaxis=_error_axis(known["error"]),
        showlegend=True,
    )
    sources = [*variants["source"], *variants["error_source"]]
    return titled(figure, title, sources, 340)


def _error_axis(errors: "pd.Series[float]") -> dict[str, object]:
    return log_axis("relative L2 error", errors, 2, "{:.0e}")


def _layer_ticks(errors: pd.DataFrame) -> dict[int, str]:
    """Return each layer's name by the depth of its first step in each phase, unless it would touch another name."""
    starts = errors.sort_values("depth").drop_duplicates(["layer", "phase"])
    gap, free_from = starts["depth"].max() / _MAX_TICKS, 0
    ticks = {}
    for depth, layer in zip(starts["depth"], starts["layer"], strict=True):
        if depth >= free_from:
            ticks[depth], free_from = short(layer), depth + gap
    return ticks
