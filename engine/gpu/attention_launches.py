"""The launches of our own fused attention kernels. Nothing here needs CUDA."""

import math
from ctypes import c_float, c_int, c_longlong

from engine.gpu.launches import Launch, Operand, TensorMap, step_launch
from engine.graph.attention_ops import Softmax
from engine.graph.gemm_op import Gemm, Layout
from engine.plan.steps import Step

_DECODE_WARPS, _DECODE_KEYS = 8, 16
_DECODE_SHARED_BYTES = 128 << 10  # over half an SM's: blocks that start early would otherwise pair up on the idle SMs
_SIDE, _GROUPS, _STAGES = 64, 2, 3
_BLOCKS_PER_SM, _SCORED_KEYS = 3, 32  # 64 keys' scores would take too many registers for three blocks


def attention_launch(step: Step) -> Launch:
    scores, softmax, context = step.ops
    assert isinstance(scores, Gemm) and isinstance(softmax, Softmax) and isinstance(context, Gemm)
    return _decode(step, scores, context) if softmax.output.shape[1] == 1 else _tiled(step, scores, softmax, context)


def _decode(step: Step, scores: Gemm, context: Gemm) -> Launch:
    stages = _DECODE_SHARED_BYTES // (_DECODE_WARPS * 2 * _DECODE_KEYS * scores.k * step.dtype.itemsize)
    arguments = (
        Operand(0, scores.x.offset * step.dtype.itemsize), Operand(1), Operand(2), Operand(3), c_int(scores.n),
        c_int(scores.x.ld), c_longlong(scores.x.batch_stride), c_int(context.y.ld), c_longlong(context.y.batch_stride),
        c_float(scores.alpha),
    )  # fmt: skip
    return step_launch(
        "attention/decode_attention", step, scores.batch, 32 * _DECODE_WARPS, arguments, _DECODE_SHARED_BYTES,
        WIDTH=scores.k, GROUP=scores.m, STAGES=stages, SHARED_BYTES=_DECODE_SHARED_BYTES,
    )  # fmt: skip


def _tiled(step: Step, scores: Gemm, softmax: Softmax, context: Gemm) -> Launch:
    def heads(place: int, layout: Layout, positions: int, box: int) -> TensorMap:
        operand = Operand(place, layout.offset * step.dtype.itemsize)
        return TensorMap(operand, (scores.batch, positions, _SIDE), layout, (box, _SIDE))

    per_head = math.ceil(scores.m / (_GROUPS * _SIDE))
    shared = (_GROUPS + 2 * _STAGES) * _SIDE * _SIDE * step.dtype.itemsize + 8 * (_STAGES + 1) + 4 * _STAGES
    arguments = (
        heads(0, scores.x, scores.m, _GROUPS * _SIDE), heads(1, scores.w, scores.n, _SIDE),
        heads(2, context.w, scores.n, _SIDE), heads(3, context.y, scores.m, 16),
        c_int(per_head), c_int(scores.n), c_float(scores.alpha * math.log2(math.e)),
    )  # fmt: skip
    return step_launch(
        "attention/tiled_attention", step, scores.batch * per_head, 128 * _GROUPS, arguments, shared,
        TILE_B=_SCORED_KEYS, TRANS_A=False, TRANS_B=False, CAUSAL=softmax.causal, STAGES=_STAGES,
        BLOCKS_PER_SM=_BLOCKS_PER_SM, SHARED_BYTES=shared,
    )  # fmt: skip
