"""Seeded inputs and weights. They are drawn on the host, so a GPU and its emulation see the same numbers."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from engine.graph.ops import Tensor

_CHUNK = 1 << 19


def draw(tensor: Tensor, seed: int) -> NDArray[np.float32]:
    """The same values for the same seed and tensor name, on any number of cores."""
    values = np.empty(tensor.size, np.float32)

    def fill(start: int) -> None:
        chunk = values[start : start + _CHUNK]
        generator = np.random.default_rng([seed, zlib.crc32(tensor.name.encode()), start // _CHUNK])
        generator.standard_normal(dtype=np.float32, out=chunk)
        chunk *= tensor.std
        chunk += tensor.mean

    if tensor.size <= _CHUNK:
        fill(0)
    else:
        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, range(0, tensor.size, _CHUNK)))
    return values.reshape(tensor.shape)
