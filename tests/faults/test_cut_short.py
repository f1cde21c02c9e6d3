"""Ctrl-C, a kill, a crash and a full disk."""

import json
import signal
from itertools import count
from unittest.mock import Mock

import pytest

import engine
from engine.base.errors import MachineError
from engine.runner.predictor import Predictor
from tests.faults.child import finish, start
from tests.tools.sweep.processes import until

SMALL = ("mlp", "--set", "widths=[32,32,32]", "--device", "h100")
FIRST_TWO = ["cublas/none/fp16", "cublaslt/framework/fp16"]

STALLS_ON_THE_THIRD = """
import time
from engine.runner.predictor import Predictor
real = Predictor.time
def stalling(self, plan, progress):
    while plan.id == "cublaslt/epilogues/fp16":
        progress("Timing", 0, 1)
        time.sleep(0.02)
    return real(self, plan, progress)
Predictor.time = stalling
"""


def fail(monkeypatch, method, call, error):
    real, calls = getattr(Predictor, method), count(1)

    def failing(*arguments):
        if next(calls) == call:
            raise error
        return real(*arguments)

    monkeypatch.setattr(Predictor, method, failing)


def kept(folder):
    (path,) = folder.glob("*.unfinished-*.json")
    return engine.Result.load(path)


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)])
def test_a_signal_keeps_the_finished_variants_and_the_earlier_result(tmp_path, how, status):
    (tmp_path / "r.json").write_text("an earlier run")
    process = start(tmp_path, "run", *SMALL, "--out", "r.json", before=STALLS_ON_THE_THIRD)
    try:
        until(lambda: any(tmp_path.glob("*.unfinished-*")) and len(kept(tmp_path).variants) == 2)
    finally:
        process.send_signal(how)
    actual, _, err = finish(process)
    assert actual == status and "Traceback" not in err
    assert (tmp_path / "r.json").read_text() == "an earlier run"
    result, whole = kept(tmp_path), engine.profile(engine.load("mlp", widths=[32, 32, 32]), device="h100", error=False)
    assert [(v.id, v.time_us) for v in result.variants] == [(v.id, v.time_us) for v in whole.variants[:2]]
    assert "did not finish" in result.warnings[0] and not whole.warnings
    assert ("Saved what had finished as r.unfinished-" in err) == (how == signal.SIGINT)


def test_ctrl_c_saves_at_once(run_cli, monkeypatch, tmp_path):
    fail(monkeypatch, "time", 3, KeyboardInterrupt)
    assert run_cli(*SMALL)[0] == 130
    assert [variant.id for variant in kept(tmp_path / "results").variants] == FIRST_TWO


def test_ctrl_c_in_the_sustained_load_keeps_the_errors(run_cli, monkeypatch, tmp_path):
    fail(monkeypatch, "sustain", 2, KeyboardInterrupt)
    assert run_cli(*SMALL, "--out", "r.json")[0] == 130
    variants = kept(tmp_path).variants
    assert all(variant.error > 0 for variant in variants)
    by_time = sorted(variants, key=lambda variant: variant.time_us)
    assert [variant.sustained_time_us is not None for variant in by_time] == [True] + 4 * [False]


def test_ctrl_c_in_a_search_keeps_the_single_dtypes(run_cli, monkeypatch, tmp_path):
    monkeypatch.setattr("engine.runner.mixing.search.Search._fastest_mix", Mock(side_effect=KeyboardInterrupt))
    assert run_cli(*SMALL, "--error-budget", "2%", "--dtype", "fp16,fp8", "--out", "r.json")[0] == 130
    assert [(v.dtype, v.error > 0) for v in kept(tmp_path).variants] == [("fp16", True), ("fp8", True)]


def test_ctrl_c_before_any_variant_leaves_nothing(run_cli, monkeypatch, tmp_path):
    fail(monkeypatch, "time", 1, KeyboardInterrupt)
    assert run_cli(*SMALL)[0] == 130 and not list(tmp_path.iterdir())


def test_a_crash_keeps_them_too(run_cli, monkeypatch, tmp_path):
    fail(monkeypatch, "time", 3, ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        run_cli(*SMALL, "--out", "r.json")
    assert [variant.id for variant in kept(tmp_path).variants] == FIRST_TWO


def test_a_run_that_finishes_leaves_only_its_result(run_cli, monkeypatch, tmp_path):
    monkeypatch.setattr("engine.cli.unfinished._LEAST_WAIT_S", 0)
    monkeypatch.setattr("engine.cli.unfinished._WAIT_S_PER_ROW", 0)
    seen = []
    monkeypatch.setattr(Predictor, "close", lambda self: seen.append(kept(tmp_path)))
    assert run_cli(*SMALL, "--format", "csv", "--out", "r.json")[0] == 0
    assert len(seen[0].variants) == 5 and [path.name for path in tmp_path.iterdir()] == ["r.json"]


@pytest.mark.parametrize("error", [MachineError("the GPU's memory ran out"), MemoryError()])
def test_a_variant_out_of_memory_lets_the_others_finish(run_cli, monkeypatch, error):
    fail(monkeypatch, "time", 2, error)
    status, out, err = run_cli(*SMALL, "--format", "json")
    assert status == 0 and len(json.loads(out)["variants"]) == 4
    assert "Skipped cublaslt/framework/fp16: the " in err and "memory ran out" in err


def test_a_kill_while_writing_leaves_the_earlier_result(tmp_path):
    (tmp_path / "r.json").write_text("an earlier run")
    dies = "import os; os.fsync = lambda descriptor: os.kill(os.getpid(), 9)"
    assert finish(start(tmp_path, "run", *SMALL, "--no-error", "--out", "r.json", before=dies))[0] == -9
    assert {path.name: path.read_text() for path in tmp_path.glob("[!.]*")} == {"r.json": "an earlier run"}


def test_a_disk_that_fills_midway_leaves_no_part_of_a_file(tmp_path):
    (tmp_path / "r.json").write_text("an earlier run")
    fills = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    arguments = ("run", *SMALL, "--no-error", "--format", "json", "--out", "r.json")
    status, out, err = finish(start(tmp_path, *arguments, before=fills, PYTHONDONTWRITEBYTECODE="1"))
    assert status == 3 and "r.json: the result could not be saved" in err and len(json.loads(out)["variants"]) == 5
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"r.json": "an earlier run"}


def test_a_sweep_that_fills_the_disk_is_still_whole_json(tmp_path):
    fills = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"
    arguments = ("sweep", *SMALL, "--over", "batch=1:9", "--no-error", "--out", "s.json")
    status, _, err = finish(start(tmp_path, *arguments, before=fills, PYTHONDONTWRITEBYTECODE="1"))
    assert status == 3 and "the sweep resumes" in err
    assert 0 < len(json.loads((tmp_path / "s.json").read_text())["points"]) < 9


def test_what_was_kept_can_be_compared_and_advised_on_and_says_what_it_is(cli, monkeypatch, tmp_path):
    assert cli("run", *SMALL, "--no-error", "--out", "whole.json")[0] == 0
    fail(monkeypatch, "time", 3, KeyboardInterrupt)
    cli("run", *SMALL, "--out", "r.json")
    (path,) = tmp_path.glob("r.unfinished-*")
    status, _, err = cli("compare", "whole.json", path, "--fail-over", "5%")
    assert status == 1 and "Warning, of B: The run did not finish" in err and "cannot be checked" in err
    status, _, err = cli("advise", path, "--no-error")
    assert status == 0 and "Warning: The run did not finish" in err
