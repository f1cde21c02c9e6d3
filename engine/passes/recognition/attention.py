"""Attention becomes two GEMMs and a softmax that our rules fuse, whether it is one call or spelled out as several."""

import math
from typing import NamedTuple

from engine.base.arrays import Layout
from engine.graph.op import Op
from engine.graph.tensor import Tensor, contiguous_strides
from engine.ops.aten.attention import TorchAttention
from engine.ops.aten.call import TorchCall
from engine.ops.aten.rows import TorchSoftmax
from engine.ops.elementwise import Elementwise
from engine.ops.gemm import Gemm
from engine.ops.head_copies import JoinHeads, SplitHeads
from engine.ops.softmax import Softmax
from engine.passes.recognition.attention_calls import AttentionCalls, fused_call, spelled_out
from engine.passes.recognition.attention_masks import Biases
from engine.passes.recognition.dataflow import Dataflow, stored
from engine.passes.recognition.views import axes_of, merged, permuted, reshaped, viewed

_LONGEST_ROW_BYTES = 256 << 10  # of the softmax that runs where attention is not fused


class _Matrices(NamedTuple):
    tensor: Tensor
    layout: Layout


def recognise_attention(flow: Dataflow) -> None:
    biases = Biases(flow)
    for call in flow.each(TorchAttention):
        _replace(flow, fused_call(flow, call), biases)
    for softmax in flow.each(TorchSoftmax):
        _replace(flow, spelled_out(flow, softmax), biases)


def _replace(flow: Dataflow, found: AttentionCalls | None, biases: Biases) -> None:
    if not found or found.k.shape[2] * flow.dtype.itemsize > _LONGEST_ROW_BYTES or not 0 < found.scale < math.inf:
        return
    (sequences, heads, queries, width), (_, kv_heads, keys, value_width) = found.q.shape, found.v.shape
    last, group, batch = found.last, heads // kv_heads, sequences * kv_heads
    extras = [biases.summed(last, found.terms, (sequences, heads, queries, keys))] if found.terms else []
    ops: list[Op] = []

    def add(
        kind: type[Op], part: str, inputs: tuple[Tensor, ...], output: Tensor | tuple[int, ...], **fields: object
    ) -> Tensor:
        name = flow.op_name(f"{found.name}.{part}".lstrip("."))
        output = output if isinstance(output, Tensor) else flow.tensor(name, output)
        ops.append(kind(name=name, layer=last.layer, inputs=inputs, output=output, **fields))  # type: ignore[arg-type]
        return output

    def matrices(part: str, view: Tensor, stacked: int) -> _Matrices:
        if layout := _layout(view, stacked):
            return _Matrices(view.base, layout)
        copy = add(SplitHeads, part, (view,), view.shape)
        return _Matrices(copy, Layout(view.shape[3], stacked * view.shape[2] * view.shape[3]))

    views = [_with_dense_rows(flow, last, each) for each in (found.q, found.k, found.v)]
    q, k, v = map(matrices, "qkv", views, (group, 1, 1))
    rows, square = group * queries, (sequences * heads, queries, keys)
    scores = add(
        Gemm, "scores", (q.tensor, k.tensor), square, m=rows, n=keys, k=width, batch=batch, alpha=found.scale,
        x=q.layout, w=k.layout, y=Layout(keys, rows * keys),
    )  # fmt: skip
    weights = add(
        Softmax, "softmax", (scores, *extras), square,
        heads=heads, causal=found.is_causal, biased=bool(extras), is_safe=found.is_safe and bool(extras),
    )  # fmt: skip
    result = found.result
    order = (*sorted(range(3), key=lambda axis: -result.strides[axis]), 3)
    row = _row_read(flow, result, value_width)
    output = stored(result, result.size // row, row)
    in_place = _layout(result, group) if group == 1 and sequences == 1 and result.is_strided else None
    context = add(
        Gemm, "context", (weights, v.tensor), result.shape if result.is_strided and not in_place else output,
        m=rows, n=value_width, k=keys, batch=batch, trans_w=True, x=Layout(keys, rows * keys), w=v.layout,
        y=in_place or Layout(value_width, rows * value_width),
    )  # fmt: skip
    if context is not output:
        add(JoinHeads, "merge", (permuted(context, order),), output, order=order)
    flow.replace([last], ops)


def _row_read(flow: Dataflow, result: Tensor, default: int) -> int:
    """Return the row of a GEMM that reads all of the result, so that it needs no view."""
    gemms = (op for op in flow.readers(result) if isinstance(op, Gemm))
    return next((op.k for op in gemms if op.inputs[0].name == result.name and op.m * op.k == result.size), default)


def _layout(view: Tensor, stacked: int) -> Layout | None:
    """Return where a batch of GEMMs finds the heads, with `stacked` of them in each matrix, if one stride will do."""
    (_, _, positions, width), (sequences, heads, by_position, _) = view.shape, axes_of(view)
    if not view.is_strided:
        return Layout(width, stacked * positions * width)
    batch, ld = merged([sequences, heads]), by_position.stride or width
    if stacked > 1 or len(batch) > 1 or ld < width:
        return None
    return Layout(ld, batch[0].stride if batch else positions * ld, view.offset)


def _with_dense_rows(flow: Dataflow, before: TorchCall, view: Tensor) -> Tensor:
    """Return the view with a real stride on every axis, or a copy if fused kernels could not read it where it lies."""
    axes, dense = axes_of(view), contiguous_strides(view.shape)
    strides = [axis.stride if axis.size > 1 else usual for axis, usual in zip(axes, dense, strict=True)]
    vector = flow.dtype.per_vector
    is_aligned = view.shape[3] % vector or math.gcd(view.offset, *strides[:3]) % vector == 0
    if strides[3] == 1 and min(strides[:3]) >= view.shape[3] and is_aligned:
        return viewed(view, view.shape, strides, view.offset) if view.is_strided else reshaped(view, *view.shape)
    name = flow.op_name(f"{before.name}.copy")
    copy = flow.tensor(name, view.shape)
    flow.insert_before(before, Elementwise(name=name, layer=before.layer, inputs=(view,), output=copy, nodes=()))
    return copy
