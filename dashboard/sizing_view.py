"""The view of a sizing gives its answer, its chart and its servers."""

from typing import Any

import pandas as pd
import streamlit as st

from dashboard import tables, widgets
from dashboard.charts.sizing import charted_servers, latency_chart
from dashboard.style import duration
from engine.analysis.breakdown import first_rows
from engine.base.units import size_text
from engine.result.sizing import (
    LATENCIES,
    Sizing,
    best_of_each_server,
    finding,
    latency_lines,
    point_row,
    question,
    verdict,
)


def draw(sizing: Sizing) -> None:
    with st.container(gap="xsmall"):
        with st.container(key="finding"):
            widgets.text(finding(sizing))
        with st.container(key="question"):
            widgets.sources(["predicted"], question(sizing))
        if sizing.points[0].fits:
            _draw_figures(sizing)
        widgets.lines(list(latency_lines(sizing))[len(LATENCIES) :])  # the figures say what the first lines do
    servers, charted = best_of_each_server(sizing), charted_servers(sizing)
    with st.container(gap=None):
        widgets.chart(latency_chart(sizing, charted), "sizing")
        tables.download("points", sizing.to_frame())
    if len(charted) < len(servers):
        st.caption(
            f"The chart has {len(charted)} of {len(servers):,} servers: each GPU's best, and then the next best. "
            "The table says which are left out, and the chart's CSV has every point."
        )
    if not all(point.fits for point in servers):
        st.caption("A server that does not fit has the times that it would have with enough memory.")
    widgets.heading("Each server at its best, predicted")
    _draw_servers(sizing, charted)
    if sizing.notes:
        widgets.heading("Notes")
        widgets.lines(sizing.notes)


def _draw_figures(sizing: Sizing) -> None:
    best, cells = sizing.points[0], st.columns(4)
    quiet: dict[str, Any] = {"delta_color": "off", "delta_arrow": "off"}
    for cell, (name, words) in zip(cells, LATENCIES.items(), strict=False):
        mean, low, high = (duration(getattr(best, f"{name}{end}_us")) for end in ("", "_low", "_high"))
        about = "This is the mean over requests. Nine in ten real servers would fall within the interval."
        cell.metric(f"{words.capitalize()}, predicted", mean, f"90%: {low} to {high}", help=about, **quiet)
    row = point_row(sizing, best)
    cost = f"{row['cost/1M']} for a million" if row["cost/1M"] else None
    cells[2].metric("Tokens/s for each GPU, predicted", row["tokens/s/GPU"], cost, **quiet)
    cells[3].metric("Memory of each GPU, computed", row["memory"], f"of {size_text(best.device_bytes)}", **quiet)


def _draw_servers(sizing: Sizing, charted: list[str]) -> None:
    rows = pd.DataFrame(
        point.model_dump()
        | {"split": point.split, "memory_gib": point.memory_bytes / 2**30, "note": verdict(sizing, point)}
        | {"chart": "" if point.server in charted else "left out"}
        for point in best_of_each_server(sizing)
    )
    columns: tables.Columns = {
        "gpus": ("GPUs", "%d"),
        "device": "GPU",
        "dtype": "dtype",
        "split": "split",
        "concurrency": ("users", "%,d"),
        "ttft_us": ("first token", tables.TIME),
        "tpot_us": ("per token", tables.TIME),
        "tokens_per_s_per_gpu": ("tokens/s/GPU", "%,.0f"),
        "cost_per_million_tokens": ("cost/1M", "%,.3f"),
        "memory_gib": ("GiB, computed", "%,.1f"),
        "note": "note",
        "chart": "chart",
    }
    tables.table("servers", first_rows(rows, widgets.MAX_ROWS), columns)
