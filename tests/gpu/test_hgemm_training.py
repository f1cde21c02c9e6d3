"""hgemm's training epilogues and backward tiles against float64, with ragged edges and fenced buffers."""

from dataclasses import replace

import numpy as np
import pytest

from engine.backends.hgemm.launches import hgemm_recipe
from engine.backends.hgemm.tile_choice import GpuLimits, shortlist
from engine.backends.hgemm.wgmma_tiles import BACKWARD_TILES, RANK_TILES, SHARING_SPLIT_TILES, WGMMA_TILES
from engine.base.arrays import NUMPY
from engine.graph.check import check
from engine.graph.data import draw
from engine.graph.op import evaluate
from engine.ops.training_epilogue import TrainingEpilogue
from engine.tools.bench.training_steps import training_step
from tests.helpers import plan_of
from tests.training.steps import training

pytestmark = pytest.mark.gpu

H100 = GpuLimits(90, 132, 227 << 10)
FORWARD, DGRAD, WGRAD = {}, {"trans_w": True}, {"trans_x": True, "trans_w": True}

# The tiles are those listed for a real shape, and they run on small ones, since only the kind costs a compilation.
LISTED = [
    ("bias+gelu_tanh_aux", "bf16", FORWARD, (8192, 4096, 1024)),
    ("bias+swiglu_aux", "bf16", FORWARD, (8192, 16384, 2048)),
    ("bias+residual+relu_mask", "fp16", FORWARD, (8192, 3072, 768)),
    ("gelu_tanh_grad", "bf16", DGRAD, (8192, 4096, 1024)),
    ("gelu_grad+bias_grad", "fp16", DGRAD, (8192, 3072, 768)),
    ("swiglu_grad", "bf16", DGRAD, (8192, 8192, 2048)),
    ("relu_grad", "fp16", DGRAD, (32, 1000, 4096)),
    ("mask_grad+bias_grad", "bf16", DGRAD, (256, 512, 4096)),
    ("accumulate", "bf16", WGRAD, (1024, 1024, 8192)),
    ("accumulate_fp32", "bf16", WGRAD, (3072, 768, 8192)),
    ("bias_grad", "bf16", WGRAD, (3072, 1024, 8192)),
    ("bias_grad", "fp16", WGRAD, (768, 768, 8192)),
    ("", "fp16", WGRAD, (3072, 768, 8192)),
    ("accumulate_fp32", "bf16", WGRAD, (640, 2048, 13824)),
    ("", "fp16", WGRAD, (16, 2048, 8192)),
    ("bias_grad", "bf16", WGRAD, (3072, 768, 8192)),
    ("accumulate_fp32", "bf16", WGRAD, (2048, 16, 8192)),
    ("bias_grad", "bf16", WGRAD, (2048, 32, 8192)),
    ("bias+residual", "bf16", FORWARD, (8192, 16, 2048)),
    ("gelu_grad+bias_grad", "bf16", DGRAD, (8192, 32, 2048)),
]
SHARES = 3


def operands(step):
    """A bias is made to matter, and a saved value to reach a gate's clamp. X is read twice for a bias's gradient."""
    arrays = {}
    for place, tensor in enumerate(step.inputs):
        scale = 1 if place < 2 or tensor.dtype.is_index else 50 if tensor.is_weight else 3
        arrays.setdefault(tensor.name, (scale * draw(tensor, seed=1)).astype(tensor.dtype.storage))
    return [arrays[tensor.name] for tensor in step.inputs]


def on_two_clusters(recipe):
    """Even a small product then takes each block through several tiles."""
    few = (
        each if each.grid == "whole" else replace(each, blocks=min(each.blocks, 2 * each.cluster))
        for each in recipe.launches
    )
    return replace(recipe, launches=tuple(few))


def wrong_places(step, arrays, outputs):
    values = {t.name: a.astype(int if t.dtype.is_index else float) for t, a in zip(step.inputs, arrays, strict=True)}
    evaluate(NUMPY, step.ops, values)
    for tensor, found in zip(step.outputs, outputs, strict=True):
        got, wanted = (each.reshape(-1, tensor.shape[-1]).astype(float) for each in (found, values[tensor.name]))
        rows, cols = np.nonzero(~np.isclose(got, wanted, rtol=0.02, atol=0.02))
        if rows.size:
            yield (
                f"{tensor.name}{tensor.shape} has {rows.size} wrong ({np.isnan(got).sum()} NaN) in rows "
                f"{rows.min()}-{rows.max()}, columns {cols.min()}-{cols.max()}; [{rows[0]}, {cols[0]}] is "
                f"{got[rows[0], cols[0]]:.4g}, not {wanted[rows[0], cols[0]]:.4g}"
            )


def assert_right(executor, launch, steps, tiles):
    runs = [(step, tile) for step in steps for tile in tiles if tile.can_run(step, step.gemm)]
    assert {tile for _, tile in runs} == set(tiles)
    loader, failures, inputs = executor.context.loader, [], {step: operands(step) for step in steps}
    loader.load(hgemm_recipe(step, step.gemm, tile) for step, tile in runs)
    for step, tile in runs:
        gemm, arrays, recipe = step.gemm, inputs[step], hgemm_recipe(step, step.gemm, tile)
        label = f"{tile.name} {tile.buffers(step)} on {gemm.batch} of {gemm.m}x{gemm.n}x{gemm.k}"
        print(label)  # after a fault or a stray write, the last line names the culprit
        outputs = launch.all(step, loader.kernel(tile.name, recipe), arrays)
        again = launch.all(step, loader.kernel(tile.name, on_two_clusters(recipe)), arrays)
        for schedule, found in (("", outputs), (" on two clusters", again)):
            if schedule and all(a.tobytes() == b.tobytes() for a, b in zip(outputs, again, strict=True)):
                continue
            if failure := check(NUMPY, step, arrays, found) or (schedule and "the bits changed"):
                failures.append("; ".join([f"{label}{schedule}: {failure}", *wrong_places(step, arrays, found)]))
    assert not failures, "\n".join([f"{len(failures)} failures in {len(runs)} runs", *failures[:12]])


def ragged_steps(epilogue, dtype, layout):
    """The first has several tiles each way, the second is less than one, and the last has an operand to repack."""
    batch = 1 if "bias_grad" in epilogue else 2
    shapes = [(600, 592, 840, 1), (24, 48, 40, batch), (131, 272, 523, batch)]
    return [training_step("gemm", dtype, m, n, k, epilogue, batch=count, **layout) for m, n, k, count in shapes]


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize(("epilogue", "dtype", "layout", "shape"), LISTED, ids=[each[0] or "plain" for each in LISTED])
def test_every_listed_tile(executor, hopper, launch, epilogue, dtype, layout, shape, share):
    real = training_step("gemm", dtype, *shape, epilogue, **layout)
    tiles = shortlist(real, real.gemm, H100)[share::SHARES]
    assert_right(executor, launch, ragged_steps(epilogue, dtype, layout), tiles)


@pytest.mark.parametrize(
    ("epilogue", "layout", "shape"),
    [("gelu_grad+bias_grad", DGRAD, (8192, 3072, 768)), ("bias_grad", WGRAD, (3072, 1024, 8192))],
    ids=["dgrad", "wgrad"],
)
def test_bias_gradients_have_the_same_bits_on_a_full_gpu(executor, hopper, epilogue, layout, shape):
    """These sums read shared memory that TMA then overwrites. A race between the two would be rare, so this repeats."""
    import cupy as cp

    from engine.gpu.rotating_buffers import RotatingBuffers
    from engine.gpu.scaled import raw_bytes

    step, loader = training_step("gemm", "bf16", *shape, epilogue, **layout), executor.context.loader
    buffers = RotatingBuffers(executor.context, step, [executor.upload(tensor, 0) for tensor in step.inputs], 0)
    changed = []
    for tile in shortlist(step, step.gemm, H100):
        kernel = loader.kernel(tile.name, hgemm_recipe(step, step.gemm, tile))
        first = [raw_bytes(each).copy() for each in buffers.fresh_outputs(kernel)]
        for _ in range(200):
            outputs = zip(step.outputs, first, buffers.fresh_outputs(kernel), strict=True)
            changed += [(tile.name, tensor.name) for tensor, a, b in outputs if not cp.array_equal(a, raw_bytes(b))]
    assert changed == []


@pytest.mark.parametrize("layout", [FORWARD, WGRAD], ids=["forward", "wgrad"])
@pytest.mark.parametrize("share", range(SHARES))
def test_every_backward_tile(executor, hopper, launch, layout, share):
    assert_right(executor, launch, ragged_steps("", "fp16", layout), (*BACKWARD_TILES, *RANK_TILES)[share::SHARES])


@pytest.mark.parametrize("epilogue", ["", "accumulate", "accumulate_fp32", "bias_grad"])
def test_every_tile_that_splits_k_and_shares_its_loads(executor, hopper, launch, epilogue):
    steps = ragged_steps(epilogue, "bf16", WGRAD)
    tiles = [tile for tile in SHARING_SPLIT_TILES if tile.can_run(steps[0], steps[0].gemm)]
    assert len(tiles) > 5
    assert_right(executor, launch, steps, tiles)


@pytest.mark.parametrize("share", range(SHARES))
def test_every_tile_with_narrow_panels(executor, hopper, launch, share):
    steps = ragged_steps("", "bf16", WGRAD)
    tiles = [tile for tile in WGMMA_TILES if not tile.fed and tile.line_b(steps[0].gemm) < 64]
    assert {tile.b for tile in tiles} == {16, 32, 96, 160, 224}
    assert_right(executor, launch, steps, tiles[share::SHARES])


@pytest.mark.parametrize(
    "epilogue",
    [
        "silu_grad", "tanh_grad", "geglu_grad", "geglu_tanh_grad", "reglu_grad", "swiglu_clamped_grad",
        "bias+residual+gelu_aux", "silu_aux+residual", "bias+geglu_aux+residual", "relu_mask", "mask_grad",
    ],
)  # fmt: skip
def test_the_other_functions_scaled_and_swapped(executor, hopper, launch, epilogue):
    steps = ragged_steps(epilogue, "fp16", FORWARD)
    steps = [replace(step, ops=(replace(step.gemm, alpha=0.37), *step.ops[1:])) for step in steps]
    tiles = {tile.swapped: tile for tile in WGMMA_TILES if tile.b == 64 and tile.can_run(steps[0], steps[0].gemm)}
    assert_right(executor, launch, steps, list(tiles.values()))


def test_an_fp32_sum_with_odd_rows(executor, hopper, launch):
    step = training_step("gemm", "bf16", 200, 77, 300, "accumulate_fp32", batch=2, **WGRAD)
    tiles = {tile.swapped: tile for tile in shortlist(step, step.gemm, H100)}
    assert len(tiles) == 2
    assert_right(executor, launch, [step], list(tiles.values()))


@pytest.mark.parametrize(
    "epilogue", ["bias+gelu_tanh_aux", "swiglu_aux", "gelu_tanh_grad+bias_grad", "swiglu_grad", "accumulate_fp32"]
)
def test_the_benchmarks_baselines(executor, launch, epilogue):
    from engine.tools.bench.benchmark import vendor_kernels

    step = training_step("gemm", "fp16", 256, 384, 128, epilogue, **(FORWARD if "aux" in epilogue else DGRAD))
    arrays, kernels = operands(step), vendor_kernels(executor.context, executor, step)
    forms = {(kernel.name.partition(" (")[0], kernel.name.count("then")): kernel for kernel in reversed(kernels)}
    failures = {each.name: check(NUMPY, step, arrays, launch.all(step, each, arrays)) for each in forms.values()}
    assert len(forms) >= 2 and not any(failures.values()), failures


@pytest.mark.parametrize("family", ["decoder", "grouped", "experts"])
def test_the_fused_steps_of_a_model(executor, hopper, launch, family):
    """The planner's own steps have gates in two parts, and the layouts of experts."""
    plan = plan_of(training(family, layers=1, micro_batches=2), "hgemm", "full")
    fused = (step for step in plan.steps if step.backend == "hgemm" and TrainingEpilogue.of(step).abilities)
    steps = {(TrainingEpilogue.of(step).abilities, step.gemm.batch): step for step in fused}
    assert len(steps) >= 3
    for step in steps.values():
        assert_right(executor, launch, [step], shortlist(step, step.gemm, H100)[:1])
