"""The widgets that several pages draw.

Streamlit renders Markdown in labels, captions, metrics and alerts. Text from a file therefore goes only into `text`, a
select box's options, a table, or a chart.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import plotly.graph_objects as go
import streamlit as st

from dashboard import url
from engine.analysis.breakdown import Largest
from engine.result.schema import Variant
from engine.tools.standing import fits

MAX_LAYERS = 100
MAX_ROWS = 500
MAX_LINES = 20
MAX_LINE_LENGTH = 2000

UNFORESEEN = "The rest of this page cannot be drawn. The file may have figures that gemmscope does not write."
ROOFLINE_NOTE = (
    "Roofline share is the least time that the ceilings of arithmetic, memory and L2 allow, over the time taken."
)

_BADGES: dict[str, tuple[Literal["green", "violet", "blue"], str, str]] = {
    "measured": ("green", "timer", "Timed on a GPU by gemmscope."),
    "predicted": ("violet", "function", "From a model of the GPU. Nothing ran on one."),
    "traced": ("blue", "timeline", "From a profiler's recording of a program."),
}


def choose_variant(variants: Sequence[Variant], default: Variant, label: str = "Variant") -> Variant:
    """Let the user choose a variant. The choice carries over to other pages and results that have the same id."""
    by_id = {variant.id: variant for variant in variants}
    return by_id[url.select(label, "variant", list(by_id), default.id, width=280)]


def sources(kinds: Iterable[str], about: str) -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="small"):
        for source in dict.fromkeys(kinds):
            colour, icon, meaning = _BADGES[source]
            st.badge(source, icon=f":material/{icon}:", color=colour, help=meaning)
        text(about)


def metrics(figures: Mapping[str, str], helps: Mapping[str, str] | None = None) -> None:
    for cell, (label, value) in zip(st.columns(len(figures)), figures.items(), strict=True):
        cell.metric(label, value, help=(helps or {}).get(label))


def heading(title: str, help: str | None = None) -> None:
    st.markdown(f"##### {title}", anchors=False, help=help)


def chart(figure: go.Figure, key: str) -> None:
    st.plotly_chart(figure, key=key, config={"displaylogo": False, "modeBarButtons": [["toImage", "resetScale2d"]]})


def say_if_cut(rows: Largest, things: str) -> None:
    if rows.shown < rows.total:
        st.caption(f"Showing the largest {rows.shown:,} of {rows.total:,} {things}; failures count as largest.")


def text(line: str) -> None:
    cut = line if len(line) <= MAX_LINE_LENGTH else f"{line[:MAX_LINE_LENGTH]}…"
    st.text(cut.encode(errors="replace").decode())


def lines(texts: Sequence[str]) -> None:
    for line in texts[:MAX_LINES]:
        text(line)
    if len(texts) > MAX_LINES:
        st.caption(f"{len(texts) - MAX_LINES:,} more are in the file.")


def needs(lack: str, command: str, remark: str = "") -> None:
    st.info(f"{lack} To get some, run `{command}`{remark}.")


def warn_of_size(variants: Sequence[Variant]) -> None:
    if count := sum(not fits(variant) for variant in variants):
        which = "It does" if count == len(variants) else f"In {count} of its {len(variants)} variants it does"
        st.warning(f"{which} not fit in the GPU's memory. Such a time is what it would take if it did.")


def show_warnings(warnings: Sequence[str]) -> None:
    if warnings:
        st.warning("These figures are doubtful or incomplete.")
        lines(warnings)


def problem(what: str, detail: str) -> None:
    """Show an error. Only the `detail` may hold text from a file."""
    st.error(what)
    text(detail)


@contextmanager
def failures_explained() -> Iterator[None]:
    """Turn a page's failure into a message. A valid file can still have a size of 1e308 or an index out of range."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        logging.getLogger("gemmscope").exception("A page failed")
        st.error(f"{UNFORESEEN} The dashboard's terminal has the details.")
