"""The check tells whether a kernel computed the function that it claims, on the inputs that it was given.

Every element of the output is compared with float64, a block at a time, so that a large one needs little memory.
"""

import math
from collections.abc import Sequence

import ml_dtypes

from engine.base import fp8
from engine.base.arrays import BLOCK_ELEMENTS, Array, ArrayLibrary, rms
from engine.base.dtypes import FP8, DType
from engine.graph.fusion_group import FusionGroup
from engine.graph.tolerance import error_bound, own_bound, roundoff

_WORST_ELEMENT = 4  # a lone wrong element hardly moves a norm, so each may miss by this many bounds of the largest
_PARTIAL_SUM_PEAK = 8  # over a typical sum


def _smallest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.storage).smallest_subnormal)  # type: ignore[no-untyped-call, unused-ignore]


def check(lib: ArrayLibrary, group: FusionGroup, inputs: Sequence[Array], outputs: Sequence[Array]) -> str | None:
    """Say how the output is wrong, if it is. True results beyond the dtype's range are an overflow, and are left out.

    Quantised tensors come as the values that they stand for.
    """
    output_blocks = group.anchor.output_blocks(lib, group, inputs, outputs)
    if group.dtype.is_index:
        return None if all((block.stored == block.reference).all() for block in output_blocks) else "an integer differs"
    xp, plain_bound = lib.xp, error_bound(group)
    plain_largest = group.activation_dtype.largest * (1 - plain_bound)
    plain_smallest = _smallest(group.activation_dtype)
    peak = float(fp8.peaks(lib, outputs[-1], FP8, BLOCK_ELEMENTS)[0]) if group.quantised else 0.0
    for stored, reference, sum_size, is_quantised, own_dtype in output_blocks:
        bound, smallest, largest = plain_bound, plain_smallest, plain_largest
        if is_quantised:
            bound, smallest = plain_bound + roundoff(FP8), peak / FP8.largest * fp8.SMALLEST
        elif own_dtype:
            bound, smallest, largest = own_bound(own_dtype), _smallest(own_dtype), own_dtype.largest
        if group.anchor.accumulation == "fp16" and _PARTIAL_SUM_PEAK * sum_size > largest:
            stored = xp.where(xp.isfinite(stored), stored, reference)  # a sum can overflow on its way
        miss = stored.astype(xp.float64) - reference
        if not float(abs(reference).max()) <= largest:
            in_range = abs(reference) <= largest
            miss, reference = xp.where(in_range, miss, 0.0), xp.where(in_range, reference, 0.0)
        worst = float(abs(miss).max())
        if not math.isfinite(worst):
            return "it holds NaN or Inf where the true result is finite"
        # Where terms cancel, the error follows the terms' size and not the result's.
        scale = max(rms(reference), sum_size) + smallest / bound
        if rms(miss) > bound * scale:
            return f"its relative error is {rms(miss) / scale:.1e}, over the bound of {bound:.1e}"
        if worst > _WORST_ELEMENT * bound * max(float(abs(reference).max()), scale):
            return f"an element is off by {worst:.3g}, where a typical one is {scale:.3g}"
    return None
