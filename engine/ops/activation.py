"""The op that applies an activation, gated or not. Its kernel is the epilogue's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.base.arrays import Array, ArrayLibrary
from engine.graph.tensor import Shape, Tensor
from engine.ops.epilogue import (
    Epilogue,
    EpilogueOp,
    GatePart,
)

GATES = {
    "swiglu": "silu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_tanh",
    "reglu": "relu",
    "swiglu_clamped": "silu_clamped",
}
"""Each gated activation applies the function beside it to its gate."""

_CLAMP, _CLAMPED_SLOPE = 7.0, 1.702  # gpt-oss's
_LARGEST_EXPONENT = 88.0  # whose exp fits float32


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
        return opened * (lib.xp.clip(up, -_CLAMP, _CLAMP) + 1.0 if self.function == "swiglu_clamped" else up)


def gelu_argument(x: Array) -> Array:
    """Return what the tanh form takes the tanh of."""
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)


def activated(lib: ArrayLibrary, function: str, x: Array) -> Array:
    match function:
        case "relu":
            return lib.xp.maximum(x, 0.0)
        case "tanh":
            return lib.xp.tanh(x)
        case "gelu":
            return 0.5 * x * (1.0 + lib.erf(x * math.sqrt(0.5)))
        case "gelu_tanh":  # as a sigmoid, since 1 + tanh cancels
            return x / (1.0 + lib.xp.exp(lib.xp.minimum(-2 * gelu_argument(x), _LARGEST_EXPONENT)))
        case "silu":
            return x / (1.0 + lib.xp.exp(-x))
        case "silu_clamped":
            x = lib.xp.minimum(x, _CLAMP)
            return x / (1.0 + lib.xp.exp(-_CLAMPED_SLOPE * x))
    raise ValueError(f"no activation is called {function}")
