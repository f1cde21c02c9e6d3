"""This checks the shapes in a call of `engine.linear`, and turns its strides into layouts and the call into ops."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from engine.base.arrays import Layout
from engine.base.dtypes import DType
from engine.base.errors import InputError
from engine.base.weight_formats import WeightFormat
from engine.ops.builder import Builder
from engine.ops.dequantise import Dequantise
from engine.ops.gemm import Gemm
from engine.plan.steps import Step

Shape = tuple[int, ...]


def result_shape(shapes: dict[str, Shape], activation: str | None) -> Shape:
    """`shapes` are those of the arguments that were given, by name."""
    x, w = shapes["x"], shapes["w"]
    if len(w) != 2 or not w[1]:
        raise InputError(f"w has the shape {w}, and must be [n, k] with k at least 1")
    if x[-1:] != w[1:]:
        hint = "; w is [n, k], so pass its transpose" if x[-1:] == w[:1] else ""
        raise InputError(f"x has the shape {x}, whose last size must be w's, {w[1]}{hint}")
    if activation == "swiglu" and w[0] % 2:
        raise InputError(f"w has {w[0]} rows, and swiglu needs an even number: the gate's, then the up projection's")
    result = (*x[:-1], w[0] // 2 if activation == "swiglu" else w[0])
    for name, wanted in {"bias": w[:1], "residual": result, "out": result}.items():
        if shapes.get(name, wanted) != wanted:
            raise InputError(f"{name} has the shape {shapes[name]}, and must have {wanted}")
    return result


@dataclass(frozen=True)
class Matrix:
    """A matrix is an operand in the caller's memory. Its layout's offset only stands for the address's alignment."""

    layout: Layout
    transposed: bool

    def size(self, rows: int, cols: int) -> int:
        lines, length = (cols, rows) if self.transposed else (rows, cols)
        return self.layout.offset + (lines - 1) * self.layout.ld + length


def as_matrix(shape: Shape, strides: Shape, address: int, itemsize: int) -> Matrix | None:
    """Return the array as rows of its last axis, if a GEMM can read it in place. Strides and address are in bytes."""
    if address % itemsize or any(stride % itemsize for stride in strides):
        return None
    axes = [(size, stride // itemsize) for size, stride in zip(shape[:-1], strides, strict=False) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(axes)):
        return None
    rows, cols = math.prod(shape[:-1]), shape[-1]
    row_step, col_step = axes[-1][1] if axes else cols, strides[-1] // itemsize if cols > 1 else 1

    def layout(ld: int) -> Layout:
        """An address is as aligned as its rows, on 16 bytes, or neither. Only three classes keep tuning rare."""
        offset = 0 if address % math.gcd(256, ld * itemsize) == 0 else 16 // itemsize if address % 16 == 0 else 1
        return Layout(ld, offset=offset)

    if col_step == 1 and row_step >= cols:
        return Matrix(layout(row_step), transposed=False)
    if (row_step == 1 or rows == 1) and col_step >= rows:
        return Matrix(layout(col_step), transposed=True)
    return None


def is_aligned_as_rows(address: int, row_bytes: int) -> bool:
    """Tell whether the address is as aligned as the libraries expect from the length of an array's rows."""
    return address % max(16, math.gcd(256, row_bytes)) == 0


def byte_range(shape: Shape, strides: Shape, address: int, itemsize: int) -> range:
    """Return the addresses from an array's lowest byte to its highest."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low, high = (sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    return range(address + low, address + high + itemsize)


@dataclass(frozen=True)
class LinearCall:
    """These fields decide which kernel serves a call."""

    backend: str
    dtype: DType
    m: int
    n: int
    k: int
    x: Matrix
    w: Matrix
    bias: bool
    activation: str | None
    residual: bool
    form: WeightFormat | None = None
    """W is quantised to this format."""

    def step(self) -> Step:
        """Return one step with all the ops, whether or not the backend runs them as one kernel."""
        m, n, k, build = self.m, self.n, self.k, Builder(self.dtype)
        x, w = build.input("x", (self.x.size(m, k),), 1.0), build.weight("w", (self.w.size(n, k),), k**-0.5)
        if self.form:
            w = build.add(
                Dequantise, "expanded", (replace(w, shape=(n, k), dtype=self.form),), (n, k), dtype=self.dtype
            )
        y = build.add(
            Gemm, "linear", (x, w), (m, n), m=m, n=n, k=k, trans_x=self.x.transposed, trans_w=self.w.transposed,
            x=self.x.layout, w=self.w.layout, y=Layout(n),
        )  # fmt: skip
        y = build.activation("act", build.bias("linear", y) if self.bias else y, self.activation or "none")
        if self.residual:
            build.residual("residual", y, build.input("skip", y.shape, 1.0))
        return Step(tuple(build.ops), self.backend)
