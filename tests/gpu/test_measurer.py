"""Whole runs on the GPU."""

import json
import warnings
from contextlib import contextmanager

import pytest

import engine
from engine.backends.registry import BACKENDS
from engine.base.progress import silent
from engine.graph.data import draw
from engine.passes.precision import decompose
from engine.plan.ranges import parse_range
from engine.result.floors import floors_us
from tests.helpers import HARD_SHAPES, SMALL, distance, float64_values, gemm_list, gemm_step, small

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("short_sustained_load")]


@pytest.mark.parametrize("name", SMALL)
def test_the_timed_graph_computes_the_model(measurer, supported, name):
    from engine.gpu.timer import CapturedGraph

    graph = decompose(small(name))
    expected = float64_values(graph)[graph.outputs[0].name]
    for backend, fusion in [
        ("cublas", "none"),
        ("cublas", "full"),
        ("cublaslt", "framework"),
        ("cublaslt", "epilogues"),
        ("hgemm", "full"),
    ]:
        supported("fp16", backend)
        plan = measurer.plan(graph, backend, fusion)
        with measurer.context.active():
            forward = measurer.forward_pass(plan)
            forward.enqueue()
            captured = CapturedGraph(measurer.context, forward.enqueue)
            forward.outputs()[0].fill(float("nan"))
            captured.replay()
            assert distance(forward.outputs()[0].get(), expected) < 3e-3, plan.id


@pytest.mark.parametrize("name", ["decoder", "conv"])
@pytest.mark.parametrize(("dtype", "bound"), [("fp32", 2e-6), ("tf32", 3e-3)])
def test_small_models_pass_their_checks_in_four_bytes(supported, name, dtype, bound):
    supported(dtype)
    (variant,) = engine.profile(small(name), device="cuda", backend="cublas", dtype=dtype).variants
    assert variant.status == "ok" and variant.error < bound
    assert all(convolution.cudnn_us > 0 for convolution in variant.convolutions)


@pytest.mark.parametrize("name", ["decoder", "conv"])
def test_small_models_pass_their_checks_in_two_bytes(supported, name):
    supported("bf16")
    fp16, bf16 = engine.profile(small(name), device="cuda", backend="cublas", dtype="fp16,bf16").variants
    assert fp16.status == bf16.status == "ok"
    assert 1e-4 < fp16.error < 3e-3 and 4 * fp16.error < bf16.error < 16 * fp16.error
    assert all(convolution.cudnn_us > 0 for convolution in bf16.convolutions)


def test_errors_are_those_known_for_each_dtype(supported):
    supported("bf16")
    workload = gemm_list({"m": 512, "n": 512, "k": 2048})
    result = engine.profile(workload, device="cuda", backend="cublas,cublaslt", dtype="fp32,tf32,fp16,bf16")
    expected = {"tf32": 2.9e-4, "fp16": 3.6e-4, "bf16": 2.9e-3}
    assert len(result.variants) == 8
    for variant in result.variants:
        assert variant.error_coverage.source == "measured"
        if variant.dtype == "fp32":
            assert 1e-7 < variant.error < 1e-6
        else:
            assert variant.error == pytest.approx(expected[variant.dtype], rel=0.05)


@pytest.mark.alone
def test_hard_shapes_are_timed_truly(supported):
    supported("bf16", "hgemm")
    with warnings.catch_warnings(action="ignore"):
        workload = engine.load(HARD_SHAPES)
    result = engine.profile(workload, device="cuda", dtype="bf16", error=False)
    assert not result.skipped
    for variant in result.variants:
        steps = {step.name: step for step in variant.steps}
        assert variant.status == "ok"
        assert steps["tiny"].time_us < 6, "the host's launch cost was timed"
        assert steps["fits_l2"].bytes / steps["fits_l2"].time_us / 1e3 < variant.roofline.bandwidth_gbs, "L2 was warm"


@pytest.fixture(scope="module")
def bert_twice(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiles")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine.backends.hgemm.tile_cache.cache_folder", lambda: folder)
        patch.setattr("engine.gpu.measurer.Measurer.sustain", lambda *_: None)
        return [engine.profile("bert", device="cuda", error=False).variants for _ in range(2)]


@pytest.mark.alone
def test_berts_steps_sum_to_the_whole(bert_twice):
    for variant in bert_twice[0]:
        assert variant.steps_time_us == pytest.approx(variant.time_us, rel=0.08), variant.id
        assert variant.kernels == sum(step.kernels for step in variant.steps)


@pytest.mark.alone
def test_berts_steps_in_the_pass_sum_to_the_whole_within_two_percent(bert_twice):
    for variant in bert_twice[0]:
        assert variant.in_pass_us == pytest.approx(variant.time_us, rel=0.02), (variant.id, variant.notes)
        assert variant.in_pass_us == pytest.approx(sum(step.in_pass_us for step in variant.steps))
        assert all(0.6 < step.in_pass_us / step.time_us < 2 for step in variant.steps), variant.id


@pytest.mark.alone
def test_no_step_of_bert_is_clearly_faster_than_its_ceilings_allow(bert_twice):
    for variant in bert_twice[0]:
        for step in variant.steps:
            floors = floors_us(step.useful_flops, step.bytes, step.dram_bytes, step.dtype, variant.roofline)
            assert max(floors) < 1.03 * step.time_us, (variant.id, step.name)


@pytest.mark.alone
def test_berts_prediction_stands_beside_its_times(bert_twice):
    for variant in bert_twice[0]:
        assert all(step.source == "measured" and step.prediction.time_us > 0 for step in variant.steps)
        if variant.prediction.profile_source == "calibrated":
            assert variant.prediction.time_us == pytest.approx(variant.time_us, rel=0.1), variant.id


@pytest.mark.alone
def test_two_runs_of_bert_agree(bert_twice):
    for first, second in zip(*bert_twice, strict=True):
        assert first.time_us == pytest.approx(second.time_us, rel=0.02), first.id


@pytest.mark.alone
def test_hgemm_keeps_up_with_cublas_on_bert(supported, measurer, bert_twice):
    supported("fp16", "hgemm")
    kernel, slack = ("gemmscope_hgemm_wgmma", 1.08) if measurer.capability == 90 else ("gemmscope_hgemm_mma", 2)
    vendor, ours = bert_twice[0][0], bert_twice[0][3]
    plain = {saving.site: saving for saving in ours.savings if saving.rule == "bias"}  # it starts unfused
    our_steps, vendor_steps = ({step.name: step for step in variant.steps} for variant in (ours, vendor))
    for name, step in vendor_steps.items():
        if step.gemm and step.layer == "layer0":
            our_us = our_steps[name].time_us
            if name in plain:
                others = list(vendor_steps.values())[list(vendor_steps).index(name) :][
                    1 : len(plain[name].before.steps)
                ]
                pointwise_us = sum(other.time_us for other in others)
                our_us = plain[name].before.time_us - pointwise_us
            assert our_us <= slack * step.time_us, name
            assert our_steps[name].kernel_names == [kernel]


@pytest.mark.alone
def test_a_second_run_takes_the_first_ones_tiles(supported, bert_twice):
    supported("fp16", "hgemm")
    first, second = ([step.tuning for step in run[3].steps if step.gemm] for run in bert_twice)
    assert all(len(tuning.candidates) > 1 for tuning in first)
    assert [[candidate.name for candidate in tuning.candidates] for tuning in second] == [
        [tuning.candidates[tuning.chosen].name] for tuning in first
    ]


def test_swiglu_runs_fused_and_unfused(supported):
    supported("fp16", "hgemm")
    workload = gemm_list(*({"m": 70, "n": n, "k": 96, "epilogue": "bias+swiglu+residual"} for n in (160, 74)))
    variants = engine.profile(workload, device="cuda").variants
    assert [(variant.status, variant.kernels) for variant in variants[:3]] == [("ok", n) for n in (8, 6, 4)]
    assert variants[3].kernels == 2 and all(1e-4 < variant.error < 1e-3 for variant in variants)


@pytest.mark.alone
def test_cublaslt_records_its_race(bert_twice):
    up = next(step for step in bert_twice[0][2].steps if step.name == "layer0.mlp.up")
    times = [candidate.time_us for candidate in up.tuning.candidates]
    assert len(times) > 1 and times[up.tuning.chosen] == min(times) and up.tuning.first_time_us == times[0]
    assert up.ops == ["gemm", "bias", "gelu_tanh"] and "stands in for gelu" in up.notes[0]
    assert up.clocks.sm_mhz > 200 and 0 <= up.spread_us < 0.1 * up.time_us


def spoil(monkeypatch, which):
    """Makes the chosen candidates of every GEMM write nothing but zeros: wrong, and faster than any right kernel."""
    import cupy as cp

    from engine.cuda.launch import Kernel
    from engine.gpu.executor import GpuExecutor

    real = GpuExecutor.candidates

    def candidates(self, step):
        def zero(pointers):
            cp.cuda.runtime.memsetAsync(pointers[-1], 0, step.outputs[0].nbytes, cp.cuda.get_current_stream().ptr)

        kernels = list(real(self, step))
        if step.gemm:
            kernels[which] = [Kernel("zeros", zero)] * len(kernels[which])
        return kernels

    monkeypatch.setattr(GpuExecutor, "candidates", candidates)


def test_a_wrong_kernel_gets_no_time(run_cli, monkeypatch):
    spoil(monkeypatch, slice(None))
    status, out, _ = run_cli("mlp", "--set", "widths=[64,64]", "--backend", "cublas", "--format", "json")
    (variant,) = json.loads(out)["variants"]
    assert status == 1
    assert (variant["status"], variant["time_us"], variant["sustained_time_us"]) == ("wrong", None, None)
    assert [(step["status"], step["time_us"] is None) for step in variant["steps"]] == [("wrong", True), ("ok", False)]
    assert (variant["steps"][0]["kernels"], variant["steps"][0]["other_nodes"]) == (0, 1)  # observed: a memset


@pytest.mark.alone
def test_a_wrong_winner_is_passed_over(monkeypatch):
    spoil(monkeypatch, slice(1))
    result = engine.profile(gemm_list({"m": 512, "n": 512, "k": 8192}), device="cuda", backend="cublaslt")
    (step,) = result.variants[0].steps
    assert step.status == "ok" and step.tuning.chosen > 0 and step.tuning.first_time_us is None
    assert "zeros was passed over" in step.notes[0] and step.error < 4e-4


def test_one_wrong_hgemm_tile_fails_the_step(supported, monkeypatch):
    supported("fp16", "hgemm")
    spoil(monkeypatch, slice(1))
    result = engine.profile(gemm_list({"m": 512, "n": 512, "k": 512}), device="cuda", backend="hgemm")
    assert (result.variants[0].status, result.variants[0].time_us) == ("wrong", None)


def test_uploads_match_the_hosts_values_across_blocks(executor):
    (x, _) = gemm_step("cublas", "fp32", m=4100, n=1, k=4100).inputs
    assert (executor.upload(x, seed=5).get() == draw(x, seed=5)).all()


@pytest.mark.parametrize("error", [True, False])
def test_overflow_keeps_its_time(error):
    workload = gemm_list({"m": 256, "n": 256, "k": 256}, input_scale=3e4)
    for variant in engine.profile(workload, device="cuda", error=error).variants:
        assert variant.status == "overflow" and variant.time_us > 0 and variant.inf_count + variant.nan_count > 0


def test_too_large_is_refused_before_allocating(run_cli, monkeypatch):
    monkeypatch.setattr("engine.gpu.executor.GpuExecutor.upload", lambda *_: pytest.fail("allocated"))
    status, _, err = run_cli("bert", "--set", "batch=100000")
    assert status == 3 and "TiB of GPU memory" in err and len(err.splitlines()) == 1


@pytest.mark.alone
def test_a_model_too_large_is_summed_from_its_blocks(monkeypatch):
    from engine.gpu.step_timer import SCRATCH_BYTES

    model = engine.load("llama3-8b-decode", layers=6, batch=4, seq_len=255, task_head="none")
    options = {"device": "cuda", "backend": "cublas", "fusion": "full", "error": False}
    (whole,) = engine.profile(model, **options).variants
    monkeypatch.setattr("engine.cuda.context.GpuContext.free_bytes", lambda self: SCRATCH_BYTES + (1 << 30))
    (summed,) = engine.profile(model, **options).variants
    assert whole.summed_blocks is None and summed.summed_blocks == 3  # the first and last layers' norms differ
    assert summed.sustained_time_us is None and any("one distinct block at a time" in note for note in summed.notes)
    assert summed.in_pass_us == pytest.approx(summed.time_us, rel=0.03), summed.notes
    assert summed.kernels == whole.kernels and summed.time_us == pytest.approx(whole.time_us, rel=0.05)


@pytest.mark.alone
def test_fused_attention_runs_where_its_baseline_does_not_fit(supported):
    supported("bf16")
    model = small("encoder", batch=1, seq_len=16384, hidden=2048, heads=128, layers=1)
    result = engine.profile(model, device="cuda", backend="cublas", fusion="none,framework", error=False)
    (variant,), (skipped,) = result.variants, result.skipped
    (saving,) = (saving for saving in variant.savings if saving.rule == "attention")
    assert skipped.fusion == "none" and variant.status == "ok" and saving.outcome == "unknown"
    assert any("was not timed" in note for note in variant.notes)


@pytest.mark.alone
def test_best_takes_each_sites_fastest_backend(bert_twice):
    *others, best = bert_twice[0]
    assert best.time_us < min(variant.time_us for variant in others)
    assert sum(step.kind == "attention" for step in best.steps) == 12
    assert not any(step.notes for step in best.steps)


def test_convolutions_are_timed_on_cudnn_too():
    (variant,) = engine.profile(small("conv"), device="cuda", backend="cublas", error=False).variants
    steps = {step.name: step.time_us for step in variant.steps}
    assert len(variant.convolutions) == 11
    for convolution in variant.convolutions:
        assert convolution.cudnn_us > 0 and convolution.cudnn_kernels, convolution.reason
        assert convolution.gemm_us == steps[convolution.site]
        assert convolution.im2col_us == steps.get(f"{convolution.site}.im2col", 0)


def test_a_gpu_that_is_not_there(run_cli):
    status, _, err = run_cli("mlp", "--device", "cuda:99")
    assert status == 3 and "numbered from 0" in err


def test_ranges_nest_variant_layer_step(measurer, monkeypatch):
    stack, seen = [], []

    @contextmanager
    def annotate(name):
        stack.append(parse_range(name)[0])
        seen.append(tuple(stack))
        yield
        stack.pop()

    monkeypatch.setattr("nvtx.annotate", annotate)
    for workload in (small("mlp"), gemm_list({"m": 8, "n": 8, "k": 8, "bias": True})):
        plan = measurer.plan(decompose(workload), "cublas", BACKENDS["cublas"].default_fusion)
        seen.clear()
        measurer.time(plan, silent)
        assert [path for path in seen if len(path) == 3] == [(plan.id, step.layer, step.name) for step in plan.steps]
