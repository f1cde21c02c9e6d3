"""These functions describe the launches that run a GEMM on one of our tiles. They need no CUDA."""

import math
from ctypes import c_float, c_int, c_longlong, c_uint
from dataclasses import replace
from pathlib import Path

from engine.backends.hgemm import loads
from engine.backends.hgemm.mma_tiles import MmaTile
from engine.backends.hgemm.output_stage import is_ordinary, output_stage
from engine.backends.hgemm.repacking import repackings
from engine.backends.hgemm.weights import group_capacity, weight_slabs
from engine.backends.hgemm.wgmma_tiles import WgmmaTile
from engine.base.arrays import Layout
from engine.base.units import aligned
from engine.cuda.launch import SCRATCH, Argument, Define, Grid, Launch, Operand, Recipe, TensorMap
from engine.graph.fusion_group import FusionGroup
from engine.ops.column_sum import with_partial_sums
from engine.ops.epilogue import epilogue_of, epilogue_operands
from engine.ops.gemm import Gemm, gemm_operands, gemm_result, has_aligned_output, output_layout
from engine.ops.grouped_gemm import GroupedGemm
from engine.ops.training_epilogue import TrainingEpilogue

KERNELS = Path(__file__).with_name("kernels")

_MMA_BAND = 8
_MOST_TURNS = 4  # as in x_sums.cuh
_STREAMED_BYTES = 64 << 20  # an output that the next kernel could not find in L2 anyway
_LAG_STEPS, _LAGGING_SUMS = 2, 112  # smaller tiles load too slowly to run ahead
_SIGNAL_BYTES = 128
_REPACK_THREADS, _REPACK_PER_THREAD = 256, 4


def hgemm_recipe(group: FusionGroup, gemm: Gemm, tile: MmaTile | WgmmaTile, uses_pdl: bool = True) -> Recipe:
    """TMA needs rows that start on 16 bytes, so other operands are first repacked, unless the tile is `fed`."""
    if isinstance(tile, MmaTile):
        return Recipe((mma_launch(group, gemm, tile),))
    x, w, _ = gemm_operands(group, gemm)
    bias_grad, partial_rows = TrainingEpilogue.of(group).bias_grad, _partial_rows(group, gemm, tile)
    used = aligned(4 * partial_rows * bias_grad.output.size) if bias_grad else 0  # the partial sums come first, in fp32
    launches, operands, layouts = [], [x, w], [gemm.x, gemm.w]
    is_fed = tile.oriented(tile.fed, False)
    for index, shape, ld, nbytes in repackings(group, gemm):
        if not is_fed[index]:
            target = Operand(SCRATCH, used)
            repack = _repack(group, operands[index], layouts[index], target, shape, ld)
            launches.append(replace(repack, uses_pdl=uses_pdl))
            operands[index], layouts[index] = target, Layout(ld, shape[1] * ld)
            used += nbytes
    repacked = replace(gemm, x=layouts[0], w=layouts[1])
    launch = wgmma_launch(group, repacked, tile, operands[0], operands[1], uses_pdl)
    if tile.spread:  # each consumer warp has an outbox, as in spread_k.cuh
        launch = replace(launch, arguments=(*launch.arguments, Operand(SCRATCH, used)))
        used += launch.blocks * 4 * tile.consumers * (128 * tile.sums_per_lane + _SIGNAL_BYTES)
    launches.append(launch)
    if bias_grad:
        last = with_partial_sums(group, launches[-1], partial_rows, bias_grad.output).launches[-1]
        launches.append(replace(last.with_defines(USES_PDL=uses_pdl), uses_pdl=uses_pdl))
    return Recipe(tuple(launches), used)


def _partial_rows(group: FusionGroup, gemm: Gemm, tile: WgmmaTile) -> int:
    """Return how many warps each leave a part of every element of a bias's gradient."""
    if not output_stage(group).sums_x:
        return 4 * math.ceil(gemm.m / tile.rows_per_consumer)
    turns = min(_MOST_TURNS, math.ceil(gemm.n / tile.oriented(tile.a, tile.b)[1]))
    return turns * tile.splits * 4 * tile.a // tile.rows_per_consumer


def mma_defines(group: FusionGroup, gemm: Gemm, tile: MmaTile) -> dict[str, Define]:
    def is_aligned(layout: Layout, row_length: int) -> bool:
        return layout.alignment(group.dtype.itemsize) >= 16 and row_length % group.dtype.per_vector == 0

    return {
        "TILE_M": tile.m, "TILE_N": tile.n, "WARPS_M": tile.warps_m, "WARPS_N": tile.warps_n, "STAGES": tile.stages,
        "BLOCKS_PER_SM": tile.blocks_per_sm, "SHARED_BYTES": tile.shared_bytes, "SERPENTINE": True,
        "TRANS_X": gemm.trans_x, "TRANS_W": gemm.trans_w,
        "ALIGNED_X": is_aligned(gemm.x, gemm.m if gemm.trans_x else gemm.k),
        "ALIGNED_W": is_aligned(gemm.w, gemm.n // epilogue_of(group.ops).halves if gemm.trans_w else gemm.k),
        "ALIGNED_Y": has_aligned_output(group), "GROUPED": isinstance(gemm, GroupedGemm),
        **epilogue_of(group.ops).defines | ({"BIAS": True} if _groups(group, gemm)[1] else {}),
    }  # fmt: skip


def mma_launch(group: FusionGroup, gemm: Gemm, tile: MmaTile, band: int = _MMA_BAND) -> Launch:
    x, w, y = gemm_operands(group, gemm)
    layouts = (gemm.x, gemm.w, output_layout(group))
    (bias, residual), (first_rows, group_bias) = epilogue_operands(group), _groups(group, gemm)
    tiles_down = 1 if first_rows else math.ceil(gemm.m / tile.m)  # a grouped GEMM's kernel counts them itself
    arguments = (
        x, w, bias or group_bias, residual, y,
        *map(c_int, (gemm.m, gemm.n // epilogue_of(group.ops).halves, gemm.k, *(layout.ld for layout in layouts))),
        *map(c_longlong, (*(layout.batch_stride for layout in layouts), gemm.bias_batch_stride)),
        c_float(gemm.alpha),
        _struct(*tile_order(gemm.batch, tiles_down, math.ceil(gemm.n / tile.n), band)),
        first_rows, c_int(gemm.matrices),
    )  # fmt: skip
    defines = mma_defines(group, gemm, tile)
    return group.launch(
        KERNELS, "mma/hgemm_mma", tile.count(gemm), tile.threads, arguments, tile.shared_bytes, **defines
    )


def wgmma_launch(
    group: FusionGroup, gemm: Gemm, tile: WgmmaTile, x: Operand, w: Operand, uses_pdl: bool = True
) -> Launch:
    """`gemm` has the layouts of `x` and `w`, whose rows start on 16 bytes unless they are fed."""
    (bias, residual), y, layout = epilogue_operands(group), gemm_operands(group, gemm)[2], output_layout(group)
    a, a_layout = (w, gemm.w) if tile.swapped else (x, gemm.x)
    slabs, (first_rows, group_bias) = weight_slabs(group), _groups(group, gemm)
    a_strides = (slabs.per_strip, slabs.strips) if slabs else (a_layout.ld, a_layout.batch_stride)
    outputs, training = _output_arguments(group, gemm, tile)
    maps, trims, buffers = operand_maps(group, gemm, tile, x, w), loads.trims(group, gemm, tile), tile.buffers(group)
    edges: list[Argument] = [*map(loads.edge_map, maps), c_int(loads.zeroed_steps(group, gemm, tile))] if trims else []
    each, pieces, strips = loads.prefetch(group, gemm, tile) if uses_pdl else (0, 0, 1)
    lags = tile.team == "pair" and tile.sums_per_lane >= _LAGGING_SUMS and tile.splits == 1 and is_ordinary(group)
    arguments = (
        *maps, *outputs, y, residual, bias or group_bias,
        problem_argument(group, gemm, tile),
        c_int(layout.ld), c_longlong(layout.batch_stride), c_longlong(gemm.bias_batch_stride), c_float(gemm.alpha),
        _struct(each, pieces, *_divisor(strips)),
        a, c_int(a_strides[0]), c_longlong(a_strides[1]), first_rows, c_int(gemm.matrices), *training, *edges,
    )  # fmt: skip
    launch = group.launch(
        KERNELS, "wgmma/hgemm_wgmma", tile.blocks(group, gemm), tile.threads, arguments, buffers.shared_bytes,
        TILE_A=tile.a, TILE_B=tile.b, TILE_K=tile.k, CONSUMERS=tile.consumers, PINGPONG=tile.team == "pingpong",
        CLUSTER_A=tile.cluster[0], CLUSTER_B=tile.cluster[1], SPLITS=tile.splits, SWAPPED=tile.swapped,
        STAGES=buffers.stages, SLOTS=buffers.slots, SHARED_BYTES=buffers.shared_bytes, BLOCKS_PER_SM=tile.blocks_per_sm,
        TRANS_A=gemm.trans_w if tile.swapped else gemm.trans_x, TRANS_B=gemm.trans_x if tile.swapped else gemm.trans_w,
        ALIGNED_Y=has_aligned_output(group), STREAMS_Y=gemm_result(group).nbytes > _STREAMED_BYTES,
        STREAMS_W=loads.streams_weights(group, gemm, tile), PREFETCHES_FIRST=loads.prefetches_first(group, gemm, tile),
        TRIMS=trims, LAG=_LAG_STEPS if lags else 0, PIECE_B=buffers.piece_width, PIECE_WARPS=tile.piece_warps(group),
        FED=tile.fed, SCALED=gemm.alpha != 1.0, LINE_B=tile.line_b(gemm),
        ROWS_B=tile.rows_b(gemm), WARP_MMA=tile.warp_mma, GROUPS=group_capacity(gemm), SPREAD=tile.spread,
        **slabs.defines if slabs else {"CODE_BITS": 0},
        **epilogue_of(group.ops).defines | {"BIAS": bool(bias or group_bias)} | output_stage(group).defines,
    )  # fmt: skip
    grid: Grid = "whole" if tile.splits > 1 else "even waves" if tile.team in ("pair", "trio") else "resident"
    return replace(launch, cluster=tile.launched_cluster, grid=grid, uses_pdl=uses_pdl)


def _groups(group: FusionGroup, gemm: Gemm) -> tuple[Operand | None, Operand | None]:
    """Return a grouped GEMM's first rows and bias."""
    if not isinstance(gemm, GroupedGemm):
        return None, None
    first_rows, bias, *_ = *gemm.inputs[2:], None
    return group.operand(first_rows), group.operand(bias)


def _output_arguments(group: FusionGroup, gemm: Gemm, tile: WgmmaTile) -> tuple[list[TensorMap], list[Argument]]:
    """Return the maps of Y and of what is fetched for it, and the further arguments of a training epilogue."""
    output, training, layout = output_stage(group), TrainingEpilogue.of(group), output_layout(group)
    n, width = gemm.n // epilogue_of(group.ops).halves, tile.buffers(group).piece_width
    piece = (width, 16 * tile.piece_warps(group)) if tile.swapped else (16, width)
    uses_tma = has_aligned_output(group) and not output.adds_to_fp32

    def maps(operand: Operand | None, halves: int = 1) -> list[TensorMap]:
        """Return a map of each half of a matrix whose rows are `halves` times as long as `n`."""
        starts = [
            Operand(operand.place, half * n * group.dtype.itemsize) if operand and uses_tma else None
            for half in range(halves)
        ]
        whole = Layout(halves * layout.ld, halves * layout.batch_stride)
        return [TensorMap(start, (gemm.batch, gemm.m, n), whole, piece) for start in starts]

    y, grad = gemm_operands(group, gemm)[2], training.activation_grad
    saved = group.operand(grad.inputs[1] if grad else training.aux)
    if grad:
        stored, fetched = maps(y, output.parts), maps(None if output.has_mask else saved, output.parts)
    else:
        stored = maps(y) + maps(saved, output.parts - 1)
        fetched = maps(y if output.adds_to else epilogue_operands(group)[1])
    if output.output_class != "TRAINING":
        return [stored[0], fetched[0]], [Operand(SCRATCH)] if output.sums_x else []
    second, third, *_ = *stored[1:], *fetched[1:], *maps(None, 2)
    pointers = (saved if output.has_mask else None, Operand(SCRATCH) if output.sums_columns else None)
    return [stored[0], fetched[0]], [second, third, *pointers]


def operand_maps(group: FusionGroup, gemm: Gemm, tile: WgmmaTile, x: Operand, w: Operand) -> tuple[TensorMap, ...]:
    """Return the tensor maps of A and B. A box is one block's slice of a panel."""
    maps_x, maps_w = tile.oriented(not (tile.fed or weight_slabs(group)), True)
    sides = [
        (x if maps_x else None, gemm.x, gemm.trans_x, (gemm.batch, *gemm.stored_shapes[0])),
        (w if maps_w else None, gemm.w, gemm.trans_w, (gemm.matrices, *gemm.stored_shapes[1])),
    ]
    rows_of = (tile.a, tile.rows_b(gemm))
    boxes = zip(rows_of, tile.halves(group), tile.cluster[::-1], (64, tile.line_b(gemm)), strict=True)
    return tuple(
        TensorMap(operand, shape, layout, ((64 if transposed else rows // halves) // sharers, line))
        for (operand, layout, transposed, shape), (rows, halves, sharers, line) in zip(
            sides[:: -1 if tile.swapped else 1], boxes, strict=True
        )
    )


def problem_argument(group: FusionGroup, gemm: Gemm, tile: WgmmaTile) -> Argument:
    """Return the kernel's `Problem` struct."""
    rows = tile.oriented(gemm.m, gemm.n // epilogue_of(group.ops).halves)
    clusters = tile.clusters(group, gemm)
    if isinstance(gemm, GroupedGemm):  # the kernel counts the rows of tiles itself
        clusters = (1, tile.oriented(*clusters)[1])
    return _struct(*rows, gemm.k, *tile_order(gemm.batch, *clusters, tile.band(gemm)))


def tile_order(batch: int, rows: int, cols: int, band: int) -> list[int]:
    """Return the fields of the kernels' `TileOrder` struct."""
    band = min(band, rows)
    divisors = (rows * cols, band * cols, band, rows % band or band)
    return [batch * rows * cols, cols, rows // band, *(n for each in divisors for n in _divisor(each))]


def _divisor(value: int) -> tuple[int, int]:
    return value, 0xFFFFFFFF // value


def _struct(*fields: int) -> Argument:
    return (c_uint * len(fields))(*fields)


def _repack(
    group: FusionGroup, source: Operand, old: Layout, target: Operand, shape: tuple[int, int, int], ld: int
) -> Launch:
    batch, rows, cols = shape
    per_row = ld // group.dtype.per_vector
    vectors = batch * rows * per_row
    sizes = (c_longlong(vectors), c_int(rows), c_int(cols), c_int(old.ld), c_longlong(old.batch_stride), c_int(per_row))
    return group.launch(
        KERNELS, "wgmma/repack", math.ceil(vectors / (_REPACK_THREADS * _REPACK_PER_THREAD)), _REPACK_THREADS,
        (source, target, *sizes), PER_THREAD=_REPACK_PER_THREAD, INDEX="u32" if vectors < 1 << 32 else "i64",
    )  # fmt: skip
