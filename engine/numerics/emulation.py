"""A GPU's arithmetic in NumPy: operands rounded to the dtype, fp32 within a step, one rounding as it stores."""

from collections.abc import Callable, Sequence

import numpy as np

from engine.dtypes import FP16, TF32, DType
from engine.graph.arrays import NUMPY, Array, blocks
from engine.graph.graph import evaluate
from engine.graph.ops import Gemm
from engine.plan.steps import Step
from engine.result.schema import Source

_CACHED_ELEMENTS = 1 << 15
_FP16_MAX = 65504.0


def round_to_tf32(values: Array) -> Array:
    """To 11 significant bits, ties away from zero, as the tensor cores' conversion does."""
    rounded = (values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(values), rounded.view(np.float32), values)


def round_to_fp16(values: Array) -> Array:
    """As NumPy's cast there and back does, several times faster: adding a number 2^13 times as large drops the bits."""
    values = values.astype(np.float32, copy=False)
    if not -_FP16_MAX <= values.min() <= values.max() <= _FP16_MAX:
        return values.astype(np.float16)
    shifter = np.maximum((values.view(np.uint32) & np.uint32(0x7F800000)).view(np.float32), np.float32(2.0**-14))
    shifter *= np.float32(1.5 * 2**13)
    return values + shifter - shifter


def _rounded(values: Array, rounding: Callable[[Array], Array]) -> Array:
    """As float32, in blocks that stay in the cache, so that a large weight is never held a third time."""
    result, flat = np.empty(values.shape, np.float32), values.reshape(-1)
    for part in blocks(values.size, _CACHED_ELEMENTS):
        result.reshape(-1)[part] = rounding(flat[part])
    return result


class Emulator:
    """Holds each dtype's values in float32, which has room for them all and a fast matrix product."""

    lib = NUMPY
    source: Source = "predicted"

    def __init__(self) -> None:
        self._products: list[tuple[Gemm, Array, Array, Array]] = []

    def _product(self, gemm: Gemm, x: Array, w: Array) -> Array:
        """Variants that fuse a GEMM differently ask for it one after the other, on the very same arrays."""
        self._products = [known for known in self._products if known[0].name == gemm.name and known[2] is w]
        for known, known_x, _, product in self._products:
            if known == gemm and known_x is x:
                return product
        operands = (_rounded(each, round_to_tf32) for each in (x, w)) if gemm.output.dtype == TF32 else (x, w)
        self._products.append((gemm, x, w, gemm.apply(NUMPY, *operands)))
        return self._products[-1][-1]

    def store(self, values: Array, dtype: DType) -> Array:
        if dtype == FP16:
            return _rounded(values, round_to_fp16)
        return values if values.dtype == dtype.storage else _rounded(values, lambda part: part.astype(dtype.storage))

    def run(self, step: Step, inputs: Sequence[Array]) -> list[Array]:
        values = {tensor.name: array for tensor, array in zip(step.inputs, inputs, strict=True)}
        ops = step.ops
        if step.gemm:
            values[step.gemm.output.name], ops = self._product(step.gemm, *inputs[:2]), ops[1:]
        if step.softmax:  # the weights are the second product's operand, so they are rounded too
            evaluate(NUMPY, ops[:2], values)
            values[step.softmax.output.name] = self.store(values[step.softmax.output.name], step.dtype)
            ops = ops[2:]
        evaluate(NUMPY, ops, values)
        return [self.store(values[tensor.name], tensor.dtype) for tensor in step.outputs]
