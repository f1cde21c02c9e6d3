"""The tiles whose splits of k meet in scratch memory."""

from dataclasses import replace

import pytest

from engine.backends.hgemm.launches import hgemm_recipe
from engine.backends.hgemm.spread_tiles import MOST_SPLITS, SPREAD_TILES
from engine.backends.hgemm.tile_choice import GpuLimits, shortlist
from engine.tools.bench.training_steps import training_step
from tests.gpu.test_hgemm import assert_right, forward_steps

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

H100 = GpuLimits(90, 132, 227 << 10)


def with_more_splits(tile):
    more = range(tile.splits + 1, MOST_SPLITS + 1)
    return replace(tile, splits=more[SPREAD_TILES.index(tile) % len(more)])


@pytest.mark.parametrize("tile", [*SPREAD_TILES, *map(with_more_splits, SPREAD_TILES)], ids=lambda tile: tile.name)
def test_every_spread_tile_at_the_edges(executor, launch, tile):
    steps = dict.fromkeys(step for each in ("bias+gelu", "bias+swiglu") for step in forward_steps(tile, [each]))
    assert len(steps) >= 4 and any(step.epilogue.activation == "gelu" for step in steps)
    assert_right(executor, launch, tile, steps)


@pytest.mark.parametrize(
    ("shape", "epilogue", "is_gradient"),
    [((384, 2048, 24576), "bias+residual", False), ((256, 5120, 8192), "", False), ((640, 2048, 13824), "", True)],
)
def test_no_call_takes_the_sums_of_the_call_before(executor, shape, epilogue, is_gradient):
    """Calls on two sets of inputs take turns in one graph, on every SM, and the scratch memory starts as NaN."""
    import cupy as cp

    from engine.gpu.executor import new_outputs, pointers
    from engine.gpu.race import Race
    from engine.gpu.rotating_buffers import RotatingBuffers
    from engine.gpu.scaled import raw_bytes
    from engine.gpu.timer import CapturedGraph

    context = executor.context
    step = training_step("gemm", "bf16", *shape, epilogue, trans_x=is_gradient, trans_w=is_gradient)
    tile = next(tile for tile in shortlist(step, step.gemm, H100) if tile.spread)
    recipe = hgemm_recipe(step, step.gemm, tile)
    kernel = context.loader.kernel(tile.name, recipe)
    context.scratch.get("repacked", recipe.scratch_bytes).memset_async(0xFF, recipe.scratch_bytes, context.stream)
    inputs, expected = [[executor.upload_quickly(tensor, seed) for tensor in step.inputs] for seed in (0, 1)], []
    for each in inputs:
        buffers = RotatingBuffers(context, step, each, 0)
        assert Race(buffers, [kernel]).failure(0) is None
        expected.append(raw_bytes(buffers.fresh_outputs(kernel)[0]))
    assert not cp.array_equal(*expected)

    outputs = [new_outputs(step) for _ in range(40)]
    calls = [pointers(inputs[call % 2], each) for call, each in enumerate(outputs)]
    CapturedGraph(context, lambda: [kernel.launch(call) for call in calls]).replay()
    assert all(cp.array_equal(raw_bytes(each[0]), expected[call % 2]) for call, each in enumerate(outputs))
