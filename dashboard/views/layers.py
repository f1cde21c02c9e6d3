"""Where one variant's time goes."""

import streamlit as st

from dashboard import charts, widgets
from dashboard.library import opened
from engine.analysis.breakdown import (
    convolution_table,
    folded_step_table,
    layer_totals,
    recoverable_table,
    totals,
    unfused_table,
)
from engine.analysis.convolutions import CONVOLUTION_NOTE, convolution_lines, fold_convolutions
from engine.analysis.summary import borrows_backends

variant = widgets.choose_variant(opened().result.variants)
steps = opened().steps[opened().steps["variant"] == variant.id]

if variant.status == "wrong":
    st.error("A kernel's output is wrong. It has no time, so the bars of the marked layers are incomplete.")

layers = layer_totals(steps, "time_us", widgets.MAX_LAYERS, "kind")
widgets.chart(charts.layers_by_kind(layers.table, "time_us", "Time per layer"), "layers")
widgets.say_if_cut(layers, "layers")
if variant.time_us and variant.steps_time_us and variant.time_us != variant.steps_time_us:
    whole = "its blocks, measured one at a time, to" if variant.summed_blocks else "the whole pass takes"
    alone = f"Each step is {'predicted' if variant.source == 'predicted' else 'timed'} alone."
    st.caption(f"{alone} They sum to {variant.steps_time_us:,.1f} µs, and {whole} {variant.time_us:,.1f} µs.")
widgets.chart(charts.kind_bars(totals(steps, "time_us", "kind"), "time_us", "Time by kind of step"), "kinds")

st.subheader(f"Steps, {variant.source}", anchor=False)
folded = folded_step_table(variant, widgets.MAX_ROWS)
widgets.table(
    folded.table,
    {
        "step": "step",
        **({} if variant.status == "ok" else {"status": "status"}),
        "ops": "ops",
        **({"backend": "backend"} if borrows_backends(variant) else {}),
        "shape": "m x n x k",
        "calls": ("calls", "%,d"),
        "time_us": ("µs each", "%,.1f"),
        **widgets.prediction_columns(variant),
        "spread_us": ("spread", "%,.2f"),
        "total_us": ("µs in all", "%,.1f"),
        "share": ("share", "%.1f%%"),
        "tflops": ("TFLOP/s", "%,.1f"),
        "roofline_share": ("roofline", "%.0f%%"),
        "bound": "bound",
        "outside": "outside the calibration",
    },
)
widgets.say_if_cut(folded, "steps")
st.caption(
    "Steps that do the same work in different layers share a row, under their common name or the first one's. "
    + widgets.ROOFLINE_NOTE * (variant.source != "traced")
)

if variant.recoverable:
    st.subheader(f"GEMMs by {'recoverable ' * ('profile' in variant.options)}time", anchor=False)
    ranking = recoverable_table(variant, widgets.MAX_ROWS)
    widgets.table(
        ranking.table,
        {
            "shape": "m x n x k",
            "dtype": "dtype",
            "count": ("calls", "%,d"),
            "observed_us": ("traced µs", "%,.1f"),
            "predicted_us": ("predicted µs", "%,.1f"),
            "nearby": "nearby shape",
            "nearby_us": ("its predicted µs", "%,.1f"),
            "recoverable_us": ("recoverable µs in all", "%,.1f"),
            "cause": "cause",
        },
    )
    widgets.say_if_cut(ranking, "GEMMs")
    fixes = ranking.table.dropna(subset="fix")
    widgets.lines([f"{shape}: {fix}." for shape, fix in zip(fixes["shape"], fixes["fix"], strict=True)])

if variant.unfused:
    st.subheader("Fusions left undone, traced", anchor=False)
    unfused = unfused_table(variant, widgets.MAX_ROWS)
    columns = {"count": ("calls", "%,d"), "total_us": ("µs in all", "%,.1f")}
    widgets.table(unfused.table, {"after": "after the GEMM", "ops": "kernel", **columns})
    widgets.say_if_cut(unfused, "kernels")

if variant.convolutions:
    st.subheader(f"im2col + GEMM against cuDNN, {variant.convolutions[0].source}", anchor=False)
    widgets.lines(convolution_lines(fold_convolutions(variant), "µs"))
    convolutions = convolution_table(variant, widgets.MAX_ROWS)
    widgets.table(
        convolutions.table,
        {
            "site": "convolution",
            "kernel": "kernel",
            "shape": "m x n x k",
            "verdict": "im2col",
            "calls": ("calls", "%,d"),
            "im2col_us": ("im2col µs", "%,.1f"),
            "gemm_us": ("GEMM µs", "%,.1f"),
            "cudnn_us": ("cuDNN µs", "%,.1f"),
            "saved_us": ("µs saved in all", "%,.1f"),
        },
    )
    widgets.say_if_cut(convolutions, "shapes")
    st.caption(f"Equal convolutions share a row, under the first one's name. {CONVOLUTION_NOTE}")
