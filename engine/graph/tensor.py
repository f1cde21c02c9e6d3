"""Tensors, and views of them.

A name stands for memory, so a view has the name of its base. Names take no part in equality, which lets one
measurement serve the same work in twelve layers. Always look a tensor up by its `name`.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from engine.base.arrays import Array, ArrayLibrary
from engine.base.dtypes import DType

Shape = tuple[int, ...]


class Table(Protocol):
    """A table gives a source's values by a formula."""

    def at(self, indices: NDArray[np.int64], random: np.random.Generator) -> NDArray[Any]:
        """Return the flattened tensor's values at the indices. `random` starts the same at every call."""


class View(NamedTuple):
    """A view says where a tensor lies in a contiguous base, in elements."""

    base_shape: Shape
    strides: Shape
    offset: int


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor is row-major and contiguous, unless it is a view. A source is drawn from a normal distribution, unless
    it has a `table`."""

    name: str = field(compare=False)
    shape: Shape
    dtype: DType
    is_weight: bool = False
    mean: float = field(default=0.0, compare=False)
    std: float = field(default=1.0, compare=False)
    """An op's output is drawn too, with these defaults, where a step or a block runs without those before it."""
    cache: Literal["new", "past"] | None = None
    """A part of the KV cache outlives the pass. This pass fills a new one, and a past one holds earlier tokens."""
    table: Table | None = field(default=None, compare=False)
    is_rectified: bool = False
    """Half of a ReLU's output is zero, so a GEMM that reads it draws less power and runs faster."""
    view: View | None = None
    parts: tuple["Tensor", ...] = field(default=(), compare=False)
    """A packed weight has the values of these sources, or views of them, one after another."""
    role: Literal["gradient", "optimizer", "saved", "part"] | None = None
    """In a training step the tensor is a weight's gradient, a state of the optimizer, an activation as the backward
    pass reads it long after it was written, or a rank's part of a tensor that it holds whole."""

    @property
    def is_cold(self) -> bool:
        """Tell whether the tensor comes from memory and not from L2, because no recent kernel has touched it."""
        return self.is_weight or self.cache == "past" or self.role in ("optimizer", "saved", "part")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.shape)

    @property
    def base(self) -> Self:
        return replace(self, shape=self.view.base_shape, view=None) if self.view else self

    @property
    def strides(self) -> Shape:
        return self.view.strides if self.view else contiguous_strides(self.shape)

    @property
    def offset(self) -> int:
        return self.view.offset if self.view else 0

    @property
    def is_strided(self) -> bool:
        """Tell whether this is a view that does more than reshape all of its base."""
        if not self.view:
            return False
        axes = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return self.size != self.base.size or any(size > 1 and stride != dense for size, stride, dense in axes)

    def as_strided(self, shape: Shape, strides: Shape, offset: int) -> Self:
        """Return a view whose strides and offset count elements of the base, as PyTorch's `as_strided` does."""
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if min(offset, *strides) < 0 or min(shape) < 1 or last >= self.base.size:
            raise ValueError(f"a view of shape {shape}, strides {strides} and offset {offset} is outside {self.name}")
        return replace(self, shape=shape, view=View(self.base.shape, strides, offset))

    def reshape(self, *shape: int) -> Self:
        if self.is_strided or math.prod(shape) != self.size:
            raise ValueError(f"{self.name} cannot be viewed with the shape {shape}")
        return self.as_strided(shape, contiguous_strides(shape), 0)

    def select(self, lib: ArrayLibrary, base: Array) -> Array:
        """Return this tensor's values, given those of its base."""
        if not self.view:
            return base
        return lib.xp.ascontiguousarray(lib.strided(base, self.offset, self.shape, self.strides))
