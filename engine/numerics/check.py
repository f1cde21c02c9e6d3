"""Whether a kernel computed the function it claims, on the inputs it was given.

Every element of the output is compared with float64, a block at a time, so that memory stays bounded at any size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import ml_dtypes

from engine.dtypes import TF32
from engine.graph.arrays import BLOCK_ELEMENTS, Array, ArrayLibrary
from engine.graph.graph import evaluate
from engine.graph.ops import Bias, Gemm, Residual
from engine.plan.steps import Step

_FP32_ROUNDOFF = 2.0**-24
_FUNCTION_ERROR = 2e-5  # exp, erf and tanh as GPUs compute them; cuBLASLt's GELU is 6e-6 from the tanh form
_WORST_ELEMENT = 4  # a lone wrong element hardly moves a norm, so each may miss by this many bounds of the largest

Block = tuple[Array, Array, float]
"""Part of the output, its float64 reference, and the typical size of the sums behind it."""


@dataclass(frozen=True)
class Verdict:
    failure: str | None
    """How the output is wrong, if it is."""
    overflowed: bool
    """Some true results are beyond the dtype's range, or follow from inputs that already were."""


def error_bound(step: Step) -> float:
    """The relative L2 error that rounding can explain, with fp32 accumulation."""
    roundoff = 2.0**-step.dtype.operand_bits
    if step.dtype == TF32:
        roundoff = 2 * roundoff if step.gemm else _FP32_ROUNDOFF  # a GEMM rounds both operands, others nothing
    accumulation = 4 * _FP32_ROUNDOFF * math.sqrt(step.gemm.k) if step.gemm else 0.0
    if step.gemm and step.dtype.operand_bits < 24:
        accumulation += _FP32_ROUNDOFF * step.gemm.k / 8  # tensor cores truncate, so their error grows with k itself
    return 2 * roundoff + accumulation + _FUNCTION_ERROR


def check(lib: ArrayLibrary, step: Step, inputs: Sequence[Array], outputs: Sequence[Array]) -> Verdict:
    xp, bound = lib.xp, error_bound(step)
    limits = ml_dtypes.finfo(step.dtype.storage)  # type: ignore[no-untyped-call, unused-ignore]
    largest, smallest = float(limits.max) * (1 - bound), float(limits.smallest_subnormal)
    blocks = (
        _gemm_blocks(lib, step, step.gemm, inputs, outputs[0]) if step.gemm else _slices(lib, step, inputs, outputs)
    )
    overflowed = False
    for stored, reference, sum_size in blocks:
        miss = stored.astype(xp.float64) - reference
        if not float(abs(reference).max()) <= largest:
            overflowed, in_range = True, abs(reference) <= largest
            miss, reference = xp.where(in_range, miss, 0.0), xp.where(in_range, reference, 0.0)
        worst = float(abs(miss).max())
        if not math.isfinite(worst):
            return Verdict("it holds NaN or Inf where the true result is finite", overflowed)
        # Where terms cancel, the error follows the terms' size and not the result's.
        scale = max(_rms(reference), sum_size) + smallest / bound
        if _rms(miss) > bound * scale:
            return Verdict(f"its relative error is {_rms(miss) / scale:.1e}, over the bound of {bound:.1e}", overflowed)
        if worst > _WORST_ELEMENT * bound * max(float(abs(reference).max()), scale):
            return Verdict(f"an element is off by {worst:.3g}, where a typical one is {scale:.3g}", overflowed)
    return Verdict(None, overflowed)


def _rms(values: Array) -> float:
    return math.sqrt(float((values * values).sum()) / values.size)


def _ranges(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _slices(lib: ArrayLibrary, step: Step, inputs: Sequence[Array], outputs: Sequence[Array]) -> Iterator[Block]:
    length = step.outputs[0].shape[0]
    widest = max(tensor.size for tensor in (*step.inputs, *step.outputs)) // length
    for part in _ranges(length, max(1, BLOCK_ELEMENTS // widest)):
        values = {
            tensor.name: (array if tensor.is_weight else array[part]).astype(lib.xp.float64)
            for tensor, array in zip(step.inputs, inputs, strict=True)
        }
        evaluate(lib, step.ops, values)
        for tensor, array in zip(step.outputs, outputs, strict=True):
            yield array[part], values[tensor.name], 0.0


def _gemm_blocks(lib: ArrayLibrary, step: Step, gemm: Gemm, inputs: Sequence[Array], output: Array) -> Iterator[Block]:
    xp = lib.xp
    x, w = gemm.operands(lib, inputs[0], inputs[1])
    extras, operands = iter(inputs[2:]), []
    for op in step.ops[1:]:
        if isinstance(op, Bias):
            operands.append(
                [lib.strided(next(extras), 0, (gemm.batch, gemm.m, gemm.n), (gemm.bias_batch_stride, 0, 1))]
            )
        else:
            operands.append([gemm.result(lib, next(extras))] if isinstance(op, Residual) else [])

    cols = min(gemm.n, max(1, BLOCK_ELEMENTS // gemm.k))
    rows = min(gemm.m, max(1, BLOCK_ELEMENTS // max(cols, gemm.k)))
    batches = max(1, BLOCK_ELEMENTS // max(rows * cols, rows * gemm.k, cols * gemm.k))
    for batch, row, col in product(_ranges(gemm.batch, batches), _ranges(gemm.m, rows), _ranges(gemm.n, cols)):
        x_block, w_block = x[batch, row].astype(xp.float64), w[batch, col].astype(xp.float64)
        reference = gemm.product(x_block, w_block)
        for op, views in zip(step.ops[1:], operands, strict=True):
            reference = op.apply(lib, reference, *(view[batch, row, col].astype(xp.float64) for view in views))
        sum_size = gemm.alpha * _rms(x_block) * _rms(w_block) * math.sqrt(gemm.k)
        yield gemm.result(lib, output)[batch, row, col], reference, sum_size if math.isfinite(sum_size) else 0.0
