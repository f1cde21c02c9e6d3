"""A workload with other sizes, another dtype or another GPU, predicted as it is changed."""

import streamlit as st

from dashboard import files, job_panel, sidebar, tables, widgets, workload_form
from dashboard.charts.totals import variant_bars, variants_by_kind
from dashboard.library import Opened
from dashboard.workload_form import Question
from engine.analysis.breakdown import totals, variant_table
from engine.analysis.context import headline, note_lines, workload_fields
from engine.analysis.standing import fastest, subject
from engine.cli.output import new_path
from engine.errors import InputError, MachineError
from engine.gpu import require_driver
from engine.profiling import profile
from engine.result.schema import Result, Variant
from engine.sweep.axes import parse_axis, typed
from engine.units import size_text
from engine.workload.schema import Workload

MAX_SWEPT = 200
NOT_SIZES = ("seed",)


@st.cache_resource(max_entries=8, show_spinner="Predicting")
def predicted(key: str, device: str, _workload: Workload) -> Opened | str:
    try:
        return Opened(profile(_workload, device=device, error=False))
    except (InputError, MachineError) as error:
        return str(error)


def predict(workload: Workload, device: str) -> Opened | str:
    return predicted(workload.model_dump_json(), device, workload)


def lack_of_gpu() -> str | None:
    try:
        require_driver()
    except MachineError as error:
        return str(error)
    return None


def draw_figures(variant: Variant, before: Variant | None) -> None:
    interval, memory = variant.prediction, variant.memory
    assert interval and memory and variant.time_us
    cells = st.columns([4, 4, 3, 3])
    change = f"{variant.time_us / before.time_us - 1:+.0%}" if before and before.time_us else None
    about = "on the unchanged prediction" if change else None
    cells[0].metric("Time, predicted", f"{variant.time_us:,.1f} µs", change, "off", delta_description=about)
    cells[1].metric("90% interval", f"{interval.low_us:,.0f} to {interval.high_us:,.0f} µs")
    if variant.tokens_per_s:
        cells[2].metric("Tokens a second", f"{variant.tokens_per_s:,.0f}")
    else:
        cells[2].metric("TFLOP/s", widgets.figure(variant.tflops, "{:,.1f}"))
    cells[3].metric(f"Memory, of {size_text(memory.device_bytes)}", size_text(memory.total_bytes))


def unchanged(question: Question, variant: Variant) -> Variant | None:
    """The same backend and fusion, if anything was changed."""
    if (question.workload, question.device) == question.unchanged or isinstance(
        found := predict(*question.unchanged), str
    ):
        return None
    return next((v for v in found.result.variants if (v.backend, v.fusion) == (variant.backend, variant.fusion)), None)


def draw_prediction(question: Question, opened: Opened) -> None:
    result = opened.result
    variant, winner = subject(result), fastest(result.variants)
    best = f"; the fastest is {winner.id}" if winner and winner is not variant else ""
    widgets.sources(["predicted"], f"{headline(result)}, as {variant.id}{best}")
    draw_figures(variant, unchanged(question, variant))
    widgets.warn_of_size(result.variants)
    variants = variant_table(result.variants)
    left, right = st.columns(2, gap="medium")
    with left:
        widgets.chart(variant_bars(variants, "time_us", "Total time"), "times")
        tables.download("prediction", variants)
    with right:
        widgets.chart(
            variants_by_kind(opened.cached(totals, opened.steps, "time_us", "kind"), "By kind of step"), "kinds"
        )
    skipped = [f"{each.id} cannot run: {each.reason}." for each in result.skipped]
    if notes := [*question.notices, *skipped, *opened.cached(note_lines, result)]:
        with st.expander(f"Notes on this prediction: {len(notes):,}", expanded=bool(question.notices or skipped)):
            widgets.lines(notes)


def save(result: Result) -> None:
    out = new_path(result.workload["name"])
    try:
        result.save(out)
    except OSError as failure:
        widgets.problem("It could not be saved.", f"{out}: {failure.strerror}")
    else:
        sidebar.show(files.label_of(out))


def draw_actions(question: Question, result: Result, no_gpu: str | None) -> None:
    workload, is_busy = question.workload, job_panel.jobs().is_busy
    with st.container(horizontal=True):
        saves = st.button("Open in the other pages", key="save", type="primary", help="Saves it under ./results/.")
        emulates = st.button("Predict its error too", key="emulate", disabled=is_busy, help="It takes up to a minute.")
        measures = st.button("Measure it on this machine's GPU", key="measure", disabled=is_busy or bool(no_gpu))
    if no_gpu:
        st.caption(f"Nothing can be measured, as {no_gpu}.")
    if saves:
        save(result)
    if emulates or measures:
        device, verb = ("cuda", "Measuring") if measures else (question.device, "Predicting, with its error,")
        job_panel.start(f"{verb} {workload.name}", "run", workload, [f"--device={device}"], new_path(workload.name))


def swept_values(field: str, text: str) -> str:
    """As `--over` takes them. Only whole numbers pass, so none can name a file."""
    _, values = parse_axis(f"{field}={text}")
    if len(values) > MAX_SWEPT or not all(isinstance(typed(value), int) for value in values):
        raise InputError(f"give up to {MAX_SWEPT} whole numbers, such as 1,2,4 or 128:4096:x2 or 1:8:+1")
    return f"--over={field}={','.join(values)}"


def draw_sweep(question: Question, result: Result, no_gpu: str | None) -> None:
    workload, is_busy = question.workload, job_panel.jobs().is_busy
    sizes = {
        key: int(text)
        for key, text in workload_fields(result).items()
        if text.isdecimal() and key not in ("name", *NOT_SIZES)
    }
    if workload.kind == "gemm":
        sizes = {f"gemms.0.{side}": result.workload["gemms"][0][side] for side in "mnk"}
    widgets.heading("Sweep one field")
    with st.container(horizontal=True, vertical_alignment="bottom"):
        field = st.selectbox("Field", list(sizes), key="swept", width=150)
        suggested = f"{max(1, sizes[field] // 8)}:{sizes[field] * 8}:x2"
        text = st.text_input(
            "Values", suggested, key=f"values_{field}", width=150, help="A list, START:END:xFACTOR or START:END:+STEP"
        )
        variant = widgets.choose_variant(result.variants, subject(result))
        predicts = st.button("Predict the sweep", key="sweep", disabled=is_busy)
        measures = st.button("Measure the sweep", key="measure_sweep", disabled=is_busy or bool(no_gpu))
    if not (predicts or measures):
        return
    try:
        over = swept_values(field, text)
    except InputError as error:
        widgets.problem("These values cannot be swept.", str(error))
        return
    device = "cuda" if measures else question.device
    options = [over, f"--device={device}", f"--backend={variant.backend}", f"--fusion={variant.fusion}", "--no-error"]
    title = f"Sweeping {field} of {workload.name}, as {variant.id}"
    job_panel.start(title, "sweep", workload, options, files.SWEEPS / new_path(workload.name).name)


question = workload_form.draw()
opened = predict(question.workload, question.device) if question else None
if isinstance(opened, str):
    widgets.problem("This cannot be predicted.", opened)
if question and isinstance(opened, Opened):
    no_gpu = lack_of_gpu()
    draw_prediction(question, opened)
    draw_actions(question, opened.result, no_gpu)
    job_panel.draw("run")
    draw_sweep(question, opened.result, no_gpu)
else:
    job_panel.draw("run")
job_panel.draw("sweep")
