"""The op that applies an activation, gated or not. Its kernel is the epilogue's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from engine.base.arrays import Array, ArrayLibrary
from engine.base.dtypes import UINT8
from engine.graph.data import RandomIndices
from engine.graph.gradients import Gradients
from engine.graph.op import OutputBlock
from engine.graph.tensor import Shape, Tensor
from engine.ops.activation_grad import ActivationGrad, packed, unpacked
from engine.ops.epilogue import (
    Epilogue,
    EpilogueOp,
    GatePart,
)
from engine.ops.functions import CLAMP, GATES, activated

_MASK_COLUMNS = 128  # cuBLASLt needs the rows of a bit mask to be multiples of this


def relu_mask(op_name: str, shape: Shape) -> Tensor:
    """Return the tensor that has a bit for each element of a ReLU's output of that shape."""
    *rows, cols = shape
    return Tensor(f"{op_name}.mask", (*rows, cols // 8), UINT8, table=RandomIndices(256))


@dataclass(frozen=True, kw_only=True)
class Activation(EpilogueOp):
    """One of the `GATES` halves the last axis, whose first half is the gate and whose second is what the gate scales.

    A framework takes two kernels for that, so in a model it is two ops, each one `part`. The second's inputs are the
    first's output and input.
    """

    stage = "activation"
    row_inputs = 2
    function: str
    part: GatePart = "whole"
    saves_input: bool = False
    """The backward pass reads the input. A ReLU leaves a bit mask as its side output instead, or only its output."""

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        *rows, cols = inputs[-1].shape
        return *rows, cols // 2 if fields["function"] in GATES else cols

    @property
    def is_gate(self) -> bool:
        return self.function in GATES

    def can_extend(self, epilogue: Epilogue) -> bool:
        if self.part == "multiply":
            return epilogue.gate_part == "activate" and epilogue.activation == self.function
        return not epilogue.activation and not (self.is_gate and epilogue.residual)

    def extend(self, epilogue: Epilogue) -> Epilogue:
        part = "whole" if epilogue.gate_part == "activate" else self.part
        return Epilogue(epilogue.bias, self.function, epilogue.residual, 2 if self.is_gate else 1, part)

    @property
    def label(self) -> str:
        return self.function if self.part == "whole" else "gate" if self.part == "multiply" else GATES[self.function]

    def elements_read(self) -> tuple[int, ...]:
        return super().elements_read() if self.part == "whole" else (self.output.size,) * len(self.inputs)

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        if self.function not in GATES:
            return activated(lib, self.function, arrays[0])
        gate, up = lib.xp.split(arrays[-1], 2, axis=-1)
        opened = arrays[0] if self.part == "multiply" else activated(lib, GATES[self.function], gate)
        if self.part == "activate":
            return opened
        return opened * (lib.xp.clip(up, -CLAMP, CLAMP) + 1.0 if self.function == "swiglu_clamped" else up)

    def all_references(self, lib: ArrayLibrary, *arrays: Array) -> Sequence[Array]:
        return [self.reference(lib, *arrays), *(packed(lib, arrays[0] > 0) for _ in self.side_outputs)]

    def side_block(self, lib: ArrayLibrary, stored: Array, *arrays: Array) -> OutputBlock:
        """A bit may go either way where the input is all but zero, so the mask is judged by what it lets through."""
        return OutputBlock(arrays[0] * unpacked(lib, stored), self.reference(lib, *arrays))

    @property
    def can_store_input(self) -> bool:
        return self.saves_input

    def saving(self) -> Self:
        if self.function != "relu":
            return replace(self, saves_input=True)
        if self.output.shape[-1] % _MASK_COLUMNS or self.dtype.bits != 16:
            return self
        return replace(self, side_outputs=(relu_mask(self.name, self.output.shape),))

    def grad(self, back: Gradients, gradient: Tensor) -> None:
        """The second part of a gate gives the gradient of both halves, so the first has none to pass on."""
        x = self.inputs[-1]
        saved = self.outputs[-1] if self.function == "relu" else x
        back.give(x, back.add(ActivationGrad, "grad", (gradient, saved), x.shape, function=self.function))
