"""What launching costs each variant."""

import pandas as pd
import plotly.graph_objects as go

from dashboard.charts.parts import LEGEND_BELOW, LOSS, drawn
from dashboard.style import backend_colour, bar_height, number, plain, rows_of, titled

_FIXED_COLOUR = "#F0E442"  # the one of Okabe and Ito's that is neither a backend's nor a loss's


def launch_bars(costs: pd.DataFrame, parts: dict[str, str], title: str) -> go.Figure:
    """`parts` names the columns to stack: the first is the work, and the others are overheads."""
    names = list(map(plain, costs["variant"]))
    markers = [
        {"color": list(map(backend_colour, costs["backend"]))},
        {"color": _FIXED_COLOUR},
        LOSS,
    ]
    figure = go.Figure()
    for place, ((field, label), marker) in enumerate(zip(parts.items(), markers, strict=True)):
        tips = [f"{name}<br>{label}: {number(us, '{:,.1f} µs')}" for name, us in zip(names, costs[field], strict=True)]
        bars = go.Bar(y=names, x=drawn(costs[field]), name=label, orientation="h", marker=marker, hovertext=tips)
        figure.add_trace(bars.update(hoverinfo="text", showlegend=bool(place and costs[field].notna().any())))
    figure.update_xaxes(title="time (µs)", exponentformat="none")
    figure.update_yaxes(rows_of(costs["variant"]))
    sources = [
        *costs["source"],
        *costs["fixed_source"][costs["fixed_us"].notna()],
        *costs["idle_source"][costs["idle_us"].notna()],
    ]
    figure = titled(figure, title, sources, bar_height(len(names)) + 40)
    return figure.update_layout(barmode="stack", legend=LEGEND_BELOW, showlegend=True)
