"""CuPy has no narrow dtypes, so a quantised tensor on the GPU is an array of bytes with its scales."""

from dataclasses import dataclass
from typing import Any

import cupy as cp
import numpy as np

from engine.base import fp8
from engine.base.arrays import BLOCK_ELEMENTS, Array, blocks
from engine.base.dtypes import FP8, DType
from engine.base.fp8 import INVERSE
from engine.base.weight_codes import Codes, decoded, encoded, packed, unpacked
from engine.base.weight_formats import WeightFormat
from engine.cuda.context import CUPY
from engine.graph.tensor import Tensor

USUAL_PEAK = 6.0  # standard deviations, of a large tensor


@dataclass(frozen=True, eq=False)
class ScaledArray:
    """A value is its code's level times the scale of its block, row or tensor."""

    codes: Array
    scales: Array
    dtype: DType
    whole: Array | None = None
    """A weight with many scales has them after its codes in this array, so that a copy of it has both."""

    @property
    def data(self) -> Any:
        return self.codes.data

    @property
    def nbytes(self) -> int:
        return int(raw_bytes(self).nbytes)


def scales_for(tensor: Tensor, peak: float = USUAL_PEAK) -> Array:
    """Return the scales that the tensor would have if every row's largest magnitude were `peak`."""
    rows = tensor.size // tensor.shape[-1] if tensor.dtype.scales == "row" else 1
    return _scales(cp.full(rows, peak, cp.float32), tensor.dtype)


def calibrated_scales(values: Array, dtype: DType) -> Array:
    return _scales(fp8.peaks(CUPY, values, dtype, BLOCK_ELEMENTS), dtype)


def _scales(peaks: Array, dtype: DType) -> Array:
    largest = cp.float32(dtype.largest)
    if dtype.scales == "row":
        return peaks / largest
    return cp.concatenate([peaks[:1] / largest, largest / peaks[:1]]).repeat(INVERSE)


def quantised(values: Array, dtype: DType) -> ScaledArray:
    if isinstance(dtype, WeightFormat):
        codes, scales = encoded(CUPY, values, dtype, BLOCK_ELEMENTS)
        codes = packed(codes, dtype)
        whole = cp.concatenate([codes.ravel(), scales.ravel().view(cp.uint8)])
        scales = whole[codes.size :].view(cp.float32).reshape(scales.shape)
        return ScaledArray(whole[: codes.size].reshape(codes.shape), scales, dtype, whole)
    peaks, codes = fp8.peaks(CUPY, values, dtype, BLOCK_ELEMENTS), cp.empty(values.shape, cp.uint8)
    for part, rows in fp8.row_blocks(values, BLOCK_ELEMENTS):
        codes.reshape(len(peaks), -1)[part] = fp8.encoded(CUPY, fp8.stretched(CUPY, rows, peaks[part]))
    return ScaledArray(codes, _scales(peaks, dtype), dtype)


def widened(array: Array) -> Array:
    """Return a scaled array dequantised to float32, or any other array as it is."""
    if not isinstance(array, ScaledArray):
        return array
    if isinstance(array.dtype, WeightFormat):
        return decoded(CUPY, Codes(unpacked(CUPY, array.codes, array.dtype), array.scales), array.dtype, BLOCK_ELEMENTS)
    table = cp.asarray(np.arange(256, dtype=np.uint8).view(FP8.storage).astype(np.float32))
    codes = array.codes.reshape(-1, array.codes.shape[-1])
    values = cp.empty(codes.shape, cp.float32)
    for part in blocks(len(codes), BLOCK_ELEMENTS // codes.shape[1]):
        values[part] = table[codes[part]] * (
            array.scales[part, None] if array.dtype.scales == "row" else array.scales[0]
        )
    return values.reshape(array.codes.shape)


def raw_bytes(array: Array) -> Array:
    if isinstance(array, ScaledArray):
        array = array.codes if array.whole is None else array.whole
    return array.reshape(-1).view(cp.uint8)
