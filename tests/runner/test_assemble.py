"""Totals and savings, from timings that are made up here so that the right sums are known."""

import pytest

from engine.analysis.folded_savings import Saved, against
from engine.analysis.summary import has_wrong_kernel
from engine.plan.timing import PlanTiming, Timing
from engine.result.schema import Result, Roofline
from engine.runner.assemble import assemble
from tests.helpers import gemm_list, plan_of, small

ROOFLINE = Roofline(peak_tflops={"fp16": 100}, bandwidth_gbs=1000, source="measured")
ROW = {"name": "up", "m": 1000, "n": 1000, "k": 1000, "bias": True, "activation": "relu", "residual": True, "count": 3}
TIMES = {"gemm": 40, "bias": 5, "relu": 4, "residual": 6, "gemm+bias": 41, "gemm+bias+relu": 50}


def variant_of(plan, times, whole=None, roofline=ROOFLINE, **more):
    def timing(step):
        time_us = times["+".join(op.label for op in step.ops)]
        return Timing(time_us, kernels=2 if step.gemm else 1, spread_us=0.1, failure=None if time_us else "it is off")

    steps = {step: timing(step) for partition in plan.partitions for stage in partition.stages for step in stage}
    return assemble(plan, PlanTiming("measured", "test", 1 << 30, roofline, steps, whole, **more), None)


def test_savings_go_rule_by_rule_with_losses_and_refusals():
    variant = variant_of(plan_of(gemm_list(ROW), "cublaslt", "epilogues"), TIMES)
    savings = against(variant, "none")
    assert [(s.rule, s.outcome, s.before.time_us, s.after.time_us, s.after.kernels) for s in savings] == [
        ("bias", "faster", 55, 51, 4),
        ("activation", "slower", 51, 56, 3),
        ("residual", "not_fused", 56, 56, 3),
    ]
    assert Saved.by(savings) == Saved(time_us=-3, kernels=6, bytes=3 * 2 * 2 * 2_000_000)
    assert Saved.by(against(variant, "framework")) == Saved(time_us=-15, kernels=3, bytes=3 * 2 * 2_000_000)


def test_a_lists_totals_are_weighted_and_its_steps_are_not():
    variant = variant_of(plan_of(gemm_list(ROW), "cublaslt", "epilogues"), TIMES)
    step = variant.steps[0]
    assert (variant.time_us, variant.kernels, variant.flops) == (3 * 56, 3 * 3, 3 * 2 * 10**9)
    assert (step.time_us, step.count, step.bytes, step.tflops, step.bound) == (50, 3, 6_002_000, 40, "compute")
    assert (step.roofline_share, step.intensity) == pytest.approx((20 / 50, 2e9 / 6_002_000))
    assert variant.roofline_share == pytest.approx((20 + 6) / 56)


def test_a_models_time_is_its_own_and_the_steps_are_not_rescaled():
    plan = plan_of(small("mlp", activation="relu"), "hgemm", "epilogues")
    variant = variant_of(plan, TIMES, whole=Timing(160, kernels=7))
    assert (variant.time_us, variant.steps_time_us, variant.kernels) == (160, 141, 7)
    assert [layer.time_us for layer in variant.layers] == [50, 50, 41]


def test_a_wrong_step_leaves_no_time_anywhere_above_it():
    variant = variant_of(plan_of(gemm_list(ROW), "cublaslt", "epilogues"), TIMES | {"gemm+bias+relu": None})
    for figures in (variant, variant.layers[0], variant.steps[0]):
        assert (figures.status, figures.time_us, figures.tflops) == ("wrong", None, None)
    assert variant.savings[1].outcome == "unknown" and Saved.by(variant.savings).time_us is None


def test_a_wrong_baseline_is_reported_too():
    variant = variant_of(plan_of(gemm_list(ROW), "cublaslt", "epilogues"), TIMES | {"gemm": None})
    assert variant.status == "ok" and has_wrong_kernel(Result(variants=[variant]))
    assert any("wrong" in note for note in variant.notes)


def test_times_in_the_pass_add_up_by_layer_and_leave_the_times_alone_as_they_are():
    plan = plan_of(small("mlp", activation="relu"), "cublas", "none")
    in_pass_us = {step.name: 10.0 + place for place, step in enumerate(plan.steps)}
    variant = variant_of(plan, TIMES, Timing(160, kernels=7), in_pass_us=in_pass_us)
    assert [layer.in_pass_us for layer in variant.layers] == [10 + 11 + 12, 13 + 14 + 15, 16 + 17]
    assert [layer.time_us for layer in variant.layers] == [49, 49, 45]
    assert (variant.in_pass_us, variant.steps_time_us, variant.time_us) == (108, 143, 160)
    assert variant_of(plan, TIMES, Timing(160, kernels=7)).in_pass_us is None


@pytest.mark.parametrize(("l2_bytes", "dram_bytes", "floor_us"), [(8e6, 0, 6e6 / 4e6), (2e6, 4e6, 4e6 / 1e6)])
def test_activations_that_fit_l2_are_judged_by_its_ceiling(l2_bytes, dram_bytes, floor_us):
    roofline = ROOFLINE.model_copy(update={"l2_bandwidth_gbs": 4000, "l2_bytes": int(l2_bytes)})
    gemm, *_, residual = variant_of(plan_of(gemm_list(ROW), "cublas", "none"), TIMES, roofline=roofline).steps
    assert (residual.bytes, residual.dram_bytes) == (6e6, dram_bytes)
    assert residual.roofline_share == pytest.approx(floor_us / TIMES["residual"])
    assert gemm.dram_bytes == 2e6 + max(0, 4e6 - l2_bytes), "its weights come from memory"
