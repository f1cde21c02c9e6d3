"""The commands and the Python objects show a recorded program's result, with torch/eager as its baseline."""

import json
import re

import pytest

import gemmscope
from engine.analysis.summary import fold_steps
from engine.base.units import time_text
from engine.result.schema import StepResult, Variant
from engine.tools.standing import leaders, subject
from tests.programs import BLOCKS, WIDTH, decoder, predicted

QUICK = ("--device", "h100", "--no-error")


@pytest.fixture
def saved(tmp_path):
    def save(tokens=8192):
        decoder(tokens).save(path := tmp_path / f"decoder{tokens}.json")
        return path

    return save


def prose(*texts):
    return " ".join(" ".join(texts).split())


def test_the_screen_answers_for_a_program(run_cli, saved):
    status, out, err = run_cli(saved(), *QUICK)
    lines, text = (out + err).splitlines(), prose(out)
    eager, _, best = predicted().variants
    unknown = next(step for step in eager.steps if step.kind == "other")
    assert status == 0
    assert len(lines) <= 40
    assert max(map(len, out.splitlines())) <= 100
    assert f"as fast as torch/eager/bf16 ({time_text(eager.time_us)})" in text
    assert f"{(BLOCKS * (12 * WIDTH + 1) + 1024) * WIDTH / 1e6:.3g}M parameters" in text
    assert f"launching takes {time_text(eager.host_time_us)}" in text
    assert 0 < unknown.time_us / eager.steps_time_us < 0.1
    assert re.search(r"take (under 1|\d)% of torch/eager/bf16, priced by their bytes: special_i0e", text)
    assert f"1 of {len(best.steps)} steps stays PyTorch's" in text
    assert f"best/full/bf16 saves {time_text(eager.steps_time_us - best.steps_time_us)}" in text
    assert "layers.*.mlp.down" in text


@pytest.mark.parametrize(("tokens", "limit"), [(8, "host"), (65536, "GPU")])
def test_the_verdict_follows_the_size(tokens, limit):
    assert f"The {limit} limits torch/eager/bf16" in repr(predicted(tokens))


def test_no_table_lists_a_repeated_block_twice(run_cli, saved):
    _, out, _ = run_cli(saved(), *QUICK, "--details")
    assert "Time saved against eager" in out
    assert "Time saved against framework" not in out
    _, out, _ = run_cli(saved(), *QUICK, "--details", "--backend", "torch")
    assert {line.split(".")[1][0] for line in out.splitlines() if line.startswith("layers.")} == {"*"}


def test_nested_blocks_fold_by_the_numbers_that_differ():
    layers = [f"{side}.{stage}.resnets.{block}" for side in ("down", "up") for stage in (0, 1) for block in (0, 1)]
    steps = [
        StepResult(name=f"{layer}.conv", layer=layer, kind="convolution", source="predicted", time_us=time_us)
        for layer, time_us in zip(layers, (1, 1, 2, 2, 1, 1, 1, 1), strict=True)
    ]
    folded = fold_steps(Variant(id="v", source="predicted", steps=steps))
    names = {"down.0.resnets.*.conv": 2, "down.1.resnets.*.conv": 2, "up.*.resnets.*.conv": 4}
    assert {step.name: step.calls for step in folded} == names


def test_savings_against_eager_add_up_to_the_difference():
    eager, *ours = predicted().variants
    for variant in ours:
        entries = [each for each in variant.savings if each.baseline == "eager"]
        assert {"packing", "norm"} <= {each.rule for each in entries}
        saved_us = sum(each.before.time_us - each.after.time_us for each in entries)
        assert saved_us == pytest.approx(eager.steps_time_us - variant.steps_time_us)


def test_eager_comes_before_framework_as_the_baseline():
    result = gemmscope.profile(decoder(), device="h100", fusion="eager,framework,full", error=False)
    assert subject(result).id == leaders(result)[1].id == "torch/eager/bf16"


def test_eager_stays_the_baseline_when_it_wins():
    result = gemmscope.profile(decoder(), device="h100", fusion="eager,none,full", error=False)
    eager, *ours = result.variants
    result = result.model_copy(update={"variants": [eager.model_copy(update={"time_us": 1.0}), *ours]})
    assert [each.id for each in leaders(result)] == [eager.id, min(ours, key=lambda each: each.time_us).id]


def test_compare_matches_pytorchs_calls_with_what_they_became(cli, tmp_path):
    predicted().save(path := tmp_path / "result.json")
    _, out, _ = cli("compare", f"{path}#torch/eager/bf16", f"{path}#best/full/bf16", "--format", "json")
    (pair,) = json.loads(out)["pairs"]
    assert pair["a"]["matched_share"] == pair["b"]["matched_share"] == pytest.approx(1)
    assert "layers.*.mlp" in cli("compare", f"{path}#torch/eager/bf16", f"{path}#best/full/bf16")[1]


def test_a_sweep_starts_from_eager():
    options = {"device": "h100", "error": False}
    points = gemmscope.sweep(decoder(8), dtype="bf16,fp32", **options).points
    assert {(each.backend, each.fusion, each.status) for each in points} == {("torch", "eager", "ok")}
    assert all("The host limits" in " ".join(each.notes) for each in points)
    points = gemmscope.sweep(decoder(8), backend="torch,best", fusion="eager,full", **options).points
    assert [each.status for each in points] == ["ok", "invalid", "invalid", "ok"]


def test_an_error_budget_saves_a_plan_that_runs(run_cli, saved, tmp_path):
    options = ("--device", "h100", "--dtype", "fp32,fp16", "--error-budget", 0.01)
    assert run_cli(saved(8), *options, "--out", tmp_path / "found.json")[0] == 0
    assert gemmscope.load(tmp_path / "found.plan.yaml") == decoder(8).model_copy(update={"dtype": "fp16"})


def test_a_capture_is_refused_with_the_way_out(cli, saved):
    status, _, err = cli("trace", "capture", saved())
    assert (status, "torch.profiler" in err) == (2, True)
