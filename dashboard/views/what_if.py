"""The What if page predicts a workload while the user changes its sizes, dtype, GPU or backend."""

from typing import Any

import streamlit as st

from dashboard import actions, advice_view, tables, training_view, url, widgets, workload_form
from dashboard.charts.totals import variant_bars, variants_by_kind
from dashboard.library import OpenResult
from dashboard.style import duration, number, speedup_text
from dashboard.workload_form import Scenario
from engine.analysis.breakdown import totals, variant_table
from engine.analysis.context import headline, note_lines
from engine.base.errors import InputError, MachineError
from engine.base.units import size_text
from engine.result.parallel import parallel_lines
from engine.result.programs import program_lines
from engine.result.schema import Result, Variant
from engine.result.training import is_planned_training
from engine.runner.profiling import profile
from engine.tools.standing import fastest, fits, subject
from engine.workload.schema import Workload


@st.cache_resource(max_entries=8, show_spinner="Predicting")
def predicted(key: str, device: str, backend: str | None, _workload: Workload) -> OpenResult | str:
    try:
        return OpenResult(profile(_workload, device=device, backend=backend, error=False))
    except (InputError, MachineError) as error:
        return str(error)


def predict(workload: Workload, device: str, backend: str | None) -> OpenResult | str:
    return predicted(workload.model_dump_json(), device, backend, workload)


def draw_figures(variant: Variant, before: Variant | None) -> None:
    interval, memory = variant.prediction, variant.memory
    assert interval and memory
    cells = st.columns(4 if before else 3)
    quiet: dict[str, Any] = {"delta_color": "off", "delta_arrow": "off"}
    ends = f"90%: {duration(interval.low_us)} to {duration(interval.high_us)}"
    about = "Nine in ten measurements fall within the interval."
    cells[0].metric("Time, predicted", duration(variant.time_us), ends, help=about, **quiet)
    if before:
        change = speedup_text(variant.time_us, before.time_us)
        about = "The baseline is the same variant of the workload before your changes, on its first GPU."
        cells[1].metric("Against unchanged", change, f"was {duration(before.time_us)}", help=about, **quiet)
    if variant.tokens_per_s:
        cells[-2].metric("Tokens/s, of all GPUs" if variant.parallel else "Tokens/s", f"{variant.tokens_per_s:,.0f}")
    else:
        cells[-2].metric("TFLOP/s", number(variant.tflops, "{:,.1f}"))
    title, reserved = f"Memory, of {size_text(memory.device_bytes)}", size_text(memory.reserved_bytes or 0)
    about = "Weights, KV cache and activations, computed from the shapes. CUDA and its libraries reserve the rest."
    if is_planned_training(variant):
        about = "The training step's peak, computed from the shapes. CUDA and its libraries reserve the rest."
    cells[-1].metric(title, size_text(memory.total_bytes), f"+{reserved} reserved", help=about, **quiet)


def unchanged(scenario: Scenario, variant: Variant) -> Variant | None:
    """Return the unchanged workload's variant with the same backend and fusion, or None if nothing was changed."""
    is_changed = (scenario.workload, scenario.device) != scenario.unchanged
    found = predict(*scenario.unchanged, scenario.backend) if is_changed else None
    if not isinstance(found, OpenResult):
        return None
    return next((v for v in found.result.variants if (v.backend, v.fusion) == (variant.backend, variant.fusion)), None)


def choose_variant(result: Result) -> Variant:
    """Draw the headline and the choice of a variant, which is named without its dtype so that it outlasts a change."""
    by_way = {f"{variant.backend}/{variant.fusion}": variant for variant in result.variants}
    usual = next(way for way, variant in by_way.items() if variant is subject(result))
    labels = {way: f"{way} (fastest)" if v is fastest(result.variants) else way for way, v in by_way.items()}
    with st.container(horizontal=True, vertical_alignment="center"):
        widgets.sources(["predicted"], headline(result))
        return by_way[url.select("Variant", "runs_as", labels, usual, width=260, label_visibility="collapsed")]


def _alone(opened: OpenResult, variant: Variant) -> OpenResult:
    return OpenResult(opened.result.model_copy(update={"variants": [variant]}))


def draw_prediction(scenario: Scenario, opened: OpenResult, variant: Variant) -> None:
    result = opened.result
    draw_figures(variant, unchanged(scenario, variant))
    widgets.warn_of_size(result.variants)
    if lines := [*program_lines([variant]), *filter(None, [" ".join(parallel_lines(variant))])]:
        widgets.lines(lines)
    if is_planned_training(variant):
        training_view.draw_phases(variant)
        if not fits(variant):
            advice_view.draw_first(opened.cached(_alone, opened, variant))
        training_view.draw_memory(opened, variant)
    variants = variant_table(result.variants)
    left, right = st.columns(2, gap="medium")
    with left:
        widgets.chart(variant_bars(variants, "time_us", "Total time"), "times")
        tables.download("prediction", variants)
    with right:
        kinds = variants_by_kind(opened.cached(totals, opened.steps, "time_us", "kind"), "By kind of step")
        legend_rows = (len(kinds.data) + 1) // 2  # in a narrow window
        widgets.chart(kinds.update_layout(height=kinds.layout.height + 20 * max(0, legend_rows - 2)), "kinds")
    skipped = [f"{each.id} cannot run: {each.reason}." for each in result.skipped]
    if notes := [*scenario.notices, *skipped, *opened.cached(note_lines, result)]:
        title = f"Notes: {len(notes):,}" + (f"; variants that cannot run: {len(skipped)}" if skipped else "")
        with st.expander(title, expanded=bool(scenario.notices)):
            widgets.lines(notes)


scenario = workload_form.draw()
opened = predict(scenario.workload, scenario.device, scenario.backend) if scenario else None
if isinstance(opened, str):
    widgets.problem("This cannot be predicted.", opened)
if scenario and isinstance(opened, OpenResult):
    shown = choose_variant(opened.result)
    draw_prediction(scenario, opened, shown)
    actions.draw_runs(scenario, opened.result, shown)
    actions.draw_sweep(scenario, opened.result, shown)
actions.draw_swept()
