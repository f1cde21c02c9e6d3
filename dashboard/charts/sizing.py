"""The chart of a sizing sets each latency against throughput or cost."""

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from dashboard.charts.parts import GUIDE, log_time_axis, whiskers
from dashboard.style import ALARM_COLOUR, FASTER_COLOUR, GUIDE_COLOUR, duration, escaped, titled
from engine.result.sizing import LATENCIES, ServingPoint, Sizing, best_of_each_server, point_row

# These suit colour-blind readers, and leave green and vermilion for the ring around the best or the nearest point.
_COLOURS = ("#0072B2", "#E69F00", "#CC79A7", "#56B4E9", "#999933", "#6655BB", "#44AA99", "#994455")
_PANELS = ("tpot", "ttft")
_USABLE, _MISSES, _TOO_LARGE = "circle", "circle-open", "x"
_MEANINGS = {_MISSES: "misses a limit", _TOO_LARGE: "does not fit"}


def charted_servers(sizing: Sizing) -> list[str]:
    """Return as many servers as there are colours, in their order of merit. Each device's best is taken first."""
    servers = best_of_each_server(sizing)
    leaders: dict[str, ServingPoint] = {}
    for point in servers:
        leaders.setdefault(point.device, point)
    taken = list(dict.fromkeys(point.server for point in (*leaders.values(), *servers)))[: len(_COLOURS)]
    return [point.server for point in servers if point.server in taken]


def latency_chart(sizing: Sizing, servers: list[str]) -> go.Figure:
    """Draw a panel for each latency, with a line for each server from its fewest users to its most."""
    points = sorted((point for point in sizing.points if point.server in servers), key=lambda point: point.concurrency)
    best = sizing.points[0]
    figure = make_subplots(cols=len(_PANELS), horizontal_spacing=0.12)
    for column, name in enumerate(_PANELS, 1):
        place = {"row": 1, "col": column}
        for server, colour in zip(servers, _COLOURS, strict=False):
            loads = [point for point in points if point.server == server]
            figure.add_scatter(
                x=list(map(_merit, loads)),
                y=[getattr(point, f"{name}_us") for point in loads],
                name=escaped(server[:60]),
                legendgroup=escaped(server),
                showlegend=column == 1,
                mode="lines+markers",
                line={"color": colour, "width": 2.5 if server == best.server else 1.2},
                marker={"symbol": list(map(_symbol, loads)), "size": 7},
                hovertext=[_tip(sizing, point) for point in loads],
                **place,
            )
        mean, low, high = (pd.Series([getattr(best, f"{name}{end}_us")]) for end in ("", "_low", "_high"))
        colour = FASTER_COLOUR if best.is_usable else ALARM_COLOUR
        figure.add_scatter(
            x=[_merit(best)],
            y=list(mean),
            error_y=whiskers(mean, low, high) | {"color": colour},
            name=f"{'best' if best.is_usable else 'nearest'}, with 90% interval",
            legendgroup="best",
            showlegend=column == 1,
            mode="markers",
            marker={"symbol": "circle-open", "size": 18, "color": colour, "line": {"width": 2}},
            hoverinfo="skip",
            **place,
        )
        times_us = [*(getattr(point, f"{name}_us") for point in points), *low, *high]
        if limit_us := sizing.limits_us.get(name):
            times_us.append(limit_us)
            label = {"text": f"limit: {duration(limit_us)}", "textposition": "start", "yanchor": "bottom"}
            figure.add_hline(limit_us, line=GUIDE | {"dash": "dash"}, label=label, **place)
        figure.update_yaxes(log_time_axis(LATENCIES[name], times_us, 1.3), **place)
    for symbol, meaning in _MEANINGS.items():
        if symbol in map(_symbol, points):
            marker = {"symbol": symbol, "size": 7, "color": GUIDE_COLOUR}
            figure.add_scatter(x=[None], y=[None], name=meaning, mode="markers", marker=marker)
    figure.update_xaxes(_merit_axis(points))
    title = f"Latency against {'cost' if best.cost_per_million_tokens else 'throughput'} as users are added"
    return titled(figure, title, ["predicted"], 340)


def _merit(point: ServingPoint) -> float:
    """Return the tokens for a unit of money, or else of time. On an axis of cost, all busy servers would crowd."""
    return 1 / point.cost_per_million_tokens if point.cost_per_million_tokens else point.tokens_per_s_per_gpu


def _merit_axis(points: list[ServingPoint]) -> dict[str, object]:
    most = max(map(_merit, points))
    axis: dict[str, object] = {"range": [0, 1.08 * most], "title": "output tokens/s for each GPU", "tickformat": ",~r"}
    if not points[0].cost_per_million_tokens:
        return axis
    costs = [float(f"{1 / (share * most):.2g}") for share in (0.1, 0.25, 0.5, 0.75, 1)]
    ticks = {"tickvals": [1 / cost for cost in costs], "ticktext": [f"{cost:,.10g}" for cost in costs]}
    return axis | ticks | {"title": "cost of a million tokens, cheaper to the right"}


def _symbol(point: ServingPoint) -> str:
    return _USABLE if point.is_usable else _MISSES if point.fits else _TOO_LARGE


def _tip(sizing: Sizing, point: ServingPoint) -> str:
    return "<br>".join(escaped(f"{heading}: {cell}") for heading, cell in point_row(sizing, point).items() if cell)
