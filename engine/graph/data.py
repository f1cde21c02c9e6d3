"""Seeded inputs and weights. They are drawn on the host, so a GPU and its emulation see the same numbers."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.base.arrays import BLOCK_ELEMENTS, NUMPY, blocks
from engine.graph.graph import Graph
from engine.graph.tensor import Tensor

_CHUNK = BLOCK_ELEMENTS // 32  # each has a generator of its own


@dataclass(frozen=True)
class RandomIndices:
    """This table has scattered integers below the limit. Each follows from its place, so blocks can be drawn apart."""

    limit: int

    def at(self, indices: NDArray[np.int64], random: np.random.Generator) -> NDArray[np.uint64]:
        multiplier = random.integers(1 << 62, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
        return ((indices + 1).astype(np.uint64) * multiplier >> np.uint64(31)) % np.uint64(self.limit)


def generator(tensor: Tensor, seed: int, chunk: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(tensor.name.encode()), chunk])


def source_values(graph: Graph, tensor: Tensor) -> NDArray[Any]:
    """Return the real values if the workload names any, and otherwise drawn ones."""
    read = graph.real_values.get(tensor.name)
    return read() if read else draw(tensor, graph.seed)


def draw(tensor: Tensor, seed: int) -> NDArray[Any]:
    """Return the same values for the same seed and tensor name, on any number of cores."""
    return draw_block(tensor, seed, slice(0, tensor.size)).reshape(tensor.shape)


def draw_block(tensor: Tensor, seed: int, block: slice) -> NDArray[Any]:
    """Return one of the flattened tensor's `blocks`. Drawn values are in float32, and a table's in float64."""
    if tensor.parts:
        return _packed_block(tensor, seed, block)
    floating = np.float64 if tensor.table else np.float32
    values = np.empty(block.stop - block.start, tensor.dtype.storage if tensor.dtype.is_index else floating)

    def fill(part: slice) -> None:
        first = block.start + part.start
        if tensor.table:
            values[part] = tensor.table.at(np.arange(first, block.start + part.stop), generator(tensor, seed))
            return
        generator(tensor, seed, first // _CHUNK).standard_normal(dtype=np.float32, out=values[part])
        values[part] *= tensor.std
        values[part] += tensor.mean

    if values.size <= _CHUNK:
        fill(slice(0, values.size))
    else:
        with ThreadPoolExecutor() as pool:
            try:
                filling = pool.map(fill, blocks(values.size, _CHUNK))
            except RuntimeError:
                raise MemoryError("the host has no room for another thread") from None
            list(filling)
    return values


def _packed_block(tensor: Tensor, seed: int, block: slice) -> NDArray[Any]:
    pieces, first = [], 0
    for part in tensor.parts:
        start, stop = max(0, block.start - first), min(part.size, block.stop - first)
        first += part.size
        if start < stop and part.is_strided:
            pieces.append(part.select(NUMPY, draw(part.base, seed)).reshape(-1)[start:stop])
        elif start < stop:
            pieces.append(draw_block(part, seed, slice(start - start % _CHUNK, stop))[start % _CHUNK :])
    return np.concatenate(pieces)
