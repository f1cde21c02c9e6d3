"""Each of our tiles and rungs on seeded shapes, with tails, misalignment and every epilogue, against float64."""

import math
import zlib
from dataclasses import replace

import numpy as np
import pytest

from engine.backends.hgemm.forward_tiles import FORWARD_TILES
from engine.backends.hgemm.ladder import RUNGS
from engine.backends.hgemm.launches import hgemm_recipe
from engine.backends.hgemm.mma_tiles import MMA_TILES, MmaTile
from engine.backends.hgemm.wgmma_tiles import WGMMA_TILES
from engine.cuda.launch import Recipe
from engine.plan.steps import Step
from tests.gpu.oracle import TOLERANCE, operands, whole
from tests.helpers import gemm_step

pytestmark = pytest.mark.gpu

ACTIVATIONS = ["none", "relu", "gelu", "gelu_tanh", "silu"]
TILES = pytest.mark.parametrize("tile", [*MMA_TILES, *WGMMA_TILES], ids=lambda tile: tile.name)


@pytest.fixture
def usable(supported, measurer, tile):
    supported("bf16", "hgemm")
    if not isinstance(tile, MmaTile) and measurer.capability != 90:
        pytest.skip("wgmma needs Hopper")
    if isinstance(tile, MmaTile) and tile.shared_bytes > measurer.context.max_shared_bytes:
        pytest.skip("this GPU has too little shared memory for the tile")


def seeded_steps(tile):
    """Several shapes for each kind of kernel, since only the kind costs a compilation."""
    random = np.random.default_rng(zlib.crc32(tile.name.encode()))
    kinds = [
        (8, {}),
        (1, {"bias": random.random() < 0.5, "activation": random.choice(ACTIVATIONS)}),
        (8, {"bias": True, "activation": random.choice(ACTIVATIONS), "residual": True}),
        (1, {"bias": True, "activation": random.choice(ACTIVATIONS), "residual": True}),
        (random.choice([16, 2]), {"bias": True, "activation": "swiglu", "residual": random.random() < 0.5}),
        (8, {"trans_w": True, "trans_x": random.random() < 0.5, "activation": random.choice(["none", "swiglu"])}),
        (1, {"trans_x": True, "trans_w": random.random() < 0.5}),
    ]
    for unit, fields in kinds:
        dtype, scaled = random.choice(["fp16", "bf16"]), random.random() < 0.5
        for limits in ((600, 600, 1500), (40, 900, 700), (900, 40, 64), (300, 300, 300)):
            m, n, k = (int(unit * random.integers(1, limit // unit + 1)) for limit in limits)
            k += 0 if isinstance(tile, MmaTile) else tile.k * (tile.splits - 1)  # some for every split
            if unit == 1:
                m, n, k = m | 1, n | 1, k | 1
            n *= 2 if fields.get("activation") == "swiglu" else 1
            step = gemm_step("hgemm", dtype, m=m, n=n, k=k, batch=random.integers(1, 4), **fields)
            step = Step((replace(step.gemm, alpha=0.37), *step.ops[1:]), "hgemm") if scaled else step
            if tile.can_run(step, step.gemm):
                yield step


def on_two_clusters(recipe):
    """So that even a small product takes each block through several tiles."""
    *repacks, last = recipe.launches
    few = last if last.grid == "whole" else replace(last, blocks=min(last.blocks, 2 * last.cluster))
    return replace(recipe, launches=(*repacks, few))


def assert_rounded_once(actual, expected, step):
    """Element by element. The absolute part covers fp32 sums, whose error follows the terms and not the result."""
    assert np.allclose(actual.astype(np.float64), expected, rtol=2 * TOLERANCE[step.dtype.name], atol=1e-4), step.gemm


@TILES
def test_every_tile_on_seeded_shapes(executor, usable, launch, tile):
    steps = list(seeded_steps(tile))
    assert len(steps) >= 8
    assert_right(executor, launch, tile, steps)


def forward_steps(tile, activated=("swiglu", "bias+swiglu+residual", "bias+gelu+residual")):
    """The output ends within the first slice of a tile, a later one, or its last. The long k is zeroed and trimmed."""
    random = np.random.default_rng(zlib.crc32(tile.name.encode()))
    height, width = tile.oriented(tile.a, tile.b)
    for epilogue in ("", "bias+residual", random.choice(activated)):
        dtype = random.choice(["fp16", "bf16"])
        for tiles, k in ((2.05, 64 * tile.splits), (1.7, 3592), (2.97, 328), (0.6, 8 * random.integers(40, 200))):
            m, n = max(17, int(tiles * height)), 16 * math.ceil(random.choice([1.1, 2.6, 4.9]) * width / 16)
            step = gemm_step("hgemm", dtype, m=m, n=n, k=k, epilogue=epilogue)
            if tile.can_run(step, step.gemm):
                yield step


@pytest.mark.parametrize("tile", FORWARD_TILES, ids=lambda tile: tile.name)
def test_every_forward_tile_at_the_edges(executor, usable, launch, tile):
    steps = list(forward_steps(tile))
    assert len(steps) >= 4
    assert_right(executor, launch, tile, steps)


def assert_right(executor, launch, tile, steps):
    recipes = [hgemm_recipe(step, step.gemm, tile) for step in steps]
    executor.context.loader.load(recipes)
    for step, recipe in zip(steps, recipes, strict=True):
        arrays = operands(step)
        if step.epilogue.bias:
            arrays[2] = (arrays[2].astype(np.float32) * 50).astype(arrays[2].dtype)  # a bias that matters
        actual = launch(step, executor.context.loader.kernel(tile.name, recipe), arrays)
        assert_rounded_once(actual, whole(step, arrays), step)
        again = launch(step, executor.context.loader.kernel(tile.name, on_two_clusters(recipe)), arrays)
        assert actual.tobytes() == again.tobytes(), f"the schedule changed the bits of {step.gemm}"


@pytest.fixture(scope="module", params=[1024, 1023])
def rotations(request):
    """Their products neither grow nor vanish. The odd size is repacked at each call, into the same scratch."""
    random, shape = np.random.default_rng(0), (request.param, request.param)
    return [np.linalg.qr(random.standard_normal(shape))[0].astype(np.float16, order="C") for _ in range(3)]


@TILES
def test_back_to_back_calls_see_each_others_results(measurer, executor, usable, rotations, tile):
    """Each call reads the last one's output as X, bias and residual, and overwrites what the last one read as W."""
    import cupy as cp

    from engine.gpu.timer import CapturedGraph

    size = len(rotations[0])
    step = gemm_step("hgemm", m=size, n=size, k=size, bias=size % 2, residual=size % 2)
    step = Step((replace(step.gemm, alpha=0.25 if size % 2 else 1.0), *step.ops[1:]), "hgemm")
    if not tile.can_run(step, step.gemm):
        step = gemm_step("hgemm", m=size, n=size, k=size)
    kernel = executor.context.loader.kernel(tile.name, hgemm_recipe(step, step.gemm, tile))

    def chain(buffers, between):
        for index in range(9 if len(step.ops) == 1 else 3):
            x, w, y = (buffers[(index + offset) % 3].data.ptr for offset in (1, 0, 2))
            kernel.launch([x, w, *[x] * (len(step.ops) - 1), y])
            between()

    alone, overlapped = ([cp.asarray(each) for each in rotations] for _ in range(2))
    chain(alone, measurer.context.stream.synchronize)
    CapturedGraph(measurer.context, lambda: chain(overlapped, lambda: None)).replay()
    for expected, actual in zip(alone, overlapped, strict=True):
        assert 0 < np.abs(expected.get()).max() < np.inf and np.array_equal(expected.get(), actual.get())


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("rung", RUNGS, ids=lambda rung: rung.name)
def test_every_rung(executor, supported, measurer, launch, rung, dtype):
    supported(dtype, "hgemm")
    if rung.needs_hopper and measurer.capability != 90:
        pytest.skip("wgmma needs Hopper")
    for m, n, k in ((256, 256, 64), (1280, 768, 448)):
        step = gemm_step("hgemm", dtype, m=m, n=n, k=k)
        arrays, recipe = operands(step), on_two_clusters(Recipe((rung.launch(step, step.gemm),)))
        assert_rounded_once(
            launch(step, executor.context.loader.kernel(rung.name, recipe), arrays), whole(step, arrays), step
        )
