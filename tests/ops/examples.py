"""A tiny graph for each op that no model builder adds, and the few plans that together have every op."""

import pkgutil
from functools import cache
from importlib import import_module

from torch.nn.functional import scaled_dot_product_attention

from engine import ops
from engine.base.dtypes import DTYPES, INT64
from engine.graph.graph import Graph
from engine.graph.op import Op
from engine.ops.builder import Builder
from engine.ops.collective import Replicated
from engine.ops.copy import Copy
from engine.ops.elementwise import Elementwise, Node
from engine.ops.multiply import Multiply
from engine.passes.precision import decompose
from engine.plan.planner import Target, make_plan
from engine.plan.steps import Plan, PlannedPartition, Step
from engine.workload.schema import GemmList
from tests.helpers import small
from tests.passes.programs import function_program
from tests.training.steps import training


def _chain(build):
    """Return `where(mask, silu(x * row), y.T) + 2`, which has a broadcast, a transposed and an integer operand."""
    inputs = (
        build.input("x", (33, 40), 1.0),
        build.weight("row", (40,), 1.0).as_strided((33, 40), (0, 1), 0),
        build.input("y", (40, 33), 1.0).as_strided((33, 40), (1, 33), 0),
        build.indices("mask", (33,), 2, INT64).as_strided((33, 40), (1, 0), 0),
    )
    nodes = (
        Node("multiply", (0, 1)),
        Node("silu", (4,)),
        Node("where", (3, 5, 2)),
        Node("", value=2),
        Node("add", (6, 7)),
    )
    return build.add(Elementwise, "z", inputs, nodes=nodes)


EXAMPLES = {
    "chain": _chain,
    "multiply": lambda b: b.add(Multiply, "y", (b.input("a", (33, 40), 1.0), b.input("b", (33, 40), 1.0))),
    "ragged square": lambda b: b.add(Multiply, "y", (b.input("a", (7, 11), 1.0),) * 2),
    "strided copy": lambda b: b.add(
        Copy, "y", (b.input("x", (6, 5, 40), 1.0).as_strided((33, 2, 4), (1, 400, 40), 3),)
    ),
    "integer copy": lambda b: b.add(Copy, "y", (b.indices("x", (9, 7), 2**40, INT64).as_strided((7, 9), (1, 7), 0),)),
}


def example_plan(name, dtype="fp16"):
    build = Builder(DTYPES[dtype])
    EXAMPLES[name](build)
    return make_plan(build.graph(seed=0), "cublas", "none")


def op_classes():
    """Return every op that a graph can hold. The classes that are only bases have no reference.

    `Replicated` never outlasts the training pass.
    """
    modules = [import_module(f"engine.ops.{module.name}") for module in pkgutil.iter_modules(ops.__path__)]
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    return {each for each in classes if issubclass(each, Op) and each.reference is not Op.reference} - {Replicated}


def _with_torch_call(module, x):
    """The cumulative sum stays PyTorch's, and unfused attention splits and merges the heads."""
    heads = (x.cumsum(1) / 4).transpose(1, 2)
    return scaled_dot_product_attention(heads, heads, heads)


def _convolution_plan():
    op = decompose(small("conv")).convolutions[0]
    steps = (Step((op,), "cudnn"),)
    partition = PlannedPartition((op,), steps, (), frozenset(), (steps,))
    return Plan(Graph((op,), seed=0, outputs=(op.output,)), "cudnn", "none", (partition,))


QUICK_MODELS = {
    "served": (
        "grouped_decode",
        {"layers": 1, "kv_dtype": "fp8", "experts": {"count": 4, "top_k": 2, "routing": 1}},
        "hgemm",
        "full",
    ),
    "experts": ("experts", {"layers": 1}, "cublas", "none"),
    "grouped": ("grouped", {"layers": 1, "tensor_parallel": 2, "dtype": "bf16"}, "cublaslt", "full"),
    "ranks": (
        "experts",
        {"layers": 2, "experts.count": 4, "expert_parallel": 2, "pipeline_parallel": 2},
        "cublas",
        "none",
    ),
    "vision": ("vision", {"dtype": "fp32"}, "cublaslt", "epilogues"),
    "conv": ("conv", {}, "cublas", "full"),
    "fp8": ("encoder", {"layers": 1, "ffn": 64, "dtype": "fp8"}, "cublaslt", "full"),
    "int4": ("grouped", {"layers": 1, "dtype": "int4"}, "cublaslt", "full"),
    "hgemm": ("mlp", {"widths": [64, 128, 33]}, "hgemm", "full"),
    "own attention": ("decoder", {"layers": 1, "head_dim": 64}, "best", "full"),
    "own decode": ("grouped_decode", {"layers": 1, "batch": 32, "head_dim": 64, "window": 99}, "best", "full"),
}
QUICK_STEPS = {
    "experts": ({"layers": 1, "micro_batches": 2}, "cublaslt", "full"),
    "conv": ({"optimizer": "none"}, "cublaslt", "framework"),
}


@cache
def quick_plans():
    def cost(steps):
        """Under `best`, our attention wins, and cuBLAS gets the GEMMs since it compiles nothing."""
        return [{None: 0, "cublas": 1}.get(step.backend, 9) for step in steps]

    plans = {
        name: make_plan(decompose(small(model, **fields)), backend, fusion, Target(90), cost)
        for name, (model, fields, backend, fusion) in QUICK_MODELS.items()
    }
    for name, (fields, backend, fusion) in QUICK_STEPS.items():
        plans[f"train {name}"] = make_plan(decompose(training(name, **fields)), backend, fusion)
    row = {"m": 40, "n": 72, "k": 64, "batch": 7, "pointer_array": True}
    plans["pointers"] = make_plan(
        decompose(GemmList.model_validate({"kind": "gemm", "name": "pointers", "gemms": [row]})), "cublas", "none"
    )
    plans["program"] = make_plan(decompose(function_program(_with_torch_call, (2, 9, 4, 16))), "cublas", "none")
    return plans | {name: example_plan(name) for name in EXAMPLES} | {"convolution": _convolution_plan()}
