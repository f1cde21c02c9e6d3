"""These functions round NumPy arrays to each dtype. They return float32, which holds them all and multiplies fast."""

from collections.abc import Callable

import numpy as np

from engine.base import fp8
from engine.base.arrays import NUMPY, Array, blocks
from engine.base.dtypes import FP8, FP16, FP32, DType
from engine.base.weight_codes import decoded, encoded
from engine.base.weight_formats import WeightFormat

CACHED_ELEMENTS = 1 << 15


def stored_as(values: Array, dtype: DType, calibrated_in: DType = FP32) -> Array:
    """Round the values to the dtype. A static scale is calibrated on the values as `calibrated_in` stores them."""
    if isinstance(dtype, WeightFormat):
        return decoded(NUMPY, encoded(NUMPY, values, dtype, CACHED_ELEMENTS), dtype, CACHED_ELEMENTS)
    if dtype.scales:
        seen = stored_as(values, calibrated_in) if dtype.scales == "tensor" and calibrated_in != FP32 else values
        return _quantised(values, fp8.peaks(NUMPY, seen, dtype, CACHED_ELEMENTS))
    if dtype.is_index:
        return values
    if dtype.bits > 32:
        return values.astype(dtype.storage, copy=False)
    if dtype == FP16:
        return rounded(values, round_to_fp16)
    return values if values.dtype == dtype.storage else rounded(values, lambda part: part.astype(dtype.storage))


def without_bits(values: Array, dropped: int) -> Array:
    """Round away the lowest `dropped` bits of float32 values, with ties away from zero."""
    kept = (values.view(np.uint32) + np.uint32(1 << dropped - 1)) >> np.uint32(dropped) << np.uint32(dropped)
    return np.where(np.isfinite(values), kept.view(np.float32), values)


def round_to_tf32(values: Array) -> Array:
    """Round to 11 significant bits, as the tensor cores' conversion does."""
    return without_bits(values, 13)


def round_to_fp16(values: Array) -> Array:
    """Round as NumPy's cast does, but several times faster: adding a number 2^13 times as large drops the bits."""
    values = values.astype(np.float32, copy=False)
    powers = values.view(np.int32) & np.int32(0x7F800000)
    if powers.max() >= np.float32(2.0**15).view(np.int32):  # it may overflow, or is not finite
        return values.astype(np.float16)
    shifter = np.maximum(powers, np.float32(2.0**-14).view(np.int32), out=powers).view(np.float32)
    shifter *= np.float32(1.5 * 2**13)
    shifted = values + shifter
    shifted -= shifter
    return shifted


def rounded(values: Array, rounding: Callable[[Array], Array]) -> Array:
    """Round into float32 in blocks that stay in the cache, so that a large weight is never held a third time."""
    result, flat = np.empty(values.shape, np.float32), values.reshape(-1)
    for part in blocks(values.size, 2 * CACHED_ELEMENTS):
        result.reshape(-1)[part] = rounding(flat[part])
    return result


def _quantised(values: Array, peaks: Array) -> Array:
    result, scales = np.empty((len(peaks), values.shape[-1]), np.float32), peaks / np.float32(FP8.largest)
    for part, rows in fp8.row_blocks(values, CACHED_ELEMENTS):
        np.multiply(fp8.stretched(NUMPY, rows, peaks[part]), scales[part, None], out=result[part])
    return result.reshape(values.shape)
