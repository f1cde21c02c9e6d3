import itertools

import numpy as np
import pytest

import engine
from engine.backends.registry import BACKENDS, cannot_run
from engine.base.arrays import NUMPY
from engine.graph.data import draw
from engine.graph.op import evaluate
from engine.passes.fusion_rules import FUSIONS
from engine.passes.precision import decompose
from engine.plan.memory import footprint, lay_out
from engine.plan.planner import Target, exact_heads, make_plan
from tests.helpers import SMALL, distance, float64_values, gemm_list, gemm_step, labels, plan_of, small


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(("backend", "fusion"), list(itertools.product(BACKENDS, FUSIONS)))
def test_a_plan_run_in_its_arena_computes_the_graph(name, backend, fusion):
    graph = decompose(small(name))
    plan, expected = make_plan(graph, backend, fusion), float64_values(graph)
    assert [op.name for step in plan.steps for op in step.ops] == [op.name for op in graph.ops]

    arena = lay_out(plan)
    memory = np.full(arena.nbytes // 2, np.nan)  # a float64 for each fp16 element
    tensors = {name: draw(tensor, graph.seed).astype(np.float64) for name, tensor in graph.sources.items()}
    for step in plan.steps:
        for place, output in enumerate(step.outputs):
            if output.name in arena.updated:
                tensors[output.name] = tensors[arena.updated[output.name]]
            else:
                tensors[output.name] = memory[arena.offsets[output.name] // 2 :][: output.size].reshape(output.shape)
            others = [tensor for index, tensor in enumerate(step.inputs) if index != step.overwrites.get(place)]
            others += step.outputs[:place]
            assert not any(np.shares_memory(tensors[output.name], tensors[tensor.name]) for tensor in others)
        values = {tensor.name: tensors[tensor.name] for tensor in step.inputs}
        evaluate(NUMPY, step.ops, values)
        for output in step.outputs:
            tensors[output.name][...] = values[output.name]

    miss = distance(tensors[graph.outputs[0].name], expected[graph.outputs[0].name])
    is_substituted = any("stands in" in note for step in plan.steps for note in step.notes)
    assert 0 < miss < 1e-3 if is_substituted else miss < 1e-14
    for name in (op.name for op in graph.ops if op.output.cache):  # nothing later took a cache's memory
        assert distance(tensors[name], expected[name]) < (1e-3 if is_substituted else 1e-14)


def test_buffers_are_reused_from_layer_to_layer():
    shallow, deep = (lay_out(plan_of(engine.load("bert", layers=layers))).nbytes for layers in (2, 12))
    assert shallow == deep


def test_a_list_needs_memory_for_its_largest_gemm_only():
    plan = plan_of(gemm_list({"m": 100, "n": 200, "k": 300}, {"m": 10, "n": 10, "k": 10}))
    assert footprint(plan) == 2 * (100 * 300 + 200 * 300 + 100 * 200)


def test_berts_layer_under_each_backend():
    bert = engine.load("bert", layers=1)
    fused = ["gemm+bias", "gemm", "softmax", "gemm", "gemm+bias+residual", "layer_norm"]
    assert len(plan_of(bert).steps) == 16
    assert labels(plan_of(bert, "hgemm", "epilogues")) == [*fused, "gemm+bias+gelu", *fused[-2:]]
    assert labels(plan_of(bert, "cublaslt", "epilogues")) == [*fused, "gemm+bias+gelu_tanh", *fused[-2:]]
    assert labels(plan_of(bert, "cublas", "epilogues"))[-5:] == [
        "gemm",
        "bias+gelu",
        "gemm",
        "bias+residual",
        "layer_norm",
    ]


@pytest.mark.parametrize(
    ("backend", "activation", "steps", "refusals"),
    [
        ("hgemm", "silu", ["gemm+bias+silu+residual"], []),
        ("cublaslt", "none", ["gemm+bias+residual"], []),
        ("cublaslt", "relu", ["gemm+bias+relu", "residual"], ["applies the residual before the activation"]),
        ("cublaslt", "silu", ["gemm+bias", "silu+residual"], ["has no silu epilogue", "the silu before it"]),
        ("cublas", "relu", ["gemm", "bias+relu+residual"], ["cuBLAS has no epilogues"] * 3),
    ],
)
def test_a_residual_after_an_activation(backend, activation, steps, refusals):
    row = {"m": 8, "n": 8, "k": 8, "bias": True, "activation": activation, "residual": True}
    plan = plan_of(gemm_list(row), backend, "epilogues")
    reasons = [rewrite.refusal for rewrite in plan.partitions[0].rewrites if rewrite.refusal]
    assert labels(plan) == steps
    assert all(wanted in reason for wanted, reason in zip(refusals, reasons, strict=True))


def test_resnets_residual_comes_before_its_activation_as_cublaslts_does():
    assert labels(plan_of(small("conv"), "cublaslt", "epilogues")).count("gemm+bias+residual+relu") == 2


def test_the_library_can_veto_a_fusion():
    graph = decompose(small("mlp", widths=[4, 4, 4], activation="relu"))
    target = Target(90, lambda step: "no kernel" if step.epilogue.activation else None)
    plan = make_plan(graph, "cublaslt", "epilogues", target)
    assert labels(plan) == ["gemm+bias", "relu", "gemm+bias"]
    assert plan.partitions[0].rewrites[-1].refusal == "no kernel"


def test_steps_are_equal_only_when_they_are_the_same_work():
    assert len(set(plan_of(engine.load("bert"), "hgemm", "epilogues").steps)) == 8  # the two norms are one
    shape = {"m": 8, "n": 8, "k": 8}
    changes = [{}, {"trans_w": True}, {"bias": True}, {"activation": "relu"}, {"activation": "silu"}, {"dtype": "bf16"}]
    assert len({gemm_step("hgemm", **shape | change) for change in changes} | {gemm_step("cublas", **shape)}) == 7


@pytest.mark.parametrize(
    ("backend", "dtype", "capability", "reason"),
    [
        ("cublas", "fp16", 75, None),
        ("cublaslt", "fp32", 75, None),
        ("hgemm", "fp16", 75, "hgemm needs sm_80 or later, and this GPU is sm_75"),
        ("cublas", "bf16", 75, "bf16 needs sm_80 or later, and this GPU is sm_75; try fp16"),
        ("hgemm", "tf32", 90, "hgemm runs fp16 and bf16, not tf32"),
    ],
)
def test_what_cannot_run(backend, dtype, capability, reason):
    assert cannot_run(backend, decompose(small("mlp", dtype=dtype)), capability) == reason


@pytest.mark.parametrize(
    ("backend", "epilogue", "longest"),
    [
        ("cublas", "bias+relu", 1),
        ("cublaslt", "bias+gelu", 2),
        ("cublaslt", "bias+gelu_tanh+residual", 3),
        ("cublaslt", "swiglu+residual", 1),
        ("hgemm", "bias+swiglu+residual", 4),
    ],
)
def test_exact_heads_stop_at_a_refusal_or_a_substitute(backend, epilogue, longest):
    ops = gemm_step("hgemm", m=8, n=8, k=8, epilogue=epilogue).ops
    assert [head.ops for head in exact_heads(ops, backend)] == [ops[:length] for length in range(1, longest + 1)]
