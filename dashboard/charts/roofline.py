"""Charts of steps under a device's roofline."""

from collections.abc import Hashable, Mapping
from itertools import pairwise
from math import inf, log10
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from dashboard.charts.parts import GUIDE, log_axis
from dashboard.style import dtype_colour, duration, escaped, kind_colour, open_symbol, short, titled
from engine.result.schema import Roofline

_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross", "star", "triangle-down", "pentagon")
_LEAST_SIZE, _MOST_SIZE = 7, 24
_MOST_NAMED = 12
_L2_LINE = GUIDE | {"dash": "dot"}
_NEAR = 1.4  # peaks closer than this factor share a label, since two would overlap


def matrix_steps(steps: pd.DataFrame, roofline: Roofline, longest_us: float) -> go.Figure:
    """Chart the rows of a `roofline_table` that multiply matrices, under the peak of each of their dtypes."""
    figure, slope = _points(steps, "intensity", "tflops", longest_us), roofline.bandwidth_gbs / 1e3
    peaks = {dtype: peak for dtype, peak in roofline.peak_tflops.items() if dtype in set(steps["dtype"])}
    top = max(peaks.values(), default=steps["tflops"].max())
    left, right = min(steps["intensity"].min(), top / slope / 4) / 2, max(steps["intensity"].max(), top / slope * 2) * 2
    _ceiling(figure, [left, top / slope], [left * slope, top], f"memory, {roofline.bandwidth_gbs:,.0f} GB/s", 0)
    if l2_gbs := roofline.l2_bandwidth_gbs:
        ridge = 1e3 * top / l2_gbs
        start = min(left, ridge / 2)
        _ceiling(figure, [start, ridge], [start * l2_gbs / 1e3, top], f"L2, {l2_gbs:,.0f} GB/s", 1, _L2_LINE)
    steepest = (l2_gbs or roofline.bandwidth_gbs) / 1e3
    near: list[tuple[str, float]] = []
    ranked = sorted(peaks.items(), key=lambda each: each[1])
    for (dtype, peak), (_, next_peak) in pairwise([*ranked, ("", inf)]):
        near.append((dtype, peak))
        line = GUIDE | {"color": dtype_colour(dtype)} if len(peaks) > 1 else GUIDE
        _ceiling(figure, [peak / steepest, right], [peak, peak], f"{short(dtype)}, {peak:,.0f} TFLOP/s", None, line)
        if next_peak > _NEAR * peak:
            label = "; ".join(f"{short(name)}, {rate:,.0f}" for name, rate in near)
            figure.data[-1].update(text=["", f"{label} TFLOP/s "])
            near = []
    figure.update_xaxes(log_axis("arithmetic intensity (FLOP/byte)", [left, right], 1))
    figure.update_yaxes(log_axis("TFLOP/s", [*steps["tflops"], left * slope, top]))
    _name_costliest(figure, steps, "intensity", "tflops")
    return titled(figure, "Steps that multiply matrices", steps["source"], 400)


def other_steps(steps: pd.DataFrame, roofline: Roofline, longest_us: float) -> go.Figure:
    """Chart the rows that only move data, whose ceilings are the bandwidths."""
    steps = steps.assign(mib=steps["bytes"] / 2**20)
    figure, gbs = _points(steps, "mib", "gbs", longest_us), roofline.bandwidth_gbs
    ends = [steps["mib"].min() / 3, steps["mib"].max() * 3]
    _ceiling(figure, ends, [gbs, gbs], f"memory, {gbs:,.0f} GB/s", 1)
    if l2_gbs := roofline.l2_bandwidth_gbs:
        _ceiling(figure, ends, [l2_gbs, l2_gbs], f"L2, {l2_gbs:,.0f} GB/s", 1, _L2_LINE)
    figure.update_xaxes(log_axis("traffic of one call (MiB)", ends, 1))
    figure.update_yaxes(log_axis("GB/s", [*steps["gbs"], gbs / 2, l2_gbs or gbs]))
    _name_costliest(figure, steps, "mib", "gbs")
    return titled(figure, "Steps that only move data", steps["source"], 320)


def _points(steps: pd.DataFrame, x: str, y: str, longest_us: float) -> go.Figure:
    """Chart a series for each kind of step. Several dtypes each have their own series and colour."""
    figure, is_mixed = go.Figure(), steps["dtype"].nunique() > 1
    series = steps.groupby([steps["kind"], steps["dtype"].fillna("other") if is_mixed else steps["kind"]], sort=False)
    for place, ((kind, dtype), rows) in enumerate(series):
        sizes = _LEAST_SIZE + (_MOST_SIZE - _LEAST_SIZE) * (rows["total_us"].clip(lower=0) / longest_us) ** 0.5
        marker = {"color": kind_colour(kind), "symbol": _SYMBOLS[place % len(_SYMBOLS)], "line": GUIDE | {"width": 1}}
        if is_mixed:
            marker = {"color": dtype_colour(dtype), "symbol": open_symbol(place), "line": {"width": 2}}
        figure.add_scatter(
            x=list(rows[x]),
            y=list(rows[y]),
            name=f"{short(kind)}, {short(dtype)}" if is_mixed else short(kind),
            mode="markers",
            marker=marker | {"opacity": 0.85, "size": list(sizes)},
            hovertext=list(map(_tip, rows.to_dict("records"))),
        )
    return figure.update_layout(showlegend=True, legend_itemsizing="constant")


def _name_costliest(figure: go.Figure, steps: pd.DataFrame, x: str, y: str) -> None:
    """Label the costliest steps, except where a name would touch that of a costlier one."""
    width, height = (high - low for low, high in (figure.layout.xaxis.range, figure.layout.yaxis.range))
    named: list[tuple[float, float]] = []
    for name, across, up in steps[["step", x, y]].head(_MOST_NAMED).itertuples(index=False):
        place = log10(across), log10(up)
        if all(abs(place[0] - at) > 0.1 * width or abs(place[1] - on) > 0.06 * height for at, on in named):
            named.append(place)
            figure.add_annotation(x=place[0], y=place[1], text=short(name), showarrow=False, xanchor="left", xshift=13)


def _tip(step: Mapping[Hashable, Any]) -> str:
    rate = f"{step['gbs']:,.0f} GB/s" if pd.isna(step["tflops"]) else f"{step['tflops']:,.1f} TFLOP/s"
    work = " ".join(escaped(part) for part in (step["step"], step["shape"], step["dtype"]) if isinstance(part, str))
    return f"{work}<br>{rate}<br>{duration(step['total_us'])} in {step['calls']:,.0f} calls"


def _ceiling(
    figure: go.Figure, x: list[float], y: list[float], name: str, named_end: int | None, line: object = GUIDE
) -> None:
    figure.add_scatter(
        x=x,
        y=y,
        name=name,
        mode="lines+text",
        line=line,
        text=[f"  {name} " if end == named_end else "" for end in (0, 1)],
        textposition="bottom right" if named_end == 0 else "top left",
        hoverinfo="skip",
        showlegend=False,
    )
