"""The op that gathers the results of a mixture's experts, and that of its gradient."""

import math
from collections.abc import Mapping, Sequence
from ctypes import c_int
from dataclasses import dataclass
from typing import Any

from engine.base.arrays import Array, ArrayLibrary
from engine.cuda.launch import Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.gradients import Gradients
from engine.graph.op import Op
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, streaming_work
from engine.ops import KERNELS

_THREADS = 128


@dataclass(frozen=True, kw_only=True)
class Combine(Op):
    """Each token gets the weighted sum of its experts' rows, which are dealt as `Route` describes.

    The inputs are the weights, and [rows, experts, hidden] from the first experts and from any with a row fewer.
    """

    kind = "routing"
    supports_pdl = True
    own: range | None = None
    """Only these choices have rows, since the others' experts are on other ranks."""

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[0].shape[0], inputs[1].shape[-1]

    @property
    def label(self) -> str:
        return "combine"

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return (_by_token(lib, *arrays, own=self.own) * arrays[0][..., None]).sum(axis=1)

    def grad(self, back: Gradients, gradient: Tensor) -> None:
        if self.own:
            raise self._lacks("grad for a part of the choices")
        weights, *rows = self.inputs
        sides = tuple(back.tensor("rows_grad", each.shape) for each in rows)
        back.give(weights, back.add(CombineGrad, "grad", (gradient, *self.inputs), weights.shape, side_outputs=sides))
        for each, side in zip(rows, sides, strict=True):
            back.give(each, side)

    def work(self, group: FusionGroup) -> Work:
        return streaming_work(group, "gather", self.output.shape[-1])

    def launch(self, group: FusionGroup) -> Launch:
        (tokens, top_k), hidden = self.inputs[0].shape, self.output.shape[1]
        run = group.run_length(hidden)
        per_token = math.ceil(hidden / (run * _THREADS))
        experts = [math.prod(tensor.shape[1:-1]) for tensor in self.inputs[1:]]
        operands = (Operand(0), Operand(1), Operand(len(self.inputs) - 1), Operand(len(self.inputs)))
        own = self.own or range(1)
        sizes = map(c_int, (hidden, sum(experts), experts[0], per_token, own.start))
        return group.launch(
            KERNELS, "combine", tokens * per_token, _THREADS, (*operands, *sizes),
            RUN=run, TOP_K=top_k, OWN_STEP=own.step,
        )  # fmt: skip


class CombineGrad(Op):
    """The inputs are the sums' gradient and those of `Combine`, whose gradients are the outputs in the same order."""

    kind = "routing"
    supports_pdl = True

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[1].shape

    @property
    def label(self) -> str:
        return "combine_grad"

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return (_by_token(lib, *arrays[1:]) * arrays[0][:, None]).sum(axis=-1)

    def all_references(self, lib: ArrayLibrary, *arrays: Array) -> Sequence[Array]:
        dy, weights, first, *others = arrays
        rows = (weights[..., None] * dy[:, None]).reshape(-1, dy.shape[-1])
        if not others:
            return self.reference(lib, *arrays), rows.reshape(first.shape)
        fuller = first.shape[1]
        even = rows[:-fuller].reshape(len(others[0]), -1, dy.shape[-1])
        last = lib.xp.concatenate([even[:, :fuller], rows[None, -fuller:]])
        return self.reference(lib, *arrays), last, lib.xp.ascontiguousarray(even[:, fuller:])

    def work(self, group: FusionGroup) -> Work:
        return streaming_work(group, "gather", self.inputs[0].shape[-1])

    def launch(self, group: FusionGroup) -> Launch:
        hidden, count = self.inputs[0].shape[1], len(self.inputs)
        experts = [math.prod(tensor.shape[1:-1]) for tensor in self.inputs[2:]]
        operands = map(Operand, (0, 1, 2, count - 1, count, count + 1, 2 * count - 2))
        sizes = map(c_int, (hidden, sum(experts), experts[0]))
        return group.launch(
            KERNELS, "combine_grad", self.output.size, _THREADS, (*operands, *sizes),
            RUN=group.run_length(hidden), TOP_K=self.output.shape[1],
        )  # fmt: skip


def _by_token(lib: ArrayLibrary, weights: Array, rows: Array, *others: Array, own: range | None = None) -> Array:
    """Return the experts' rows as [token, choice, hidden]."""
    xp, hidden = lib.xp, rows.shape[-1]
    if others:
        rows = xp.concatenate([xp.concatenate([rows[:-1], others[0]], axis=1).reshape(-1, hidden), rows[-1]])
    if own:
        present, rows = rows.reshape(-1, hidden), xp.zeros((weights.size, hidden), rows.dtype)
        rows[own.start :: own.step] = present
    return rows.reshape(*weights.shape, hidden)
