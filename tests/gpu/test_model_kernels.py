"""The steps of whole models that are no GEMMs: our kernels and cuDNN's, each alone on the data that reaches it."""

import sys

import numpy as np
import pytest

import engine
from engine.base.arrays import NUMPY
from engine.graph.check import check
from engine.graph.op import evaluate
from engine.passes.precision import decompose
from engine.plan.steps import Step
from tests.gpu.oracle import TOLERANCE, operands
from tests.helpers import LLAMA, SMALL, distance, float64_values, latent_step, plan_of, small

pytestmark = pytest.mark.gpu

ONE_LAYER = {"layers": 1, "hidden": 256, "heads": 4, "ffn": 64, "task_head": "none"}
ATTENTION = {
    "encoder": ("encoder", {"seq_len": 197}),
    "causal": ("decoder", {"seq_len": 300}),
    "grouped": ("decoder", LLAMA | {"seq_len": 300, "head_dim": 128}),
    "window": ("decoder", LLAMA | {"seq_len": 300, "window": 70}),
    "one kv head": ("decoder", LLAMA | {"seq_len": 129, "kv_heads": 1, "head_dim": 80}),
    "wide heads": ("decoder", LLAMA | {"seq_len": 140, "head_dim": 256}),
    "grouped decode": ("decoder", LLAMA | {"mode": "decode", "seq_len": 512, "batch": 5}),
    "decode": ("decoder", {"mode": "decode", "seq_len": 333}),
    "alibi": ("decoder", {"seq_len": 200, "alibi": True, "head_dim": 32}),
    "alibi decode": ("decoder", {"seq_len": 200, "alibi": True, "mode": "decode"}),
    "latent": ("latent", {"seq_len": 150, "head_dim": 192, "rope": {"dims": 64},
                          "latent": {"kv_rank": 64, "value_dim": 128}}),
    "relative bias": ("translator", {"seq_len": 136, "encoder": {"layers": 1, "seq_len": 200}}),
    "odd relative bias": ("translator", {"seq_len": 131, "encoder": {"layers": 1, "seq_len": 77}}),
    "cross decode": ("translator", {"mode": "decode", "seq_len": 40, "encoder": {"layers": 1, "seq_len": 200}}),
}  # fmt: skip


def assert_right(launch, step, kernel, arrays, roundings=1):
    values = {tensor.name: array.astype(np.float64) for tensor, array in zip(step.inputs, arrays, strict=True)}
    evaluate(NUMPY, step.ops, values)
    outputs = launch.all(step, kernel, arrays)
    for tensor, output in zip(step.outputs, outputs, strict=True):
        assert distance(output, values[tensor.name]) < roundings * TOLERANCE[step.dtype.name], (
            tensor.name,
            kernel.name,
        )
    assert check(NUMPY, step, arrays, outputs) is None


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("name", SMALL)
def test_our_kernels(measurer, executor, launch, supported, name, dtype):
    supported(dtype)
    graph = decompose(small(name, dtype=dtype))
    values = float64_values(graph)
    plans = [measurer.plan(graph, "cublas", fusion) for fusion in ("none", "full")]
    steps = [step for step in dict.fromkeys(s for plan in plans for s in plan.steps) if step.backend is None]
    executor.compile(steps, lambda *_: None)
    for step in steps:
        arrays = [values[tensor.name].astype(tensor.dtype.storage) for tensor in step.inputs]
        assert_right(launch, step, executor.kernel(step), arrays)


@pytest.mark.parametrize("backend", ["cublas", "hgemm"])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu", "silu_clamped"])
def test_every_gate_on_values_that_reach_the_clamp(executor, launch, supported, backend, activation):
    supported("fp16", backend)
    plan = plan_of(small("experts", activation=activation, layers=1, seq_len=100), backend, "epilogues")
    step = next(step for step in plan.steps if step.epilogue.halves == 2)
    arrays = operands(step)
    arrays[0] *= 40 if step.gemm else 6
    for kernel in executor.candidates(step):
        assert_right(launch, step, kernel, arrays)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("case", ATTENTION)
def test_fused_attention(measurer, executor, launch, case, dtype):
    if measurer.capability != 90:
        pytest.skip("other GPUs' cuDNN takes fewer shapes")
    name, fields = ATTENTION[case]
    plan = measurer.plan(decompose(small(name, **fields | ONE_LAYER, dtype=dtype)), "cublas", "framework")
    assert [note for step in plan.steps for note in step.notes] == []
    fused = {step for step in plan.steps if step.kind == "attention"}
    assert fused
    for step in fused:
        for kernel in executor.candidates(step):
            assert_right(launch, step, kernel, operands(step), roundings=2)  # the weights, and the output


@pytest.mark.parametrize(
    ("dtype", "group", "width", "cached"),
    [("bf16", 4, 128, 700), ("fp16", 1, 64, 1023), ("fp16", 16, 128, 1), ("bf16", 9, 64, 16), ("fp16", 7, 128, 206)],
)
def test_our_decode_attention(measurer, executor, launch, dtype, group, width, cached):
    if measurer.capability != 90:
        pytest.skip("it needs Hopper")
    fields = {"mode": "decode", "batch": 33, "heads": 2 * group, "kv_heads": 2, "head_dim": width, "seq_len": cached}
    model = small("decoder", **ONE_LAYER | fields, dtype=dtype, attention_scale=0.3)
    steps = plan_of(model, "best", "full").distinct_steps
    (step,) = (step for step in steps if step.kind == "attention" and step.backend is None)
    assert_right(launch, step, executor.kernel(step), operands(step), roundings=2)


@pytest.mark.parametrize(
    ("dtype", "batch", "heads", "cached", "rank", "rope", "kernels"),
    [
        ("bf16", 2, 128, 1500, 512, 64, 2),
        ("fp16", 140, 16, 319, 512, 64, 1),
        ("fp16", 3, 20, 1, 512, 64, 1),
        ("bf16", 1, 72, 9000, 256, 32, 2),
        ("fp16", 5, 1, 700, 384, 64, 2),
    ],
)
@pytest.mark.parametrize("scale", [0.05, 1.0])  # under the larger, later keys outgrow the softmax's levels
def test_our_latent_attention(measurer, executor, launch, dtype, batch, heads, cached, rank, rope, kernels, scale):
    if measurer.capability != 90:
        pytest.skip("it needs Hopper")
    step = latent_step(dtype, batch, heads, cached, rank, rope, attention_scale=scale)
    assert len(step.anchor.recipe(step).launches) == kernels
    random = np.random.default_rng(0)
    q, cache = (random.normal(size=each.shape).astype(each.dtype.storage) for each in step.inputs[:2])
    assert_right(launch, step, executor.kernel(step), [q, cache, cache], roundings=2)


@pytest.mark.parametrize(
    ("name", "dtype", "fields"),
    [
        ("encoder", "fp16", {"seq_len": 512}),
        ("encoder", "bf16", {"seq_len": 197, "attention_scale": 1}),
        ("encoder", "fp16", {"seq_len": 2}),
        ("decoder", "fp16", {"seq_len": 577}),
        ("decoder", "bf16", {"seq_len": 64, "mode": "prefill", "rope": {}}),
        ("listener", "fp16", {"seq_len": 70, "alibi": False, "encoder": {"layers": 1, "seq_len": 333}}),
    ],
)
def test_our_tiled_attention(measurer, executor, launch, name, dtype, fields):
    if measurer.capability != 90:
        pytest.skip("it needs Hopper")
    steps = plan_of(small(name, **ONE_LAYER | fields, dtype=dtype), "best", "full").distinct_steps
    ours = [step for step in steps if step.kind == "attention" and step.backend is None]
    assert len(ours) == (3 if name == "listener" else 1)
    for step in ours:
        arrays = operands(step)  # a packed tensor is drawn the same each time
        assert_right(launch, step, executor.kernel(step), arrays, roundings=2)


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_cudnns_convolutions(executor, launch, dtype):
    for op in dict.fromkeys(decompose(small("conv", dtype=dtype)).convolutions):
        step = Step((op,), "cudnn")
        assert executor.candidates(step), executor.library("cudnn").why_none(step)
        assert_right(launch, step, executor.kernel(step), operands(step))


@pytest.mark.parametrize("name", ["experts", "latent", "latent_decode", "translator", "vision", "grouped_decode"])
def test_a_whole_run_passes_its_checks_and_errs_as_emulated(supported, monkeypatch, name):
    supported("bf16")
    monkeypatch.setattr("engine.gpu.measurer.Measurer.sustain", lambda *_: None)
    options = {"backend": "cublas", "fusion": "none,full", "dtype": "bf16"}
    measured, emulated = (engine.profile(small(name), device=device, **options) for device in ("cuda", "h100"))
    assert not measured.skipped
    for real, expected in zip(measured.variants, emulated.variants, strict=True):
        assert real.status == "ok" and real.error == pytest.approx(expected.error, rel=0.4)


def test_without_cudnn_attention_is_batched_gemms_with_a_note(monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    monkeypatch.setattr("engine.gpu.measurer.Measurer.sustain", lambda *_: None)
    (variant,) = engine.profile(small("vision"), device="cuda", backend="cublas", fusion="framework").variants
    scores = next(step for step in variant.steps if step.name == "layer0.attn.scores")
    assert variant.status == "ok" and variant.error < 3e-3
    assert scores.ops == ["gemm"] and "batched GEMMs, because cuDNN is missing" in scores.notes[0]
    assert variant.convolutions[0].cudnn_us is None and "cuDNN is missing" in variant.convolutions[0].reason
