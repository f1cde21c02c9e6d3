"""Seeded inputs and weights. They are drawn on the host, so a GPU and its emulation see the same numbers."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from engine.graph.arrays import BLOCK_ELEMENTS, blocks
from engine.graph.ops import Tensor

_CHUNK = BLOCK_ELEMENTS // 32  # each has a generator of its own


def draw(tensor: Tensor, seed: int) -> NDArray[np.float32]:
    """The same values for the same seed and tensor name, on any number of cores."""
    return draw_block(tensor, seed, slice(0, tensor.size)).reshape(tensor.shape)


def draw_block(tensor: Tensor, seed: int, block: slice) -> NDArray[np.float32]:
    """One of the flattened tensor's `blocks`."""
    values = np.empty(block.stop - block.start, np.float32)

    def fill(part: slice) -> None:
        stream = [seed, zlib.crc32(tensor.name.encode()), (block.start + part.start) // _CHUNK]
        np.random.default_rng(stream).standard_normal(dtype=np.float32, out=values[part])
        values[part] *= tensor.std
        values[part] += tensor.mean

    if values.size <= _CHUNK:
        fill(slice(0, values.size))
    else:
        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, blocks(values.size, _CHUNK)))
    return values
