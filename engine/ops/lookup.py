"""The ops of a token embedding's lookup and of its gradient."""

import math
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_int, c_longlong
from typing import Any

from engine.base.arrays import BLOCK_ELEMENTS, Array, ArrayLibrary, blocks
from engine.base.dtypes import DType
from engine.cuda.launch import Launch, Operand, Recipe
from engine.graph.fusion_group import FusionGroup
from engine.graph.gradients import Gradients
from engine.graph.op import Op, OutputBlock
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, group_work, streaming_work
from engine.ops import KERNELS
from engine.ops.embed import summed_over_sequences

_THREADS = 128


class Lookup(Op):
    """The inputs are the table, the tokens as [position, sequence], and optionally a vector for each position."""

    kind = "embedding"

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[1].size, inputs[0].shape[1]

    def elements_read(self) -> tuple[int, ...]:
        return min(self.output.size, self.inputs[0].size), *(tensor.size for tensor in self.inputs[1:])

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        table, tokens, *positions = arrays
        rows = table[tokens].astype("float64")
        return (rows + positions[0][:, None] if positions else rows).reshape(self.output.shape)

    def output_blocks(
        self, lib: ArrayLibrary, group: FusionGroup, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[OutputBlock]:
        yield OutputBlock(
            outputs[0], self.reference(lib, *inputs[:2], *(each.astype("float64") for each in inputs[2:]))
        )

    def grad(self, back: Gradients, gradient: Tensor) -> None:
        table, tokens, *positions = self.inputs

        def add_to(total: Tensor | None) -> Tensor:
            inputs = (gradient, tokens, total) if total else (gradient, tokens)
            return back.add(LookupGrad, "wgrad", inputs, table.shape, dtype=(total or gradient).dtype)

        back.update(table, add_to)
        for each in positions:
            back.give_part(each, gradient, summed_over_sequences(each.shape[0], tokens.shape[1], each.shape[1]))

    def work(self, group: FusionGroup) -> Work:
        return streaming_work(group, "gather", self.output.shape[-1])

    def launch(self, group: FusionGroup) -> Launch:
        (tokens, hidden), has_positions = self.output.shape, len(self.inputs) == 3
        operands = (Operand(0), Operand(1), Operand(2) if has_positions else None, Operand(len(self.inputs)))
        return group.launch(
            KERNELS, "lookup", tokens, _THREADS, (*operands, c_int(self.inputs[1].shape[1]), c_int(hidden)),
            RUN=group.run_length(hidden), POSITIONS=has_positions,
        )  # fmt: skip


class LookupGrad(Op):
    """The inputs are the rows' gradient, the tokens, and optionally the table's gradient so far, which is updated."""

    kind = "embedding"
    is_checked_whole = False

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[2].shape

    @property
    def label(self) -> str:
        return "embedding_grad"

    @property
    def dtype(self) -> DType:
        return self.inputs[0].dtype

    @property
    def overwritten(self) -> int | None:
        return 2 if len(self.inputs) == 3 else None

    @property
    def elements_written(self) -> int:
        return min(self.inputs[0].size, self.output.size) if self.overwritten else self.output.size

    def elements_read(self) -> tuple[int, ...]:
        return (self.inputs[0].size, self.inputs[1].size, self.elements_written)[: len(self.inputs)]

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return self._rows(lib, slice(0, self.output.shape[0]), *arrays)

    def _rows(self, lib: ArrayLibrary, part: slice, dy: Array, tokens: Array, total: Array | None = None) -> Array:
        xp, places = lib.xp, tokens.ravel() - part.start
        rows = (
            xp.zeros((part.stop - part.start, dy.shape[-1]), dy.dtype)
            if total is None
            else total[part].astype(dy.dtype)
        )
        is_within = (places >= 0) & (places < len(rows))
        xp.add.at(rows, places[is_within], dy[is_within])
        return rows

    def output_blocks(
        self, lib: ArrayLibrary, group: FusionGroup, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[OutputBlock]:
        (vocab, hidden), dy = self.output.shape, inputs[0].astype("float64")
        for part in blocks(vocab, BLOCK_ELEMENTS // hidden):
            yield OutputBlock(outputs[0][part], self._rows(lib, part, dy, *inputs[1:]))

    def work(self, group: FusionGroup) -> Work:
        tokens, hidden = self.inputs[0].shape
        return group_work(group, "lookup_grad", tokens, hidden, in_place=int(bool(self.overwritten)))

    def launch(self, group: FusionGroup) -> Launch:
        tokens, hidden = self.inputs[0].shape
        arguments = (Operand(0), Operand(1), Operand(len(self.inputs)), c_int(hidden))
        return group.launch(
            KERNELS, "lookup_grad", tokens, _THREADS, arguments,
            RUN=group.run_length(hidden), SUM=self.output.dtype.stored_as,
        )  # fmt: skip

    def recipe(self, group: FusionGroup) -> Recipe:
        if self.overwritten:
            return super().recipe(group)
        vectors, threads = math.ceil(self.output.nbytes / 16), 4 * _THREADS
        zeros = group.launch(KERNELS, "zeros", math.ceil(vectors / threads), threads, (Operand(2), c_longlong(vectors)))
        return Recipe((zeros, self.launch(group)))
