"""Small workloads and single steps, shared by the CPU and GPU tests."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import engine
from engine.base.arrays import NUMPY
from engine.base.dtypes import DTYPES
from engine.graph.data import draw
from engine.graph.op import evaluate
from engine.ops.builder import Builder
from engine.ops.im2col import Im2col
from engine.ops.norm import Norm
from engine.ops.pool import Pool
from engine.ops.quantise import Quantise
from engine.ops.softmax import Softmax
from engine.passes.precision import decompose
from engine.plan.planner import make_plan
from engine.plan.steps import Step
from engine.workload.schema import GemmList

ROOT = Path(__file__).resolve().parent.parent
HARD_SHAPES = ROOT / "tests" / "data" / "hard_shapes.csv"
on_request = pytest.mark.skipif(
    not os.environ.get("GEMMSCOPE_ALL_MODELS"), reason="downloads a large model; set GEMMSCOPE_ALL_MODELS=1"
)


def case(*values, slow):
    """Return a test's parameters. Only `make test-slow` runs a slow case."""
    return pytest.param(*values, marks=[pytest.mark.slow] if slow else [])


TINY = {"batch": 2, "seq_len": 13, "layers": 2, "hidden": 64, "heads": 4, "ffn": 96, "vocab": 101}
LLAMA = TINY | {"mode": "prefill", "kv_heads": 2, "rope": {"theta": 100}, "norm": "rms", "bias": False, "gated": True,
                "activation": "silu", "logits": "last"}  # fmt: skip
DEEPSEEK = LLAMA | {"kv_heads": 4, "head_dim": 32, "rope": {"dims": 16}, "latent": {
    "q_rank": 24, "kv_rank": 48, "value_dim": 16}, "experts": {
    "count": 8, "top_k": 2, "ffn": 16, "shared_ffn": 16, "scoring": "sigmoid", "scale": 2.5, "dense_layers": [0]},
}  # fmt: skip

SMALL = {
    "encoder": ("bert", {"batch": 3, "seq_len": 10, "layers": 2, "hidden": 48, "heads": 4, "ffn": 72,
                         "task_head": "classifier", "classes": 5}),
    "decoder": ("gpt2", {"batch": 2, "seq_len": 13, "layers": 2, "hidden": 64, "heads": 2, "ffn": 96, "vocab": 101}),
    "last_token": ("gpt2", {"batch": 3, "seq_len": 8, "layers": 1, "hidden": 30, "heads": 3, "ffn": 50, "vocab": 33,
                            "logits": "last", "bias": False, "activation": "silu"}),
    "grouped": ("gpt2", LLAMA | {"qk_norm": True, "window": 6, "window_pattern": [True, False]}),
    "grouped_decode": ("gpt2", LLAMA | {"mode": "decode", "batch": 3, "window": 6, "window_pattern": [True, False]}),
    "cached": ("gpt2", TINY | {"mode": "decode", "alibi": True, "heads": 6, "hidden": 48}),
    "parallel": ("gpt2", TINY | {"mode": "prefill", "parallel": "own_norms", "kv_heads": 1, "rope": {"dims": 6},
                                 "qk_norm": True, "embedding_width": 20}),
    "sandwich": ("gpt2", LLAMA | {"norm_position": "both", "softcap": 0.02, "activation": "gelu_tanh"}),
    "experts": ("gpt2", LLAMA | {"bias": True, "sinks": True, "activation": "silu_clamped", "experts": {
        "count": 5, "top_k": 3, "ffn": 24, "router_bias": True, "shared_ffn": 16, "shared_gate": True,
        "normalise": False}}),
    "latent": ("gpt2", DEEPSEEK),
    "latent_decode": ("gpt2", DEEPSEEK | {"mode": "decode"}),
    "translator": ("gpt2", TINY | {"mode": "prefill", "relative_bias": {"buckets": 8, "max_distance": 12},
                                   "seq_len": 16, "gated": True, "encoder": {"layers": 1, "seq_len": 24}}),
    "listener": ("gpt2", TINY | {"alibi": True, "encoder": {"layers": 1, "seq_len": 9, "mel_bins": 5}}),
    "listener_decode": ("gpt2", TINY | {"mode": "decode", "encoder": {"layers": 1, "seq_len": 9, "mel_bins": 5}}),
    "vision": ("vit", {"batch": 3, "layers": 1, "hidden": 32, "heads": 2, "ffn": 40, "classes": 7,
                       "head_activation": "tanh", "patches": {"image": [16, 12], "size": 4}}),
    "mlp": ("mlp", {"batch": 9, "widths": [20, 33, 16, 7], "activation": "gelu"}),
    "conv": ("resnet50", {"batch": 2, "image": [23, 19], "classes": 11, "layers": [
        {"out_channels": 8, "kernel": [5, 3], "stride": [2, 1], "padding": [2, 1]},
        {"type": "max_pool", "kernel": 3, "stride": 2, "padding": 1},
        {"out_channels": 12, "kernel": 3, "padding": 2, "dilation": 2, "groups": 4, "activation": "silu"},
        {"out_channels": 24, "kernel": 1, "groups": 3},
        {"out_channels": 24, "kernel": 3, "padding": 1, "groups": 24, "bias": False, "activation": "none"},
        {"type": "bottleneck", "width": 16, "out_channels": 32, "stride": 2, "groups": 2, "repeat": 2},
    ]}),
}  # fmt: skip


def small(name, **overrides):
    base, fields = SMALL[name]
    return engine.load(base, **fields | overrides)


def gemm_list(*rows, **fields):
    return GemmList(kind="gemm", gemms=rows, **fields)


def plan_of(workload, backend="cublas", fusion="none"):
    return make_plan(decompose(workload), backend, fusion)


def labels(plan):
    return ["+".join(op.label for op in step.ops) for step in plan.steps]


def gemm_step(backend, dtype="fp16", accumulate="fp32", **row):
    """The GEMM of a one-row list, with all that the backend fuses into it."""
    steps = plan_of(gemm_list(row, dtype=dtype, accumulate=accumulate), backend, "epilogues").steps
    return next(step for step in steps if step.gemm)


def quantising_step(dtype, rows, cols, ops, stream="bf16", keeps_input=False, experts=1):
    """Pointwise ops, or a norm after some, whose result is quantised."""
    build = Builder(DTYPES[stream])
    x = build.input("x", (rows, experts, cols), std=2.0)
    for op in ops:
        if op == "bias":
            x = build.bias("site", x, axes=2)
        elif op == "residual":
            x = build.residual(op, x, build.input("skip", x.shape, std=1.0))
        else:
            x = build.norm(op, x, op, 1e-5) if op in ("layer", "rms") else build.activation(op, x, op)
    output = replace(x, name="quantised", dtype=DTYPES[dtype])
    quantise = Quantise(name=output.name, layer="", inputs=(x,), output=output)
    kept = [ops.index("residual")] if "rms" in ops and "residual" in ops else []
    return Step((*build.ops, quantise), kept=(*kept, len(ops) - 1) if keeps_input else tuple(kept))


def pointwise_step(dtype, rows, cols, ops):
    build = Builder(DTYPES[dtype])
    x = build.input("x", (rows, cols), std=2.0)
    for op in ops:
        if op == "bias":
            x = build.bias("site", x)
        elif op == "residual":
            x = build.residual(op, x, build.input("skip", x.shape, std=1.0))
        else:
            x = build.activation(op, x, op)
    return Step(tuple(build.ops))


def softmax_step(dtype, matrices, length, causal):
    build = Builder(DTYPES[dtype])
    x = build.input("x", (matrices, length, length), std=2.0)
    build.add(Softmax, "softmax", (x,), x.shape, causal=causal)
    return Step(tuple(build.ops))


def norm_step(dtype, rows, cols):
    build = Builder(DTYPES[dtype])
    inputs = (
        build.input("x", (rows, cols), 1.0),
        build.weight("g", (cols,), 0.3, 1.0),
        build.weight("b", (cols,), 0.3),
    )
    build.add(Norm, "norm", inputs, (rows, cols), eps=1e-5)
    return Step(tuple(build.ops))


def window_step(dtype, shape, window, groups=1, pool=None):
    build = Builder(DTYPES[dtype])
    x, pixels = build.input("x", shape, 1.0), (shape[0], *window.positions(*shape[1:3]))
    if pool:
        build.add(Pool, "pool", (x,), (*pixels, shape[3]), window=window, mode=pool)
    else:
        build.add(Im2col, "im2col", (x,), (*pixels, window.taps * shape[3]), window=window, groups=groups)
    return Step(tuple(build.ops))


def float64_values(graph):
    """Every tensor of the graph, by name."""
    drawn = {name: draw(tensor, graph.seed) for name, tensor in graph.sources.items()}
    values = {name: array if array.dtype.kind == "i" else array.astype(np.float64) for name, array in drawn.items()}
    evaluate(NUMPY, graph.ops, values)
    return values


def distance(actual, expected):
    """Relative L2. It is NaN, which passes no comparison, if any element is."""
    return float(np.linalg.norm(actual.astype(np.float64).ravel() - expected.ravel()) / np.linalg.norm(expected))


def timed_alone(result):
    """Return a copy of the result as a run without CUPTI would have left it."""
    result = result.model_copy(deep=True)
    for variant in result.variants:
        for each in (variant, *variant.layers, *variant.steps):
            each.in_pass_us = None
    return result


def bert_with_times_in_the_pass(slowdown=1.5):
    """Return the example, in whose pass each residual add is slower than alone, by a little more in each layer."""
    result = engine.Result.load(ROOT / "traces" / "bert.json")
    for variant in result.variants:
        for place, step in enumerate(variant.steps):
            step.in_pass_us = step.time_us * (slowdown + place / 1e4 if step.ops == ["residual"] else 1)
        for layer in variant.layers:
            layer.in_pass_us = sum(step.in_pass_us for step in variant.steps if step.layer == layer.name)
        variant.in_pass_us = sum(layer.in_pass_us for layer in variant.layers)
        variant.roofline.l2_bandwidth_gbs, variant.energy_j = 8000, None
    result.variants[4].energy_j = 1.25
    return result


def latent_model(dtype, batch, heads, cached, rank=512, rope=64, **fields):
    """One decoding layer with DeepSeek's attention at its real widths."""
    sizes = {"batch": batch, "heads": heads, "kv_heads": heads, "seq_len": cached, "head_dim": 128 + rope}
    latent = {"rope": {"dims": rope}, "latent": {"kv_rank": rank, "value_dim": 128}}
    return small("latent_decode", layers=1, dtype=dtype, **sizes, **latent, **fields)


def latent_step(*sizes, **fields):
    steps = plan_of(latent_model(*sizes, **fields), "best", "full").distinct_steps
    (step,) = (step for step in steps if step.kind == "attention")
    return step
