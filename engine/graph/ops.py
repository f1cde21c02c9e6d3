"""Each op's shape, FLOPs, traffic and reference arithmetic, written once.

Names take no part in equality: two ops are equal when they are the same work, whichever layer they are in. That is
what lets one measurement serve twelve layers. Look tensors up by `name`, never by the `Tensor`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

from engine.dtypes import DType
from engine.graph.arrays import BLOCK_ELEMENTS, Array, ArrayLibrary, blocks
from engine.graph.window import Window


@dataclass(frozen=True)
class Tensor:
    """A contiguous row-major array. Inputs and weights are drawn from a normal distribution."""

    name: str = field(compare=False)
    shape: tuple[int, ...]
    dtype: DType
    is_weight: bool = False
    mean: float = field(default=0.0, compare=False)
    std: float = field(default=0.0, compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, kw_only=True)
class Op(ABC):
    kind: ClassVar[str]
    name: str = field(compare=False)
    layer: str = field(compare=False)
    inputs: tuple[Tensor, ...]
    output: Tensor

    @property
    def label(self) -> str:
        """What a step's `ops` calls it."""
        return self.kind

    @property
    def flops(self) -> int:
        """Matrix work only."""
        return 0

    def elements_read(self) -> tuple[int, ...]:
        """The least that it must read of each input."""
        return tuple(tensor.size for tensor in self.inputs)

    @abstractmethod
    def apply(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        """The op's function, in its first input's precision.

        A window's op also takes any run of the images, and an op on rows any run of the rows as a matrix.
        """

    def from_row(self, first_row: int) -> Self:
        """The op for a run of rows that starts there."""
        return self


@dataclass(frozen=True)
class Layout:
    """Where a batch of row-major matrices lies in a tensor, in elements."""

    ld: int
    batch_stride: int = 0
    offset: int = 0

    def view(self, lib: ArrayLibrary, array: Array, batch: int, rows: int, cols: int, transposed: bool) -> Array:
        strides = (self.batch_stride, 1, self.ld) if transposed else (self.batch_stride, self.ld, 1)
        return lib.strided(array, self.offset, (batch, rows, cols), strides)

    def alignment(self, itemsize: int) -> int:
        """The bytes, up to 256, that every row's address is a multiple of."""
        return math.gcd(256, self.ld * itemsize, self.batch_stride * itemsize, self.offset * itemsize)


@dataclass(frozen=True, kw_only=True)
class Gemm(Op):
    """Y[m,n] = alpha X[m,k] W[n,k]^T, `batch` times. `trans_x` stores X as [k,m], and `trans_w` W as [k,n]."""

    kind = "gemm"
    m: int
    n: int
    k: int
    batch: int = 1
    trans_x: bool = False
    trans_w: bool = False
    alpha: float = 1.0
    x: Layout
    w: Layout
    y: Layout

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * self.batch

    @property
    def bias_batch_stride(self) -> int:
        """A bias runs along the output tensor's last axis, so the groups of a convolution each have their own part."""
        return self.y.batch_stride % self.output.shape[-1]

    @property
    def stored_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The rows and columns of one X and one W as they lie in memory."""
        x, w = (self.m, self.k), (self.n, self.k)
        return x[::-1] if self.trans_x else x, w[::-1] if self.trans_w else w

    def elements_read(self) -> tuple[int, ...]:
        return self.batch * self.m * self.k, self.batch * self.n * self.k

    def operands(self, lib: ArrayLibrary, x: Array, w: Array) -> tuple[Array, Array]:
        """The input tensors as [batch, m, k] and [batch, n, k] views."""
        return (
            self.x.view(lib, x, self.batch, self.m, self.k, self.trans_x),
            self.w.view(lib, w, self.batch, self.n, self.k, self.trans_w),
        )

    def result(self, lib: ArrayLibrary, y: Array) -> Array:
        """A tensor laid out like the output, as a [batch, m, n] view."""
        return self.y.view(lib, y, self.batch, self.m, self.n, transposed=False)

    def product(self, lib: ArrayLibrary, x: Array, w: Array) -> Array:
        """Weights may be narrower than x. They are widened a block at a time, as the whole may not fit memory."""
        columns = blocks(w.shape[1], BLOCK_ELEMENTS // (len(w) * self.k))
        parts = [x @ w[:, part].astype(x.dtype, copy=False).swapaxes(1, 2) for part in columns]
        y = parts[0] if len(parts) == 1 else lib.xp.concatenate(parts, axis=2)
        if self.alpha != 1.0:
            y *= self.alpha
        return y

    def apply(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        product = self.product(lib, *self.operands(lib, *arrays))
        if self.y.ld == self.n:
            return lib.xp.ascontiguousarray(product).reshape(self.output.shape)
        y = lib.xp.empty(self.output.shape, product.dtype)
        self.result(lib, y)[...] = product
        return y


@dataclass(frozen=True, kw_only=True)
class Pointwise(Op):
    """An op on each element of its first input."""

    kind = "pointwise"
    rule: ClassVar[str]
    """The fusion rule that moves it into a GEMM."""

    @property
    def label(self) -> str:
        return self.rule


@dataclass(frozen=True, kw_only=True)
class Bias(Pointwise):
    rule = "bias"

    def apply(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return arrays[0] + arrays[1]


@dataclass(frozen=True, kw_only=True)
class Residual(Pointwise):
    rule = "residual"

    def apply(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return arrays[0] + arrays[1]


@dataclass(frozen=True, kw_only=True)
class Activation(Pointwise):
    """`swiglu` halves the last axis: its first half is the gate, and its second what the gate scales."""

    rule = "activation"
    function: str

    @property
    def label(self) -> str:
        return self.function

    def apply(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        (x,) = arrays
        match self.function:
            case "relu":
                return lib.xp.maximum(x, 0.0)
            case "gelu":
                return 0.5 * x * (1.0 + lib.erf(x * math.sqrt(0.5)))
            case "gelu_tanh":
                return 0.5 * x * (1.0 + lib.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
            case "silu":
                return x / (1.0 + lib.xp.exp(-x))
            case "swiglu":
                gate, up = lib.xp.split(x, 2, axis=-1)
                return gate / (1.0 + lib.xp.exp(-gate)) * up
        raise ValueError(f"no activation is called {self.function}")


@dataclass(frozen=True, kw_only=True)
class Softmax(Op):
    """Along the rows of [matrices, queries, keys]. Under `causal` a query sees no later key."""

    kind = "softmax"
    causal: bool
    first_row: int = 0

    def from_row(self, first_row: int) -> Self:
        return replace(self, first_row=first_row)

    def elements_read(self) -> tuple[int, ...]:
        matrices, queries, _ = self.output.shape
        return (matrices * queries * (queries + 1) // 2 if self.causal else self.output.size,)

    def apply(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        (scores,) = arrays
        if self.causal:
            keys = scores.shape[-1]
            query = lib.xp.arange(self.first_row, self.first_row + scores.size // keys) % keys
            scores = lib.xp.where(lib.xp.arange(keys) <= query.reshape(*scores.shape[:-1], 1), scores, -math.inf)
        weights = lib.xp.exp(scores - scores.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        return weights


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Op):
    """Inputs: the activations, the gain and the shift."""

    kind = "norm"
    eps: float

    @property
    def label(self) -> str:
        return "layer_norm"

    def apply(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        x, gain, shift = arrays
        centred = x - x.sum(axis=-1, keepdims=True) / x.shape[-1]
        variance = (centred * centred).sum(axis=-1, keepdims=True) / x.shape[-1]
        return centred / lib.xp.sqrt(variance + self.eps) * gain + shift


@dataclass(frozen=True, kw_only=True)
class Sliding(Op):
    """An op on each position of a window over NHWC images."""

    window: Window

    def elements_read(self) -> tuple[int, ...]:
        images, height, width, channels = self.inputs[0].shape
        return (images * self.window.pixels_touched(height, width) * channels,)

    def _patches(self, lib: ArrayLibrary, x: Array, fill: float) -> Array:
        """A view as [images, out height, out width, kernel height, kernel width, channels]."""
        images, height, width, channels = x.shape
        top, left = self.window.padding
        padded = lib.xp.full((images, height + 2 * top, width + 2 * left, channels), fill, x.dtype)
        padded[:, top : top + height, left : left + width] = x
        row = padded.shape[2] * channels
        (stride_y, stride_x), (dilation_y, dilation_x) = self.window.stride, self.window.dilation
        shape = (images, *self.output.shape[1:3], *self.window.kernel, channels)
        strides = (padded.shape[1] * row, stride_y * row, stride_x * channels, dilation_y * row, dilation_x * channels)
        return lib.strided(padded, 0, shape, (*strides, 1))


@dataclass(frozen=True, kw_only=True)
class Im2col(Sliding):
    """One row for each output pixel, ordered by group, kernel row, kernel column and channel of the group."""

    kind = "im2col"
    groups: int

    def apply(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        patches = self._patches(lib, arrays[0], 0.0)
        grouped = patches.reshape(*patches.shape[:5], self.groups, -1).transpose(0, 1, 2, 5, 3, 4, 6)
        return lib.xp.ascontiguousarray(grouped).reshape(-1, *self.output.shape[1:])


@dataclass(frozen=True, kw_only=True)
class Pool(Sliding):
    kind = "pool"
    mode: Literal["max", "avg"]

    @property
    def label(self) -> str:
        return f"{self.mode}_pool"

    def apply(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        if self.mode == "max":
            pooled = self._patches(lib, arrays[0], -math.inf).max(axis=(3, 4))
        else:
            pooled = self._patches(lib, arrays[0], 0.0).sum(axis=(3, 4)) / self.window.taps
        return lib.xp.ascontiguousarray(pooled)
