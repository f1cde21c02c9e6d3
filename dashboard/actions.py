"""The What if page's actions save a prediction, run it in full, or sweep one of its fields."""

import streamlit as st

from dashboard import files, job_panel, library, sweep_view, url, widgets
from dashboard.jobs import Task, why_no_gpu
from dashboard.workload_form import Scenario
from engine.analysis.context import workload_fields
from engine.base.errors import InputError, MachineError
from engine.result.schema import Result, Variant
from engine.result.sweep import Sweep
from engine.tools.sweep.axes import parse_axis, typed

MAX_SWEPT = 200

_NOT_SIZES = ("name", "seed", "parameters")


def _run_button(label: str, key: str, needs_gpu: bool = False, about: str | None = None) -> bool:
    no_gpu = why_no_gpu() if needs_gpu else None
    is_disabled = job_panel.jobs().is_busy or bool(no_gpu)
    return st.button(label, key, f"It needs a GPU, and {no_gpu}." if no_gpu else about, disabled=is_disabled)


def _save(scenario: Scenario, result: Result, variant: Variant) -> None:
    out = files.new_path(scenario.name())
    try:
        result.save(out)
    except (OSError, MachineError) as failure:
        widgets.problem("It could not be saved.", str(failure))
    else:
        url.go("overview", result=files.label_of(out), variant=variant.id)


def draw_runs(scenario: Scenario, result: Result, variant: Variant) -> None:
    with st.container(horizontal=True):
        saves = st.button("Save and open", key="save", type="primary", help="It is named after what you changed.")
        emulates = _run_button("Predict its error", "emulate", about="It takes up to a minute.")
        measures = _run_button("Measure it", "measure", needs_gpu=True, about="It runs on this machine's GPU.")
    if saves:
        _save(scenario, result, variant)
    if emulates or measures:
        name = scenario.name(is_measured=True) if measures else f"{scenario.name()},error"
        options = [f"--device={'cuda' if measures else scenario.device}"]
        if scenario.backend:
            options.append(f"--backend={scenario.backend}")
        job_panel.start(Task(f"Run of {name}", "run", tuple(options), files.new_path(name), scenario.workload))


def _swept_values(field: str, text: str) -> str:
    """Return the `--over` option for the values. Only whole numbers pass, so none can name a file."""
    try:
        _, values = parse_axis(f"{field}={text}")
    except InputError as error:
        raise InputError(str(error).removeprefix("--over ")) from None
    if len(values) > MAX_SWEPT or not all(isinstance(typed(value), int) for value in values):
        raise InputError(f"give up to {MAX_SWEPT} whole numbers, such as 1,2,4 or 128:4096:x2 or 1:8:+1")
    return f"--over={field}={','.join(values)}"


def draw_sweep(scenario: Scenario, result: Result, variant: Variant) -> None:
    sizes = {
        key: int(text) for key, text in workload_fields(result).items() if text.isdecimal() and key not in _NOT_SIZES
    }
    if scenario.workload.kind == "gemm":
        sizes = {f"gemms.0.{side}": result.workload["gemms"][0][side] for side in "mnk"}
    if not sizes:  # a program's are fixed when it is recorded
        return
    with st.container(horizontal=True, vertical_alignment="bottom"):
        field = url.select("Sweep", "over", list(sizes), resets=["values"], width=150)
        suggested = f"{max(1, sizes[field] // 8)}:{sizes[field] * 8}:x2"
        text = url.text("Values", "values", suggested, width=150, help="A list, START:END:xFACTOR or START:END:+STEP")
        predicts = _run_button("Predict sweep", "sweep")
        measures = _run_button("Measure sweep", "measure_sweep", needs_gpu=True)
    if not (predicts or measures):
        return
    try:
        over = _swept_values(field, text)
    except InputError as error:
        widgets.problem("These values cannot be swept.", str(error))
        return
    device, name = "cuda" if measures else scenario.device, scenario.name(measures, swept=field)
    options = over, f"--device={device}", f"--backend={variant.backend}", f"--fusion={variant.fusion}", "--no-error"
    out = files.new_path(name, files.SWEEPS)
    job_panel.start(Task(f"Sweep of {name}", "sweep", options, out, scenario.workload), swept=files.label_of(out))


def draw_swept() -> None:
    """Draw the sweep that this page began, once its job has ended."""
    if (job := job_panel.jobs().last) and job.is_running and files.label_of(job.task.out) == url.choices().get("swept"):
        return
    if (path := url.read("swept", lambda label: files.listed()[label], None)) is None:
        return
    if isinstance(found := library.open_file(path), Sweep):
        sweep_view.draw(found, path)
