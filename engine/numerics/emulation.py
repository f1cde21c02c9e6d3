"""A GPU's arithmetic in NumPy: operands rounded to the dtype, fp32 within a step, one rounding as it stores."""

from collections.abc import Callable, Sequence

import numpy as np

from engine.dtypes import TF32, DType
from engine.graph.arrays import NUMPY, Array, blocks
from engine.graph.graph import evaluate
from engine.plan.steps import Step
from engine.result.schema import Source


def round_to_tf32(values: Array) -> Array:
    """To 11 significant bits, ties away from zero, as the tensor cores' conversion does."""
    rounded = (values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(values), rounded.view(np.float32), values)


def _rounded(values: Array, rounding: Callable[[Array], Array]) -> Array:
    """As float32, a block at a time, so that a large weight is never held a third time."""
    result = np.empty(values.shape, np.float32)
    for part in blocks(values.size):
        result.reshape(-1)[part] = rounding(values.reshape(-1)[part])
    return result


class Emulator:
    """Holds each dtype's values in float32, which has room for them all and a fast matrix product."""

    lib = NUMPY
    source: Source = "predicted"

    def store(self, values: Array, dtype: DType) -> Array:
        return values if values.dtype == dtype.storage else _rounded(values, lambda part: part.astype(dtype.storage))

    def run(self, step: Step, inputs: Sequence[Array]) -> list[Array]:
        values = {tensor.name: array for tensor, array in zip(step.inputs, inputs, strict=True)}
        ops = step.ops
        if step.gemm and step.dtype == TF32:
            operands = (_rounded(operand, round_to_tf32) for operand in inputs[:2])
            values[step.gemm.output.name] = step.gemm.apply(NUMPY, *operands)
            ops = ops[1:]
        if step.softmax:  # the weights are the second product's operand, so they are rounded too
            evaluate(NUMPY, ops[:2], values)
            values[step.softmax.output.name] = self.store(values[step.softmax.output.name], step.dtype)
            ops = ops[2:]
        evaluate(NUMPY, ops, values)
        return [self.store(values[tensor.name], tensor.dtype) for tensor in step.outputs]
