"""Attention with sinks, the KV cache in FP8, and GEMMs in block FP8."""

import ml_dtypes
import numpy as np
import pytest

import gemmscope
from engine.base.arrays import NUMPY
from engine.base.weight_formats import FP8_BLOCK
from engine.graph.op import evaluate
from engine.numerics.rounding import stored_as
from engine.passes.precision import decompose
from engine.plan.planner import make_plan
from tests.gpu.oracle import TOLERANCE, operands
from tests.gpu.test_model_kernels import ONE_LAYER, assert_right
from tests.helpers import LLAMA, distance, gemm_list, plan_of, small
from tests.quantised.checkpoints import saved_quantised

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

E4M3 = ml_dtypes.float8_e4m3fn


@pytest.mark.parametrize(
    "fields",
    [
        {"seq_len": 300, "dtype": "bf16"},
        {"seq_len": 200, "window": 70, "kv_heads": 4, "dtype": "fp16"},
        {"seq_len": 333, "mode": "decode", "batch": 3, "dtype": "bf16"},
        {"seq_len": 40, "mode": "decode", "window": 16, "kv_heads": 4, "dtype": "fp16"},
    ],
    ids=str,
)
def test_sinks_follow_cudnns_attention(measurer, executor, launch, fields):
    plan = measurer.plan(decompose(small("decoder", **LLAMA | ONE_LAYER | fields, sinks=True)), "cublas", "framework")
    (step,) = (step for step in plan.steps if step.kind == "attention")
    arrays = operands(step)
    arrays[2] += 5  # so that the sinks take much of the weight
    assert step.inputs[2].name.endswith("sinks")
    for kernel in executor.candidates(step):
        assert_right(launch, step, kernel, arrays, roundings=2)


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "batch", "group", "width", "cached", "sinks", "splits"),
    [
        ("bf16", "auto", 1, 4, 128, 2048, False, 8),
        ("fp16", "auto", 8, 7, 64, 800, True, 6),
        ("bf16", "auto", 16, 16, 128, 4000, True, 3),
        ("bf16", "fp8", 33, 4, 128, 1500, False, 1),
        ("fp16", "fp8", 2, 9, 64, 255, True, 2),
        ("fp16", "fp8", 2, 9, 64, 300, True, 3),
        ("bf16", "fp8", 3, 1, 64, 5, True, 1),
    ],
)
def test_our_decode_attention(executor, launch, dtype, kv_dtype, batch, group, width, cached, sinks, splits):
    fields = {"mode": "decode", "batch": batch, "heads": 2 * group, "kv_heads": 2, "head_dim": width, "seq_len": cached}
    model = small("decoder", **ONE_LAYER | fields, dtype=dtype, kv_dtype=kv_dtype, sinks=sinks, attention_scale=0.3)
    (step,) = (s for s in plan_of(model, "best", "full").distinct_steps if s.kind == "attention" and not s.backend)
    assert step.anchor.launch(step).cluster == splits
    arrays = [
        array + 8 if tensor.is_weight else array for tensor, array in zip(step.inputs, operands(step), strict=True)
    ]
    assert_right(launch, step, executor.kernel(step), arrays, roundings=2)


@pytest.mark.parametrize(("dtype", "width"), [("bf16", 64), ("fp16", 6), ("fp32", 20)])
def test_the_cache_is_rounded_and_expanded_exactly(executor, launch, dtype, width):
    model = small("cached", dtype=dtype, kv_dtype="fp8", head_dim=width, batch=50)
    steps = {step.name: step for step in plan_of(model).steps}
    write, expand = steps["layer0.attn.v"], steps["layer0.attn.v.expand"]
    rows, past = operands(write)
    rows = (rows.astype(np.float32) * 2.0 ** np.random.default_rng(0).integers(-12, 10, rows.shape)).astype(rows.dtype)
    cache = launch(write, executor.kernel(write), [rows, past])
    wanted = write.anchor.reference(NUMPY, rows.astype(np.float32), past)
    assert abs(wanted).max() > 448 and np.array_equal(
        cache.astype("f4"), wanted.clip(-448, 448).astype(E4M3).astype("f4")
    )
    assert np.array_equal(launch(expand, executor.kernel(expand), [cache]).astype("f4"), cache.astype("f4"))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 256, 128), (7, 576, 256), (130, 200, 640), (64, 1024, 4224)])
def test_block_fp8(measurer, executor, m, n, k):
    graph = decompose(gemm_list({"m": m, "n": n, "k": k}, dtype="fp8_block"), frozenset([FP8_BLOCK]))
    quantise, gemm = make_plan(graph, "cublaslt", "none").steps
    random, cp = np.random.default_rng(0), executor.lib.xp
    x, w = (  # each block has a size of its own
        random.standard_normal((1, rows, k)) * np.kron(2.0 ** random.integers(-3, 4, (rows, k)), block)[:rows, :k]
        for rows, block in ((m, np.ones((1, 128))), (n, np.ones((1, 128))))
    )
    x = executor.store(cp.asarray(x), quantise.dtype)
    (codes,), weight = executor.run(quantise, [x]), executor.store(cp.asarray(w), FP8_BLOCK)
    held, rounded = executor.widened(codes).get(), stored_as(x.get().astype(np.float32), codes.dtype)
    assert np.mean(np.isclose(held, rounded, rtol=1e-5, atol=0)) > 0.99 and distance(held, rounded) < 0.01
    values = {
        t.name: a.astype(np.float64) for t, a in zip(gemm.inputs, (held, executor.widened(weight).get()), strict=True)
    }
    evaluate(NUMPY, gemm.ops, values)
    assert executor.candidates(gemm)
    for kernel in executor.candidates(gemm):
        executor.chosen[gemm] = kernel
        assert distance(executor.run(gemm, [codes, weight])[0].get(), values[gemm.outputs[0].name]) < TOLERANCE["bf16"]


WIDE = {"hidden": 256, "ffn": 384, "layers": 1}
RUNS = {
    "block FP8": ("grouped", WIDE | {"dtype": "fp8_block"}, "best"),
    "FP8 cache": ("grouped_decode", WIDE | {"kv_dtype": "fp8", "sinks": True, "dtype": "int4", "window": 300}, "best"),
    "FP8 cache of a prompt": ("grouped", {"kv_dtype": "fp8"}, "cublas"),
    "latent FP8 cache": ("latent_decode", {"kv_dtype": "fp8"}, "cublas"),
    "power law": ("experts", {"dtype": "mxfp4", "experts": {"count": 5, "top_k": 3, "ffn": 64, "routing": 1}}, "hgemm"),
    "real routing": ("grouped", {"layers": 1, "experts": {"count": 4, "top_k": 2, "routing": "real"}}, "cublas"),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_whole_run_errs_as_emulated(short_sustained_load, name):
    model, fields, backend = RUNS[name]
    measured, predicted = (
        gemmscope.profile(small(model, **fields), device=device, backend=backend, fusion="full").variants[0]
        for device in ("cuda", "h100")
    )
    assert measured.status == "ok" and measured.memory.cache_bytes == predicted.memory.cache_bytes
    assert measured.error == pytest.approx(predicted.error, rel=0.4)


@pytest.mark.parametrize("name", ["awq", "gptq", "fp8"])
def test_a_quantised_checkpoint_keeps_its_own_codes(short_sustained_load, tmp_path, name):
    folder, _ = saved_quantised(tmp_path, name)
    workload = gemmscope.load(folder, weights=folder, seq_len=8)
    (variant,) = gemmscope.profile(workload, device="cuda", backend="cublas").variants
    errors = [step.error for step in variant.steps if step.kind == "dequantise"]
    assert variant.status == "ok" and len(errors) == 4 and max(errors) < 2e-3
