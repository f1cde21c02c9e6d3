"""The op that sums two tensors of one shape. Its kernel is the epilogue's."""

from engine.base.arrays import Array, ArrayLibrary
from engine.graph.gradients import Gradients
from engine.graph.tensor import Tensor
from engine.ops.epilogue import Epilogue, EpilogueOp


class Residual(EpilogueOp):
    stage = "residual"
    row_inputs = 2

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return arrays[0] + arrays[1]

    def can_extend(self, epilogue: Epilogue) -> bool:
        return not epilogue.residual and epilogue.gate_part == "whole"

    def extend(self, epilogue: Epilogue) -> Epilogue:
        return Epilogue(
            epilogue.bias, epilogue.activation, "after" if epilogue.activation else "before", epilogue.halves
        )

    def grad(self, back: Gradients, gradient: Tensor) -> None:
        for term in self.inputs:
            back.give(term, gradient)
