"""The op of attention's softmax. Fused with the GEMMs on both sides, it is the anchor of an `Attention`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_float, c_int
from dataclasses import dataclass, replace
from typing import Any, Self

from engine.base.arrays import Array, ArrayLibrary
from engine.base.dtypes import FP32
from engine.cuda.launch import Launch, Operand, Recipe
from engine.graph.fusion_group import FusionGroup
from engine.graph.gradients import Gradients
from engine.graph.op import OutputBlock
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, streaming_work
from engine.ops.attention import Attention
from engine.ops.attention_backward import SoftmaxGrad
from engine.ops.column_sum import ColumnSum
from engine.ops.heads import MergeHeads
from engine.ops.latent_decode import LatentDecode
from engine.ops.rows import RowOp, row_launch


@dataclass(frozen=True, kw_only=True)
class Softmax(RowOp):
    """It works along the rows of [sequences x heads, queries, keys]. The queries are the last of the keys' positions.

    The inputs are the scores, a [heads, queries, keys] bias if `biased`, and under `sinks` one logit for each head,
    which takes a share of the row's weight and gives it to no key. A bias may also be
    [sequences, heads, queries, keys], where either of the first two can be 1. For a backward pass, the side output has
    the logarithm of each row's sum of exponentials.
    """

    kind = "softmax"
    anchor_rank = 4
    causal: bool
    heads: int = 1
    window: int | None = None
    """A causal query sees this many keys, its own among them."""
    softcap: float | None = None
    biased: bool = False
    sinks: bool = False
    is_safe: bool = False
    """A row whose scores are all minus infinity gives zeros, as in PyTorch's attention, and not NaN."""
    first_row: int = 0

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        if len(inputs[0].shape) != 3:
            raise ValueError(f"Softmax needs {inputs[0].name} to have the axes [matrices, queries, keys]")
        return inputs[0].shape

    def from_row(self, first_row: int) -> Self:
        return replace(self, first_row=first_row)

    @property
    def visible(self) -> int:
        """Return the number of scores that the mask leaves."""
        matrices, queries, keys = self.output.shape
        if not self.causal:
            return self.output.size

        def seen_by_first(positions: int) -> int:
            growing = min(positions, self.window or keys)
            return growing * (growing + 1) // 2 + (positions - growing) * growing

        return matrices * (seen_by_first(keys) - seen_by_first(keys - queries))

    @property
    def visible_share(self) -> float:
        return round(self.visible / self.output.size, 4)

    @property
    def bias_shape(self) -> Shape:
        return (1, *self.inputs[1].shape)[-4:]

    def elements_read(self) -> tuple[int, ...]:
        return self.visible, *(tensor.size for tensor in self.inputs[1:])

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return self.all_references(lib, *arrays)[0]

    def all_references(self, lib: ArrayLibrary, *arrays: Array) -> Sequence[Array]:
        xp, (_, queries, keys) = lib.xp, self.output.shape
        scores = arrays[0].reshape(-1, keys)
        row = xp.arange(self.first_row, self.first_row + len(scores))
        head = row // queries % self.heads
        position = (row % queries + keys - queries)[:, None]
        if self.softcap:
            scores = self.softcap * xp.tanh(scores / self.softcap)
        if self.biased:
            sequences, heads, _, _ = self.bias_shape
            places = (row // (queries * self.heads) % sequences, head % heads, row % queries)
            scores = scores + arrays[1].reshape(self.bias_shape)[places].astype(scores.dtype)
        if self.causal:
            is_seen = (xp.arange(keys) <= position) & (xp.arange(keys) > position - (self.window or keys))
            scores = xp.where(is_seen, scores, -math.inf)
        sink = arrays[-1][head, None].astype(scores.dtype) if self.sinks else -math.inf
        peak = xp.maximum(scores.max(axis=-1, keepdims=True), sink)
        if self.is_safe:
            peak = xp.where(peak == -math.inf, 0, peak)
        weights = xp.exp(scores - peak)
        totals = weights.sum(axis=-1, keepdims=True) + xp.exp(sink - peak)
        weights /= xp.maximum(totals, 1) if self.is_safe else totals
        log_sums = [(peak + xp.log(totals)).reshape(*arrays[0].shape[:-1], 1) for _ in self.side_outputs]
        return weights.reshape(arrays[0].shape), *log_sums

    def side_block(self, lib: ArrayLibrary, stored: Array, *arrays: Array) -> OutputBlock:
        return super().side_block(lib, stored, *arrays)._replace(sum_size=1.0)

    def saving(self) -> Self:
        return replace(self, side_outputs=(Tensor(f"{self.name}.log_sums", (*self.output.shape[:2], 1), FP32),))

    def recomputed(self, back: Gradients) -> Tensor:
        """The weights are never saved, since a fused kernel never has them whole."""
        name = f"{self.name.rpartition('.')[0]}.backward"
        scores = back.repeat(replace(back.producer(self.inputs[0]), fused_name=name), f"{name}.scores")
        again = replace(RepeatedSoftmax(**vars(self)), inputs=(scores, *self.inputs[1:]), side_outputs=())
        return back.repeat(again, f"{name}.softmax")

    def grad(self, back: Gradients, gradient: Tensor) -> None:
        ops = [back.producer(self.inputs[0]), self, back.reader(self.output)]
        if isinstance(merge := back.reader(ops[-1].output), MergeHeads):
            ops.append(merge)
        weights, sinks = back.saved(self.output), self.inputs[-1:] if self.sinks else ()
        scores = back.producer(weights).inputs[:1] if self.softcap else ()
        tokens = math.prod(self.output.shape[:2]) // self.heads
        terms = tuple(back.tensor("sink_terms", (tokens, self.heads)) for each in sinks if back.wants(each))
        inputs = (gradient, weights, *self.side_outputs, ops[-1].output, *scores, *sinks)
        found = back.add(
            SoftmaxGrad, "grad", inputs, gradient.shape, side_outputs=terms, forward=Attention.of(tuple(ops))
        )
        back.give(self.inputs[0], found)
        for each in terms:
            back.give(sinks[0], back.add(ColumnSum, "sinks_grad", (each,), sinks[0].shape))

    def group_kind(self, group: FusionGroup) -> str:
        return "attention" if len(group.ops) > 1 else self.kind

    def useful_flops(self, group: FusionGroup) -> int:
        """Fused attention skips what is masked, where batched GEMMs compute it all."""
        return group.flops * self.visible // self.output.size

    def output_blocks(
        self, lib: ArrayLibrary, group: FusionGroup, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[OutputBlock]:
        if len(group.ops) > 1:
            return Attention.of(group.ops).output_blocks(lib, inputs, outputs)
        return super().output_blocks(lib, group, inputs, outputs)

    def bytes_read_twice(self, group: FusionGroup) -> int:
        return latent.value_bytes if (latent := LatentDecode.of(group)) else 0

    def work(self, group: FusionGroup) -> Work:
        if len(group.ops) > 1:
            return (LatentDecode.of(group) or Attention.of(group.ops)).work(group)
        function = "tanh" if self.softcap else ""
        return streaming_work(group, "softmax", self.output.shape[-1], function=function, visible=self.visible_share)

    def recipe(self, group: FusionGroup) -> Recipe:
        return latent.recipe(group) if (latent := LatentDecode.of(group)) else super().recipe(group)

    def launch(self, group: FusionGroup) -> Launch:
        if len(group.ops) > 1:
            return Attention.of(group.ops).launch(group)
        last = len(self.inputs)
        bias, sinks = Operand(1) if self.biased else None, Operand(last - 1) if self.sinks else None
        sequences, heads = self.bias_shape[:2] if self.biased else (1, 1)
        constants = (
            c_int(self.output.shape[1]),
            c_int(self.heads),
            c_int(self.window or 0),
            c_float(self.softcap or 0),
            c_int(heads if sequences > 1 else 0),
            c_int(heads > 1),
        )
        log_sums = Operand(last + 1) if self.side_outputs else None
        return row_launch(
            "softmax", group, (Operand(0), bias, sinks, Operand(last), log_sums), constants,
            CAUSAL=self.causal, WINDOWED=bool(self.window), CAPPED=bool(self.softcap), BIASED=self.biased,
            SINKS=self.sinks, SAFE=self.is_safe, LOG_SUMS=bool(self.side_outputs),
        )  # fmt: skip


class RepeatedSoftmax(Softmax):
    """The backward pass computes the weights again with this op, which only its own fusion rule takes in."""
