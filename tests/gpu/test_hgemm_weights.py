"""hgemm with quantised weights and with groups, and the kernels that route tokens to those groups."""

from itertools import pairwise

import numpy as np
import pytest

import gemmscope
from engine.backends.hgemm.launches import hgemm_recipe
from engine.base.arrays import NUMPY
from engine.base.weight_codes import decoded, encoded
from engine.base.weight_formats import WeightFormat
from engine.base.weight_layout import laid_out
from engine.graph.data import draw
from engine.ops.grouped_gemm import GroupedGemm
from tests.gpu.oracle import FUNCTIONS, TOLERANCE, operands
from tests.helpers import distance, float64_values, plan_of, small
from tests.quantised.kernel_steps import CASES, kernel_step, tiles_for

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


def stored_and_exact(tensor):
    values = draw(tensor, seed=1)
    if not isinstance(form := tensor.dtype, WeightFormat):
        stored = values.astype(form.storage)
        return stored, stored if form.is_index else stored.astype(np.float64)
    codes = encoded(NUMPY, values, form, values.size)
    return laid_out(NUMPY, codes, form), decoded(NUMPY, codes, form, values.size).astype(np.float64)


def expected(step, x, w, *others):
    if isinstance(step.gemm, GroupedGemm):
        bounds, bias = pairwise(others[0]), others[1] if others[1:] else np.zeros(len(w))
        y = np.concatenate([x[start:stop] @ w[place].T + bias[place] for place, (start, stop) in enumerate(bounds)])
    else:
        y = (x @ w.swapaxes(1, 2)).reshape(step.gemm.output.shape)
    extras = iter(others)
    for op in step.ops[step.ops.index(step.gemm) + 1 :]:
        y = FUNCTIONS[op.label](y) if op.label in FUNCTIONS else y + next(extras)
    return y


def assert_all_right(measurer, launch, step, tiles):
    stored, exact = zip(*map(stored_and_exact, step.inputs), strict=True)
    wanted = expected(step, *exact)
    assert tiles
    for kernel in measurer.context.loader.kernels({tile.name: hgemm_recipe(step, step.gemm, tile) for tile in tiles}):
        found = launch(step, kernel, stored)
        roundings = 2 if step.ops[0].is_prologue else 1  # a weight is rounded to 16 bits too
        assert distance(found, wanted) < roundings * TOLERANCE[step.dtype.name], kernel.name
        assert abs(found.astype(np.float64) - wanted).max() < 4 * TOLERANCE[step.dtype.name] * abs(wanted).max()


@pytest.mark.parametrize("name", CASES)
def test_every_tile_that_is_tried(measurer, launch, name):
    step = kernel_step(name)
    assert_all_right(measurer, launch, step, tiles_for(step))


@pytest.mark.parametrize("name", ["few in each", "many in some", "ragged"])
def test_the_grouped_kernel_of_other_gpus(measurer, launch, name):
    step = kernel_step(name)
    assert_all_right(measurer, launch, step, tiles_for(step, 80)[:2])


@pytest.mark.parametrize(
    ("dtype", "tokens", "experts"),
    [
        ("bf16", 1, {"count": 128, "top_k": 8, "routing": "real"}),
        ("fp16", 333, {"count": 33, "top_k": 5, "routing": 1.2, "scoring": "sigmoid", "scale": 2.5}),
        ("bf16", 5000, {"count": 8, "top_k": 2, "routing": 0, "normalise": False}),
        ("fp16", 70, {"count": 300, "top_k": 32, "routing": "real", "scoring": "sigmoid", "normalise": False}),
    ],
)
def test_routing(executor, launch, dtype, tokens, experts):
    sizes = {"layers": 1, "batch": tokens, "seq_len": 1, "hidden": 72 if tokens > 1 else 2052, "head_dim": 16}
    plan = plan_of(small("grouped", **sizes, dtype=dtype, experts=experts | {"ffn": 8}), "hgemm", "full")
    values, steps = float64_values(plan.graph), [step for step in plan.steps if step.kind == "routing"]
    assert [step.anchor.label for step in steps] == ["top_k", "sort", "dispatch", "combine"]
    for step in steps:
        arrays = [values[tensor.name].astype(tensor.dtype.storage) for tensor in step.inputs]
        exact = [array if array.dtype.kind == "i" else array.astype(np.float64) for array in arrays]
        outputs = launch.all(step, executor.kernel(step), arrays)
        for found, wanted in zip(outputs, step.anchor.all_references(NUMPY, *exact), strict=True):
            is_right = (
                np.array_equal(found, wanted) if found.dtype.kind == "i" else distance(found, wanted) < TOLERANCE[dtype]
            )
            assert is_right, step.name


def test_one_graph_serves_any_sizes_of_groups(measurer, executor):
    from engine.gpu.executor import new_outputs, pointers
    from engine.gpu.timer import CapturedGraph

    step = kernel_step("few in each")
    hosts = operands(step)
    inputs, (y,), kernel = list(map(executor.lib.xp.asarray, hosts)), new_outputs(step), executor.kernel(step)
    kernel.launch(pointers(inputs, [y]))
    graph = CapturedGraph(measurer.context, lambda: kernel.launch(pointers(inputs, [y])))
    for sizes in ((17, 0, 0, 0, 0, 0, 0, 0, 13), (3, 3, 3, 3, 3, 3, 4, 4, 4)):
        inputs[2].set(first_rows := np.cumsum((0, *sizes), dtype=np.int32))
        graph.replay()
        wanted = expected(step, *(each.astype(np.float64) for each in hosts[:2]), first_rows)
        assert distance(y.get(), wanted) < TOLERANCE["bf16"]


@pytest.mark.parametrize(
    ("dtype", "options", "activation"),
    [("int4", {}, "swiglu"), ("int8", {"group_size": 64}, None), ("mxfp4", {}, "gelu")],
)
def test_linear_takes_a_quantised_weight(executor, dtype, options, activation):
    cp, random = executor.lib.xp, np.random.default_rng(0)
    x, w, bias = (random.standard_normal(shape).astype(np.float16) / 4 for shape in ((200, 5), (256, 200), 256))
    packed = gemmscope.quantise(cp.asarray(w), dtype, **options)
    held = packed.dequantise().get().astype(np.float64)
    assert packed.nbytes < w.nbytes * 0.7 and distance(w, held) < (0.01 if dtype == "int8" else 0.15)
    y = gemmscope.linear(cp.asarray(x).T, packed, cp.asarray(bias), activation=activation)
    assert distance(y.get(), FUNCTIONS[activation or "none"](x.T @ held.T + bias)) < 2 * TOLERANCE["fp16"]


def test_quantise_refuses_what_no_format_holds(executor):
    cp = executor.lib.xp
    for w, reason in ((cp.ones((4, 12), "f2"), "multiple of 8"), (cp.full((4, 8), cp.inf, "f2"), "infinity")):
        with pytest.raises(gemmscope.InputError, match=reason):
            gemmscope.quantise(w)
