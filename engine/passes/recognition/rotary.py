"""Rotary embedding becomes one op, together with a norm of each head before it and a copy to a KV cache after it."""

from itertools import pairwise
from typing import Any, NamedTuple

from engine.base.dtypes import FP32
from engine.graph.tensor import Tensor
from engine.ops.aten.call import TorchCall
from engine.ops.aten.pointwise import Pointwise
from engine.ops.heads import Columns, Heads
from engine.ops.norm import Norm
from engine.passes.recognition.dataflow import Dataflow, either_order, is_plain_sum, stored
from engine.passes.recognition.views import (
    Axis,
    axes_of,
    broadcast,
    columns,
    is_same,
    merged,
    permuted,
    reshaped,
    through,
)

_ORDERS = ((0, 1, 2, 3), (0, 2, 1, 3))
"""A module has its heads before or after its positions. Each order undoes itself."""


class _Rotation(NamedTuple):
    last: TorchCall
    x: Tensor
    cos: Tensor
    sin: Tensor


def recognise_rotary(flow: Dataflow) -> None:
    for call in flow.each(Pointwise):
        if found := _rotation(flow, call):
            found = _with_unturned_columns(flow, found)
            any(_replace(flow, found, order) for order in _ORDERS)
    for op in flow.each(Heads):
        for reader in flow.readers(op.inputs[0]):
            if isinstance(reader, TorchCall) and is_copy(flow, reader) and flow.is_output(reader.result):
                _replace_copy(flow, reader)
    for op in flow.each(Heads):
        siblings = sorted((each for each in flow.readers(op.inputs[0]) if type(each) is Heads), key=flow.position)
        for later, earlier in pairwise(reversed(siblings)):
            flow.sink([earlier], later)


def is_copy(flow: Dataflow, call: TorchCall) -> bool:
    """An empty KV cache takes its first tokens by concatenating that one tensor."""
    is_one = call.operator in ("clone", "cat", "_to_copy") and len(call.inputs) == 1
    return is_one and call.inputs[0].dtype == call.result.dtype and flow.is_plain(call)


def _rotation(flow: Dataflow, call: TorchCall) -> _Rotation | None:
    """Match `x * cos + cat(-second half, first half) * sin`."""
    shape = call.result.shape
    if not is_plain_sum(call) or len(shape) != 4 or shape[-1] % 2:
        return None
    for first, second in either_order(call):
        straight, crossed = flow.call(first, "mul"), flow.call(second, "mul")
        if not (straight and crossed and len(straight.inputs) == len(crossed.inputs) == 2):
            continue
        for x, cos in either_order(straight):
            for swapped, sin in either_order(crossed):
                source = _before_cast(flow, x)
                if x.shape != shape or source.dtype != flow.dtype or not _is_swapped(flow, swapped, source):
                    continue
                if all(each.dtype in (flow.dtype, FP32) for each in (cos, sin)) and (last := _narrowed(flow, call)):
                    return _Rotation(last, source, broadcast(cos, shape), broadcast(sin, shape))
    return None


def _before_cast(flow: Dataflow, view: Tensor) -> Tensor:
    cast = flow.writer(view, "_to_copy")
    is_widened = cast and (cast.inputs[0].dtype, view.dtype) == (flow.dtype, FP32)
    return (through(view, cast.result, cast.inputs[0]) if cast and is_widened else None) or view


def _narrowed(flow: Dataflow, call: TorchCall) -> TorchCall | None:
    """Return the call, or for a rotation in fp32 the cast that takes it back to the program's dtype."""
    if call.result.dtype == flow.dtype:
        return call
    cast = flow.sole_reader(call.result)
    if isinstance(cast, TorchCall) and cast.operator == "_to_copy" and cast.result.dtype == flow.dtype:
        return cast if flow.is_plain(cast) and is_same(cast.inputs[0], call.result) else None
    return None


def _is_swapped(flow: Dataflow, tensor: Tensor, x: Tensor) -> bool:
    joined, width = flow.call(tensor, "cat"), x.shape[-1]
    if not (joined and _joins_two_by_column(joined) and (negated := flow.call(joined.inputs[0], "neg"))):
        return False
    halves = (columns(x, 0, width // 2), columns(x, width // 2, width))
    return all(map(is_same, (_before_cast(flow, joined.inputs[1]), _before_cast(flow, negated.inputs[0])), halves))


def _joins_two_by_column(call: TorchCall) -> bool:
    return call.operator == "cat" and len(call.inputs) == 2 and call["dim"] in (-1, 3)


def _with_unturned_columns(flow: Dataflow, found: _Rotation) -> _Rotation:
    """Take in a concatenation with the rest of each head, where only its first columns turn."""
    call, turned = flow.sole_reader(found.last.result), found.x.shape[-1]
    if isinstance(call, TorchCall) and _joins_two_by_column(call) and flow.is_plain(call):
        width = call.result.shape[-1]
        if is_same(call.inputs[0], found.last.result) and is_same(call.inputs[1], columns(found.x, turned, width)):
            return found._replace(last=call, x=columns(found.x, 0, width))
    return found


def _replace(flow: Dataflow, found: _Rotation, order: tuple[int, ...]) -> bool:
    last, (x, cos, sin) = found.last, (permuted(each, order) for each in found[1:])
    tables, norm_fields, gains = [_table(each) for each in (cos, sin)], dict[str, Any](), list[Tensor]()
    if not (tables[0] and tables[1] and tables[0].shape == tables[1].shape):
        return False
    norm = flow.producer(x)
    if isinstance(norm, Norm) and norm.output.shape[-1] == x.shape[-1] and _is_whole_heads(x):
        unnormed = through(x, norm.output, norm.inputs[0])
        dense = flow.writer(norm.inputs[0], "clone")  # PyTorch's own norms take only contiguous rows
        if unnormed and dense and flow.sole_reader(unnormed):
            unnormed = through(unnormed, dense.result, dense.inputs[0])
        if unnormed and _in_rows(unnormed):
            x, gains = unnormed, list(norm.inputs[1:])
            norm_fields = {"norm": "layer" if norm.is_centred else "rms", "eps": norm.eps}
    if not (rows := _in_rows(x)) or (rows["heads"] != x.shape[1] and tables[0].shape[0] > x.shape[2]):
        return False
    old, result = [last], permuted(last.result, order)
    while isinstance(copy := flow.sole_reader(result), TorchCall) and is_copy(flow, copy):
        if not is_same(copy.inputs[0], result):
            break
        old, result = [copy, *old], copy.result
    output = flow.tensor(f"{last.name}.heads", x.shape) if result.is_strided else stored(result, *x.shape)
    if result.is_strided:
        if flow.redirected(result, output) is None:
            return False
        flow.redirect(result, output)
    angles = [flow.in_own_dtype(each, last) for each in (tables[0], tables[1])]
    op = Heads(
        name=flow.op_name(f"{last.module}.rotary".lstrip(".")), layer=last.layer,
        inputs=(x.base, *gains, *angles), output=output,
        rotated=range(cos.shape[-1]), has_sines=True, **rows, **norm_fields,
    )  # fmt: skip
    flow.replace(old, [op])
    return True


def _is_whole_heads(x: Tensor) -> bool:
    """Tell whether each head is one row of the base, where those are as long as it."""
    *outer, (width, by_column) = axes_of(x)
    return by_column == 1 and all(step % width == 0 for step in (x.offset, *(axis.stride for axis in outer)))


def _table(angles: Tensor) -> Tensor | None:
    """Return a table with a row for each position or each token, if the view repeats all of one over the heads."""
    sequences, heads, positions, width = axes_of(angles)
    rows = positions.size * (sequences.size if sequences.stride else 1)
    read = merged([sequences, positions, width] if sequences.stride else [positions, width])
    is_whole = not heads.stride and read == [Axis(rows * width.size, 1)] and angles.base.size == rows * width.size
    return reshaped(angles, rows, width.size) if is_whole else None


def _in_rows(x: Tensor) -> dict[str, Any] | None:
    """Return the fields by which `Heads` finds this [sequence, head, position, width] among the rows of its base."""
    (sequences, heads, length, width), (by_sequence, by_head, by_position, by_column) = x.shape, axes_of(x)
    ld, rest = divmod(x.base.size, sequences * length)
    is_within_row = x.offset + (heads - 1) * by_head.stride + width <= ld
    is_by_token = merged([by_sequence, by_position]) == merged([Axis(sequences * length, ld)])
    if not rest and is_within_row and is_by_token and by_column.stride == 1 and (by_head.stride or heads == 1):
        body = Columns(width, x.offset, by_head.stride or width)
    elif not x.is_strided:
        sequences, heads, body = sequences * heads, 1, Columns(width, 0, width)
    else:
        return None
    return {"sequences": sequences, "heads": heads, "length": length, "body": body, "is_sequence_major": True}


def _replace_copy(flow: Dataflow, call: TorchCall) -> None:
    """Make the values' way into the cache an op that can share the kernel which rotates the queries and keys."""
    x = call.inputs[0]
    if len(x.shape) == 4 and not call.result.is_strided and (rows := _in_rows(x)):
        op = Heads(name=call.name, layer=call.layer, inputs=(x.base,), output=stored(call.result, *x.shape), **rows)
        flow.replace([call], [op])
