"""The tables on a page, and their downloads."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from dashboard.widgets import say_if_cut
from engine.analysis.breakdown import Largest
from engine.analysis.trace_summary import brief
from engine.base.units import time_text, time_unit
from engine.result.frame import csv_text
from engine.result.schema import Variant

Columns = Mapping[str, str | tuple[str, str]]
"""The heading of each column, with a format if the column holds numbers."""

TIME = "time"
"""The format of a column of microseconds, which is shown in the unit that suits it. Its download stays as it is."""
SHARED_TIME = "shared time"
"""This is `TIME` for columns that are read against each other, which all get one unit."""

_STEP_NAMES = ("step", "first_step", "layer")
_WIDEST = 900
_ROW_HEIGHT, _MOST_ROWS_HIGH = 30, 16


def table(name: str, rows: pd.DataFrame | Largest, columns: Columns, **constants: str | None) -> None:
    """Draw a table without its empty columns. The download has every row and column, and one more for each constant."""
    part, whole = (rows.table, rows.whole) if isinstance(rows, Largest) else (rows, rows)
    shown = part[list(columns)].replace("", None).dropna(axis="columns", how="all")
    config: dict[str, Any] = {}
    for field in shown.columns:
        if isinstance(column := columns[field], str):
            if field in _STEP_NAMES:
                shown[field] = shown[field].map(brief, na_action="ignore")
            # Streamlit sizes a column for its typical cell, and a clipped shape reads as another shape.
            longest = max(len(str(cell)) for cell in (column, *shown[field]))
            config[field] = st.column_config.TextColumn(column, width=min(22 + 7 * longest, _WIDEST))
        else:
            heading, form = column
            if form == TIME:
                shown[field], form = _in_own_unit(shown[field].astype("float64"))
            elif form == SHARED_TIME:
                together = [name for name, each in columns.items() if each[1:] == (SHARED_TIME,)]
                scaled, form = _in_own_unit(pd.concat({name: part[name].astype("float64") for name in together}))
                shown[field] = scaled.xs(field)
            config[field] = st.column_config.NumberColumn(heading, format=form)
            if form.endswith("%%"):
                shown[field] = shown[field] * 100
    with st.container(gap=None):
        height: Any = "content" if len(shown) <= _MOST_ROWS_HIGH else "auto"
        st.dataframe(
            shown, column_config=config, hide_index=True, placeholder="-", height=height, row_height=_ROW_HEIGHT
        )
        download(name, whole, **constants)
    if isinstance(rows, Largest):
        say_if_cut(rows, "rows; the download has them all")


def _in_own_unit(times_us: "pd.Series[float]") -> tuple["pd.Series[float]", str]:
    """Scale a column to the unit of its longest time, unless shorter ones would lose their digits, with a format."""
    sizes = times_us.abs()[lambda each: (each > 0) & (each < float("inf"))]
    typical_us = float(sizes.median()) if len(sizes) else 0.0
    like_us = min(float(sizes.max()), 100 * typical_us) if len(sizes) else 0.0
    least_us = float(sizes.min()) if len(sizes) else 0.0
    if least_us < 1e5:  # too short for seconds
        like_us = min(like_us, 1e5)
    unit, scale = time_unit(like_us)
    legible_us = least_us if scale > 1 and least_us < typical_us / 10 else typical_us
    decimals = len(time_text(legible_us, like_us).split()[0].partition(".")[2])
    return times_us / scale, f"%,.{decimals}f {unit}"


def download(name: str, rows: pd.DataFrame, **constants: str | None) -> None:
    st.download_button(
        "CSV",
        partial(_csv, rows, constants),
        f"{name}.csv",
        "text/csv",
        key=f"download_{name}",
        on_click="ignore",
        type="tertiary",
        icon=":material/download:",
    )


def _csv(rows: pd.DataFrame, constants: Mapping[str, str | None]) -> bytes:
    """Return the CSV with a byte-order mark, without which Excel misreads accents."""
    return csv_text(rows.assign(**constants)).encode("utf-8-sig", errors="replace")


def prediction_columns(variant: Variant) -> Columns:
    """Return the columns that follow a time: its interval if it is predicted, and otherwise the prediction."""
    if variant.source == "predicted":
        return {"low_us": ("90% from", TIME), "high_us": ("90% to", TIME)}
    return {"predicted_us": ("predicted", TIME)}
