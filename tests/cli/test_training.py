"""The terminal, Python and the exports show a training step's phases, memory and gradients."""

import csv
import io
import json

import pytest

import gemmscope
from engine.analysis.chrome_trace import chrome_trace
from engine.analysis.summary import fold_steps
from engine.base.units import size_text, time_text
from engine.tools.standing import subject
from tests.cli.test_screens import screen
from tests.training.results import TINY, phase_us, step, tiny, too_large

PHASES = ("forward", "backward", "optimizer")
QUICK = ("gpt2", "--device=h100", "--set=mode=train")
SETTINGS = [f"--set={key}={value}" for key, value in (TINY | {"micro_batches": 3}).items()]


def test_one_screen_has_the_phases_the_layers_the_memory_and_the_gradients(run_cli):
    status, out, err = run_cli(*QUICK, *SETTINGS)
    text, variant = screen(out, err), subject(tiny())
    assert status == 0
    for phase in PHASES:
        assert f"{phase} {time_text(phase_us(variant, phase))}" in text
    blocks = [each for each in variant.steps if each.layer in ("layer0", "layer1")]
    times = (time_text(sum(3 * each.time_us for each in blocks if each.phase == phase)) for phase in PHASES[:2])
    assert f"layer0 to layer1 (2) {' '.join(times)}" in text
    assert f"{variant.tokens_per_s:,.0f}" in text
    assert f"peaks at {size_text(variant.memory_bytes)} in {variant.memory.peak_step}: weights" in text
    assert f"largest batch that fits is {variant.memory.largest_batch:,}" in text
    assert f"{max(each.gradient_error or 0 for each in variant.layers):.1e} against float64, predicted" in text
    assert "Top advice" in text


def test_a_step_that_does_not_fit_says_by_how_much_and_what_would(run_cli):
    status, out, err = run_cli(
        *QUICK, "--no-error", "--dtype=bf16", "--set=layers=2", "--set=vocab=50304", "--set=batch=512"
    )
    memory, text = too_large().variants[0].memory, screen(out, err)
    assert status == 0
    assert f"It is {size_text(memory.peak_bytes + memory.reserved_bytes - memory.device_bytes)} too large" in text
    assert "to fit, run each step as" in text


def test_the_details_and_the_csv_count_the_optimizers_ops(run_cli):
    _, details, _ = run_cli(*QUICK, *SETTINGS, "--no-error", "--details")
    assert "adamw+adamw" not in details
    assert all(title in details for title in ("Each phase, predicted", "Memory at its peak", "Layers of best/full"))
    rows = list(csv.DictReader(io.StringIO(run_cli(*QUICK, *SETTINGS, "--no-error", "--format=csv")[1])))
    weights = sum(row["phase"] == "optimizer" for row in rows if row["fusion"] == "none")
    assert (rows[-1]["name"], rows[-1]["ops"]) == ("optimizer.adamw", f"adamw x{weights}")


def test_unfused_updates_fold_over_the_layers():
    folded = {each.name: each.calls for each in fold_steps(tiny().variants[0])}
    assert folded["optimizer.layer*.attn.qkv.weight"] == 2


def test_python_shows_the_same():
    result, variant = tiny(), subject(tiny())
    assert all(word in repr(result) for word in (*PHASES, "tokens/s", "MFU", "largest batch", "saved activations"))
    assert "Gradients err most" in result._repr_html_()
    rows = result.to_frame().query("variant == @variant.id")
    held = rows.filter(like="held_").sum(axis="columns")
    assert (held.max(), rows["name"][held.idxmax()]) == (variant.memory_bytes, variant.memory.peak_step)
    errors = rows.groupby("layer")["layer_gradient_error"].first().dropna().to_dict()
    assert errors == {each.name: each.gradient_error for each in variant.layers if each.gradient_error}


def test_python_shows_a_large_batch_whole():
    workload = gemmscope.load("mlp", mode="train")
    result = gemmscope.profile(workload, device="h100", backend="cublaslt", fusion="framework", error=False)
    assert f"fits is {result.variants[0].memory.largest_batch:,}." in repr(result)


def test_the_export_has_a_track_of_phases():
    variant = subject(tiny())
    events = json.loads(chrome_trace(tiny().model_copy(update={"variants": [variant]})))["traceEvents"]
    (track,) = (each["tid"] for each in events if each["args"].get("name") == "phases")
    found = {each["name"]: each["dur"] for each in events if each.get("tid") == track and each["ph"] == "X"}
    assert found == pytest.approx({phase: phase_us(variant, phase) for phase in PHASES}, abs=0.1)


def test_a_sweep_counts_every_micro_batch():
    over = {"micro_batches": [1, 4], "recompute": ["none", "full"], "lora.rank": [4]}
    points = gemmscope.sweep(step(**TINY), over=over, device="h100", error=False).to_frame()
    assert list(points["status"]) == ["ok"] * 4
    samples = points["samples_per_s"] * points["time_us"] / 1e6
    assert list(samples) == pytest.approx([2, 2, 8, 8])
    assert list(points["tokens_per_s"]) == pytest.approx(list(32 * points["samples_per_s"]))
    assert points["memory_bytes"][1] < points["memory_bytes"][0]
