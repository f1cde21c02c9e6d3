"""Each function gives the figures and the file of its command, and prints and writes nothing unless it is asked to."""

import io
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gemmscope
from engine.base.files import bundled
from engine.tools.sweep.axes import parse_axis, python_axis
from engine.workload.loading import reader
from tests.helpers import ROOT

TRACE = ROOT / "tests" / "data" / "traces" / "torch.json.gz"
FORMAT1 = ROOT / "tests" / "formats" / "format1"
SAVED = FORMAT1 / "result-measured.json"
UNFUSED, USUAL = "cublas/none/fp16", "cublaslt/framework/fp16"
QUICK = {"device": "h100", "error": False}
SCRIPT = """
import pathlib, sys
import gemmscope

assert not {"numpy", "pandas", "pydantic", "typer", "yaml"} & set(sys.modules)
sys.path.append(pathlib.Path("elsewhere"))
sweep = gemmscope.sweep("mlp", over={"batch": [1, 2]}, error=False)
print([point.status for point in sweep.points])
"""


def assert_is_csv(table, text):
    printed = pd.read_csv(io.StringIO(text), dtype=str)  # pandas' own parsing of floats is not exact
    numbers = list(table.select_dtypes("number"))
    assert list(table) == list(printed) and len(table) > 0 and len(numbers) > 4
    np.testing.assert_array_equal(table[numbers].astype(float), printed[numbers].astype(float))


def assert_left_nothing(capsys):
    assert capsys.readouterr() == ("", "") and not list(Path().iterdir())


def test_a_script_without_a_main_guard_imports_nothing_slow_and_sweeps_silently(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("['ok', 'ok']\n", "")
    assert [file.name for file in tmp_path.iterdir()] == ["script.py"]


def test_the_package_lists_its_names_and_has_no_others():
    assert set(gemmscope.__all__) == {name for name in dir(gemmscope) if not name.startswith("_")}
    assert not hasattr(gemmscope, "advice")


@pytest.mark.parametrize(
    ("subject", "options", "words"),
    [
        (lambda: gemmscope.load("mlp", batch=1001), {"device": "h200", "dtype": "bf16"}, ["mlp", "--set=batch=1001"]),
        (lambda: "mlp", {"device": Path("h100"), "backend": "cublas"}, ["mlp"]),
        (lambda: SAVED, {}, [SAVED]),
        (lambda: (gemmscope.Result.load(SAVED), UNFUSED), {}, [f"{SAVED}#{UNFUSED}"]),
        (lambda: gemmscope.Result.load(FORMAT1 / "result-traced.json"), {}, [FORMAT1 / "result-traced.json"]),
    ],
)
def test_advice_is_the_commands(cli, capsys, subject, options, words):
    advice = gemmscope.advise(subject(), error=False, **options)
    assert_left_nothing(capsys)
    flags = [f"--{option}={value}" for option, value in options.items()]
    status, csv, _ = cli("advise", *words, *flags, "--no-error", "--format=csv", "--out=theirs.json")
    advice.save("ours.json")
    assert status == 0 and Path("ours.json").read_bytes() == Path("theirs.json").read_bytes()
    assert_is_csv(advice.to_frame(), csv)


def test_a_comparison_is_the_commands(cli, capsys):
    a, b = f"{SAVED}#{USUAL}", f"{SAVED}#{UNFUSED}"
    comparison = gemmscope.compare(a, b, fail_over="1%")
    assert_left_nothing(capsys)
    status, csv, _ = cli("compare", a, b, "--fail-over=1%", "--format=csv", "--out=theirs.json")
    comparison.save("ours.json")
    assert (status, comparison.gate.passed) == (1, False)
    assert Path("ours.json").read_bytes() == Path("theirs.json").read_bytes()
    assert_is_csv(comparison.to_frame(), csv)
    assert gemmscope.compare(b, a, fail_over="1%").gate.passed


def test_results_in_memory_compare_as_their_files_do_and_are_left_whole():
    result = gemmscope.Result.load(SAVED)
    unfused = next(variant for variant in result.variants if variant.id == UNFUSED)
    (expected,) = gemmscope.compare(f"{SAVED}#{UNFUSED}", SAVED).pairs
    assert (expected.a.id, expected.b.id) == (UNFUSED, USUAL)
    for chosen in (UNFUSED, unfused):
        assert gemmscope.compare((result, chosen), result).pairs == [expected]
    assert [pair.total.verdict for pair in gemmscope.compare(result, SAVED).pairs] == ["same", "same"]
    assert result == gemmscope.Result.load(SAVED)


def test_an_imported_trace_is_the_commands(cli, capsys):
    result = gemmscope.import_trace(TRACE, device="h200")
    assert_left_nothing(capsys)
    assert cli("trace", "import", TRACE, "--device=h200", "--out=theirs.json", "--gemms=theirs.csv")[0] == 0
    assert result.variants == gemmscope.Result.load("theirs.json").variants
    assert result.variants[0].options == {"profile": "h200", "training_steps": 2}
    gemmscope.import_trace(str(TRACE), gemms="ours.csv")
    assert Path("ours.csv").read_text() == Path("theirs.csv").read_text()


def test_a_sweep_is_the_commands_and_each_resumes_the_others_file(cli, capsys):
    options = {"over": {"batch": [0, 1, 64]}, "dtype": ["fp16", "bf16"], **QUICK}
    words = ["sweep", "mlp", "--set=widths=[64,64]", "--over=batch=0,1,64", "--dtype=fp16,bf16", "--device=h100"]
    workload = gemmscope.load("mlp", widths=[64, 64])
    sweep = gemmscope.sweep(workload, **options)
    assert_left_nothing(capsys)
    assert [point.status for point in sweep.points] == ["invalid"] * 2 + ["ok"] * 4
    sweep.save("ours.json")
    assert gemmscope.Sweep.load("ours.json") == sweep

    status, csv, _ = cli(*words, "--no-error", "--format=csv", "--out=theirs.json")
    assert status == 0
    assert_is_csv(sweep.to_frame(), csv)
    assert json.loads(Path("theirs.json").read_text())["fingerprint"] == sweep.fingerprint

    sweep.points[-1].time_us = 123.0  # which running the point again would not give
    sweep.save("ours.json")
    assert cli(*words, "--no-error", "--out=ours.json")[0] == 0
    assert gemmscope.sweep(workload, out="ours.json", **options).points[-1].time_us == 123.0


def test_a_sweep_that_cannot_run_any_point_says_so():
    with pytest.raises(gemmscope.MachineError, match="fp32"):
        gemmscope.sweep("mlp", over={"batch": [1]}, backend="hgemm", dtype="fp32", **QUICK)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "file", [*bundled("workloads").glob("*.yaml"), *FORMAT1.glob("workloads/*.yaml")], ids=lambda file: file.stem
)
def test_a_loaded_workload_is_swept_as_its_file_is(file):
    assert reader(gemmscope.load(file))({"seed": "3"}).workload == gemmscope.load(file, seed=3)


def test_a_loaded_workload_keeps_its_input_file(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4, 8), np.float32))
    workload = gemmscope.load("mlp", widths=[8, 8], input=tmp_path / "x.npy")
    reading = reader(workload)({})
    assert reading.workload == workload and reading.files == [tmp_path.resolve() / "x.npy"]


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([1, 2, 2, 4], "1,2,4"),
        (range(1, 4), "1:3"),
        (2 ** np.arange(3), "1:4:x2"),
        (pd.Series([0.5, 1e-5]), "0.5,1e-05"),
        ("1:8:x2", "1,2,4,8"),
        (np.int64(8), "8"),
        ([True, np.False_, None], "true,false,none"),
        ([[8, np.int64(8)], (16, 16), np.array([4, 4])], "[8,8],[16,16],[4,4]"),
        ([{"top_k": 2}], '{"top_k":2}'),
        ([Path("a.npy"), "b.npy"], "a.npy,b.npy"),
    ],
)
def test_pythons_values_are_the_commands(values, text):
    assert python_axis("Seq-Len", values) == parse_axis(f"seq_len={text}")


def test_a_value_in_a_list_may_have_a_comma():
    assert python_axis("text", ["one, two"]) == ("text", ["one, two"])


CALLS = {
    "advise": partial(gemmscope.advise, workload="mlp", **QUICK),
    "compare": partial(gemmscope.compare, a=SAVED, b=SAVED),
    "import_trace": partial(gemmscope.import_trace, path=TRACE),
    "sweep": partial(gemmscope.sweep, workload="mlp", over={"batch": [1]}, **QUICK),
}
ARGUMENTS = {
    "advise": ("workload", "device", "backend", "fusion", "dtype", "error"),
    "compare": ("a", "b", "fail_over"),
    "import_trace": ("path", "device", "gemms"),
    "sweep": ("workload", "over", "device", "backend", "fusion", "dtype", "accumulate", "error", "ray", "out"),
}


@pytest.mark.parametrize("function", CALLS)
@pytest.mark.parametrize("value", [3, 0.05, b"mlp", object(), [7], gemmscope.Result], ids=lambda v: type(v).__name__)
def test_a_wrong_type_is_refused_by_the_arguments_name(function, value):
    for argument in ARGUMENTS[function]:
        with pytest.raises(gemmscope.InputError, match=f"^{argument} "):
            CALLS[function](**{argument: value})


@pytest.mark.parametrize(
    "over",
    [{1: [1]}, {"a=b": [1]}, {"batch": []}, {"batch": None}, {"batch": b"12"}, {"batch": {"a": 1}}]
    + [{"batch": [value]} for value in (object(), float("nan"), 10**5000, {1, 2})]
    + [{"batch": range(10**12)}],
    ids=lambda over: "",
)
def test_a_wrong_axis_is_refused(over):
    with pytest.raises(gemmscope.InputError, match="over"):
        CALLS["sweep"](over=over)


def test_a_likely_mistake_is_told_its_way_out():
    result, workload = gemmscope.Result.load(SAVED), gemmscope.load("mlp")
    for call, way_out in (
        (lambda: gemmscope.compare(workload, workload), "profile"),
        (lambda: gemmscope.compare("bert", "gpt2"), "profile"),
        (lambda: gemmscope.compare(*result.variants), r"\(result, variant\)"),
        (lambda: gemmscope.advise((result, "cublas/none/fp17")), UNFUSED),
        (lambda: gemmscope.advise(result, dtype="bf16"), r"\(result, ID\)"),
        (lambda: gemmscope.advise(TRACE), "import it"),
        (lambda: gemmscope.sweep(workload, over={"bach": [1]}), "batch"),
    ):
        with pytest.raises(gemmscope.InputError, match=way_out):
            call()


def test_an_input_is_never_written_over(tmp_path):
    gpu = tmp_path / "gpu.yaml"
    gpu.write_text(text := (FORMAT1 / "gpu.yaml").read_text())
    for call in (partial(CALLS["import_trace"], gemms=gpu), partial(CALLS["sweep"], out=gpu)):
        with pytest.raises(gemmscope.InputError, match="is an input"):
            call(device=gpu)
    assert gpu.read_text() == text
