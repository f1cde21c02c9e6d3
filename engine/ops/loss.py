"""The ops of a training step's loss and of its gradient. Fused, they write the gradient over the model's output."""

from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_float, c_int
from dataclasses import dataclass
from typing import Any

from engine.base.arrays import BLOCK_ELEMENTS, Array, ArrayLibrary, blocks
from engine.base.dtypes import FP32
from engine.cuda.launch import Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.op import Op, OutputBlock
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, streaming_work
from engine.ops import KERNELS

_VECTORS_PER_THREAD = 4


class _LossOp(Op):
    """The second input has each row's label, for cross-entropy, or else the targets of the mean squares."""

    kind = "loss"
    supports_pdl = True
    is_checked_whole = False

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[0].shape

    @property
    def has_labels(self) -> bool:
        return self.inputs[1].dtype.is_index

    @property
    def function(self) -> str:
        return "cross_entropy" if self.has_labels else "mean_squares"

    def _is_label(self, lib: ArrayLibrary, labels: Array) -> Array:
        return lib.xp.arange(self.output.shape[-1]) == labels[..., None]

    def can_run_in_place(self, group: FusionGroup) -> bool:
        return len(group.ops) > 1

    def output_blocks(
        self, lib: ArrayLibrary, group: FusionGroup, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[OutputBlock]:
        """The labels' elements are judged apart, since their size would hide any error in the others."""
        cols = self.output.shape[-1]
        x, stored = (each.reshape(-1, cols) for each in (inputs[0], outputs[0]))
        wanted = inputs[1].ravel() if self.has_labels else inputs[1].reshape(-1, cols)
        for part in blocks(len(x), BLOCK_ELEMENTS // cols):
            found, given = (
                x[part].astype("float64"),
                wanted[part] if self.has_labels else wanted[part].astype("float64"),
            )
            for op in group.ops:
                found, *losses = op.all_references(lib, found, given)
                yield from (OutputBlock(outputs[1].ravel()[part], each.ravel(), dtype=FP32) for each in losses)
            if self.has_labels:
                rows, others = lib.xp.arange(len(given)), stored[part].astype("float64")
                yield OutputBlock(others[rows, given], found[rows, given])
                others[rows, given] = found[rows, given] = 0
            yield OutputBlock(others if self.has_labels else stored[part], found)

    def work(self, group: FusionGroup) -> Work:
        is_normalising = self.has_labels and isinstance(group.ops[0], Loss)
        return streaming_work(group, "loss", self.output.shape[-1], function="exp" if is_normalising else "")

    def launch(self, group: FusionGroup) -> Launch:
        (first, *_, last), cols = (group.ops[0], *group.ops), self.output.shape[-1]
        threads = min(1024, max(32, 1 << (cols // (group.dtype.per_vector * _VECTORS_PER_THREAD)).bit_length()))
        losses = group.operand(first.side_outputs[0]) if first.side_outputs else None
        scale = last.scale if isinstance(last, LossGrad) else 1.0
        arguments = (Operand(0), Operand(1), Operand(len(group.inputs)), losses, c_int(cols), c_float(scale))
        return group.launch(
            KERNELS, "loss", self.output.size // cols, threads, arguments,
            LABELS=self.has_labels, LOSS=isinstance(first, Loss), GRADIENT=isinstance(last, LossGrad),
        )  # fmt: skip


class Loss(_LossOp):
    """The output is the probabilities, or the differences from the targets. The side output has each row's loss."""

    @property
    def label(self) -> str:
        return self.function

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return self.all_references(lib, *arrays)[0]

    def all_references(self, lib: ArrayLibrary, *arrays: Array) -> Sequence[Array]:
        xp, (x, wanted) = lib.xp, arrays
        if not self.has_labels:
            return x - wanted, ((x - wanted) ** 2).mean(axis=-1)
        x = x - x.max(axis=-1, keepdims=True)
        weights = xp.exp(x)
        totals = weights.sum(axis=-1, keepdims=True)
        return weights / totals, (xp.log(totals) - xp.take_along_axis(x, wanted[..., None], axis=-1))[..., 0]


@dataclass(frozen=True, kw_only=True)
class LossGrad(_LossOp):
    """The first input is the loss's output."""

    scale: float
    """The scale takes the mean over a whole step, and includes any loss scale."""

    @property
    def label(self) -> str:
        return f"{self.function}_grad"

    def elements_read(self) -> tuple[int, ...]:
        return self.output.size, self.inputs[1].size if self.has_labels else 0

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return self.scale * (arrays[0] - self._is_label(lib, arrays[1]) if self.has_labels else arrays[0])
