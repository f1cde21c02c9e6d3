"""What fusion saves, what it loses, and where it does not happen."""

from math import isnan

import streamlit as st

from dashboard import charts, widgets
from dashboard.library import opened
from engine.analysis.context import first_of
from engine.analysis.savings import refusals, saved_by_rule, saved_by_site, saving_table, total_saved
from engine.units import size_text

MAX_SITES = 30

fused = [variant for variant in opened().result.variants if variant.savings]
if not fused:
    widgets.needs(
        "This result has no fusion savings. They need a fused variant, and a GEMM that a bias, activation or "
        "residual follows.",
        "gemmscope run WORKLOAD --fusion epilogues",
    )
    st.stop()

picker, *cells = st.columns([1.3, 1, 1, 1], gap="medium")
with picker:
    variant = widgets.choose_variant(fused)
total = total_saved(variant)
figures = {
    "time_us": ("Time", variant.source, "{:,.1f} µs".format),
    "kernels": ("Kernels", variant.source, "{:,.0f}".format),
    "bytes": ("Traffic", "computed", size_text),
}
for cell, (field, (name, source, form)) in zip(cells, figures.items(), strict=True):
    net = total[field]
    cell.metric(f"{name} {'lost' if net < 0 else 'saved'}, {source}", "unknown" if isnan(net) else form(abs(net)))
st.caption(
    "Against the same backend's unfused steps. Each rule counts what it adds to the rules before it. "
    "Gains go right, losses go left, and a label is the net of both."
)

widgets.chart(charts.savings_bars(saved_by_rule(variant), "By rule", variant.backend, variant.source), "rules")
sites = saved_by_site(variant, MAX_SITES)
widgets.chart(charts.savings_bars(sites.table, "By site", variant.backend, variant.source), "sites")
widgets.say_if_cut(sites, "sites")

if refused := refusals(variant):
    st.subheader("Not fused", anchor=False)
    widgets.lines(
        [
            f"{first_of(names)}: the {rule} did not fuse, because {reason or 'of something unrecorded'}."
            for (rule, reason), names in refused.items()
        ]
    )

savings = saving_table(variant, widgets.MAX_ROWS)
if savings.total:
    st.subheader(f"Each rule at each site, {variant.source}", anchor=False)
    widgets.table(
        savings.table,
        {
            "site": "site",
            "rule": "rule",
            "outcome": "outcome",
            "sites": ("sites", "%,d"),
            "time_us": ("µs saved", "%,.1f"),
            "kernels": ("kernels saved", "%,d"),
            "mib": ("MiB saved", "%,.1f"),
        },
    )
    widgets.say_if_cut(savings, "rows")
    st.caption("`same`: the difference is within the timing noise. `unknown`: a kernel on one side is wrong.")
