"""What fusion saves, what it loses, and where it does not happen."""

from math import isnan

import streamlit as st

from dashboard import charts, widgets
from dashboard.library import opened
from engine.analysis.context import first_of
from engine.analysis.savings import refusals, saved_by_rule, saved_by_site, saving_table, total_saved
from engine.analysis.summary import BASELINES, baselines
from engine.units import size_text

MAX_SITES = 30

fused = [variant for variant in opened().result.variants if baselines(variant)]
if not fused:
    widgets.needs(
        "This result has no fusion savings. They need a fused variant, and ops that a rule can fuse.",
        "gemmscope run WORKLOAD --fusion full",
    )
    st.stop()

with st.container(horizontal=True):
    # It opens on the variant that goes furthest beyond the framework.
    variant = widgets.choose_variant(sorted(fused, key=lambda v: ("framework" not in baselines(v), v.fusion != "full")))
    options = baselines(variant)
    # With one key for all, a variant that has only `none` would leave that chosen for the next.
    key = f"baseline_{options[0]}"
    baseline = st.selectbox("Baseline", options, format_func=lambda b: f"{b}: {BASELINES[b]}", key=key, width=420)
total = total_saved(variant, baseline)
figures = {
    "time_us": ("Time", variant.source, "{:,.1f} µs".format),
    "kernels": ("Kernels", variant.source, "{:,.0f}".format),
    "bytes": ("Traffic", "computed", size_text),
}
for cell, (field, (name, source, form)) in zip(st.columns(len(figures)), figures.items(), strict=True):
    net = total[field]
    cell.metric(f"{name} {'lost' if net < 0 else 'saved'}, {source}", "unknown" if isnan(net) else form(abs(net)))
st.caption(
    f"Against the fusion set `{baseline}` on the same backend. Each rule counts what it adds to the rules before it. "
    "Gains go right, losses go left, and a label is the net of both."
)

rules = saved_by_rule(variant, baseline)
widgets.chart(charts.savings_bars(rules, f"By rule, against {baseline}", variant.backend, variant.source), "rules")
sites = saved_by_site(variant, baseline, MAX_SITES)
title = f"By site, against {baseline}"
widgets.chart(charts.savings_bars(sites.table, title, variant.backend, variant.source), "sites")
widgets.say_if_cut(sites, "sites")

if refused := refusals(variant, baseline):
    st.subheader("Not fused", anchor=False)
    widgets.lines(
        [
            f"{first_of(names)}: the {rule} did not fuse, because {reason or 'of something unrecorded'}."
            for (rule, reason), names in refused.items()
        ]
    )

savings = saving_table(variant, baseline, widgets.MAX_ROWS)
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
    st.caption("`same`: the difference is within the timing noise. `unknown`: one side has no time.")
