"""This picks the tiles to time for a forward pass's lone, aligned GEMM on Hopper. It needs no GPU."""

import math
from dataclasses import replace
from functools import partial
from itertools import islice

from engine.backends.hgemm.forward_tiles import FORWARD_TILES
from engine.backends.hgemm.loads import FEW_ROWS
from engine.backends.hgemm.output_stage import MAX_EXTENT, is_ordinary
from engine.backends.hgemm.spread_tiles import with_spread_tiles
from engine.backends.hgemm.wgmma_tiles import WGMMA_TILES, WgmmaTile
from engine.graph.fusion_group import FusionGroup
from engine.ops.epilogue import epilogue_of
from engine.ops.gemm import Gemm, has_aligned_output

_TILES = tuple(tile for tile in (*WGMMA_TILES, *FORWARD_TILES) if not tile.fed)
_LISTED, _REORDERED = 10, 3
_LEAST_SIDE = 128

# These were fitted to an H100's times on drawn shapes, and only have to rank the tiles. Rates are per microsecond.
_PRODUCTS = 3.5e6
_READ_BYTES = 392e3  # that wgmma reads from shared memory, or TMA writes there
_LOAD_BYTES, _L2_BYTES, _MEMORY_BYTES = 257e3, 13.9e6, 3.45e6
_WEIGHT_SHARE = 1.47  # a weight costs more to load than an activation, since it waits for memory
_LATENCY_US = 0.713
_IDLE_SHARE, _ZERO_SHARE = 0.28, 0.22  # of their time, idle SMs and rows beyond the matrix give this back as power
_STORED, _GATHERED = 29.8e3, 18.5e3
_ACTIVATION_COST, _RESIDUAL_COST, _SWAPPED_COST = 0.41, 0.59, 0.24
_CLUSTER_US, _ROOM_US = 0.31, 0.48
_SHORT_RUN_LOSS = 0.058


def suits(group: FusionGroup, gemm: Gemm) -> bool:
    is_aligned = all(layout.alignment(group.dtype.itemsize) >= 16 for layout in (gemm.x, gemm.w))
    is_lone = gemm.batch == 1 and not (gemm.trans_x or gemm.trans_w)
    is_large = gemm.m > FEW_ROWS and min(gemm.n, gemm.k) >= _LEAST_SIDE and max(gemm.m, gemm.n, gemm.k) <= MAX_EXTENT
    return is_lone and is_large and is_aligned and is_ordinary(group) and has_aligned_output(group)


def forward_shortlist(group: FusionGroup, gemm: Gemm, sms: int) -> list[WgmmaTile]:
    """Return the likeliest tiles, and then the first few again in another order."""
    cost_us = partial(forward_cost_us, group, gemm, sms=sms)
    able = islice((tile for tile in sorted(_TILES, key=cost_us) if tile.can_run(group, gemm)), _LISTED)
    listed = [orders(group, gemm, tile, sms) for tile in with_spread_tiles(group, gemm, [*able], sms, cost_us)]
    return [each[0] for each in listed] + [each[1] for each in listed if len(each) > 1][:_REORDERED]


def orders(group: FusionGroup, gemm: Gemm, tile: WgmmaTile, sms: int) -> list[WgmmaTile]:
    """Return the tile in each order that is worth timing, the likelier first.

    Within two waves bands save no traffic. Blocks that start together should then share the operand of which each loads
    more, probably because L2 merges equal requests that come at about the same time.
    """
    rows, cols = tile.clusters(group, gemm)
    if min(rows, cols) == 1 or rows * cols * tile.cluster_size > 2 * sms:
        return [tile]
    both = [replace(tile, order="rows"), replace(tile, order="columns")]
    return both if tile.a * tile.cluster[0] >= tile.b * tile.cluster[1] else both[::-1]


def forward_cost_us(group: FusionGroup, gemm: Gemm, tile: WgmmaTile, sms: int) -> float:
    """The busiest SM sets the time. The launch, which costs every tile the same, is left out."""
    (rows_a, rows_b), (along_a, along_b) = tile.oriented(gemm.m, gemm.n), tile.clusters(group, gemm)
    blocks, area = along_a * along_b * tile.cluster_size, tile.a * tile.b
    waves = tile.waves(blocks, sms)
    used_a, used_b = rows_a / (along_a * tile.cluster[0]), rows_b / (along_b * tile.cluster[1])
    own_x, own_w = tile.oriented(used_a / tile.cluster[1], used_b / tile.cluster[0])
    power = (1 - _ZERO_SHARE * (1 - used_a * used_b / area)) * (1 - _IDLE_SHARE * (1 - blocks / (waves * sms)))
    per_k_us = slowest(
        area * power / _PRODUCTS,
        2 * (2 * tile.a + tile.b + area / 64) / _READ_BYTES,
        2 * (min(tile.a, rows_a) + min(tile.b, rows_b)) / _LOAD_BYTES,
        2 * (own_x + _WEIGHT_SHARE * own_w) * blocks / waves / _L2_BYTES,
        _LATENCY_US / (max(1, tile.buffers(group).stages - 1) * tile.k),
    )
    epilogue = epilogue_of(group.ops)
    extras = _ACTIVATION_COST * bool(epilogue.activation) + _RESIDUAL_COST * bool(epilogue.residual)
    store_us = area / _STORED * (1 + extras + _SWAPPED_COST * tile.swapped)
    busy_us = waves * math.ceil(gemm.k / (tile.k * tile.splits)) * tile.k * per_k_us
    busy_us += (1 if tile.team == "pingpong" else waves) * store_us + (area / _GATHERED if tile.splits > 1 else 0)
    memory_us = group.bytes / _MEMORY_BYTES * (1 + _SHORT_RUN_LOSS * 64 / tile.k)
    leaves_room = tile.leaves_room(blocks, sms)
    return slowest(busy_us, memory_us) + _CLUSTER_US * (tile.cluster_size > 1) - _ROOM_US * leaves_room


def slowest(*times: float) -> float:
    """Return the time of work that overlaps, though not perfectly."""
    return math.pow(sum(time**4 for time in times), 1 / 4)
