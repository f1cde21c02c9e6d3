"""Worked examples for the tables that the dashboard draws."""

import re
from math import isnan

from engine.analysis.breakdown import folded_step_table, kernel_name_table, layer_totals, shown_step_table, totals
from engine.analysis.context import headline, note_lines, workload_fields
from engine.analysis.convolutions import convolution_lines, fastest_at_convolutions, fold_convolutions
from engine.analysis.error_summary import covered_error
from engine.analysis.folded_savings import baselines
from engine.analysis.precision import error_table, first_failures
from engine.analysis.savings import refusals, saved_by_site, saving_table, total_saved, waterfall
from engine.analysis.summary import fold_steps
from engine.result.frame import step_table
from engine.result.gemm_shape import GemmShape
from engine.result.schema import (
    ConvolutionResult,
    ErrorCoverage,
    LayerResult,
    Result,
    Saving,
    SiteCost,
    StepResult,
    Variant,
)


def step(name, kind="gemm", **fields):
    return StepResult(name=name, layer=name.split(".")[0], kind=kind, source="measured", **fields)


def variant(id="v", **fields):
    return Variant(id=id, source="measured", **fields)


def saving(site, rule, before_us, after_us, **fields):
    before, after = SiteCost(time_us=before_us, kernels=2, bytes=8), SiteCost(time_us=after_us, kernels=1, bytes=4)
    return Saving(site=site, layer=site.split(".")[0], rule=rule, before=before, after=after, **fields)


def test_totals_weigh_calls_and_an_unknown_term_makes_them_unknown():
    steps = [step("a.x", time_us=2, count=3), step("a.y", "norm", time_us=1), step("b.x", time_us=5), step("b.y")]
    a, b = totals(shown_step_table([variant(steps=steps)]), "time_us", "layer")["value"]
    assert a == 7
    assert isnan(b)


def test_the_largest_layers_keep_their_order_and_the_unknown_one():
    steps = [step("a", time_us=4), step("b", time_us=1), step("c"), step("d", time_us=2, count=5)]
    kept = layer_totals(shown_step_table([variant(steps=steps)]), "time_us", 3)
    assert (list(kept.table["layer"]), kept.shown, kept.total) == (["a", "c", "d"], 3, 4)


def test_a_share_is_of_all_steps_and_not_of_those_shown():
    steps = [step("a.x", time_us=3), step("b.x", time_us=3), step("b.y", time_us=2)]
    folded = folded_step_table(variant(steps=steps), 1)
    assert folded.table[["step", "calls", "total_us", "share"]].to_numpy().tolist() == [["x", 2, 6, 0.75]]
    assert folded.total == 2


def test_kernel_names_count_every_launch():
    steps = [step("a", kernel_names=["split", "sum"]), step("b", kernel_names=["sum", "sum"], count=2), step("c")]
    assert kernel_name_table(variant(steps=steps), 9).table.to_numpy().tolist() == [
        ["sum", 5, 2, "a"],
        ["split", 1, 1, "a"],
    ]


def test_a_gain_does_not_hide_a_loss():
    fused = variant(
        savings=[
            saving("a.up", "bias", 10, 6, outcome="faster", count=2),
            saving("b.up", "bias", 10, 11, outcome="slower"),
        ]
    )
    fused.steps_time_us, sites = 23, saved_by_site(fused, "none", 9).table
    assert sites[["name", "time_us", "time_us_gain", "time_us_loss"]].to_numpy().tolist() == [
        ["up (2 sites)", 7, 8, -1]
    ]
    rules = waterfall(fused, "none").drop(columns="is_total").to_numpy().tolist()
    assert rules == [["none", 0, 30, 0], ["bias", 30, 23, 1], ["v", 0, 23, 0]]
    assert total_saved(fused, "none") == {"time_us": 7, "kernels": 3, "bytes": 12}
    assert list(saving_table(fused, "none", 1).table["outcome"]) == ["slower"]


def test_a_site_keeps_its_saving_when_only_a_stage_on_the_way_is_wrong():
    fused = variant(savings=[saving("a.up", "bias", 10, None), saving("a.up", "activation", None, 6)])
    fused.steps_time_us = 6
    assert list(waterfall(fused, "none")["to_us"].fillna(-1)) == [10, -1, -1, 6]
    assert total_saved(fused, "none")["time_us"] == 4


def test_refusals_group_by_rule_and_reason():
    fused = variant(savings=[saving(site, "bias", 1, 1, outcome="not_fused", reason="no") for site in "ab"])
    assert refusals(fused, "none") == {("bias", "no"): ["a", "b"]}
    assert saving_table(fused, "none", 9).total == 0


def test_each_baseline_counts_only_its_own_entries():
    both = [saving("a.up", "activation", 8, 5), saving("a.up", "gate", 5, 5, outcome="not_fused", reason="no")]
    repeated = [entry.model_copy(update={"baseline": "framework"}) for entry in both]
    forgone = saving("a.scores", "attention", 2, 9, baseline="framework")
    fused = variant(savings=[saving("a.up", "bias", 10, 8), *both, *repeated, forgone], steps_time_us=14)
    assert baselines(fused) == ["framework", "none"]
    for baseline, rules, sites in (
        ("none", {"bias": 2, "activation": 3, "gate": 0}, [5]),
        ("framework", {"activation": 3, "gate": 0, "attention": -7}, [3, -7]),
    ):
        steps = waterfall(fused, baseline)[1:-1]
        assert dict(zip(steps["name"], steps["from_us"] - steps["to_us"], strict=True)) == rules
        assert list(saved_by_site(fused, baseline, 9).table["time_us"]) == sites
        assert total_saved(fused, baseline)["time_us"] == sum(sites)
        assert saving_table(fused, baseline, 9).table["time_us"].sum() == sum(sites)
        assert refusals(fused, baseline) == {("gate", "no"): ["a.up"]}


def test_steps_fold_only_on_one_backend_and_the_odd_one_keeps_its_full_name():
    steps = [step("a.x", backend="hgemm"), step("b.x", backend="hgemm"), step("c.x", backend="cublas")]
    best = variant(backend="best", steps=steps)
    assert [(s.name, s.calls) for s in fold_steps(best)] == [("x", 2), ("c.x", 1)]
    assert step_table([best])[["backend", "step_backend"]].iloc[-1].tolist() == ["best", "cublas"]


def convolution(site, im2col_us, gemm_us, cudnn_us, **fields):
    times = {"im2col_us": im2col_us, "gemm_us": gemm_us, "cudnn_us": cudnn_us}
    shape = {"kernel": [3, 3], "gemm": GemmShape(m=8, n=8, k=72)}
    return ConvolutionResult(site=site, layer=site, source="measured", **shape, **times, **fields)


def numbers(line):
    return [float(word) for word in re.findall(r"\b\d+(?:\.\d+)?\b", line)]


def test_convolutions_fold_and_say_where_im2col_pays():
    times = {"a": (4, 5, 6), "b": (1, 5, 8), "c": (4, 5, 6), "d": (50, 50, 100.5), "e": (1, None, 8)}
    entries = [*(convolution(site, *us) for site, us in times.items()), convolution("f", 1, 5, None, reason="absent")]
    folded = fold_convolutions(variant(convolutions=entries))
    assert [(c.site, c.calls, c.verdict, c.saved_us) for c in folded] == [
        ("a", 2, "loses", -6),
        ("b", 1, "pays", 2),
        ("d", 1, "ties", 0.5),
        ("e", 1, "unknown", None),
        ("f", 1, "unknown", None),
    ]
    pays, loses, untimed = convolution_lines(folded, "us")
    assert ("pays" in pays, numbers(pays)) == (True, [1, 6, 2])
    assert ("loses" in loses, numbers(loses)) == (True, [2, 6, 6])
    assert "cuDNN" in untimed and "absent" in untimed


def test_a_convolution_without_im2col_is_no_verdict_on_im2col():
    times = {"direct": (0, 5, 8), "slower": (0, 9, 8), "buffered": (4, 5, 6)}
    folded = fold_convolutions(variant(convolutions=[convolution(site, *us) for site, us in times.items()]))
    assert [c.verdict for c in folded] == ["not needed", "not needed", "loses"]
    lines = convolution_lines(folded, "us")
    assert [(line.startswith("im2col"), "loses" in line, numbers(line)) for line in lines] == [
        (True, True, [1, 1, 3]),
        (False, False, [1, 2, 3]),
        (False, True, [1, 2, 1]),
    ]


def test_each_dtype_compares_its_fastest_gemms_with_cudnn():
    rivals = [("wrong", "fp16", None), ("slow", "fp16", 9), ("fast", "fp16", 5), ("wide", "fp32", 20)]
    variants = [variant(id, dtype=dtype, convolutions=[convolution("a", 1, us, 8)]) for id, dtype, us in rivals]
    assert [v.id for v in fastest_at_convolutions([*variants, variant("bare", dtype="fp16")])] == ["fast", "wide"]


def test_nested_workload_fields_are_listed():
    workload = {"batch": 2, "notes": [], "window": None, "experts": {"top_k": 2, "dense_layers": [0]}}
    assert workload_fields(Result(workload=workload)) == {
        "batch": "2",
        "experts.top_k": "2",
        "experts.dense_layers": "[0]",
    }


def test_depth_lines_up_fused_and_unfused_steps():
    unfused = variant("none", steps=[step(name, covers=[name]) for name in "abc"])
    fused = variant("fused", steps=[step("a", covers=["a", "b"]), step("c", covers=["c"])])
    assert list(error_table([unfused, fused], 9).table["depth"]) == [1, 2, 3, 2, 3]


def test_failures_and_the_worst_errors_survive_a_cut():
    steps = [step("a"), step("b", error=0.1), step("c", error=0.2), *(step(n, status="overflow") for n in "de")]
    errors = error_table([variant(steps=steps)], 3).table
    assert list(errors["name"]) == ["c", "d", "e"]
    assert list(first_failures(errors)["name"]) == ["d"]


def test_a_result_in_words():
    noted = [step("a", notes=["tanh"]), step("b", notes=["tanh"])]
    variants = [variant("v", notes=["all", "mine"], steps=noted), variant("w", notes=["all"])]
    result = Result(workload={"name": "bert"}, environment={"gpu": "H100"}, variants=variants)
    assert headline(result) == "bert, measured on H100"
    assert note_lines(result) == ["all", "v: mine", "v, a and 1 more: tanh"]


def test_an_error_pass_that_stops_short_gives_its_last_layer():
    errors = {"a": 0.1, "b": 0.3, "c": None}
    layers = [LayerResult(name=name, source="measured", accumulated_error=error) for name, error in errors.items()]
    short = {"layers": layers, "error_coverage": ErrorCoverage(source="predicted", layers_covered=2, layers_total=3)}
    found = covered_error(variant(**short))
    assert (found.error, found.layer) == (0.3, "b")
    assert "2 of 3" in found.reason
    assert covered_error(variant(**short), is_list=True) is None
    assert covered_error(variant(**short, error=0.4)) is None
    assert covered_error(variant(**short, status="overflow")) is None
    assert covered_error(variant(layers=layers)) is None
