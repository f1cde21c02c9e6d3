"""The op that adds learned positions to the patches of an image or the frames of a sound."""

from collections.abc import Mapping, Sequence
from ctypes import c_int
from typing import Any

from engine.base.arrays import Array, ArrayLibrary
from engine.cuda.launch import Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.gradients import Gradients, Placement
from engine.graph.op import Op
from engine.graph.tensor import Shape, Tensor, contiguous_strides
from engine.graph.work import Work, streaming_work
from engine.ops import KERNELS

_THREADS = 128


class Embed(Op):
    """It turns [sequence, position, hidden] into rows of [position, sequence], and adds each position's vector.

    The inputs are the features, the [positions, hidden] vectors, and optionally a class token, which takes position 0.
    """

    kind = "copy"

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        positions, hidden = inputs[1].shape
        return positions * inputs[0].shape[0], hidden

    @property
    def label(self) -> str:
        return "add_positions"

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        features, positions, *class_token = arrays
        tokens = features.reshape(len(features), -1, features.shape[-1]).swapaxes(0, 1)
        if class_token:
            tokens = lib.xp.concatenate([lib.xp.broadcast_to(class_token[0], tokens[:1].shape), tokens])
        return lib.xp.ascontiguousarray(tokens + positions[:, None]).reshape(self.output.shape)

    def grad(self, back: Gradients, gradient: Tensor) -> None:
        (features, positions, *class_token), (length, hidden) = self.inputs, self.inputs[1].shape
        sequences = features.shape[0]
        shape, by_token = (sequences, length - len(class_token), hidden), (hidden, sequences * hidden, 1)
        first = len(class_token) * sequences * hidden
        back.give_part(features, gradient, Placement(shape, contiguous_strides(shape), 0, by_token, first))
        back.give_part(positions, gradient, summed_over_sequences(length, sequences, hidden))
        for each in class_token:
            back.give_part(each, gradient, summed_over_sequences(1, sequences, hidden))

    def work(self, group: FusionGroup) -> Work:
        return streaming_work(group, "gather", self.output.shape[-1])

    def launch(self, group: FusionGroup) -> Launch:
        (length, hidden), has_class_token = self.inputs[1].shape, len(self.inputs) == 3
        operands = (Operand(0), Operand(1), Operand(2) if has_class_token else None, Operand(len(self.inputs)))
        sizes = map(c_int, (self.inputs[0].shape[0], length, hidden))
        return group.launch(
            KERNELS, "embed", self.output.shape[0], _THREADS, (*operands, *sizes),
            RUN=group.run_length(hidden), CLASS_TOKEN=has_class_token,
        )  # fmt: skip


def summed_over_sequences(length: int, sequences: int, hidden: int) -> Placement:
    """Place the first rows of [position, sequence] in a table that has a row for each position."""
    return Placement((length, sequences, hidden), (hidden, 0, 1), 0, (sequences * hidden, hidden, 1))
