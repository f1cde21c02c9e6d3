"""Which variant is fastest, at what error, and on what."""

import pandas as pd
import streamlit as st

from dashboard import charts, widgets
from dashboard.library import opened
from engine.analysis.breakdown import layer_totals, memory_table, variant_table
from engine.analysis.context import environment_fields, note_lines, workload_fields
from engine.analysis.summary import has_wrong_kernel
from engine.analysis.trace_summary import gap_lines

result, steps = opened().result, opened().steps
variants = variant_table(result.variants)
is_traced = result.variants[0].source == "traced"

if has_wrong_kernel(result):
    st.error("A kernel's output is wrong. It has no time, and neither has any total that includes it.")
if (variants["status"] == "overflow").any():
    st.warning("A variant overflows to Inf or NaN. The Precision page shows where.")

left, right = st.columns(2, gap="large")
with left:
    widgets.chart(charts.variant_bars(variants, "time_us", "Total time"), "times")
with right:
    if variants["error_source"].notna().any():
        widgets.chart(charts.variant_bars(variants, "error", "Error against float64"), "errors")
    else:
        widgets.needs("This result has no errors against float64.", "gemmscope run WORKLOAD   # without --no-error")

layers = layer_totals(steps, "time_us", widgets.MAX_LAYERS)
widgets.chart(charts.layers_by_variant(layers.table, "time_us", "Time per layer"), "layers")
widgets.say_if_cut(layers, "layers")

widgets.table(
    variants,
    {
        "variant": "variant",
        "source": "times are",
        "time_us": ("kernels' µs" if is_traced else "burst µs", "%,.1f"),
        "idle_us": ("idle µs", "%,.1f"),
        "span_us": ("span µs", "%,.1f"),
        **widgets.prediction_columns(result.variants[0]),
        "summed_blocks": ("blocks summed", "%,d"),
        "tokens_per_s": ("tokens/s", "%,.0f"),
        "spread_us": ("spread µs", "%,.1f"),
        **({} if is_traced else {"steps_time_us": ("steps' sum µs", "%,.1f")}),
        "sustained_time_us": ("sustained µs", "%,.1f"),
        "tflops": ("TFLOP/s", "%,.1f"),
        "roofline_share": ("roofline", "%.0f%%"),
        "sm_mhz": ("SM MHz", "%d"),
        "status": "status",
    },
)
if is_traced:
    st.caption("The charts show summed kernel times. The span runs from the first kernel to the last.")
    widgets.lines([f"{variant.id}: {line}" for variant in result.variants for line in gap_lines(variant, "µs")])
else:
    st.caption(f"The charts show burst times; sustained is under continuous load. {widgets.ROOFLINE_NOTE}")

if result.workload.get("kind") != "gemm" and not (memory := memory_table(result.variants)).empty:
    st.subheader("Memory, computed", anchor=False)
    parts = {"weights": "weights", "cache": "cache", "activations": "activations", "total": "total", "device": "GPU"}
    sizes = {part: (f"{heading} GiB", "%,.3f") for part, heading in parts.items()}
    widgets.table(memory, {"variant": "variant", **sizes, "fits": "fits"})

if result.skipped:
    st.subheader("Skipped variants", anchor=False)
    widgets.lines([f"{skipped.id}: {skipped.reason}" for skipped in result.skipped])
if notes := note_lines(result):
    st.subheader("Notes", anchor=False)
    widgets.lines(notes)

sections = {"GPU and versions": environment_fields(result), "Workload": workload_fields(result)}
for column, (heading, fields) in zip(st.columns(2, gap="large"), sections.items(), strict=True):
    with column:
        st.subheader(heading, anchor=False)
        rows = pd.DataFrame(list(fields.items()), columns=["field", "value"])
        widgets.table(rows, {"field": "field", "value": "value"})
