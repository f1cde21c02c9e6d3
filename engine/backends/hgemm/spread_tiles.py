"""A GEMM with a long k and a small output fills the SMs with large tiles only if k is spread over them.

`kernels/wgmma/spread_k.cuh` explains how. Choosing the tiles needs no GPU.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from engine.backends.hgemm.wgmma_tiles import ALONG_A, ALONG_B, WgmmaTile
from engine.graph.fusion_group import FusionGroup
from engine.ops.gemm import Gemm

_spread = partial(WgmmaTile, splits=2, spread=True)

SPREAD_TILES = (
    _spread(128, 128, "pair"),
    *(_spread(128, b, "pair", ALONG_A) for b in (128, 160, 192, 224, 256)),
    *(_spread(128, b, "pair", ALONG_B) for b in (192, 256)),
    *(_spread(128, b, "pair", ALONG_A, swapped=True) for b in (160, 192, 224)),
    *(_spread(128, b, "pair", ALONG_B, swapped=True) for b in (144, 176, 208)),
    _spread(192, 160, "trio", ALONG_A),
    _spread(192, 128, "trio", ALONG_A, splits=3),  # with two it spills
)
"""These have their fewest splits. Each GEMM gets as many as fill the SMs."""

MOST_SPLITS = 8  # each adds up the rows of at least one warp
_LEAST_K, _LISTED, _MARGIN = 4096, 4, 1.08
_EXCHANGE_US = 2.5  # more than within a cluster, on an H100


def with_spread_tiles(
    group: FusionGroup, gemm: Gemm, listed: list[WgmmaTile], sms: int, cost_us: Callable[[WgmmaTile], float]
) -> list[WgmmaTile]:
    """Add the spread tiles that might beat the first of `listed`. They come before it if they are likely to."""
    if gemm.k < _LEAST_K:
        return listed
    costs, best_us = {}, cost_us(listed[0])
    for least in SPREAD_TILES:
        tile = replace(least, splits=min(MOST_SPLITS, sms * least.splits // least.blocks(group, gemm)))
        if tile.splits >= least.splits and tile.can_run(group, gemm) and not tile.has_ragged_b(gemm):
            costs[tile] = cost_us(tile) + _EXCHANGE_US
    likely = sorted((tile for tile in costs if costs[tile] <= _MARGIN * best_us), key=costs.__getitem__)[:_LISTED]
    return [*likely, *listed] if likely and costs[likely[0]] * _MARGIN < best_us else [*listed, *likely]
