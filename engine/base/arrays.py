"""Arrays as reference arithmetic uses them, alike in NumPy and in CuPy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Array = Any
"""An array is NumPy's or CuPy's."""

BLOCK_ELEMENTS = 1 << 24
"""A large tensor is converted or compared this many elements at a time."""


def blocks(size: int, step: int = BLOCK_ELEMENTS) -> list[slice]:
    step = max(1, step)
    return [slice(start, min(size, start + step)) for start in range(0, size, step)]


def rms(values: Array) -> float:
    return math.sqrt(float((values * values).sum()) / values.size)


@dataclass(frozen=True)
class ArrayLibrary:
    xp: Any
    erf: Callable[[Array], Array]

    def strided(self, array: Array, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
        """Return a view into a contiguous array. The offset and the strides count elements."""
        byte_strides = tuple(stride * array.itemsize for stride in strides)
        return self.xp.lib.stride_tricks.as_strided(array.reshape(-1)[offset:], shape, byte_strides)


def _erf(x: Array) -> Array:
    from scipy.special import erf  # a fifth of a second that a run without the error pass need not wait

    return erf(x)


NUMPY = ArrayLibrary(np, _erf)


class Layout(NamedTuple):
    """A layout says where a batch of row-major matrices lies in a tensor, in elements."""

    ld: int
    batch_stride: int = 0
    offset: int = 0

    def view(self, lib: ArrayLibrary, array: Array, batch: int, rows: int, cols: int, transposed: bool) -> Array:
        strides = (self.batch_stride, 1, self.ld) if transposed else (self.batch_stride, self.ld, 1)
        return lib.strided(array, self.offset, (batch, rows, cols), strides)

    def alignment(self, itemsize: int) -> int:
        """Return the bytes, up to 256, that every row's address is a multiple of."""
        return math.gcd(256, itemsize * math.gcd(self.ld, self.batch_stride, self.offset))


class NonFinite(NamedTuple):
    nan_count: int = 0
    inf_count: int = 0
    first_non_finite: list[int] | None = None
    """This index is in the first array that has any."""


def non_finite(lib: ArrayLibrary, arrays: Sequence[Array]) -> NonFinite:
    xp, nans, infs, first = lib.xp, 0, 0, None
    for array in arrays:
        for part in blocks(array.size):
            values = array.reshape(-1)[part].astype(xp.float32)
            if not math.isfinite(abs(values).max()):  # CuPy takes seconds to compile `all`, and has `max` built in
                nans, infs = nans + int(xp.isnan(values).sum()), infs + int(xp.isinf(values).sum())
                first = first or _index(part.start + int(xp.isfinite(values).argmin()), array.shape)
    return NonFinite(nans, infs, first)


def _index(place: int, shape: tuple[int, ...]) -> list[int]:
    return [place // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
