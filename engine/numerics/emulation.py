"""A GPU's arithmetic in NumPy: operands rounded to the dtype, fp32 within a step, one rounding as it stores."""

from collections.abc import Sequence

import numpy as np

from engine.dtypes import TF32, DType
from engine.graph.arrays import NUMPY, Array
from engine.graph.graph import evaluate
from engine.plan.steps import Step
from engine.result.schema import Source


def round_to_tf32(values: Array) -> Array:
    """To 11 significant bits, ties away from zero, as the tensor cores' conversion does."""
    rounded = (values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(values), rounded.view(np.float32), values)


class Emulator:
    """Holds each dtype's values in float32, which has room for them all and a fast matrix product."""

    lib = NUMPY
    source: Source = "predicted"

    def store(self, values: Array, dtype: DType) -> Array:
        return values.astype(dtype.storage, copy=False).astype(np.float32, copy=False)

    def run(self, step: Step, inputs: Sequence[Array]) -> list[Array]:
        values = {tensor.name: array for tensor, array in zip(step.inputs, inputs, strict=True)}
        ops = step.ops
        if step.gemm and step.dtype == TF32:
            values[step.gemm.output.name] = step.gemm.apply(NUMPY, *map(round_to_tf32, inputs[:2]))
            ops = ops[1:]
        evaluate(NUMPY, ops, values)
        return [self.store(values[tensor.name], tensor.dtype) for tensor in step.outputs]
