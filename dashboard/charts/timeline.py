"""Steps or kernels along a time axis."""

import pandas as pd
import plotly.graph_objects as go

from dashboard.charts.parts import LEGEND_BELOW
from dashboard.style import LAYER_COLOURS, kind_colour, plain, rows_of, short, titled
from engine.analysis.slices import LAYER

_MOST_NAMED_LAYERS = 100


def timeline(slices: pd.DataFrame, start_us: float, end_us: float, source: str) -> go.Figure:
    """From a `window`."""
    figure = go.Figure()
    for kind, rows in slices.groupby("kind", sort=False):
        parts = zip(rows["name"], rows["merged"], rows["start_us"], rows["time_us"], strict=True)
        tips = [
            f"{plain(name)}{f' and {merged - 1:,} more' * (merged > 1)}<br>{time:,.1f} µs, from {start:,.1f}"
            for name, merged, start, time in parts
        ]
        bars = go.Bar(
            y=list(map(plain, rows["lane"])),
            x=list(rows["time_us"]),
            base=list(rows["start_us"]),
            name=short(kind),
            orientation="h",
            marker={"color": kind_colour(kind), "line_width": 0},
            hovertext=tips,
            hoverinfo="text",
        )
        if kind == LAYER:
            bars.update(marker_color=[LAYER_COLOURS[n % 2] for n in range(len(rows))], textfont_color="white")
            bars.update(showlegend=False, textposition="inside", insidetextanchor="middle", textangle=0)
            bars.text = list(map(short, rows["name"])) if len(rows) <= _MOST_NAMED_LAYERS else None
        figure.add_trace(bars)
    figure.update_xaxes(title="time from the start (µs)", range=[start_us, end_us], exponentformat="none")
    figure.update_yaxes(rows_of(slices["lane"]), fixedrange=True)
    figure = titled(figure, "Timeline", [source], 140 + 36 * min(slices["lane"].nunique(), 16))
    return figure.update_layout(barmode="overlay", bargap=0.15, legend=LEGEND_BELOW, showlegend=True)
