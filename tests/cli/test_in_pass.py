"""The terminal shows each step's time in the pass where a result has it, and says so."""

import io
import json

import pytest
from rich.console import Console

import engine
import gemmscope
from engine.analysis.summary import fold_steps
from engine.base.errors import MachineError
from engine.base.units import time_text
from engine.cli.report import print_report
from engine.result.floors import floors_us
from engine.runner.predictor import Predictor
from tests.helpers import ROOT, bert_with_times_in_the_pass, gemm_list, small, timed_alone


@pytest.fixture(scope="module")
def result():
    return bert_with_times_in_the_pass()


def test_equal_steps_still_fold_and_have_their_mean(result):
    variant = result.variants[0]
    add = next(step for step in fold_steps(variant) if step.name == "attn.residual")
    assert add.calls == 12 and add.total_us == pytest.approx(sum(step.in_pass_us for step in add.steps))
    assert add.first.time_us == pytest.approx(add.total_us / 12)
    assert sum(step.total_us for step in fold_steps(variant)) == pytest.approx(variant.in_pass_us)


def test_the_details_give_both_times_and_the_energy(result):
    text, variant = io.StringIO(), result.variants[0]
    print_report(result.model_copy(update={"variants": result.variants[:5]}), Console(file=text, width=220))
    lines = text.getvalue().splitlines()
    assert f"Steps of {variant.id}, measured in the pass" in text.getvalue() and "1.25 J" in text.getvalue()
    add = next(step for step in fold_steps(variant) if step.name == "attn.residual")
    row = next(line for line in lines if line.startswith("attn.residual"))
    assert row.index(time_text(add.first.time_us)) < row.index(time_text(add.steps[0].time_us))


def test_the_table_of_steps_has_both_times(result):
    table = result.to_frame().query("variant == @result.variants[0].id")
    assert table["in_pass_us"].sum() == pytest.approx(result.variants[0].in_pass_us)
    assert table["time_us"].sum() == pytest.approx(result.variants[0].steps_time_us)


def test_an_export_lays_the_times_in_the_pass_end_to_end(result, cli, tmp_path):
    result.save(tmp_path / "r.json")
    assert cli("trace", "export", f"r.json#{result.variants[0].id}", "--out", "t.json")[0] == 0
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert "measured in the pass" in events[0]["args"]["name"]
    end_us = max(event["ts"] + event["dur"] for event in events if "dur" in event)
    assert end_us == pytest.approx(result.variants[0].in_pass_us, rel=1e-3)


def test_times_in_the_pass_are_compared_only_with_their_like(result):
    def slower_steps(other):
        pair = gemmscope.compare(other, result).pairs[0]
        return pair.b.steps_source, sum(match.per_call.verdict == "slower" for match in pair.matches)

    alone = timed_alone(engine.Result.load(ROOT / "traces" / "bert.json"))
    assert slower_steps(alone) == ("measured alone", 0)
    assert slower_steps(bert_with_times_in_the_pass(slowdown=1)) == ("measured in the pass", 24)


def test_a_device_that_cannot_time_the_pass_says_why_and_the_run_goes_on(monkeypatch):
    def refuse(self, plan, timing):
        raise MachineError("another profiler holds CUPTI")

    monkeypatch.setattr(Predictor, "in_pass", refuse)
    (variant,) = engine.profile(small("mlp"), device="h100", backend="cublas", error=False).variants
    assert variant.sustained_time_us > 0 and variant.in_pass_us is None
    assert any("not in the pass: another profiler holds CUPTI" in note for note in variant.notes)


def test_a_predicted_list_slows_down_under_load_by_its_weighted_arithmetic():
    def slowdown(thin_calls):
        rows = {"m": 8192, "n": 8192, "k": 4096}, {"m": 1, "n": 8192, "k": 8192, "count": thin_calls}
        (variant,) = engine.profile(gemm_list(*rows), device="h100", backend="cublas", error=False).variants
        return variant.sustained_time_us / variant.time_us

    assert slowdown(1) > 1.1 and slowdown(1000) == pytest.approx(1)


@pytest.mark.parametrize("device", ["h100", "a100", "b200", "l40s"])
def test_no_predicted_step_passes_the_roofline(device):
    for variant in engine.profile("bert", device=device, error=False).variants:
        for step in variant.steps:
            floors = floors_us(step.useful_flops, step.bytes, step.dram_bytes, step.dtype, variant.roofline)
            assert max(floors) < 1.05 * step.time_us, (variant.id, step.name)


def test_a_share_that_was_capped_alone_is_worked_out_afresh_in_the_pass():
    variant = engine.Result.load(ROOT / "traces" / "llama3-8b-decode.json").variants[3]
    capped = [each.first for each in fold_steps(variant) if each.steps[0].roofline_share == 1]
    assert capped
    for step in capped:
        least_us = max(floors_us(step.useful_flops, step.bytes, step.dram_bytes, step.dtype, variant.roofline))
        assert step.roofline_share == pytest.approx(min(1, least_us / step.time_us))
