"""The Compare page sets two variants side by side, or a measurement against its own prediction."""

from collections.abc import Sequence

import pandas as pd
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from dashboard import files, library, missing, tables, url, widgets
from dashboard.charts.comparison import b_against_a, change_bars
from dashboard.library import OpenResult
from dashboard.style import duration, number, speedup_text
from engine.analysis.breakdown import first_rows
from engine.analysis.context import headline
from engine.base.units import size_text
from engine.result.in_pass import total_source
from engine.result.schema import Result, Variant
from engine.tools.comparison.as_predicted import as_predicted, has_prediction
from engine.tools.comparison.compare import compare_variants
from engine.tools.comparison.differences import difference_lines, unknown_totals
from engine.tools.comparison.records import Comparison, Pair
from engine.tools.comparison.table import folded_match_table
from engine.tools.standing import fastest, fits, subject

Side = tuple[Result, Variant]

SAME, PREDICTION = "same", "prediction"
MAX_BARS = 15
MAX_POINTS = 1500
NOISE = "A change is within noise if a measurement's spread, or a prediction's 90% interval, covers it."
MEMORY_PARTS = {
    "weights_bytes": "weights",
    "cache_bytes": "KV cache",
    "activations_bytes": "activations",
    "reserved_bytes": "reserved by CUDA, on top",
}
TRAINING_PARTS = {"gradients_bytes": "gradients", "optimizer_bytes": "optimizer"}


def choose_b(opened: OpenResult, a: Variant, places: Sequence[DeltaGenerator]) -> Side:
    listed = {label: path for label, path in files.listed().items() if path != library.chosen_path()}
    others = [label for label, path in listed.items() if files.type_of(path) in ("result", "trace")]
    own = {SAME: "The same result"} if opened.result.variants[1:] else {}
    if opened.cached(has_prediction, a):
        own[PREDICTION] = "A's own prediction"
    if not own and not others:
        missing.in_result("There is nothing to compare it with.", "Run the usual variants", opened.result)
        st.stop()
    about = "A measured variant can also be set against its own prediction."
    labels = own | {label: label for label in others}
    with places[0]:
        label = url.select("B is from", "other", labels, resets=["other_variant"], help=about)
    if label == PREDICTION:
        return opened.result, opened.cached(as_predicted, a)
    found = opened if label == SAME else library.open_file(listed[label])
    if not isinstance(found, OpenResult) or not found.result.variants:
        st.info("That result has no variants. Choose another.")
        st.stop()
    by_id = {variant.id: variant for variant in found.result.variants if variant is not a}
    alike = (v for v in by_id.values() if (v.backend, v.fusion) == (a.backend, a.fusion))
    rival = fastest(v for v in by_id.values() if v.dtype == a.dtype) if label == SAME else None
    default = rival or by_id.get(a.id) or next(alike, None) or subject(found.result)
    with places[1]:
        return found.result, by_id[url.select("Variant B", "other_variant", list(by_id), default.id)]


def change_text(verdict: str, a_us: float | None, b_us: float | None) -> str:
    if verdict not in ("faster", "slower"):
        return verdict.replace("same", "within noise")
    return verdict if a_us == 0 or b_us == 0 else speedup_text(b_us, a_us)


@st.cache_resource(max_entries=4, show_spinner="Matching the steps")
def compared(ids: tuple[int, int], _sides: tuple[Side, Side]) -> tuple[Comparison, pd.DataFrame, object]:
    """Return the comparison, its table, and the sides, since an id is unique only while its object lives."""
    comparison = compare_variants(*_sides)
    rows = folded_match_table(comparison.pairs[0])
    changes = list(map(change_text, rows["verdict"], rows["a_time_us"], rows["b_time_us"]))
    return comparison, rows.assign(change=changes, saved_us=0 - rows["impact_us"]), _sides


def draw_totals(pair: Pair) -> None:
    change = speedup_text(pair.b.time_us, pair.a.time_us)
    verdict = {"same": "within noise", "unknown": "unknown"}.get(pair.total.verdict, change)
    sides, cells = (pair.a, pair.b), st.columns(3)
    for cell, name, side in zip(cells, "AB", sides, strict=False):
        cell.metric(f"{name}, {side.time_source}", duration(side.time_us))
    sums = " and B's to ".join(duration(side.steps_time_us) for side in sides)
    about = f"Totals are of whole passes. In the table below{pair.how_measured}, A's steps sum to {sums}. {NOISE}"
    cells[2].metric("B against A", verdict, help=about)


def draw_costs(pair: Pair, a: Variant, b: Variant) -> None:
    """Draw B's kernels, memory and error, each above A's."""
    sides, cells = (pair.a, pair.b), iter(st.columns(3))

    def draw(label: str, values: list[str], about: str | None = None) -> None:
        next(cells).metric(label, values[1], f"A: {values[0]}", "off", delta_arrow="off", help=about)

    draw("B's kernels", [number(side.kernels, "{:,.0f}") for side in sides])
    parts = (
        f"- {name}: {size(getattr(a.memory, field, None))} in A, {size(getattr(b.memory, field, None))} in B"
        for field, name in (MEMORY_PARTS | (TRAINING_PARTS if pair.phases else {})).items()
    )
    about = "\n".join(["Memory is computed from the shapes. A trace has none.\n", *parts])
    draw("B's memory, computed", [size(side.memory_bytes) for side in sides], about)
    if any(side.error is not None for side in sides):
        errors = [number(side.error, "{:.1e}") for side in sides]
        if pair.a.error_source and pair.a.error_source != pair.b.error_source:
            errors[0] += f", {pair.a.error_source}"
        label = ", ".join(filter(None, ("B's error", pair.b.error_source)))
        judged = "gradients'" if pair.phases else "output's"
        draw(label, errors, f"The {judged} relative L2 error against float64.")
    for name, variant in (("A", a), ("B", b)):
        if not fits(variant):
            st.warning(f"{name} does not fit in its GPU's memory.")


def draw_phases(pair: Pair) -> None:
    rows = pd.DataFrame(
        [
            (phase, each.a_us, each.b_us, change_text(each.verdict, each.a_us, each.b_us))
            for phase, each in pair.phases.items()
        ],
        columns=["phase", "a_time_us", "b_time_us", "change"],
    )
    widgets.heading("Each phase of one training step", f"A trace's times are divided by its number of steps. {NOISE}")
    columns: tables.Columns = {
        "phase": "phase",
        "change": "B against A",
        "a_time_us": (f"A, {pair.a.time_source}", tables.TIME),
        "b_time_us": (f"B, {pair.b.time_source}", tables.TIME),
    }
    tables.table("phases", rows, columns, a_source=pair.a.time_source, b_source=pair.b.time_source)


def size(nbytes: int | None) -> str:
    return "unknown" if nbytes is None else size_text(nbytes)


opened = library.chosen_result()
first, *rest = st.columns(3)
with first:
    a = widgets.choose_variant(opened.result.variants, subject(opened.result), "Variant A")
other, b = choose_b(opened, a, rest)
comparison, matches, _ = compared((id(a), id(b)), ((opened.result, a), (other, b)))
(pair,) = comparison.pairs
if other is not opened.result:
    widgets.sources([b.source], f"B: {headline(other)}")
    widgets.show_warnings(other.warnings)
draw_totals(pair)
draw_costs(pair, a, b)
if pair.phases:
    draw_phases(pair)
widgets.lines(list(unknown_totals(comparison)))
if differences := list(difference_lines(comparison)):
    with st.expander("What else differs"):
        widgets.lines(differences)

timed = matches[(matches["a_time_us"] > 0) & (matches["b_time_us"] > 0)]
if timed.empty:
    st.info("No step has a time on both sides. Steps match by name, fused ops or GEMM shape.")
if not matches.empty:
    left, right = st.columns([3, 2], gap="medium")
    with left:
        widgets.chart(change_bars(matches.head(MAX_BARS)), "changes")
    with right:
        if not timed.empty:
            widgets.chart(b_against_a(timed.head(MAX_POINTS)), "calls")
    about = f"Repeated layers share a row, and steps that one side fuses are summed on the other. {NOISE}"
    st.markdown(f"##### Each step, per call{pair.how_measured}", anchors=False, help=about)
    columns: tables.Columns = {
        "step": "step",
        "change": "B against A",
        "a_time_us": (f"A, {total_source(a)}", tables.TIME),
        "b_time_us": (f"B, {total_source(b)}", tables.TIME),
        "a_calls": ("A's calls", "%,.4g"),
        "saved_us": ("B saves in all", tables.TIME),
        "a_kernels": ("A's kernels", "%,.4g"),
        "b_kernels": ("B's", "%,.4g"),
        "a_error": ("A's own error", "%.1e"),
        "b_error": ("B's", "%.1e"),
        "notes": "notes",
    }
    tables.table("comparison", first_rows(matches, widgets.MAX_ROWS), columns, a_variant=a.id, b_variant=b.id)
