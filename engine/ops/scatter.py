"""The op that builds a tensor from parts of others. It is the gradient of every op that reads a part of its input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.base.arrays import Array, ArrayLibrary
from engine.cuda.launch import Addresses, Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.gradients import Placement
from engine.graph.op import Op
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, streaming_work
from engine.ops import KERNELS

_THREADS = 256


@dataclass(frozen=True, kw_only=True)
class Scatter(Op):
    """The output is the sum of the placed parts, and zero elsewhere.

    The inputs are each placement's source, and then the table of angles if any placement has a rotation to undo.
    """

    kind = "copy"
    supports_pdl = True
    placements: tuple[Placement, ...]

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        ends = (
            each.offset + sum((size - 1) * stride for size, stride in zip(each.shape, each.strides, strict=True))
            for each in fields["placements"]
        )
        return (max(ends) + 1,)

    @property
    def label(self) -> str:
        return "rotary_grad" if any(each.rotation for each in self.placements) else "scatter"

    def elements_read(self) -> tuple[int, ...]:
        sizes = [math.prod(each.shape) for each in self.placements]
        return *sizes, *(tensor.size for tensor in self.inputs[len(sizes) :])

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        xp, result = lib.xp, lib.xp.zeros(self.output.shape, arrays[0].dtype)
        for each, source in zip(self.placements, arrays, strict=False):
            part = lib.strided(source, each.source_offset, each.shape, each.source_strides)
            if each.rotation:
                first, pairs, axis = each.rotation
                by_position = [-1 if place == axis else 1 for place in range(part.ndim - 1)]
                cos, sin = xp.split(arrays[-1].astype(part.dtype).reshape(*by_position, 2 * pairs), 2, axis=-1)
                before, left, right, after = xp.split(part, [first, first + pairs, first + 2 * pairs], axis=-1)
                part = xp.concatenate([before, left * cos + right * sin, right * cos - left * sin, after], axis=-1)
            part = part.sum(tuple(axis for axis, stride in enumerate(each.strides) if not stride), keepdims=True)
            lib.strided(result, each.offset, part.shape, each.strides)[...] += part
        return result

    def work(self, group: FusionGroup) -> Work:
        function = "rotary" if self.label == "rotary_grad" else ""
        return streaming_work(group, "scatter", self.placements[0].shape[-1], function=function)

    def launch(self, group: FusionGroup) -> Launch:
        count, size = len(self.placements), self.output.size
        run = group.run_length(size, *(step for each in self.placements for step in _steps(each)))
        angles = Operand(count) if len(self.inputs) > count else None
        arguments = (Addresses(tuple(map(Operand, range(count)))), angles, Operand(len(self.inputs)))
        return group.launch(
            KERNELS, "scatter", math.ceil(size / (_THREADS * run)), _THREADS, arguments,
            RUN=run, SIZE=size, INDEX="u32" if size < 1 << 31 else "u64",
            PARTS=",".join(map(_initialiser, self.placements)),
        )  # fmt: skip


def _steps(each: Placement) -> list[int]:
    """Return the sizes that vectors would have to divide."""
    turned = each.rotation[:2] if each.rotation else ()
    return [each.shape[-1], each.offset, each.source_offset, *each.strides[:-1], *each.source_strides[:-1], *turned]


def _initialiser(each: Placement) -> str:
    """Return the kernel's `Part`, whose axes go from the outermost in the output to the innermost."""
    rotation = each.rotation or (0, 0, -1)
    outer = [axis for axis, size in enumerate(each.shape[:-1]) if size > 1]
    placed = sorted((axis for axis in outer if each.strides[axis]), key=lambda axis: -each.strides[axis])
    summed = [(each.shape[axis], each.source_strides[axis]) for axis in outer if not each.strides[axis]]
    ((copies, copy_stride),) = summed or [(1, 0)]
    axes = ",".join(
        f"{{{each.shape[axis]},{each.strides[axis]},{each.source_strides[axis]},{int(axis == rotation[2])}}}"
        for axis in placed
    )
    fields = (len(placed), each.shape[-1], each.offset, each.source_offset, copies, copy_stride, *rotation[:2])
    return f"{{{','.join(map(str, fields))},{{{axes}}}}}"
