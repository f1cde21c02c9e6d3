"""The arithmetic of strides, by which a pattern follows values through the views that lie between calls."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.graph.tensor import Shape, Tensor, View, contiguous_strides
from engine.ops.aten.call import memory_order


class Axis(NamedTuple):
    size: int
    stride: int


def viewed(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """Return another view of the tensor's base."""
    base_shape = tensor.view.base_shape if tensor.view else tensor.shape
    if (tuple(shape), offset) == (base_shape, 0) and tuple(strides) == contiguous_strides(base_shape):
        return tensor.base
    return replace(tensor, shape=tuple(shape), view=View(base_shape, tuple(strides), offset))


def reshaped(tensor: Tensor, *shape: int) -> Tensor:
    """Return the tensor's whole base with another shape."""
    return viewed(tensor, shape, contiguous_strides(shape), 0)


def axes_of(tensor: Tensor) -> list[Axis]:
    """Return the axes. One of length 1 has the stride 0, since its own means nothing."""
    pairs = zip(tensor.shape, tensor.strides, strict=True)
    return [Axis(size, stride if size > 1 else 0) for size, stride in pairs]


def with_axes(tensor: Tensor, axes: Sequence[Axis], offset: int | None = None) -> Tensor:
    shape, strides = [axis.size for axis in axes], [axis.stride for axis in axes]
    return viewed(tensor, shape, strides, tensor.offset if offset is None else offset)


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    shape, strides = tensor.shape, tensor.strides
    return viewed(tensor, [shape[axis] for axis in order], [strides[axis] for axis in order], tensor.offset)


def broadcast(tensor: Tensor, shape: Shape) -> Tensor:
    strides = [0] * (len(shape) - len(tensor.shape)) + [axis.stride for axis in axes_of(tensor)]
    return viewed(tensor, shape, strides, tensor.offset)


def columns(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Return a slice of the last axis."""
    strides = tensor.strides
    return viewed(tensor, (*tensor.shape[:-1], stop - start), strides, tensor.offset + start * strides[-1])


def is_same(first: Tensor, second: Tensor) -> bool:
    """Tell whether two views have the same elements in the same places."""
    if (first.name, first.shape, first.offset) != (second.name, second.shape, second.offset):
        return False
    return first.view == second.view or axes_of(first) == axes_of(second)


def storage_order(tensor: Tensor) -> list[int]:
    """Return all the axes from the outermost in memory to the innermost, with those of length 1 first."""
    return [axis for axis, size in enumerate(tensor.shape) if size == 1] + memory_order(tensor)


def is_dense(tensor: Tensor) -> bool:
    """Tell whether the view has each element of its base once, in any order of the axes."""
    return not (tensor.is_strided and permuted(tensor, storage_order(tensor)).is_strided)


def as_stored(operand: Tensor, result: Tensor) -> Tensor:
    """Return a pointwise call's operand with an element for each of the result's, in the order that those lie in."""
    return permuted(broadcast(operand, result.shape), storage_order(result))


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """Return the fewest axes that reach the same elements in the same order."""
    found: list[Axis] = []
    for size, stride in axes:
        if size > 1 and found and found[-1].stride == size * stride:
            found[-1] = Axis(found[-1].size * size, stride)
        elif size > 1:
            found.append(Axis(size, stride))
    return found


def is_in_order(view: Tensor, wanted: Tensor) -> bool:
    """Tell whether two views have the same elements in the same order, whatever their shapes."""
    is_placed = (view.name, view.offset) == (wanted.name, wanted.offset)
    return is_placed and merged(axes_of(view)) == merged(axes_of(wanted))


def traced(view: Tensor, result: Tensor, source: Tensor) -> tuple[list[list[Axis]], int] | None:
    """Find a view of a dense `result` in a `source` of the same shape that has the same values.

    Each of the view's axes becomes a list of axes of the source's base, and the offset comes with them. There is no
    answer if a step along some axis would sometimes carry from one of the result's axes into the next.
    """
    digits = merged(axes_of(as_stored(source, result)))
    units = contiguous_strides(tuple(digit.size for digit in digits))
    reached = [view.offset // unit % digit.size for digit, unit in zip(digits, units, strict=True)]
    offset = source.offset + sum(place * digit.stride for place, digit in zip(reached, digits, strict=True))
    found = []
    for size, stride in axes_of(view):
        pieces = [] if stride or size == 1 else [Axis(size, 0)]
        while stride and size > 1:
            place = next((place for place, unit in enumerate(units) if unit <= stride), None)
            if place is None or stride % units[place]:
                return None
            step = stride // units[place]
            count = min(size, math.ceil(digits[place].size / step))
            if count == 1 or size % count:
                return None
            reached[place] += (count - 1) * step
            pieces.insert(0, Axis(count, step * digits[place].stride))
            size, stride = size // count, stride * count
        found.append(merged(pieces))
    return (found, offset) if all(last < digit.size for last, digit in zip(reached, digits, strict=True)) else None


def through(view: Tensor, result: Tensor, source: Tensor) -> Tensor | None:
    """Return the view of the source that equals this view of the result, if strides can express it."""
    if is_same(view, result):
        return broadcast(source, result.shape)
    found = traced(view, result, source)
    if not found or any(len(pieces) > 1 for pieces in found[0]):
        return None
    return with_axes(source, [pieces[0] if pieces else Axis(1, 0) for pieces in found[0]], found[1])


def as_rows(tensor: Tensor, width: int) -> Tensor:
    """Return all of the tensor's base as a matrix."""
    return reshaped(tensor, tensor.base.size // width, width)
