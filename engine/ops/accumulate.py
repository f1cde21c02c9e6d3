"""The op that adds a micro-batch's gradient to the sum of the earlier ones. It runs in a GEMM, or on its own."""

import math
from collections.abc import Mapping, Sequence
from ctypes import c_longlong
from typing import Any

from engine.base.arrays import Array, ArrayLibrary
from engine.base.dtypes import DType
from engine.cuda.launch import Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, streaming_work
from engine.ops import KERNELS
from engine.ops.rows import RowOp

_THREADS = 256


class Accumulate(RowOp):
    """The inputs are the gradient and the sum, which is updated where it lies and may be in fp32."""

    kind = "pointwise"
    supports_pdl = True
    row_inputs = 2

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[1].shape

    @property
    def label(self) -> str:
        return "accumulate"

    @property
    def dtype(self) -> DType:
        return self.inputs[0].dtype

    @property
    def overwritten(self) -> int:
        return 1

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return arrays[0] + arrays[1]

    def work(self, group: FusionGroup) -> Work:
        return streaming_work(group, "pointwise", self.output.shape[-1], self.output.size, residual=1)

    def launch(self, group: FusionGroup) -> Launch:
        size, run = self.output.size, group.run_length(self.output.size)
        arguments = (Operand(0), Operand(2), c_longlong(size))
        return group.launch(
            KERNELS, "accumulate", math.ceil(size / (_THREADS * run)), _THREADS, arguments,
            RUN=run, SUM=self.output.dtype.stored_as,
        )  # fmt: skip
