"""The terminal and Python's prompt tell how a model is split, and which of its time is predicted."""

import json
from pathlib import Path

import pytest

from engine.analysis.collectives import collective_totals
from engine.analysis.launches import eager_pass_us
from engine.base.units import time_text
from engine.cli.output import drawn
from engine.cli.report import print_report
from engine.cli.run_screen import run_screen
from engine.result.parallel import is_wait, own_steps, parallel_lines
from engine.tools.standing import leaders
from tests.sharding.results import as_measured, predicted
from tests.sharding.splits import SPLITS


def test_a_screen_gives_each_part_of_the_time():
    result = predicted("train stages")
    winner, screen = leaders(result)[0], run_screen(result, None)
    (workload, text), split = screen.context, winner.parallel
    assert "pipeline_parallel 2, data_parallel 2" in workload
    assert f"busiest of 4 GPUs (stage 2 of 2) computes for {time_text(split.compute_us)}, predicted" in text
    assert "memory is that of stage 1" in text and time_text(split.exposed_us) in text
    assert f"bubble is {time_text(split.bubble_us)} ({split.bubble_us / winner.time_us:.0%})" in text


def test_the_rule_of_overlap_is_told_only_where_something_overlaps():
    hidden, exposed = (predicted(name).variants[0] for name in ("train full", "train tensor"))
    text = " ".join(parallel_lines(hidden))
    assert f"takes {time_text(hidden.parallel.communication_us)}, of which" in text and "beside the kernels" in text
    text = " ".join(parallel_lines(exposed))
    assert "all of it exposed" in text and "beside" not in text and "bubble" not in text
    rounded = exposed.parallel.model_copy(update={"exposed_us": exposed.parallel.exposed_us * (1 - 1e-15)})
    assert " ".join(parallel_lines(exposed.model_copy(update={"parallel": rounded}))) == text


def test_a_measurement_does_not_claim_its_waits():
    result = as_measured(predicted("stages"))
    for text in (run_screen(result, None).finding, repr(result).splitlines()[0], repr(result.variants[0])):
        assert "measured on" in text and "with predicted waits" in text
    assert all(line in repr(result) for line in parallel_lines(leaders(result)[0]))


@pytest.mark.parametrize("name", SPLITS)
def test_the_collectives_add_up_to_the_communication(name):
    variant = predicted(name).variants[0]
    rows = collective_totals(variant)
    assert sum(row.time_us for row in rows) == pytest.approx(variant.parallel.communication_us)
    assert sum(row.exposed_us for row in rows) == pytest.approx(variant.parallel.exposed_us)
    assert all(row.low_us < row.time_us < row.high_us for row in rows)


def test_details_fold_the_buckets_of_gradients_into_one_row(cli):
    options = ("--set", "mode=train", "--set", "layers=4", "--set", "data_parallel=8", "--backend", "cublas")
    status, out, _ = cli("run", "gpt2", *options, "--device", "h100", "--no-error", "--details", "--out", "a.json")
    steps = json.loads(Path("a.json").read_text())["variants"][0]["steps"]
    buckets = [step for step in steps if step["kind"] == "communication"]
    (row,) = out.partition("Collectives of")[2].partition("\n\n")[0].splitlines()[3:]
    assert status == 0 and len({step["time_us"] for step in buckets}) > 1
    assert row.split()[:5] == ["all_reduce", "data", "backward", "8", str(len(buckets))]
    assert row.endswith(time_text(sum(step["time_us"] - step["overlap_us"] for step in buckets)))


def test_details_have_no_collectives_table_titled_as_measured():
    text = drawn(lambda console: print_report(as_measured(predicted("both")), console))
    titles = [line for line in text.splitlines() if line.startswith("Collectives of")]
    assert titles and all("predicted" in title and "measured" not in title for title in titles)


def test_a_wait_is_no_launch():
    variant, host_us = predicted("stages").variants[0], 1e6
    assert any(map(is_wait, variant.steps))
    assert eager_pass_us(variant.steps, host_us) // host_us == len(own_steps(variant))


def test_an_export_lays_out_only_the_exposed_time(cli):
    result = predicted("train full")
    result.save("a.json")
    variant = result.variants[0]
    assert cli("trace", "export", f"a.json#{variant.id}", "--out", "t.json")[0] == 0
    sent = [
        each for each in json.loads(Path("t.json").read_text())["traceEvents"] if each.get("cat") == "communication"
    ]
    assert sum(each["dur"] for each in sent) == pytest.approx(variant.parallel.exposed_us, abs=1e-3 * len(sent))
    hidden_us = sum(each["args"]["us hidden each"] * each["args"]["calls"] for each in sent)
    assert hidden_us == pytest.approx(variant.parallel.communication_us - variant.parallel.exposed_us)
    assert {(each["args"]["source"], each["args"]["ranks"]) for each in sent} == {("predicted", 4)}
