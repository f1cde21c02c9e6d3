"""How far each step, and the pass so far, is from float64."""

import streamlit as st

from dashboard import charts, widgets
from dashboard.library import opened
from engine.analysis.precision import error_table, first_failures

MAX_DEPTHS = 1500

result = opened().result
errors = error_table(result.variants, MAX_DEPTHS)

if not (failures := first_failures(errors.table)).empty:
    st.error("Some steps overflow or are wrong.")
    widgets.table(
        failures,
        {
            "variant": "variant",
            "status": "status",
            "name": "first such step",
            "inf_count": ("Inf values", "%,d"),
            "nan_count": ("NaN values", "%,d"),
        },
    )

if any(variant.error_coverage.source for variant in result.variants):
    # The rows of a GEMM list are independent, so a line through them would show a trend that is not there.
    joined = result.workload.get("kind") != "gemm" and errors.shown == errors.total
    accumulated = charts.error_by_depth(errors.table, "accumulated_error", "Accumulated error", joined)
    widgets.chart(accumulated, "accumulated")
    widgets.chart(charts.error_by_depth(errors.table, "error", "Each step's own error", joined=False), "own")
    widgets.say_if_cut(errors, "depths")
    st.caption(
        "Error is the relative L2 distance from float64. A step's own error is with the reference's input; the "
        "accumulated error is at that point of the real pass. A step has no point if its error is unknown, or is "
        "exactly 0, which a log scale cannot show."
    )
else:
    widgets.needs("This result has no errors against float64.", "gemmscope run WORKLOAD   # without --no-error")

widgets.lines(list(dict.fromkeys(filter(None, (variant.error_coverage.description for variant in result.variants)))))
