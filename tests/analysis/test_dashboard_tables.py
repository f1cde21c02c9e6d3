"""Worked examples for the tables that the dashboard draws."""

from math import isnan

from engine.analysis.breakdown import folded_step_table, kernel_name_table, layer_totals, totals
from engine.analysis.context import headline, note_lines
from engine.analysis.precision import error_table, first_failures
from engine.analysis.savings import refusals, saved_by_rule, saved_by_site, saving_table, total_saved
from engine.analysis.tables import step_table
from engine.result.schema import Result, Saving, SiteCost, StepResult, Variant


def step(name, kind="gemm", **fields):
    return StepResult(name=name, layer=name.split(".")[0], kind=kind, source="measured", **fields)


def variant(id="v", **fields):
    return Variant(id=id, source="measured", **fields)


def saving(site, rule, before_us, after_us, **fields):
    before, after = SiteCost(time_us=before_us, kernels=2, bytes=8), SiteCost(time_us=after_us, kernels=1, bytes=4)
    return Saving(site=site, layer=site.split(".")[0], rule=rule, before=before, after=after, **fields)


def test_totals_weigh_calls_and_an_unknown_term_makes_them_unknown():
    steps = [step("a.x", time_us=2, count=3), step("a.y", "norm", time_us=1), step("b.x", time_us=5), step("b.y")]
    a, b = totals(step_table([variant(steps=steps)]), "time_us", "layer")["value"]
    assert a == 7
    assert isnan(b)


def test_the_largest_layers_keep_their_order_and_the_unknown_one():
    steps = [step("a", time_us=4), step("b", time_us=1), step("c"), step("d", time_us=2, count=5)]
    kept = layer_totals(step_table([variant(steps=steps)]), "time_us", 3)
    assert (list(kept.table["layer"]), kept.shown, kept.total) == (["a", "c", "d"], 3, 4)


def test_a_share_is_of_all_steps_and_not_of_those_shown():
    steps = [step("a.x", time_us=3), step("b.x", time_us=3), step("b.y", time_us=2)]
    folded = folded_step_table(variant(steps=steps), 1)
    assert folded.table[["step", "calls", "total_us", "share"]].to_numpy().tolist() == [["x", 2, 6, 0.75]]
    assert folded.total == 2


def test_kernel_names_count_every_launch():
    steps = [step("a", kernel_names=["split", "sum"]), step("b", kernel_names=["sum", "sum"], count=2), step("c")]
    assert kernel_name_table(variant(steps=steps)).to_numpy().tolist() == [["sum", 5, 2, "a"], ["split", 1, 1, "a"]]


def test_a_gain_does_not_hide_a_loss():
    fused = variant(
        savings=[
            saving("a.up", "bias", 10, 6, outcome="faster", count=2),
            saving("b.up", "bias", 10, 11, outcome="slower"),
        ]
    )
    for table, name in ((saved_by_rule(fused), "bias"), (saved_by_site(fused, 9).table, "up (2 sites)")):
        assert table[["name", "time_us", "time_us_gain", "time_us_loss"]].to_numpy().tolist() == [[name, 7, 8, -1]]
    assert total_saved(fused) == {"time_us": 7, "kernels": 3, "bytes": 12}
    assert list(saving_table(fused, 1).table["outcome"]) == ["slower"]


def test_a_site_keeps_its_saving_when_only_a_stage_on_the_way_is_wrong():
    fused = variant(savings=[saving("a.up", "bias", 10, None), saving("a.up", "activation", None, 6)])
    assert saved_by_rule(fused)[["time_us", "time_us_gain", "time_us_loss"]].isna().all(axis=None)
    assert total_saved(fused)["time_us"] == 4


def test_refusals_group_by_rule_and_reason():
    fused = variant(savings=[saving(site, "bias", 1, 1, outcome="not_fused", reason="no") for site in "ab"])
    assert refusals(fused) == {("bias", "no"): ["a", "b"]}
    assert saving_table(fused, 9).total == 0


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
