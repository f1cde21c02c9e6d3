"""These test which GEMMs a workload's precision reaches, and the steps that quantise for them."""

import re
import warnings

import numpy as np
import pytest

import engine
from engine.base.arrays import NUMPY
from engine.graph.data import draw
from engine.graph.op import evaluate
from engine.passes.precision import decompose
from engine.plan.memory import lay_out
from tests.helpers import HARD_SHAPES, SMALL, float64_values, gemm_list, labels, plan_of, small


def predicted(workload, **options):
    return engine.profile(workload, device="h100", **{"backend": "cublaslt", "error": False} | options)


@pytest.mark.parametrize("name", SMALL)
def test_in_float64_fp8_changes_nothing(name):
    graph = decompose(small(name, dtype="fp8"))
    values = {name: draw(tensor, graph.seed).astype(np.float64) for name, tensor in graph.sources.items()}
    evaluate(NUMPY, graph.ops, values)
    expected = float64_values(decompose(small(name)))[graph.outputs[0].name]
    np.testing.assert_allclose(values[graph.outputs[0].name], expected, rtol=1e-12, atol=1e-14)
    covered = [[op.name for step in plan_of(small(name, dtype="fp8"), "cublaslt", fusion).steps for op in step.ops]
               for fusion in ("none", "full")]  # fmt: skip
    assert covered == [[op.name for op in graph.ops]] * 2


def test_only_linear_layers_are_in_fp8():
    workload = engine.load("llama3-8b-prefill", layers=1, dtype="fp8", step_dtypes={"head.lm": "fp8"})
    (variant,) = predicted(workload, fusion="none").variants
    in_fp8 = [step.name for step in variant.steps if step.dtype == "fp8"]
    assert in_fp8 == [*(f"layer0.{name}" for name in ("attn.qkv", "attn.out", "mlp.up", "mlp.down")), "head.lm"]
    assert {step.dtype for step in variant.steps} == {"fp8", "bf16"} and variant.id == "cublaslt/none/fp8"
    assert [step.name for step in variant.steps if step.kind == "quantise"] == [f"{name}.quantise" for name in in_fp8]
    steps = {step.name: step for step in variant.steps}
    assert steps["layer0.attn.out"].bytes == 2048 * 4096 + 4096 * 4096 + 2 * 2048 * 4096
    assert steps["head.lm.quantise"].bytes == 3 * 4096  # the last token's row alone


@pytest.mark.parametrize(
    ("model", "dtype", "fused", "reason"),
    [
        ("llama3-8b-prefill", "fp8_row", {"rms_norm+quantise", "silu+gate+quantise"}, None),
        ("gpt2", "fp8", {"layer_norm+quantise", "gemm+bias+gelu_tanh+quantise"}, None),
        ("gpt2", "fp8_row", {"layer_norm+quantise"}, "a row's scale needs the whole row"),
    ],
)
def test_full_fuses_quantising_into_its_producer(model, dtype, fused, reason):
    workload = engine.load(model, layers=2, dtype=dtype)
    assert {ops for ops in labels(plan_of(workload, "cublaslt", "full")) if "+quantise" in ops} == fused
    assert not any("+quantise" in ops for ops in labels(plan_of(workload, "cublaslt", "epilogues")))
    (variant,) = predicted(workload, fusion="full").variants
    savings = [each for each in variant.savings if each.rule == "quantise"]
    assert all(each.after.kernels == each.before.kernels - (not each.reason) for each in savings)
    assert {each.reason and each.reason[: len(reason)] for each in savings} == {None, reason}


def test_a_producer_still_stores_what_the_residual_needs():
    plan = plan_of(engine.load("bert", layers=1, dtype="fp8"), "cublaslt", "full")
    (norm,) = (step for step in plan.steps if step.name == "layer0.attn.norm")
    assert [tensor.dtype.name for tensor in norm.outputs] == ["bf16", "fp8"]
    assert {tensor.name for tensor in norm.outputs} <= lay_out(plan).offsets.keys()


def test_two_gemms_share_one_quantising():
    graph = decompose(small("parallel", parallel="shared_norm", dtype="fp8"))
    qkv, up = (op for op in graph.ops if op.name in ("layer0.attn.qkv", "layer0.mlp.up"))
    assert qkv.inputs[0] is up.inputs[0]


def test_what_fp8_cannot_take_runs_in_bf16_and_says_why():
    with warnings.catch_warnings(action="ignore"):
        steps = {step.name: step for step in predicted(engine.load(HARD_SHAPES)).variants[0].steps}
    for name, size, multiple in (("fp8_stem", "k (147)", "16"), ("fp8_vocab", "n (50257)", "8")):
        (note,) = steps[name].notes
        assert "bf16" in note and size in note and multiple in re.findall(r"\b\d+\b", note)
    assert steps["fp8_stem"].dtype == steps["fp8_vocab"].dtype == "bf16"
    rows = [{"m": 7, "n": 8, "k": 16} | more for more in ({}, {"batch": 2}, {"trans_w": True})]
    gemms = [step for step in predicted(gemm_list(*rows), dtype="fp8_row").variants[0].steps if step.gemm]
    assert [(step.dtype, len(step.notes)) for step in gemms] == [("fp8_row", 0), ("bf16", 1), ("bf16", 1)]


def test_a_sample_is_refused_fp8_where_the_whole_is_and_nowhere_else():
    rows = [{"m": 2048, "n": n, "k": 512} for n in (50257, 50264)]
    refused, _, taken = predicted(gemm_list(*rows), dtype="fp8", error=True).variants[0].steps
    assert (refused.error, taken.error) == pytest.approx((2.9e-3, 3.7e-2), rel=0.05)


@pytest.mark.parametrize(
    ("device", "ran", "reason"),
    [
        ("h100", {"fp8", "fp8_row"}, "FP8 runs on cublaslt"),
        ("l40s", {"fp8"}, "on sm_90 only"),
        ("a100", set(), "sm_89"),
    ],
)
def test_who_cannot_run_fp8_is_skipped(device, ran, reason):
    result = engine.profile(small("decoder"), device=device, dtype="bf16,fp8,fp8_row", error=False)
    assert {(v.backend, v.dtype) for v in result.variants if v.dtype != "bf16"} == {
        (backend, dtype) for backend in ("cublaslt", "best") for dtype in ran
    }
    assert any(reason in skipped.reason for skipped in result.skipped)


def test_step_dtypes_name_gemms_and_dtype_beats_them():
    workload = small("decoder", step_dtypes={"*.mlp.*": "fp8", "layer1.mlp.up": "half"})
    (variant,) = predicted(workload).variants
    assert variant.dtype == "mixed" and {step.dtype for step in variant.steps} == {"fp16", "fp8"}
    assert [s.name for s in variant.steps if s.dtype == "fp8"] == [
        "layer0.mlp.up",
        "layer0.mlp.down",
        "layer1.mlp.down",
    ]
    assert {step.dtype for step in predicted(workload, dtype="bf16").variants[0].steps} == {"bf16"}
    assert small("decoder", **{"step_dtypes.layer0.mlp.up": "fp8"}).step_dtypes == (("layer0.mlp.up", "fp8"),)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"step_dtypes": {"layer0.mlp.upp": "fp8"}}, "did you mean layer0.mlp.up?"),
        ({"step_dtypes": {"layer0.attn.scores": "fp8"}}, "names no linear layer's GEMM"),
        ({"step_dtypes": {"layer0.mlp.up": "fp32"}}, "cannot be mixed into a model in fp16; choose from fp16, fp8"),
        ({"step_dtypes": {"layer0.mlp.up": "int3"}}, "(int3) is not known"),
        ({"step_dtypes": "fp8"}, "must map steps to dtypes"),
        ({"accumulate": "fastest"}, "did you mean fast?"),
    ],
)
def test_wrong_precision_is_explained(fields, message):
    with pytest.raises(engine.InputError, match=re.escape(message)):
        predicted(small("decoder", **fields))


def test_each_accumulation_is_a_variant_where_it_applies():
    workload = gemm_list({"m": 2048, "n": 1024, "k": 512})
    result = predicted(workload, backend="cublaslt,hgemm", dtype="fp16,fp8", accumulate="fp32,fp16,fast")
    options = {variant.id: variant.options for variant in result.variants}
    assert options == {
        "cublaslt/epilogues/fp16": {},
        "hgemm/epilogues/fp16": {},
        "cublaslt/epilogues/fp16/fp16_sums": {"accumulate": "fp16"},
        "cublaslt/epilogues/fp8": {},
        "cublaslt/epilogues/fp8/fast_sums": {"accumulate": "fast"},
    }
    assert len({variant.time_us for variant in result.variants}) == 5
    reasons = {skipped.id: skipped.reason for skipped in result.skipped}
    assert "fp32" in reasons["hgemm/epilogues/fp16/fp16_sums"]
    assert "fp8 or fp8_row" in reasons["cublaslt/epilogues/fp16/fast_sums"]
    (best,) = predicted(workload, backend="best", accumulate="fp16").variants
    assert best.steps[0].backend != "hgemm"


def test_experts_with_a_row_fewer_share_their_layers_precision():
    """A sample, whose rows divide differently, must keep that precision."""
    experts = {"count": 5, "top_k": 2, "ffn": 32}
    workload = small("grouped", layers=1, experts=experts, step_dtypes={"layer0.moe.up": "fp8"})
    in_fp8 = [step.name for step in plan_of(workload, "cublaslt").steps if step.dtype.scales]
    assert in_fp8 == ["layer0.moe.up", "layer0.moe.rest.up"]
    one_fuller = small("grouped", layers=1, batch=1, experts=experts, dtype="fp8_row")
    assert not any(step.gemm.experts for step in plan_of(one_fuller, "cublaslt").steps if step.dtype.scales)


def test_latent_decoding_says_why_two_weights_stay_in_bf16():
    steps = {step.name: step for step in predicted(small("latent_decode", dtype="fp8")).variants[0].steps}
    for step in (steps["layer0.attn.k_up"], steps["layer0.attn.v_up"]):
        assert step.dtype == "bf16" and "attention" in step.notes[0]


def test_quantising_does_not_hide_an_overflow():
    workload = engine.load("mlp", batch=64, widths=[256, 8], input_scale=18000, step_dtypes={"*": "fp8"})
    assert predicted(workload, error=True).variants[0].first_overflow == "layer0.linear.quantise"
