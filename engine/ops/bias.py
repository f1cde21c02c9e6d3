"""The op that adds a bias. Its kernel is the epilogue's."""

from engine.base.arrays import Array, ArrayLibrary
from engine.graph.gradients import Gradients
from engine.graph.tensor import Tensor
from engine.ops.column_sum import ColumnSum
from engine.ops.epilogue import Epilogue, EpilogueOp


class Bias(EpilogueOp):
    """The bias runs along the last axis, or along the last two for a batch of experts."""

    stage = "bias"

    @property
    def row_axes(self) -> int:
        return len(self.inputs[1].shape)

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return arrays[0] + arrays[1]

    def can_extend(self, epilogue: Epilogue) -> bool:
        return epilogue == Epilogue()

    def extend(self, epilogue: Epilogue) -> Epilogue:
        return Epilogue(bias=True)

    def grad(self, back: Gradients, gradient: Tensor) -> None:
        x, bias = self.inputs
        if back.wants(bias):
            back.give(bias, back.add(ColumnSum, "grad", (gradient,), bias.shape))
        back.give(x, gradient)
