"""Each command's answer fits one screen, whatever its input, and what is left out is counted."""

import itertools
import re
import shlex
from pathlib import Path

import pytest
from rich.cells import cell_len

import engine
from engine.base.units import time_text
from engine.cli.run_screen import run_screen
from engine.cli.sweep_screen import sweep_screen
from engine.cli.terminal import Terminal
from engine.result.schema import ErrorCoverage, Skipped
from engine.result.sweep import Point, Sweep
from tests.helpers import ROOT
from tests.tools.comparison import made
from tests.tools.messages import names
from tests.traces.made import RECORDED, TorchTrace

QUICK = ("--device", "h100", "--no-error")
TINY = ("mlp", "--set", "widths=[32,32]", *QUICK)
STORED = sorted((ROOT / "tests/formats/format1").glob("result-*.json"))
LONG, WIDE = "a long name " * 16, "層" * 90


def screen(out, err, width=100):
    """Return both streams' words, once they are seen to fit. Only a line with a path may be left to wrap."""
    lines = (out + err).splitlines()
    assert sum(max(1, -(-cell_len(line) // width)) for line in lines) <= 40, out + err
    assert [line for line in lines if cell_len(line) > width and not line.startswith(("Saved", "error"))] == []
    return " ".join(" ".join(lines).split())


def unshown(text, noun):
    found = re.search(rf"Not shown: [^.]*?([\d,]+) {noun}", text)
    assert not found or "--details" in text
    return int(found[1].replace(",", "")) if found else 0


@pytest.fixture
def shown(capsys):
    def show(made_screen):
        Terminal("table", details=False).show(made_screen, Path("r.json"), ("advise", "dashboard"))
        return capsys.readouterr()

    return show


@pytest.fixture(scope="module")
def predicted():
    return engine.profile(engine.load("bert", layers=2, tensor_parallel=2), device="h100", error=False)


@pytest.fixture
def result(predicted):
    return predicted.model_copy(deep=True)


def test_the_version(cli):
    assert cli("--version") == (0, f"gemmscope {engine.__version__}\n", "")


def test_a_run_leads_with_its_fastest_variant_and_has_each_answer(result, shown):
    out, err = shown(run_screen(result, None))
    text, (_, usual, *_, best) = screen(out, err), result.variants
    finding = text.partition("Workload")[0]
    ratio = f"{usual.time_us / best.time_us:.2f}x"
    assert names(finding, f"bert {time_text(best.time_us)} {best.id} predicted h100 {ratio} {usual.id}")
    for variant in result.variants:
        (row,) = (line for line in out.splitlines() if line.startswith(f"{variant.id}  "))
        assert names(row, f"{time_text(variant.time_us)} {variant.kernels} {variant.memory_bytes / 2**20:.1f}")

    roles = {}
    for step in usual.steps:
        roles.setdefault(step.name.partition(".")[2], []).append(step)
    longest = sorted(roles, key=lambda role: -sum(step.time_us or 0 for step in roles[role]))[:5]
    rows = out.partition("\nstep ")[2].partition("\n\n")[0].splitlines()[1:]
    assert [row.split()[0] for row in rows] == longest
    first = roles[longest[0]][0]
    assert names(rows[0], f"{first.bound} {time_text(2 * first.time_us)} {2 * first.time_us / usual.steps_time_us:.0%}")

    for baseline in ("framework", "none"):
        saved_us = sum(s.before.time_us - s.after.time_us for s in best.savings if s.baseline == baseline)
        assert re.search(rf"{time_text(saved_us)} and \d+ kernels against {baseline}", text)
    assert "PyTorch's fusions on our kernels" in text and "advice" in text
    assert text.count("Communication, predicted") == 1 and "embedding" not in text


def test_details_has_the_notes_of_every_run_and_the_next_command_works(cli):
    arguments = ("run", "bert", *QUICK, "--set=layers=1", "--backend=cublas", "--out", "it's here.json")
    _, out, err = cli(*arguments)
    assert "embedding" not in screen(out, err) and "embedding" in cli(*arguments, "--details")[2]
    _, command, file = shlex.split(next(line for line in out.splitlines() if line.startswith("Next"))[5:])
    assert (command, file, err.splitlines()[-1]) == ("advise", "it's here.json", "Saved it's here.json")


def test_many_variants_keep_the_fastest_and_the_rest_are_counted(cli):
    options = ("--fusion=none,framework,epilogues,full", "--dtype=fp16,bf16,fp32,fp8", "--out=r.json")
    status, out, err = cli("run", *TINY, *options)
    text, variants = screen(out, err), engine.Result.load("r.json").variants
    rows = [line.split()[0] for line in out.splitlines() if re.match(r"\S+/\S+  ", line)]
    assert (status, len(variants), len(rows) + unshown(text, "variant")) == (0, 52, 52)
    assert rows[0] == min(variants, key=lambda variant: variant.time_us).id
    assert {row.rpartition("/")[2] for row in rows} == {"fp16", "bf16", "fp32", "fp8"}
    assert 0 < text.count("Skipped") < 4

    _, out, err = cli("compare", "r.json#cublas/none/fp32", "r.json")
    assert len(re.findall(r"(?m)  (?:faster|slower|same) .*%", out)) + unshown(screen(out, err), "pair") == 51


def test_a_long_list_with_long_names_and_a_long_path(cli):
    rows = "".join(f"{name[:80]}{n}{name[:80]},{8 + n % 3},64,64,x\n" for n in range(150) for name in (LONG, WIDE))
    Path("s.csv").write_text(f"name,m,n,k,who\n{rows}", encoding="utf-8")
    path = "/".join(["folder" * 30] * 12) + "/r.json"
    status, out, err = cli("run", "s.csv", *QUICK, "--backend=cublas", f"--set=name={WIDE}", "--out", path)
    text = screen(out, err)
    assert (status, unshown(text, "step"), "ignored columns" in text) == (0, 295, True)
    steps = [line.partition("  ")[0] for line in out.partition("\nstep ")[2].splitlines()[1:6]]
    assert len(set(steps)) == 5
    assert screen(*cli("compare", path, path, "--fail-over=1%")[1:])


def test_failures_are_never_cut_and_are_said_once(result, shown):
    result.variants = [v.model_copy(update={"id": f"{v.id}/{n}"}) for n in range(10) for v in result.variants]
    wrong, overflowed, large = (variant.model_copy(deep=True) for variant in result.variants[-3:])
    wrong.status = wrong.steps[1].status = "wrong"
    wrong.time_us = wrong.steps[1].time_us = None
    overflowed.status = overflowed.steps[2].status = "overflow"
    large.memory.fits = False
    result.variants[-3:] = wrong, overflowed, large
    result.warnings = [f"Disturbance {n}: {LONG}" for n in range(9)]
    result.skipped = [Skipped(id=f"s{n}", reason=f"{chr(65 + n)} {LONG}") for n in range(26)]
    out, err = shown(run_screen(result, None))
    text = screen(out, err)
    for alarm in (f"WRONG kernel in {wrong.id}", f"OVERFLOW in {overflowed.id}", f"does not fit the GPU in {large.id}"):
        assert text.count(alarm) == 1
    assert names(text, f"{wrong.steps[1].name} {overflowed.steps[2].name}") and "12 warnings" in out
    assert [text.count(f"Disturbance {n}") for n in range(9)] == [1] * 9 and unshown(text, "note") > 20


def test_a_model_that_fits_nowhere_says_so_once(cli):
    _, out, err = cli("run", "mlp", "--set=widths=[400000,400000]", *QUICK)
    assert screen(out, err).count("GiB for tensors") == 1 and "does not fit" in out.splitlines()[0]


def test_an_error_pass_that_stops_short_gives_its_last_layer(result, shown):
    for variant in result.variants:
        variant.error_coverage = ErrorCoverage(source="predicted", layers_covered=1, layers_total=2)
        variant.layers[0].accumulated_error = 0.0042
    text = screen(*shown(run_screen(result, None)))
    assert text.count("4.2e-03") == 5 and re.search(r"at layer0\b.* 1 of 2 layers", text)


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_stored_results_of_every_kind(cli, shown, path):
    stored = engine.Result.load(path)
    if stored.variants[0].source != "traced":
        assert time_text(min(v.time_us for v in stored.variants)) in screen(*shown(run_screen(stored, None)))
    for command in (("advise", path, "--no-error"), ("compare", f"{STORED[0]}#{first_id(STORED[0])}", path)):
        status, out, err = cli(*command)
        assert status == 0 and screen(out, err)


def first_id(path):
    return made.recorded(path).variants[0].id


def test_a_narrow_terminal(result, shown, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    for name, value in (("COLUMNS", "72"), ("NO_COLOR", "1")):
        monkeypatch.setenv(name, value)
    assert names(screen(*shown(run_screen(result, None)), width=72), " ".join(v.id for v in result.variants))


def test_a_long_runs_progress_and_early_notices_count(result, capsys, monkeypatch):
    clock = itertools.count(step=30)
    monkeypatch.setattr("time.monotonic", lambda: next(clock))
    terminal = Terminal("table", details=False)
    terminal.tell(f"Notice {n}." for n in range(30))
    with terminal.progress() as progress:
        for done in range(2000):
            progress(LONG, done, 2000)
    early = capsys.readouterr().err
    terminal.show(run_screen(result, None))
    out, err = capsys.readouterr()
    text = screen(out, early + err)
    assert "Notice 0." in early and "of 2000" in early and text.count("Notice 0.") == 1
    assert text.count("Notice ") + unshown(text, "note") >= 30


def test_a_trace_leads_with_its_largest_waste(cli, tmp_path):
    out, err = cli("trace", "import", RECORDED / "torch.json.gz")[1:]
    assert screen(out, err) and names(out.splitlines()[0], "idle 99% 31.5 ms")
    trace = TorchTrace().gemm(4096, 50257, 768, 10, 3400)
    out, err = cli("trace", "import", trace.saved(tmp_path), "--gemms", "g.csv")[1:]
    recoverable_us = trace.imported(tmp_path).variants[0].recoverable[0].recoverable_us
    assert screen(out, err) and time_text(recoverable_us) in out.splitlines()[0]


def test_a_damaged_trace_of_many_gpus_with_long_names(cli, tmp_path):
    trace = TorchTrace().range(LONG, 0, 9000).call("cudaLaunchKernel", 5)
    for n in range(20):
        trace.gemm(999 + 2 * n, 1001, 999, 100 + 400 * n, 300).kernel(WIDE, 102 + 400 * n, 410 + 400 * n, 9, gpu=n)
    status, out, err = cli("trace", "import", trace.saved(tmp_path), "--out=r.json")
    (warning,), text = engine.Result.load("r.json").warnings, screen(out, err)
    assert status == 0 and text.startswith(f"Warning: {warning}")
    assert len(re.findall(r"(?m)^gpu\d+  ", out)) + unshown(text, "variant") == 20
    assert warning in screen(*cli("advise", "r.json")[1:])


def test_a_comparison_with_many_differences_and_failures(cli):
    for name, factor in (("a", 1), ("b", 3)):
        variants = [
            made.variant(
                *(made.step(f"{LONG}{n}", 100 * factor + n) for n in range(30)), id=f"v{v}", options={"o": v * factor}
            )
            for v in range(20)
        ]
        fields = {f"field{n}": factor for n in range(200)}
        variants[-1].status = "overflow" if name == "b" else "ok"
        made.result(*variants, environment=fields, workload={"kind": "mlp"} | fields).save(f"{name}.json")
    status, out, err = cli("compare", "a.json", "b.json", "--fail-over=5%")
    text = screen(out, err)
    assert status == 1 and names(text.partition("a.json")[0], "slower 20 9.44 3.44 ms") and "OVERFLOW in v19" in text
    assert unshown(text, "difference") and names(err.splitlines()[-1], "error 18")


def test_a_sweep_of_thousands_of_points(shown):
    axes = {"batch": list(range(1, 101)), "seq_len": list(range(1, 31)), "device": [f"gpu{n}" for n in range(2)]}
    points = [
        Point(
            **{"index": index, "values": {"batch": b, "seq_len": s}, "device": d, "backend": "best", "fusion": "full"},
            **{"status": "ok", "source": "predicted", "time_us": 1e3 + b * s, "tokens_per_s": b * s, "memory_bytes": b},
            notes=[f"Note {chr(65 + s)} {LONG}"],
        )
        for index, (b, s, d) in enumerate(itertools.product(*axes.values()))
    ]
    for point, status in zip(points[3000:], ["wrong", "overflow", "too_large", "invalid"] * 50, strict=False):
        point.status, point.reason = status, f"reason {status} {point.index}"
    devices = {name: {"source": "predicted", "gpu": LONG} for name in axes["device"]}
    out, err = shown(sweep_screen(Sweep(fingerprint="", axes=axes, devices=devices, points=points)))
    text = screen(out, err)
    assert names(text.partition("6,000 points")[0], "3,000 tokens/s 4.00 ms batch=100 seq_len=30")
    assert [text.count(f"reason {status} ") for status in ("wrong", "overflow", "too_large")] == [1, 1, 1]
    rows = [line.split() for line in out.splitlines() if re.match(r"\d+  ", line)]
    assert len(rows) + unshown(text, "point") == 6000 and {row[2] for row in rows} == {"gpu0", "gpu1"}


def test_a_sweep_leads_with_its_finding_and_a_second_run_says_that_nothing_ran(cli):
    arguments = ("sweep", *TINY, "--over=batch=1,64")
    _, out, err = cli(*arguments)
    assert "batch=64" in out.splitlines()[0] and len(err.splitlines()) == 1
    assert "Nothing ran" in screen(*cli(*arguments)[1:])


@pytest.mark.parametrize("command", [("run", "--set"), ("sweep", "--over")], ids=lambda command: command[0])
def test_experts_that_cannot_run_in_fp8_are_told_before_the_routine_notes(cli, command):
    sizes = ("--set=mode=decode", "--set=batch=32", "--set=layers=2", "--set=tensor_parallel=4")
    options = ("--dtype=bf16,fp8", "--backend=best", "--device=h100", "--no-error")
    _, _, err = cli(command[0], "mixtral-8x7b", command[1], "experts.routing=1", *sizes, *options)
    told = " ".join(err.split())
    assert "a grouped GEMM has no FP8 kernel" in told.partition("Routing follows")[0]


def test_a_budgets_gain_is_against_the_workloads_own_dtype(cli):
    sizes = ("--set=batch=8", "--set=widths=[2048,2048,2048]", "--dtype=fp32,fp16,int8")
    _, out, _ = cli("run", "mlp", *sizes, "--error-budget=0.5", "--device=h100")
    assert "as fast as best/full/fp16" in " ".join(out.partition("Workload")[0].split())
