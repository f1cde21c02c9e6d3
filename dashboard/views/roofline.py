"""The Roofline page shows every step against the device's ceilings."""

import streamlit as st

from dashboard import library, tables, widgets
from dashboard.charts.roofline import matrix_steps, other_steps
from engine.analysis.breakdown import first_rows, folded_step_table
from engine.analysis.origins import profile_name
from engine.analysis.roofline import ceilings, roofline_table
from engine.result.in_pass import shown_source
from engine.result.parallel import is_wait
from engine.tools.standing import subject

MAX_POINTS = 1500

opened = library.chosen_result()
variant = widgets.choose_variant(opened.result.variants, subject(opened.result))
if (roofline := opened.cached(ceilings, opened.result, variant)) is None:
    widgets.needs("This GPU has no profile, so no ceilings.", "gemmscope trace import FILE --device h100")
    st.stop()

folded = opened.cached(folded_step_table, variant, widgets.MAX_ROWS).whole
known = opened.cached(roofline_table, folded, roofline)
points = first_rows(known, MAX_POINTS)
if not known.empty:
    widgets.heading(
        f"Ceilings, {roofline.source}",
        "The ceilings are what a large GEMM, a large copy and a kernel that works in L2 reach, which is less than the "
        "data sheet. A mark's size grows with its step's total time. Weights must come from memory, but activations "
        "can stay in the L2 cache, so a step can lie between those two ceilings.",
    )
    shares = known.groupby("ceiling")["total_us"].sum() / folded["total_us"].sum()
    line = ", ".join(f"{share:.0%} under the {ceiling} ceiling" for ceiling, share in shares.items())
    profile = profile_name(variant) if variant.source == "traced" else None
    widgets.text((f"Share of the time: {line}." if line else "") + (f" Profile: {profile}." if profile else ""))
has_flops = points.table["tflops"] > 0
for key, chart, rows in (
    ("matrix", matrix_steps, points.table[has_flops]),
    ("other", other_steps, points.table[~has_flops]),
):
    if not rows.empty:
        widgets.chart(chart(rows, roofline, known["total_us"].max()), key)
widgets.say_if_cut(points, "steps")
if lacking := len(folded) - len(known):
    share = folded.drop(known.index)["share"].sum(min_count=1)
    with_share = f" ({share:.0%} of the time)" if share >= 0 else ""
    why = "Their time or their traffic is unknown."
    if any(map(is_wait, variant.steps)):
        why = "A wait for other ranks lies under none of a GPU's ceilings. Any others' time or traffic is unknown."
    if variant.source == "traced":
        why += " A trace gives sizes only for GEMMs, and only from `torch.profiler.profile(record_shapes=True)`."
    st.markdown(f"{lacking:,} of {len(folded):,} steps{with_share} are not drawn.", help=why)
if not known.empty:
    widgets.heading(f"Each step, {shown_source(variant)}")
    columns: tables.Columns = {
        "step": "step",
        "shape": "m x n x k",
        "dtype": "dtype",
        "total_us": ("total time", tables.TIME),
        "intensity": ("FLOP/byte", "%,.1f"),
        "tflops": ("TFLOP/s", "%,.1f"),
        "gbs": ("GB/s", "%,.0f"),
        "ceiling": "ceiling",
        "reached": ("of the ceiling", "%.0f%%"),
    }
    tables.table("roofline", first_rows(known, widgets.MAX_ROWS), columns, variant=variant.id)
