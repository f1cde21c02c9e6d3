"""`gemmscope bench --kernel` around the GPU: its child process, its rows and its report."""

import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest

from engine.backends.hgemm import BACKEND
from engine.cli import bench_command
from engine.result.benchmark import Bench, summarise
from engine.runner.function_child import FunctionChild
from engine.tools.bench.cases import bench_cases, case_row
from engine.tools.bench.training_cases import training_cases
from engine.workload.loading import load
from tests.formats.kinds import FORMAT_2
from tests.tools.messages import names

KERNELS = """
import os, time

def fine(m, n, k):
    print("from Python")
    os.write(1, b"from below Python")

def crashes(m, n, k):
    if m == 32:
        os._exit(9)

def hangs(m, n, k):
    time.sleep(60 * (m == 32))

hangs.time_limit_s = 0.5

def always_crashes(m, n, k):
    os._exit(9)

def declines(m, n, k):
    return "skipped", "the function declines the shape"

def rounds(m, n, k):
    pass

rounds.accumulate = "fp16"
"""


@pytest.fixture
def bench(cli, monkeypatch):
    gpu = SimpleNamespace(warnings=list, environment=lambda: {"gpu": "a stand-in"}, close=lambda: None)
    monkeypatch.setattr("engine.cli.bench_command.require_driver", lambda: None)
    monkeypatch.setattr("engine.cli.bench_command.open_gpu", lambda index: gpu)
    monkeypatch.setattr(
        "engine.cli.bench_command.benchmark_rows", lambda _, cases, *__: [case_row(each, ratio=1.5) for each in cases]
    )
    monkeypatch.setattr("engine.tools.bench.function_rows._WORKER", "tests.tools.bench.gpuless_worker")
    Path("my.py").write_text(KERNELS)
    Path("shapes.csv").write_text("m,n,k,batch\n16,8,8,1\n32,8,8,1\n64,8,8,4\n128,8,8,1\n256,8,8,1\n")

    def run(*functions, style="table"):
        kernels = [word for name in functions for word in ("--kernel", f"my.py:{name}")]
        return cli("bench", "shapes.csv", *kernels, "--format", style, "--out", "b.json")

    return run


def statuses(function):
    return [row.status for row in Bench.load(Path("b.json")).rows if row.function == function]


def test_a_functions_rows_follow_ours_whatever_it_prints(bench):
    status, out, _ = bench("fine", "rounds", style="json")
    saved = json.loads(out)
    assert status == 0 and saved["format"] == 2 and saved["warnings"] == ["It was hot."]
    assert [row["function"] for row in saved["rows"]] == [None] * 5 + ["my.py:fine"] * 5 + ["my.py:rounds"] * 5
    assert [row["accumulate"] for row in saved["rows"][::5]] == [None, "fp32", "fp16"]
    ours, fine, _ = saved["groups"]
    assert (ours["mean_ratio"], fine["shapes"], fine["timed"], fine["losses"]) == (pytest.approx(1.5), 5, 4, 2)
    assert (fine["mean_ratio"], fine["mean_hgemm_ratio"]) == pytest.approx((1.0, 0.5))


def test_the_gpu_is_opened_only_once_the_child_has_left_it(bench, monkeypatch):
    """Otherwise each would warn that another process was there."""
    children, running, open_gpu = [], [], bench_command.open_gpu

    def child(*arguments):
        children.append(FunctionChild(*arguments))
        return children[-1]

    def opened(index):
        running.extend(each.is_running for each in children)
        return open_gpu(index)

    monkeypatch.setattr("engine.tools.bench.function_rows.FunctionChild", child)
    monkeypatch.setattr(bench_command, "open_gpu", opened)
    assert bench("fine")[0] == 0 and running == [False]


def test_the_report_has_the_figures_and_says_what_was_declared_and_skipped(bench):
    _, out, err = bench("rounds")
    own = out.partition("my.py:rounds (16-bit sums: fp16) against")[2]
    assert all(figure in own for figure in ("4.000", "2.000", "37%", "2.5e-04", "SKIPPED", "4 of 5"))
    assert "my.py:rounds is skipped on" in err and "a batch of products" in err


@pytest.mark.parametrize(("name", "cause"), [("crashes", "exit status 9"), ("hangs", "0.5 s time_limit_s")])
def test_a_lost_child_costs_only_its_row(bench, name, cause):
    status, _, err = bench(name)
    assert status == 1 and names(err, f"my.py:{name} 32x8x8 {cause}")
    assert statuses(f"my.py:{name}") == ["ok", "wrong", "skipped", "ok", "ok"] and statuses(None) == ["ok"] * 5
    assert Bench.load(Path("b.json")).groups[1].mean_ratio is None


def test_a_function_is_given_up_after_three_losses_in_a_row(bench):
    assert bench("always_crashes")[0] == 1
    assert statuses("my.py:always_crashes") == ["wrong", "wrong", "skipped", "wrong", "skipped"]


def test_a_file_that_hangs_as_it_loads_is_stopped(bench, monkeypatch):
    monkeypatch.setattr("engine.runner.function_child.LOADING_LIMIT_S", 0.3)
    Path("my.py").write_text("import time; time.sleep(60)")
    Path("shapes.csv").write_text("m,n,k\n8,8,8\n")
    status, _, err = bench("fine")
    assert status == 1 and "as its file is loaded" in err


def test_a_function_that_runs_on_no_shape_is_no_success(bench):
    status, _, err = bench("declines")
    assert status == 3 and "ran on none of the shapes" in err and statuses(None) == ["ok"] * 5


def test_a_missing_function_is_bad_input_unless_others_have_rows_to_lose(bench):
    status, out, err = bench("fien")
    assert (status, out) == (2, "") and "did you mean fine" in err and not Path("b.json").exists()
    assert bench("fien", "fine")[0] == 1
    assert "ok" not in statuses("my.py:fien") and "wrong" not in statuses("my.py:fine")


@pytest.mark.parametrize(
    ("arguments", "status", "named"),
    [
        (["--kernel", "my.py"], 2, "--kernel my.py:matmul"),
        (["--kernel", "lost.py:matmul"], 2, "lost.py"),
        (["--kernel", "broken.py:matmul"], 2, "broken.py:2"),
        (["--kernel", "my.py:matmul", "--ladder"], 2, "--kernel ladder"),
        (["--kernel", "my.py:matmul", "--out", "my.py"], 2, "my.py"),
        (["--kernel", "my.py:matmul", "--device", "cuda:99"], 3, "cuda:99"),
    ],
)
def test_refusals_run_no_code(cli, arguments, status, named):
    Path("my.py").write_text("open('ran', 'w')")
    Path("broken.py").write_text("open('ran', 'w')\ndef (")
    actual, out, err = cli("bench", "mlp", *arguments)
    assert (actual, out) == (status, "") and names(err, named) and not Path("ran").exists()


def test_every_case_reaches_the_child_as_it_is():
    cases = [*bench_cases(load("bert", mode="train", layers=1), (), False), *training_cases(BACKEND.dtypes, 0)]
    assert pickle.loads(pickle.dumps(cases)) == cases


def test_a_stored_benchmark_with_functions_opens_whole(tmp_path):
    bench = Bench.load(FORMAT_2 / "bench.json")
    bench.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads((FORMAT_2 / "bench.json").read_text())
    assert bench.groups == summarise(bench.rows) and {row.status for row in bench.rows} == {"ok", "wrong", "skipped"}
