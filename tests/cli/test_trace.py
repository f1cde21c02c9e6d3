import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

import engine
from engine.base.files import bundled
from tests.traces.made import RECORDED, TorchTrace, nsys_export

TORCH, NODES = RECORDED / "torch.json.gz", RECORDED / "nsys_nodes.sqlite"


def test_import_prints_its_findings_and_saves_an_ordinary_result(cli):
    status, out, err = cli("trace", "import", TORCH)
    assert status == 0
    for finding in ("pad n from 1001 to 1008", "Fusions left undone", "launch-bound", "traced on NVIDIA H100"):
        assert finding in out
    assert "3 GEMM kernels have no recorded shape" in err
    (saved,) = Path("results").glob("torch-*.json")
    steps = engine.Result.load(saved).to_frame()
    assert (steps["kernels"] * steps["count"]).sum() == 64
    assert len(cli("trace", "import", TORCH, "--format", "csv")[1].splitlines()) == 1 + len(steps)


def test_our_own_capture_shows_a_step_of_all_layers_with_their_mean(cli):
    _, out, _ = cli("trace", "import", bundled("traces") / "bert-capture.sqlite", "--out", "a.json", "--details")
    steps = engine.Result.load("a.json").variants[0].steps
    mean_us = sum(step.time_us for step in steps if step.name.endswith("attn.qkv")) / 2
    row = next(line for line in out.splitlines() if line.startswith("attn.qkv "))
    assert row.split()[4:7] == ["4096x2304x768", "2", f"{mean_us:.1f}"]
    assert "launch-bound" not in out


@pytest.mark.parametrize("name", ["gemms.yaml", "gemms.csv"])
def test_the_saved_gemms_run_as_the_traces_calls(cli, name):
    assert cli("trace", "import", TORCH, "--gemms", name, "--out", "traced.json")[0] == 0
    (traced,) = engine.Result.load("traced.json").variants
    (run,) = engine.profile(name, device="h100", backend="cublaslt", error=False).variants
    assert run.flops == sum(step.flops * step.count for step in traced.steps if step.gemm)

    def calls(variant):
        return {(str(step.gemm), step.dtype, "bias" in step.ops) for step in variant.steps if step.gemm}

    assert calls(run) == calls(traced)


def test_gemms_that_cannot_run_are_named_and_two_gpus_do_not_double_a_count(cli, tmp_path):
    trace = TorchTrace().gemm(8, 8, 8, 10, 1, dtype="double").gemm(16, 16, 16, 20, 1)
    trace.op("aten::mm", 30, 32, [[16, 16], [16, 16]]).kernel("some_gemm", 31, 40, 1, gpu=1)
    _, _, err = cli("trace", "import", trace.saved(tmp_path), "--gemms", "g.yaml")
    assert "1 of the trace's calls are left out, as no backend multiplies in fp64" in err
    assert [(row.m, row.count) for row in engine.load("g.yaml").gemms] == [(16, 1)]


def test_a_traces_names_stay_text(cli, tmp_path):
    trace = TorchTrace().range("=cmd|[red]\x1b[2J", 0, 50).gemm(8, 8, 8, 10, 1, kernel="\x1b]0;title\x07")
    for style in ("table", "csv"):
        status, out, _ = cli("trace", "import", trace.saved(tmp_path), "--format", style, "--gemms", "g.csv")
        assert (status, "\x1b" in out, "[red]" in out) == (0, False, True)
    assert ",'=cmd" in out
    assert ",'=cmd" in Path("g.csv").read_text()


def test_json_as_profilers_and_editors_leave_it(cli, tmp_path):
    text = gzip.decompress(TORCH.read_bytes()).decode()
    forms = {
        "marked": text.encode("utf-8-sig"),
        "wide": text.encode("utf-16"),
        "bare list": json.dumps(json.loads(text)["traceEvents"]).encode(),
        "not finite": text.replace('"correlation"', '"occupancy": inf, "correlation"').encode(),
        "unescaped": text.replace("model", "C:\\users\\me\nmodel").encode(),
        "not UTF-8": text.encode().replace(b"model", b"mod\xe8le"),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        assert json.loads(cli("trace", "import", name, "--format", "json")[1])["variants"][0]["kernels"] == 64, name


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"m,n,k\n1,2,3\n", "is not a trace"),
        (b'{"type": "result", "format": 1}', "is a result of gemmscope, which needs no import"),
        (b'{"name": "notes", "rows": []}', "none of the PyTorch profiler's events"),
        (b'{"traceEvents": [{"ph": "X", "cat": "kernel", "name": "k", "ts": 1}]}', "event 0"),
        (TORCH.read_bytes()[:9000], "cut short"),
        (gzip.decompress(TORCH.read_bytes())[:-200], "cut short"),
        (NODES.read_bytes()[:50_000], "cut short"),
    ],
    ids=["empty", "csv", "result", "other json", "no duration", "cut gzip", "cut json", "cut database"],
)
def test_a_bad_file_gets_one_line_and_no_result(cli, tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    status, out, err = cli("trace", "import", "bad")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: bad: ")
    assert message in err
    assert not Path("results").exists()


def test_a_foreign_database_and_a_missing_file(cli, tmp_path):
    assert "none of Nsight Systems' tables" in cli("trace", "import", nsys_export(tmp_path / "a", users=["name"]))[2]
    assert cli("trace", "import", "absent.sqlite")[0] == 2
    assert not Path("absent.sqlite").exists()


@pytest.mark.parametrize(
    "options",
    [("--out", "t.yaml"), ("--gemms", "t.yaml"), ("--gemms", "a.json"), ("--gemms", "a.yaml", "--out", "a.yaml")],
)
def test_no_output_replaces_the_trace_or_the_other(cli, options):
    shutil.copy(TORCH, "t.yaml")
    assert cli("trace", "import", "t.yaml", *options)[0] == 2
    assert (os.listdir(), Path("t.yaml").read_bytes()) == (["t.yaml"], TORCH.read_bytes())  # noqa: PTH208


def exported(cli, reference):
    assert cli("trace", "export", reference, "--out", "chrome.json")[0] == 0
    events = json.loads(Path("chrome.json").read_text())["traceEvents"]
    lanes = {event["tid"]: (event["args"]["name"], []) for event in events if event["name"] == "thread_name"}
    for event in (event for event in events if event["ph"] == "X"):
        earlier = lanes[event["tid"]][1]
        assert not earlier or round(earlier[-1]["ts"] + earlier[-1]["dur"], 3) <= event["ts"]
        earlier.append(event)
    return [event["args"]["name"] for event in events if event["name"] == "process_name"], dict(lanes.values())


def test_a_run_exports_its_steps_end_to_end(cli):
    path = bundled("traces") / "bert.json"
    variant = engine.Result.load(path).variants[-1]
    processes, lanes = exported(cli, f"{path}#{variant.id}")
    assert processes == ["best/full/bf16: steps, measured in the pass, laid end to end"]
    assert [event["name"] for event in lanes["steps"]] == [step.name for step in variant.steps]
    assert [event["name"] for event in lanes["layers"]] == [layer.name for layer in variant.layers]
    assert sum(event["dur"] for event in lanes["steps"]) == pytest.approx(variant.in_pass_us, rel=1e-4)
    assert len(exported(cli, path)[0]) == 10
    status, _, err = cli("trace", "export", f"{path}#best/ful/fp16")
    assert (status, "did you mean best/full/fp16?" in err) == (2, True)


def test_a_trace_exports_its_kernels_when_they_ran(cli, tmp_path):
    trace = TorchTrace().kernel("a", 0, 100, 50).kernel("early", 1, 140, 20).kernel("b", 2, 120, 5, stream=8)
    trace.imported(tmp_path).save("a#b.json")
    _, lanes = exported(cli, "a#b.json")
    found = {lane: [(e["args"]["kernel"], e["ts"], e["dur"]) for e in events] for lane, events in lanes.items()}
    assert found == {"stream 7": [("a", 0, 50)], "stream 8": [("b", 20, 5)], "stream 7, lane 2": [("early", 40, 20)]}
    assert cli("trace", "export", "a#b.json#gpu0")[0] == 0
    assert len(list(Path("results/chrome").iterdir())) == 1
