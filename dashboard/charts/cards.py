"""The small charts of the Overview's cards."""

from collections.abc import Iterable, Sequence

import pandas as pd
import plotly.graph_objects as go

from dashboard.charts.parts import bars, end_labels, log_axis, nan_to_none, room_for_labels
from dashboard.charts.totals import layers_by_kind
from dashboard.style import categories, dtype_colour, escaped, number, rows_by_place, short, titled
from engine.analysis.breakdown import sum_by

MAX_BARS = 5
_HEIGHT = 160
_MOST_KINDS, _MOST_TICKS = 4, 5
_AXIS_CHARACTERS = 36  # what fits under a card's chart in a window of 1024 pixels


def few_bars(
    names: Iterable[str],
    values: Iterable[float | None],
    labels: Sequence[str],
    marker: object,
    title: str,
    source: object,
) -> go.Figure:
    """Chart a few bars without an axis. Each label gives its bar's figure and unit."""
    names, sizes = list(names), pd.Series(list(values), dtype="float64")
    places = list(range(len(names)))
    tips = [f"{escaped(name)}<br>{label}" for name, label in zip(names, labels, strict=True)]
    figure = go.Figure([bars(places, sizes, marker, tips), end_labels(places, sizes, list(labels))])
    room = 0.1 + 0.04 * max(map(len, labels), default=0)
    figure.update_xaxes(visible=False, range=room_for_labels(sizes, room), fixedrange=True)
    rows = rows_by_place(list(map(short, names))) | {"range": [max(len(names), 3) - 0.5, -0.5], "fixedrange": True}
    return _small(titled(figure.update_yaxes(rows), title, [source], _HEIGHT)).update_layout(showlegend=False)


def stacked_layers(totals: pd.DataFrame, title: str) -> go.Figure:
    """Chart one variant's time in each layer, stacked by its largest kinds of step."""
    largest = totals.groupby("kind")["value"].sum().nlargest(_MOST_KINDS).index
    merged = totals.assign(kind=totals["kind"].where(totals["kind"].isin(largest), "the rest"))
    figure = layers_by_kind(sum_by(merged, ["variant", "source", "layer", "kind"], ["value"]), "time_us", title)
    figure.update_xaxes(_few_ticks(totals["layer"])).update_yaxes(title=None)
    return _small(figure).update_layout(bargap=0.15)


def error_lines(layers: dict[str, pd.DataFrame], title: str, source: object) -> go.Figure:
    """Chart the accumulated error in each dtype's `layer_table`."""
    figure, whole = go.Figure(), pd.concat(layers.values())
    for dtype, rows in layers.items():
        names, errors = list(map(escaped, rows["layer"])), rows["accumulated_error"]
        tips = [f"{name}, {escaped(dtype)}: {number(e, '{:.1e}')}" for name, e in zip(names, errors, strict=True)]
        figure.add_scatter(
            x=names,
            y=nan_to_none(errors.where(errors > 0)),
            name=short(dtype),
            mode="lines+markers",
            line_color=dtype_colour(dtype),
            marker_size=5,
            hovertext=tips,
        )
    figure.update_yaxes(log_axis("", whole["accumulated_error"], 2, "{:.0e}", finely_ticked=1.3) | {"title": None})
    figure.update_xaxes(_few_ticks(max(layers.values(), key=len)["layer"])).update_layout(showlegend=True)
    return _small(titled(figure, title, [source], _HEIGHT))


def small_with_legend(figure: go.Figure) -> go.Figure:
    """Shrink a page's chart to a card's, with its legend beside it."""
    legend = {"orientation": "v", "yref": "paper", "x": 1.02, "y": 1, "yanchor": "top"}
    return _small(figure.update_xaxes(title=None)).update_layout(legend=legend)


def _few_ticks(layers: Iterable[str]) -> dict[str, object]:
    names = list(dict.fromkeys(layers))
    ticks = min(_MOST_TICKS, max(2, _AXIS_CHARACTERS // max(len(short(name)) for name in names)))
    stride = -(-len(names) // ticks)
    return categories(names) | {"tickangle": 0, "tick0": 0, "dtick": stride, "range": [-0.5, len(names) - 0.5]}


def _small(figure: go.Figure) -> go.Figure:
    return figure.update_layout(
        height=_HEIGHT,
        margin={"t": 26},
        title={"font": {"size": 12}, "pad": {"t": 8}},
        legend={"font_size": 11, "maxheight": _HEIGHT},
    )
