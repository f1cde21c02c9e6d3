"""The op that sums a tensor's rows, which gives a bias's gradient."""

import math
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_int, c_longlong
from typing import Any

from engine.base.arrays import BLOCK_ELEMENTS, Array, ArrayLibrary, blocks
from engine.cuda.launch import SCRATCH, Launch, Operand, Recipe
from engine.graph.fusion_group import FusionGroup
from engine.graph.op import Op, OutputBlock
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, group_work
from engine.ops import KERNELS

_THREADS, _WARP = 256, 32
_BLOCKS, _LEAST_ROWS = 1024, 32


class ColumnSum(Op):
    """A row has as many elements as the output."""

    kind = "reduction"
    supports_pdl = True
    can_store_input = True
    is_checked_whole = False

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[0].shape[-1:]

    @property
    def label(self) -> str:
        return "bias_grad"

    @property
    def rows(self) -> int:
        return self.inputs[0].size // self.output.size

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return arrays[0].reshape(-1, *self.output.shape).sum(axis=0)

    def checked_block(self, summed: Array, stored: Array) -> OutputBlock:
        rows, total, squares = summed.reshape(self.rows, -1), 0.0, 0.0
        for part in blocks(self.rows, BLOCK_ELEMENTS // self.output.size):
            terms = rows[part].astype("float64")
            total, squares = total + terms.sum(axis=0), squares + float((terms * terms).sum())
        return OutputBlock(stored.ravel(), total, math.sqrt(squares / self.output.size))

    def output_blocks(
        self, lib: ArrayLibrary, group: FusionGroup, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[OutputBlock]:
        yield self.checked_block(inputs[0], outputs[0])

    def work(self, group: FusionGroup) -> Work:
        alignment = self.dtype.itemsize * group.run_length(self.output.size)
        return group_work(group, "column_sum", self.rows, self.output.size, align_y=alignment)

    def launch(self, group: FusionGroup) -> Launch:
        cols, run = self.output.size, group.run_length(self.output.size)
        arguments = (Operand(0), Operand(SCRATCH), c_longlong(self.rows), c_int(cols), c_int(self._chunks(run)))
        blocks = math.ceil(cols / (_WARP * run)) * self._chunks(run)
        return group.launch(KERNELS, "column_sum", blocks, _THREADS, arguments, RUN=run)

    def recipe(self, group: FusionGroup) -> Recipe:
        return with_partial_sums(
            group, self.launch(group), self._chunks(group.run_length(self.output.size)), self.output
        )

    def _chunks(self, run: int) -> int:
        """Return how many runs of rows are summed apart, so that there are blocks for every SM."""
        return max(1, min(self.rows // _LEAST_ROWS, _BLOCKS // math.ceil(self.output.size / (_WARP * run))))


def with_partial_sums(group: FusionGroup, first: Launch, count: int, *sums: Tensor) -> Recipe:
    """Follow a launch that leaves `count` rows of fp32 in scratch memory with one that sums them into the tensors."""
    cols = sums[0].size
    targets = (group.operand(sums[0]), group.operand(sums[1]) if sums[1:] else None)
    arguments = (Operand(SCRATCH), *targets, c_int(count), c_int(cols))
    last = group.launch(KERNELS, "partial_sums", math.ceil(len(sums) * cols / _WARP), 2 * _THREADS, arguments)
    return Recipe((first, last), 4 * count * len(sums) * cols)
