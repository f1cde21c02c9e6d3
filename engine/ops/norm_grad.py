"""The op of a norm's backward pass. Its kernel can add the gradient that the residual connection carries."""

import math
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_float, c_int, c_longlong
from dataclasses import dataclass
from typing import Any

from engine.base.arrays import BLOCK_ELEMENTS, Array, ArrayLibrary, blocks, rms
from engine.cuda.launch import SCRATCH, Launch, Operand, Recipe
from engine.graph.fusion_group import FusionGroup
from engine.graph.gradients import Gradients
from engine.graph.op import Op, OutputBlock
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, streaming_work
from engine.ops import KERNELS
from engine.ops.column_sum import with_partial_sums
from engine.ops.epilogue import epilogue_operands

_THREADS, _RUNS_PER_LANE = 256, 2
_BLOCKS = 264  # two for each SM of the largest GPUs; each leaves a row of partial sums


@dataclass(frozen=True, kw_only=True)
class NormGrad(Op):
    """The inputs are the output's gradient, the norm's input and its gain. The statistics are computed again.

    If the norm is trained, the side outputs are the gradients of its gain and of any shift.
    """

    kind = "norm"
    anchor_rank = 2
    supports_pdl = True
    is_checked_whole = False
    eps: float
    is_centred: bool

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[1].shape

    @property
    def label(self) -> str:
        return "layer_norm_grad" if self.is_centred else "rms_norm_grad"

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return self.all_references(lib, *arrays)[0]

    def all_references(self, lib: ArrayLibrary, *arrays: Array) -> Sequence[Array]:
        (dy, x), gain = (each.reshape(-1, self.output.shape[-1]) for each in arrays[:2]), arrays[2]
        scaled = dy * gain
        if self.is_centred:
            x, scaled = (each - each.mean(axis=-1, keepdims=True) for each in (x, scaled))
        inverse = 1 / lib.xp.sqrt((x * x).mean(axis=-1, keepdims=True) + self.eps)
        unit = x * inverse
        dx = inverse * (scaled - unit * (scaled * unit).mean(axis=-1, keepdims=True))
        return [dx.reshape(arrays[1].shape), (dy * unit).sum(axis=0), dy.sum(axis=0)][: len(self.outputs)]

    def output_blocks(
        self, lib: ArrayLibrary, group: FusionGroup, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[OutputBlock]:
        cols = self.output.shape[-1]
        (dy, x, stored, *skipped), sums = (
            [each.reshape(-1, cols) for each in (*inputs[:2], outputs[0], *inputs[3:])],
            [0.0] * len(self.side_outputs),
        )
        squares = 0.0
        for part in blocks(len(x), BLOCK_ELEMENTS // 4 // cols):
            wide = [each.astype("float64") for each in (dy[part], x[part], inputs[2])]
            dx, *terms = self.all_references(lib, *wide)
            sums, squares = [a + b for a, b in zip(sums, terms, strict=True)], squares + rms(wide[0]) ** 2 * len(dx)
            yield OutputBlock(stored[part], sum((each[part].astype("float64") for each in skipped), dx))
        for found, wanted in zip(outputs[1:], sums, strict=True):
            yield OutputBlock(found, wanted, math.sqrt(squares))

    def work(self, group: FusionGroup) -> Work:
        fields = {"residual": len(group.ops) - 1, "bias": int(bool(self.side_outputs)), "function": self.label}
        return streaming_work(group, "norm_grad", self.output.shape[-1], **fields)

    def launch(self, group: FusionGroup) -> Launch:
        cols, run = self.output.shape[-1], group.run_length(self.output.shape[-1])
        lanes = min(1024, 1 << (math.ceil(cols / (run * _RUNS_PER_LANE)) - 1).bit_length())
        rows, threads = self.output.size // cols, max(lanes, _THREADS)
        arguments = (
            Operand(0), Operand(1), Operand(2), epilogue_operands(group)[1], Operand(len(group.inputs)),
            Operand(SCRATCH) if self.side_outputs else None, c_longlong(rows), c_int(cols), c_float(self.eps),
        )  # fmt: skip
        return group.launch(
            KERNELS, "norm_grad", min(_BLOCKS, math.ceil(rows * lanes / threads)), threads, arguments,
            RUN=run, LANES=lanes, PER_LANE=math.ceil(cols / (run * lanes)), CENTRED=self.is_centred,
            SUMS=len(self.side_outputs), RESIDUAL=len(group.ops) > 1,
        )  # fmt: skip

    def recipe(self, group: FusionGroup) -> Recipe:
        first = self.launch(group)
        return (
            with_partial_sums(group, first, first.blocks, *self.side_outputs) if self.side_outputs else Recipe((first,))
        )


def norm_grad(back: Gradients, gradient: Tensor, x: Tensor, weights: Sequence[Tensor], eps: float) -> Tensor:
    """Give the gain and any shift their gradients, and return that of x."""
    trained = weights if back.wants(weights[0]) else ()
    sums = tuple(
        back.tensor(name, each.shape) for name, each in zip(("gain_grad", "shift_grad"), trained, strict=False)
    )
    dx = back.add(
        NormGrad, "grad", (gradient, x, weights[0]), x.shape, side_outputs=sums, eps=eps, is_centred=len(weights) > 1
    )
    for weight, term in zip(trained, sums, strict=True):
        back.give(weight, term)
    return dx
