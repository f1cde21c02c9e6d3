"""The op of an activation's backward pass, gated or not. It runs in a GEMM, or in a kernel of its own."""

import math
from collections.abc import Mapping, Sequence
from ctypes import c_int, c_longlong
from dataclasses import dataclass
from typing import Any

from engine.base.arrays import Array, ArrayLibrary
from engine.cuda.launch import Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, streaming_work
from engine.ops import KERNELS
from engine.ops.functions import CLAMP, GATES, activated, slope
from engine.ops.rows import RowOp

_THREADS = 256


@dataclass(frozen=True, kw_only=True)
class ActivationGrad(RowOp):
    """The inputs are the output's gradient and the activation's input. A ReLU has its output or its bit mask there."""

    kind = "pointwise"
    supports_pdl = True
    row_inputs = 2
    function: str

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[fields["function"] in GATES].shape

    @property
    def is_gate(self) -> bool:
        return self.function in GATES

    @property
    def has_mask(self) -> bool:
        return self.inputs[1].dtype.is_index

    @property
    def label(self) -> str:
        return f"{self.function}_grad"

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        xp, (dy, x) = lib.xp, arrays
        if self.has_mask:
            return dy * (x if x.shape == dy.shape else unpacked(lib, x))
        if not self.is_gate:
            return dy * slope(lib, self.function, x)
        (gate, up), function = xp.split(x, 2, axis=-1), GATES[self.function]
        by_up = dy * activated(lib, function, gate)
        if self.function == "swiglu_clamped":
            up, by_up = xp.clip(up, -CLAMP, CLAMP) + 1.0, by_up * (abs(up) <= CLAMP)
        return xp.concatenate([dy * up * slope(lib, function, gate), by_up], axis=-1)

    def can_run_in_place(self, group: FusionGroup) -> bool:
        return not self.is_gate

    def work(self, group: FusionGroup) -> Work:
        kernel = "gate" if self.is_gate else "pointwise"
        return streaming_work(group, kernel, self.output.shape[-1], residual=1, function=self.function)

    def launch(self, group: FusionGroup) -> Launch:
        size, cols = self.inputs[0].size, self.inputs[0].shape[-1]
        run = group.run_length(cols if self.is_gate else size)
        arguments = (Operand(0), Operand(1), Operand(2), c_longlong(size), c_int(cols))
        return group.launch(
            KERNELS, "activation_grad", math.ceil(size / (_THREADS * run)), _THREADS, arguments,
            RUN=run, MASKED=self.has_mask, ACTIVATION=self.function, RESIDUAL="none",
        )  # fmt: skip


def packed(lib: ArrayLibrary, truths: Array) -> Array:
    """Return a mask as cuBLASLt stores it, with eight columns in a byte and the first in its lowest bit."""
    return lib.xp.packbits(truths.ravel(), bitorder="little").reshape(*truths.shape[:-1], -1)


def unpacked(lib: ArrayLibrary, mask: Array) -> Array:
    return lib.xp.unpackbits(mask.astype("uint8").ravel(), bitorder="little").reshape(*mask.shape[:-1], -1)
