"""A cost function picks the tiles that are worth timing for a GEMM. It needs no GPU, and only has to rank them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from engine.backends.hgemm.forward_choice import forward_shortlist, slowest, suits
from engine.backends.hgemm.mma_tiles import MMA_TILES, MmaTile
from engine.backends.hgemm.output_stage import output_stage
from engine.backends.hgemm.spread_tiles import with_spread_tiles
from engine.backends.hgemm.weight_tiles import weight_tiles
from engine.backends.hgemm.weights import weight_slabs
from engine.backends.hgemm.wgmma_tiles import (
    BACKWARD_TILES,
    RANK_TILES,
    SHALLOW_TILES,
    SHARING_SPLIT_TILES,
    WGMMA_TILES,
    WgmmaTile,
)
from engine.base.capabilities import HOPPER
from engine.graph.fusion_group import FusionGroup
from engine.ops.gemm import Gemm
from engine.ops.grouped_gemm import GroupedGemm

Tile = MmaTile | WgmmaTile

_TMA_SHORTLIST, _OTHER_SHORTLIST, _BACKWARD_SHORTLIST = 10, 3, 5
_BACKWARD_MARGIN = 1.25  # over the cost of the best other tile
_THIN = 64

# These describe an H100, with rates per microsecond. The products' and memory's rates and the short-run loss are
# estimates. The rest were fitted to the times of some 1,600 pairs of a tile and a shape.
_SM_PRODUCTS = 2.9e6
_SM_LOAD_BYTES = 165e3
_L2_BYTES = 10.6e6  # more than L2 itself gives, since neighbouring SMs' equal requests are merged
_MEMORY_BYTES = 3.0e6
_SHORT_RUN_LOSS = 0.06  # of memory's rate, when a stage reads only 64 of k from each row
_STORED_ELEMENTS, _SWAPPED_STORED_ELEMENTS, _GATHERED_ELEMENTS = 38e3, 30e3, 13e3
_CLUSTER_US, _ROOM_FOR_NEXT_US = 0.25, 0.35


@dataclass(frozen=True)
class GpuLimits:
    capability: int
    sms: int
    max_shared_bytes: int
    """The most shared memory that one block can have."""


def shortlist(group: FusionGroup, gemm: Gemm, gpu: GpuLimits) -> list[Tile]:
    """Return the tiles to time, the likeliest first.

    On Hopper, `fed` tiles and `mma.sync` compete only where TMA needs an operand repacked.
    """
    mma = [tile for tile in MMA_TILES if tile.shared_bytes <= gpu.max_shared_bytes and tile.can_run(group, gemm)]
    mma.sort(key=lambda tile: math.ceil(tile.count(gemm) / gpu.sms) * tile.m * tile.n / tile.efficiency)
    if gpu.capability == HOPPER and (weight_slabs(group) or isinstance(gemm, GroupedGemm)):
        return [*weight_tiles(group, gemm, gpu.sms)]
    if gpu.capability == HOPPER and suits(group, gemm):
        return [*forward_shortlist(group, gemm, gpu.sms)]
    wgmma = [tile for tile in WGMMA_TILES if gpu.capability == HOPPER and tile.can_run(group, gemm)]
    wgmma.sort(key=lambda tile: wgmma_cost_us(group, gemm, tile, gpu.sms))

    unaligned = [layout.alignment(group.dtype.itemsize) < 16 for layout in (gemm.x, gemm.w)]
    by_tma = [tile for tile in wgmma if not (tile.fed or tile.has_ragged_b(gemm))][:_TMA_SHORTLIST]
    if by_tma and _is_backward_or_thin(gemm, gpu.sms):
        by_tma = _with_backward_tiles(group, gemm, by_tma, gpu.sms)
    if by_tma and gemm.batch == 1:
        by_tma = list(dict.fromkeys([*by_tma, *_adapter_tiles(group, gemm, gpu.sms)]))
        by_tma += _small_gradient_tiles(group, gemm, gpu.sms)
        if _is_wide_gradient(gemm):
            by_tma = with_spread_tiles(group, gemm, by_tma, gpu.sms, partial(wgmma_cost_us, group, gemm, sms=gpu.sms))
    in_rows = [replace(tile, order="rows") for tile in by_tma if _order_is_open(group, gemm, tile, gpu.sms)]
    fed = [tile for tile in wgmma if tile.fed and tile.oriented(*unaligned)[0] and not tile.has_ragged_b(gemm)]
    others: list[Sequence[Tile]] = [in_rows, fed, mma if any(unaligned) or not by_tma else []]
    return [*by_tma, *(tile for tiles in others for tile in tiles[:_OTHER_SHORTLIST])]


def _is_backward_or_thin(gemm: Gemm, sms: int) -> bool:
    """A batch with only W transposed is usually attention's. A thin GEMM with many rows fills the SMs with any tile."""
    is_thin = gemm.n <= _THIN and gemm.batch * math.ceil(gemm.m / _THIN) <= 2 * sms
    return gemm.trans_x or (gemm.trans_w and gemm.batch == 1) or is_thin


def _with_backward_tiles(group: FusionGroup, gemm: Gemm, listed: list[WgmmaTile], sms: int) -> list[WgmmaTile]:
    """Add the likeliest `BACKWARD_TILES` and tiles with a ragged B. The costs were not fitted to those, so they
    take no other tile's place."""

    def cost_us(tile: WgmmaTile) -> float:
        return wgmma_cost_us(group, gemm, tile, sms)

    others = (*BACKWARD_TILES, *(tile for tile in WGMMA_TILES if not tile.fed and tile.has_ragged_b(gemm)))
    limit_us = _BACKWARD_MARGIN * cost_us(listed[0])
    likely = sorted((tile for tile in others if tile.can_run(group, gemm) and cost_us(tile) <= limit_us), key=cost_us)
    # Where memory is the limit the costs hardly differ, and only timing tells how far to split k.
    by_splits = {tile.splits: tile for tile in reversed(likely) if tile.splits > 3}
    return sorted(dict.fromkeys([*listed, *likely[:_BACKWARD_SHORTLIST], *by_splits.values()]), key=cost_us)


def _adapter_tiles(group: FusionGroup, gemm: Gemm, sms: int) -> Iterator[WgmmaTile]:
    """Yield the tiles for a side or a k that is an adapter's rank. The costs leave out what sets their times."""
    narrow_side = min(gemm.m, gemm.n) if gemm.trans_x else gemm.n
    width, is_swapped = 16 * math.ceil(narrow_side / 16), narrow_side != gemm.n
    tiles = SHALLOW_TILES if gemm.k <= _THIN else [t for t in RANK_TILES if (t.b, t.swapped) == (width, is_swapped)]
    for tile in tiles:
        blocks = tile.blocks(group, gemm)
        if tile.can_run(group, gemm) and blocks >= sms / 3 and (tile.splits == 1 or blocks <= 2 * sms):
            yield tile


def _is_wide_gradient(gemm: Gemm) -> bool:
    """Tell whether this is the gradient of a weight that is not an adapter."""
    return gemm.trans_x and min(gemm.m, gemm.n) > _THIN


def _small_gradient_tiles(group: FusionGroup, gemm: Gemm, sms: int) -> Iterator[WgmmaTile]:
    """Yield the tiles that cover a weight's gradient in most of one wave. Only timing can rank them."""
    for tile in SHARING_SPLIT_TILES if _is_wide_gradient(gemm) else ():
        blocks = tile.blocks(group, gemm)
        if sms / 2 < blocks <= sms and tile.can_run(group, gemm):
            yield tile


def _order_is_open(group: FusionGroup, gemm: Gemm, tile: WgmmaTile, sms: int) -> bool:
    """Within two waves bands save no traffic, and only timing tells which order suits the GPU."""
    clusters = tile.clusters(group, gemm)
    return min(tile.band(gemm), *clusters) > 1 and tile.blocks(group, gemm) <= 2 * sms


def wgmma_cost_us(group: FusionGroup, gemm: Gemm, tile: WgmmaTile, sms: int) -> float:
    """The busiest SM sets the time, so a last wave that is partly empty counts in full."""
    blocks = tile.blocks(group, gemm)
    sms *= tile.blocks_per_sm if tile.fed else 1  # a feeder waits on memory, so two on an SM are twice as fast
    waves = tile.waves(blocks, sms)
    depth = math.ceil(gemm.k / (tile.k * tile.splits)) * tile.k
    area, (rows_a, rows_b) = tile.a * tile.b, tile.oriented(gemm.m, gemm.n)

    loaded_b, output = tile.loaded_b(gemm), output_stage(group)
    own_rows = min(tile.a, rows_a) / tile.cluster[1] + min(loaded_b, rows_b) / tile.cluster[0]
    main_us = depth * slowest(
        area / _SM_PRODUCTS, 2 * (tile.a + loaded_b) / _SM_LOAD_BYTES, 2 * own_rows * blocks / waves / _L2_BYTES
    )
    store_us = area / (_SWAPPED_STORED_ELEMENTS if tile.swapped else _STORED_ELEMENTS)
    store_us *= output.parts + output.fetched + output.adds_to_fp32
    gather_us = area / _GATHERED_ELEMENTS if tile.splits > 1 else 0.0
    busy_us = waves * main_us + (1 if tile.team == "pingpong" else waves) * store_us + gather_us
    memory_us = group.bytes / _MEMORY_BYTES * (1 + _SHORT_RUN_LOSS * 64 / tile.k)
    cluster_us = _CLUSTER_US if tile.cluster_size > 1 else 0.0
    return slowest(busy_us, memory_us) + cluster_us - (_ROOM_FOR_NEXT_US if tile.leaves_room(blocks, sms) else 0.0)
