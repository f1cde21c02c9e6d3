"""Fitting from the kept measurements, and the accuracy that the manual states."""

from itertools import islice

import numpy as np
import pytest

import engine
from benchmarks.simulator import CALIBRATED, KEPT, kept_runs, model_scores, transferred
from engine.plan.steps import Step
from engine.result.measurements import Measurements, PassSample
from engine.simulate.catalogue import shipped
from engine.simulate.classify import fittable, kinds_of
from engine.simulate.kinds import KINDS, TRAINING_KINDS
from engine.simulate.passes import uses_pdl
from engine.simulate.simulator import Simulator
from engine.simulate.work import Table, work_of
from engine.tools.calibration.accuracy import FOLDS, digest, interval_of
from engine.tools.calibration.cases import case_sources, small_steps
from engine.tools.calibration.fit import fit_passes
from engine.tools.calibration.profile_fit import fit_profile
from tests.helpers import gemm_list
from tests.manual.tables import assert_table_is_current


def check_targets(accuracy):
    scores = {score.cases: score for score in accuracy}
    assert scores["cuBLAS GEMMs"].mean <= 0.04 and scores["cuBLAS GEMMs"].p95 <= 0.14
    assert all(scores[f"of them, {family}"].mean <= 0.08 for family in ("linear", "decode", "batched", "ragged"))
    in_fp8 = ("fp8 GEMMs", "fp8_row GEMMs", "FP8 GEMMs with fast accumulation")
    assert all(scores[cases].mean <= 0.05 and scores[cases].p95 <= 0.15 for cases in in_fp8)
    assert all(0.85 <= scores[cases].covered <= 0.95 for cases in ("cuBLAS GEMMs", "all steps", *in_fp8))


def runs_of(patterns, has_pytorch):
    for file in (file for pattern in patterns for file in sorted(KEPT.glob(f"{pattern}.measurements.json"))):
        run = Measurements.load(file)
        if steps := [step for step in run.steps if has_pytorch or not step.work.eager]:
            yield run.model_copy(update={"steps": steps})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "fitted_to", "has_pytorch"), [("h100", ["h200-5", "h100-*"], True), ("h200", ["h100-*", "h200-*"], False)]
)
def test_a_refit_meets_the_targets_and_agrees_with_the_profile_that_ships(gpu, fitted_to, has_pytorch):
    refitted = fit_profile(list(runs_of(fitted_to, has_pytorch)), gpu).accuracy
    of_kernels = shipped(gpu).with_links(None, []).accuracy
    stated = [score for score in of_kernels if has_pytorch or "PyTorch" not in score.cases]
    check_targets(refitted)
    for found, score in zip(refitted, stated, strict=True):
        assert "PyTorch" not in score.cases or found.mean == pytest.approx(score.mean, abs=0.005)
    assert [(score.cases, score.count) for score in refitted] == [(score.cases, score.count) for score in stated]
    assert refitted[0].mean == pytest.approx(stated[0].mean, abs=0.003)
    assert refitted[0].p95 == pytest.approx(stated[0].p95, abs=0.02)


@pytest.mark.parametrize("gpu", CALIBRATED)
def test_whole_workloads_and_fusions_meet_the_targets(gpu):
    whole, worst, fused = model_scores(gpu, False)
    assert whole.count >= 40 and whole.mean <= 0.05 and worst <= 0.10
    assert fused.count > 100 and fused.mean <= 0.07
    whole, worst, fused = model_scores(gpu, True)
    assert whole.count >= 16 and whole.mean <= 0.05 and worst <= 0.10
    assert fused.count > 100 and fused.mean <= 0.07


def test_an_h200_is_predicted_from_an_h100_and_its_specifications():
    found = transferred("h200")
    assert found.count > 5000 and found.mean <= 0.10


@pytest.mark.parametrize(
    ("gpu", "low_tflops", "high_tflops"), [("a100", 230, 312), ("l40s", 160, 260), ("b200", 1300, 1800)]
)
def test_the_tables_profiles_still_give_their_gpus_rates(gpu, low_tflops, high_tflops):
    """The tables are not here to refit to, so this is what notices physics that have moved away from them."""
    workload = gemm_list(*({"m": m, "n": 8192, "k": 8192} for m in (8192, 8)), dtype="bf16")
    large, decode = engine.profile(workload, device=gpu, backend="cublas", error=False).variants[0].steps
    assert low_tflops < large.tflops < high_tflops
    assert 0.65 < decode.bytes / decode.time_us / 1e3 / shipped(gpu).specs.bandwidth_gbs < 0.9


def test_the_manual_has_the_current_table():
    assert_table_is_current("simulator")


def test_held_out_steps_take_no_part_in_the_fit_that_they_judge():
    """Were they fitted to, the trees would learn their tripled times, and the error would not be two thirds."""
    run = kept_runs("h100")[0]
    plain = [step for step in run.steps if step.family == "linear" and step.work.dtype == "fp16"]
    spoilt = [s._replace(time_us=3 * s.time_us) if digest(s.work) % FOLDS == 0 else s for s in plain]
    honest, found = (fit_profile([run.model_copy(update={"steps": steps})], "gpu") for steps in (plain, spoilt))
    assert found.fits["vendor"].constants == honest.fits["vendor"].constants
    assert found.accuracy[0].mean == pytest.approx(2 / 3, abs=0.015)


def test_an_interval_holds_nine_in_ten_even_from_few_cases():
    random = np.random.default_rng(0)
    trials = [(interval_of(ratios[:25]), ratios[25]) for ratios in random.lognormal(0, 0.2, (3000, 26))]
    assert np.mean([interval.low <= ratio <= interval.high for interval, ratio in trials]) == pytest.approx(
        0.9, abs=0.02
    )


def test_the_costs_of_a_pass_are_recovered():
    counts = np.random.default_rng(0).integers(1, 200, (20, 3)).tolist()
    passes = [PassSample(10 * us * 1.02 + 0.3 * late + 0.7 * held, 10 * us, late, held) for us, late, held in counts]
    fit, (score,) = fit_passes(passes)
    assert (fit.share, fit.late_us, fit.held_up_us, score.mean) == (0.02, 0.3, 0.7, 0)
    assert fit_passes([*passes, PassSample(488, 1812, 65, 0)]) == (fit, [score])
    assert fit_passes(passes[:5]) == (None, [])


def drawn(capability, max_bytes, seed, count):
    found = case_sources(capability, 40 << 20, max_bytes, seed)
    return [step for source in found for case in islice(source.cases, count) for step in case.steps]


def test_the_cases_reach_every_kind_and_follow_their_seed():
    steps = drawn(90, 2 << 30, 0, 80)
    hoppers = {name for name, kind in KINDS.items() if kind.is_measured and "torch" not in name}
    assert set(kinds_of(Table.of(list(map(work_of, steps))), fittable(90))) == hoppers
    assert drawn(90, 2 << 30, 1, 2) == drawn(90, 2 << 30, 1, 2) != drawn(90, 2 << 30, 2, 2)
    assert {uses_pdl(step, 90) for step in small_steps(90)} == {False, True}


def test_pytorchs_kinds_are_fitted_where_there_are_enough_calls_and_else_borrowed():
    ours, theirs = kept_runs("h100")[0], Measurements.load(KEPT / "h100-7.measurements.json")
    plain = [step for step in ours.steps if step.family == "linear" and step.work.dtype == "fp16"]
    calls = {kernel: [s for s in theirs.steps if s.work.kernel == kernel] for kernel in ("torch_vector", "torch_norm")}
    slower = [step._replace(time_us=2 * step.time_us) for step in calls["torch_vector"]]
    profile = fit_profile([theirs.model_copy(update={"steps": [*plain, *slower, *calls["torch_norm"][:40]]})], "gpu")
    assert [kind for kind in profile.fits if "torch" in kind] == ["torch_vector"] and profile.host == theirs.host
    samples = [calls["torch_vector"][0], calls["torch_norm"][0]]
    fitted, borrowed = Simulator(profile).rows([sample.work for sample in samples])
    assert fitted.time_us == pytest.approx(2 * samples[0].time_us, rel=0.1) and not fitted.outside
    assert borrowed.time_us == pytest.approx(samples[1].time_us, rel=0.2) and borrowed.outside


def test_pytorchs_cases_reach_all_its_kinds_and_follow_their_seed():
    from engine.tools.calibration.torch_cases import affordable_calls, torch_programs

    calls = [op for program in islice(torch_programs("0"), 8) for op in affordable_calls(program)]
    kinds = set(kinds_of(Table.of([work_of(Step((op,), "torch")) for op in calls])))
    assert {name for name, kind in KINDS.items() if "torch" in name and kind.is_measured} - {*TRAINING_KINDS} <= kinds
    assert next(torch_programs("1")) == next(torch_programs("1")) != next(torch_programs("2"))


def test_a_small_old_gpu_gets_only_cases_that_it_can_run():
    steps = drawn(75, 256 << 20, 0, 8)
    assert {step.dtype.name for step in steps} == {"fp16", "fp32"}
    assert {step.backend for step in steps} == {"cublas", "cublaslt", None}
    assert max(sum(tensor.nbytes for tensor in (*step.inputs, *step.outputs)) for step in steps) <= 256 << 20
