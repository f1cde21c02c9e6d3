"""This divides a Hopper block's shared memory between the stages of its loads and the pieces of its output."""

import math
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from engine.backends.hgemm.output_stage import OutputStage, is_ordinary, output_stage
from engine.backends.hgemm.weights import group_capacity
from engine.graph.fusion_group import FusionGroup
from engine.ops.epilogue import Epilogue, epilogue_of
from engine.ops.gemm import gemm_of, has_aligned_output, norm_after

if TYPE_CHECKING:
    from engine.backends.hgemm.wgmma_tiles import WgmmaTile

SM_SHARED_BYTES = 228 << 10
_RESERVED_BYTES = 1 << 10  # CUDA's own, for each block
_BARRIER_BYTES, _GROUP_BYTES, _SWIZZLE_BYTES = 8, 8, 1024
_MAX_STAGES = 16
_AMPLE_STAGES = 5  # beyond these, shared memory does more for the epilogue than for the loads
_SHALLOW_K = 128  # up to here the stores set the time, and wide pieces matter more than stages
_MOST_OVERLAP = 24
_REGISTERS_FOR_DATA = {384: 184, 512: 112}  # a lane's, for its sums and its residual, by the block's threads


@dataclass(frozen=True)
class Buffers:
    stages: int
    slots: int
    """Each warp can have this many pieces of output in shared memory."""
    piece_width: int
    shared_bytes: int


class _Use(NamedTuple):
    """This is all that the division needs to know of a GEMM, so that one division serves many shapes."""

    output: OutputStage
    halves: tuple[int, int]
    epilogue: Epilogue
    is_aligned: bool
    is_ordinary: bool
    """The pieces may be cut and held in any way. A norm's may not, since it passes over them twice."""
    is_shallow: bool
    stage_bytes: int
    groups: int


def divide_shared_memory(tile: "WgmmaTile", group: FusionGroup) -> Buffers:
    gemm = gemm_of(group)
    use = _Use(
        output_stage(group), tile.halves(group), epilogue_of(group.ops), has_aligned_output(group),
        is_ordinary(group) and not norm_after(group), gemm.k <= _SHALLOW_K, tile.stage_bytes(group),
        group_capacity(gemm),
    )  # fmt: skip
    return _best(tile, use)


@cache
def _best(tile: "WgmmaTile", use: _Use) -> Buffers:
    """Enough stages come first, then wide pieces, and then many slots."""
    width = tile.b // use.halves[1]
    widths = [math.gcd(64, width)]
    if use.is_ordinary and use.is_aligned:  # the last piece may then overlap the one before
        widths = [16, *(each for each in (32, 64) if each <= width and -width % each <= min(_MOST_OVERLAP, width // 4))]
    if use.is_shallow:
        widths = widths[-1:]
    choices = (_with_slots(tile, use, each, slots) for each in widths for slots in _slot_counts(tile, use, each))
    return max(choices, key=lambda choice: (min(choice.stages, _AMPLE_STAGES), choice.piece_width, choice.slots))


def _slot_counts(tile: "WgmmaTile", use: _Use, width: int) -> list[int]:
    output = use.output
    if output.adds_to_fp32:
        return [0]
    if not use.is_aligned:
        return [1]
    pieces = tile.rows_per_consumer // 64 // use.halves[0] * math.ceil(tile.b // use.halves[1] / width)
    if use.epilogue.residual and not output.is_training:
        # It is fetched into the slots, and some of it on into registers. An activation, or adding up spread sums,
        # needs the spare registers itself.
        may_hold = use.is_ordinary and not (use.epilogue.activation or tile.spread)
        spare = _REGISTERS_FOR_DATA.get(tile.threads, 0) - tile.sums_per_lane if may_hold else 0
        held = min(pieces // 2, max(0, spare) // (width // 4))
        return list(range(pieces - held, pieces + 1))
    stores, unit = pieces * output.parts, output.parts if output.fetched else 1
    counts = range(min(2, stores), stores + 1)
    return [slots for slots in counts if use.is_ordinary or (stores % slots == 0 and slots % unit == 0)]


def _with_slots(tile: "WgmmaTile", use: _Use, width: int, slots: int) -> Buffers:
    warps, table_bytes = 4 * tile.consumers, _GROUP_BYTES * (use.groups + 1) if use.groups else 0
    inbox_bytes = 0 if tile.spread else tile.inbox_bytes
    barriers = 1 + (slots // use.output.parts if use.output.fetched else 1)
    fixed = warps * (slots * 16 * width * 2 + barriers * _BARRIER_BYTES) + inbox_bytes + table_bytes

    def ring_bytes(stages: int) -> int:
        return stages * (use.stage_bytes + 2 * _BARRIER_BYTES) + -stages * use.stage_bytes % _SWIZZLE_BYTES

    room = SM_SHARED_BYTES // tile.blocks_per_sm - _RESERVED_BYTES - fixed
    stages = min(_MAX_STAGES, room // (use.stage_bytes + 2 * _BARRIER_BYTES))
    stages -= ring_bytes(stages) > room
    return Buffers(stages, slots, width, fixed + ring_bytes(stages))
