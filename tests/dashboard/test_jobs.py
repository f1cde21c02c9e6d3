"""The buttons that start a command, and Stop. A stand-in takes the place of a command that needs a GPU."""

import json
import os
import sys
import time

import pytest

import engine
import gemmscope
from dashboard import jobs
from dashboard.job_panel import jobs as servers_jobs
from engine.base.files import bundled
from engine.result.schema import Result
from engine.tools.sweep.journal import load_sweep
from tests.dashboard.driver import RECORDED_SWEEP
from tests.helpers import SMALL, small

SMALL_MLP = {"workload": "mlp", "batch": "16", "set": "widths=[32,32,32]"}
BENCH = "bench (example)"

# It notes how it was called, reports progress, and waits to be told what to do: crash, fail, or copy a file to --out.
STAND_IN = """
import json, os, shutil, signal, sys, time
arguments = sys.argv[1:]
if os.path.exists(arguments[1]):
    shutil.copy(arguments.pop(1), "given.yaml")
with open("call.json", "w") as file:
    json.dump([os.getpid(), arguments], file)
print("Timing: 3 of 4", file=sys.stderr, flush=True)
while not os.path.exists("order"):
    time.sleep(0.01)
order = open("order").read()
os.remove("order")
if order == "crash":
    os.kill(os.getpid(), signal.SIGSEGV)
if order == "fail":
    sys.exit("error: the GPU is busy")
out = arguments[-1].removeprefix("--out=")
os.makedirs(os.path.dirname(out), exist_ok=True)
shutil.copy(order, out)
"""


def wait_until(is_done):
    deadline = time.monotonic() + 240
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def finished(page):
    wait_until(lambda: not servers_jobs().is_busy)
    return page.run()


class StandIn:
    def __init__(self, page):
        self.page, self.folder = page, page.results.parent

    def call(self):
        """Return the options that it was started with, once it has reported its progress."""
        wait_until(lambda: servers_jobs().last.progress[2])
        self.pid, arguments = json.loads((self.folder / "call.json").read_text())
        return arguments[:-2]

    def end(self, order):
        (self.folder / "draft").write_text(str(order))
        (self.folder / "draft").rename(self.folder / "order")
        return finished(self.page)


@pytest.fixture
def page(dashboard):
    yield dashboard
    if job := servers_jobs().last:
        job.stop()


@pytest.fixture
def stand_in(page, monkeypatch):
    monkeypatch.setattr(jobs, "_GEMMSCOPE", (sys.executable, "-S", "-c", STAND_IN))
    monkeypatch.setattr(jobs, "require_driver", lambda: None)
    return StandIn(page)


def test_measuring_runs_the_forms_workload_on_the_gpu_and_opens_its_result(page, stand_in, tmp_path):
    page.visit("what_if", result=BENCH, **SMALL_MLP, precision="bf16", backend="hgemm").click("measure")
    assert stand_in.call() == ["run", "--device=cuda", "--backend=hgemm"]
    assert engine.load(tmp_path / "given.yaml") == engine.load("mlp", batch=16, widths=[32] * 3, dtype="bf16")
    assert "Timing, 3 of 4" in page.run().said("text")
    assert all(page.app.button(key).disabled for key in ("measure", "emulate", "sweep", "measure_sweep"))
    with pytest.raises(engine.MachineError, match="under way"):
        servers_jobs().start(jobs.Task("another", "run", ("mlp",), tmp_path / "other.json"))

    stand_in.end(bundled("traces") / "mlp.json").click("open_job")
    assert page.url["result"] == "mlp,batch=16,widths=32-32-32,bf16,measured,hgemm.json"
    assert "mlp, measured" in page.said("text") and servers_jobs().last is None


def test_a_measured_sweep_is_drawn_below_the_form_and_after_a_reload(page, stand_in):
    page.visit("what_if", result=BENCH, **SMALL_MLP, values="8:32:x2", runs_as="best/full").click("measure_sweep")
    options = ["--over=batch=8,16,32", "--device=cuda", "--backend=best", "--fusion=full", "--no-error"]
    assert stand_in.call() == ["sweep", *options]
    assert not page.run().app.warning
    chart = stand_in.end(RECORDED_SWEEP).charts["Time, measured"]
    assert page.visit("what_if", **page.url).charts["Time, measured"] == chart


def test_stop_ends_the_process_and_a_crash_or_a_failure_leaves_the_page_up(page, stand_in):
    page.visit("what_if", result=BENCH, **SMALL_MLP).click("measure")
    stand_in.call()
    page.click("stop_job")
    with pytest.raises(ProcessLookupError):
        os.kill(stand_in.pid, 0)
    assert page.app.sidebar.warning and not page.app.error and not list(page.results.iterdir())
    for order, reason in (("crash", "Segmentation fault"), ("fail", "the GPU is busy")):
        page.click("measure")
        assert reason in stand_in.end(order).said("text")
        assert page.charts and not page.app.button("measure").disabled
    assert not page.click("close_job").app.error


def test_a_page_that_lacks_its_data_makes_it_and_shows_it(page, stand_in, small_bert, tmp_path):
    engine.profile(small_bert, device="h100", backend="best", dtype="fp16,bf16", error=False).save(
        page.results / "mine.json"
    )
    page.visit("kernels", result="mine.json", variant="best/full/fp16").click("Measure it")
    assert stand_in.call() == ["run", "--device=cuda", "--dtype=fp16,bf16", "--backend=best", "--fusion=full"]
    assert engine.load(tmp_path / "given.yaml") == small_bert
    stand_in.end(bundled("traces") / "bert.json")
    assert page.url == {"result": "mine,measured.json", "variant": "best/full/fp16"} and "kernels" in page.tables


def test_a_sweep_runs_in_a_child_and_resumes_where_it_was_cut(page):
    finished(page.visit("what_if", result=BENCH, **SMALL_MLP, values="8:32:x2").click("sweep"))
    workloads = [engine.load("mlp", batch=batch, widths=[32] * 3) for batch in (8, 16, 32)]
    options = {"device": "h100", "backend": "cublaslt", "fusion": "framework", "error": False}
    times = [engine.profile(workload, **options).variants[0].time_us for workload in workloads]
    line = page.charts["Time, predicted"]["data"][0]
    assert (line["x"], line["y"]) == ([8, 16, 32], pytest.approx(times))

    (saved,) = (page.results / "sweeps").iterdir()
    sweep = load_sweep(saved)
    sweep.points = [sweep.points[0].model_copy(update={"time_us": 123.0})]  # which shows that it does not run again
    saved.write_text(sweep.model_dump_json())
    assert "1 of its 3" in page.visit("overview", result=page.url["swept"]).said("warning")
    assert finished(page.click("resume")).charts["Time, predicted"]["data"][0]["y"] == [123.0, *line["y"][1:]]
    assert not page.app.warning


@pytest.mark.parametrize(
    "change",
    [
        {"axes": {"weights": ["hf:org/name", "b"]}},
        {"axes": {"Config=x": ["a", "b"]}},
        {"axes": {"device": ["h100,../gpu.json", "h200"]}},
        {"workload": {"kind": "mlp", "widths": [8, 8], "input": "../x.npy"}},
    ],
    ids=["field", "disguised field", "device", "workload"],
)
def test_a_sweep_that_names_other_files_is_not_resumed(page, stand_in, change):
    sweep = load_sweep(RECORDED_SWEEP).model_copy(update={"points": [], **change})
    (page.results / "sweep.json").write_text(sweep.model_dump_json())
    assert "0 of its" in page.start().said("warning")
    assert not page.app.main.button


def test_a_sweep_starts_over_into_a_new_file(page, stand_in):
    sweep = load_sweep(RECORDED_SWEEP)
    del sweep.points[3:]
    (page.results / "cut.json").write_text(sweep.model_dump_json())
    page.start().click("restart")
    assert stand_in.call() == ["sweep", "--over=batch=1,2,4,8,16,32,64", "--over=device=cuda", "--over=dtype=fp16,bf16"]
    assert stand_in.end(RECORDED_SWEEP).url["result"] == "sweeps/cut.json"
    assert len(load_sweep(page.results / "cut.json").points) == 3


def test_a_sweep_of_another_version_is_not_resumed_and_points_to_starting_over(page):
    path = page.results / "old.json"
    gemmscope.sweep(engine.load("mlp", widths=[32] * 3), over={"batch": [8, 16]}, device="h100", error=False, out=path)
    sweep = load_sweep(path)
    path.write_text(cut := sweep.model_copy(update={"fingerprint": "0" * 64, "points": []}).model_dump_json())
    said = finished(page.start().click("resume")).said("text")
    assert "start it over" in said and "--out" not in said and path.read_text() == cut


def test_without_a_ladder_a_button_measures_one(page, stand_in, monkeypatch):
    monkeypatch.setattr("dashboard.files._examples", lambda: {"bench": bundled("benchmarks") / "h100.json"})
    page.visit("hgemm").click("Measure the ladder")
    assert stand_in.call() == ["bench", "--ladder"]
    assert stand_in.end(bundled("benchmarks") / "h100_ladder.json").url["result"] == "ladder.json"
    assert "Measure the ladder" not in [button.label for button in page.app.button]


def test_values_that_cannot_be_swept_get_a_message(page):
    page.visit("what_if", result=BENCH, **SMALL_MLP)
    for values in ("a,b", "1:100000:+1", "8:1"):
        page.field("Values").set_value(values)
        assert page.click("sweep").app.error and servers_jobs().last is None


def test_the_error_is_predicted_in_a_child(page):
    finished(page.visit("what_if", result=BENCH, **SMALL_MLP).click("emulate"))
    (saved,) = page.results.iterdir()
    expected = engine.profile(engine.load("mlp", batch=16, widths=[32] * 3), device="h100").variants
    assert [v.error for v in Result.load(saved).variants] == pytest.approx([v.error for v in expected])


def test_in_a_read_only_folder_a_job_says_where_to_start_the_dashboard(page, monkeypatch):
    page.visit("what_if", result=BENCH, **SMALL_MLP)
    monkeypatch.setattr("os.access", lambda path, mode: path != page.results)  # root may write anywhere
    assert "is read-only; start the dashboard in a folder" in page.click("emulate").said("text")


def test_a_job_that_the_machine_cannot_do_gives_the_commands_reason(tmp_path):
    job = jobs.Job(jobs.Task("title", "run", ("mlp", "--device=cuda:99"), tmp_path / "out.json"))
    wait_until(lambda: not job.is_running)
    assert job.failure.startswith("cannot measure on cuda:99")


@pytest.mark.parametrize("name", [*SMALL, "gemm", "resnet50"])
def test_a_job_gets_the_very_workload(name, monkeypatch, tmp_path):
    workload = (small(name) if name in SMALL else engine.load(name)).model_copy(update={"name": 'é "null": #1 😀'})
    script = "import shutil, sys; shutil.copy(sys.argv[2], sys.argv[-1].removeprefix('--out='))"
    monkeypatch.setattr(jobs, "_GEMMSCOPE", (sys.executable, "-S", "-c", script))
    job = jobs.Job(jobs.Task("title", "run", (), tmp_path / "copy.yaml", workload))
    wait_until(lambda: not job.is_running)
    assert engine.load(job.task.out) == workload


@pytest.mark.gpu
@pytest.mark.alone
def test_the_buttons_measure_stop_and_resume_on_the_gpu(page, predicted):
    page.visit("what_if", result=BENCH, **SMALL_MLP, values="16:4096:x2").click("measure_sweep")
    out = servers_jobs().last.task.out
    wait_until(lambda: not servers_jobs().is_busy or (out.exists() and load_sweep(out).points))
    page.click("stop_job")
    first = load_sweep(out).points
    assert 0 < len(first) < 9
    times = finished(page.click("resume")).charts["Time, measured"]["data"][0]["y"]
    assert len(times) == 9 and times[0] == first[0].time_us and all(1 < time_us < 100 for time_us in times)

    finished(page.click("measure")).click("open_job")
    variants = Result.load(page.results / page.url["result"]).variants
    assert all(v.source == v.error_coverage.source == "measured" and 1e-4 < v.error < 1e-3 for v in variants)

    predicted.save(page.results / "mine.json")
    finished(page.visit("kernels", result="mine.json").click("Measure it"))
    assert page.url["result"] == "mine,measured.json" and "kernels" in page.tables
