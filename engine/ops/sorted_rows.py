"""The ops that sort the tokens' rows by expert for a grouped GEMM, and bring its results back."""

import math
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_int
from dataclasses import dataclass
from typing import Any

from engine.base.arrays import Array, ArrayLibrary
from engine.cuda.launch import Argument, Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.op import Op
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, group_work, streaming_work
from engine.ops import KERNELS
from engine.ops.choose import Choose

_THREADS, _MOST_THREADS, _CHOICES_PER_THREAD = 128, 1024, 4


class SortChoices(Op):
    """It gives each choice its place among the rows, which are in the order of experts and then of tokens.

    The side output has each expert's first row, and then the number of rows.
    """

    kind = "routing"
    supports_pdl = True

    @property
    def label(self) -> str:
        return "sort"

    @property
    def experts(self) -> int:
        return self.side_outputs[0].size - 1

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        order = lib.xp.argsort(arrays[0].ravel(), kind="stable")
        return lib.xp.argsort(order).astype("int32").reshape(arrays[0].shape)

    def all_references(self, lib: ArrayLibrary, *arrays: Array) -> Sequence[Array]:
        sizes = lib.xp.bincount(arrays[0].ravel() + 1, minlength=self.experts + 1)
        return self.reference(lib, *arrays), sizes.cumsum().astype("int32")

    def work(self, group: FusionGroup) -> Work:
        return group_work(group, "sort", self.experts, self.output.size)

    def launch(self, group: FusionGroup) -> Launch:
        count = self.output.size
        threads = min(_MOST_THREADS, max(32, 1 << (count // _CHOICES_PER_THREAD).bit_length()))
        return group.launch(KERNELS, "sort_choices", self.experts, threads, (*map(Operand, range(3)), c_int(count)))


@dataclass(frozen=True, kw_only=True)
class _MoveRows(Op):
    """The first input is the rows that are read, and the second is the places of the tokens' choices."""

    kind = "routing"
    supports_pdl = True
    own: range | None = None
    """Only these places have rows, since the others' experts are on other ranks."""

    @property
    def places(self) -> range:
        return self.own or range(self.inputs[1].size)

    def work(self, group: FusionGroup) -> Work:
        hidden = self.output.shape[-1]
        return streaming_work(group, "move_rows", hidden, group=math.ceil(len(self.places) / self.inputs[1].shape[0]))

    def launch(self, group: FusionGroup) -> Launch:
        (tokens, top_k), hidden, count = self.inputs[1].shape, self.output.shape[-1], len(self.inputs)
        run = group.run_length(hidden)
        per_token = math.ceil(hidden / (run * _THREADS))
        sizes = map(c_int, (hidden, per_token, self.places.start, len(self.places)))
        arguments: tuple[Argument, ...] = (*map(Operand, (0, 1, count - 1, count)), *sizes)
        return group.launch(
            KERNELS, "move_rows", tokens * per_token, _THREADS, arguments,
            RUN=run, TOP_K=top_k, COMBINES=count > 2, PARTIAL=bool(self.own),
        )  # fmt: skip


class SpreadRows(_MoveRows):
    """Each token's row is copied to the places of its choices."""

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return len(fields.get("own") or range(inputs[1].size)), inputs[0].shape[-1]

    @property
    def label(self) -> str:
        return "dispatch"

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        x, places = arrays
        return x[lib.xp.argsort(places.ravel())[self.places.start : self.places.stop] // places.shape[1]]


class CombineRows(_MoveRows):
    """Each token gets the sum of the rows at its places, times the weights that are the third input."""

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[1].shape[0], inputs[0].shape[-1]

    @property
    def label(self) -> str:
        return "combine"

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        rows, places, weights = arrays
        if self.own:
            rows = lib.xp.pad(rows, ((self.own.start, places.size - self.own.stop), (0, 0)))
        return sum(rows[places[:, choice]] * weights[:, choice, None] for choice in range(places.shape[1]))


def ordered_by_logits(ops: Iterable[Op]) -> set[str]:
    """Return the tensors whose order follows the router's logits. Rounding can change one choice, and move all rows."""
    names: set[str] = set()
    for op in ops:
        if isinstance(op, Choose) and len(op.inputs) == 1:
            names.add(op.side_outputs[0].name)
        elif names and not isinstance(op, CombineRows) and any(each.name in names for each in op.inputs):
            names.update(each.name for each in op.outputs)
    return names
