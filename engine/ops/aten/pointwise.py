"""PyTorch's elementwise kernels. One loads whole vectors, and suits only operands that are dense and of one dtype."""

import math
from collections.abc import Sequence

from engine.base.dtypes import BOOL, FP32
from engine.graph.fusion_group import FusionGroup
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work
from engine.ops.aten.call import TorchCall, memory_order

_BY_COST = {
    "": """abs add addcmul bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clamp_max clamp_min complex eq
        floor ge gt hardsigmoid hardswish hardtanh isinf isnan
        isneginf le leaky_relu lerp logical_and logical_not logical_or
        logical_xor lt masked_fill maximum minimum mul nan_to_num ne neg relu round rsub sgn sign sub threshold trunc
        where _prelu_kernel __lshift__ __rshift__ bitwise_left_shift bitwise_right_shift
        hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward native_dropout_backward
        sigmoid_backward tanh_backward threshold_backward""",
    "divide": "addcdiv div floor_divide fmod reciprocal remainder rsqrt sqrt",
    "exp": "celu elu exp exp2 expm1 log log10 log1p log2 tanh elu_backward softplus_backward",
    "sigmoid": "sigmoid silu silu_backward",
    "erf": "erf erfc gelu gelu_backward",
    "slow": "acos asin atan atan2 cos cosh erfinv mish mish_backward polar pow sin sinh softplus tan",
}
_COST_OF = {name: cost for cost, names in _BY_COST.items() for name in names.split()}
_CHEAP_POWERS = {2: "", 3: "", 0.5: "divide", -0.5: "divide", -1: "divide", -2: "divide"}
NO_CAST, NARROWS, CASTS = range(3)
"""Only a copy from fp32 to 16 bits has a kernel of its own. Any other mix of dtypes is told apart at every element."""


class Pointwise(TorchCall):
    names = tuple(_COST_OF)
    family = "pointwise"

    @property
    def operands(self) -> Sequence[Tensor]:
        """Return the tensors that the kernel reads."""
        return self.inputs

    @property
    def cost(self) -> str:
        if self.operator == "pow":
            return _CHEAP_POWERS.get(self["exponent"], "slow")
        if self.operator == "div" and len(self.inputs) == 1:  # it multiplies by the scalar's reciprocal
            return ""
        return "exp" if self["approximate"] == "tanh" else _COST_OF.get(self.operator, "")

    @property
    def casts(self) -> int:
        dtypes = {each.dtype for each in (*self.operands, self.result)}
        takes_truths = self.operator in ("where", "masked_fill", "native_dropout_backward") or self.result.dtype == BOOL
        return CASTS if len(dtypes - {BOOL} if takes_truths else dtypes) > 1 else NO_CAST

    def work(self, group: FusionGroup) -> Work:
        sizes, (written, *read) = coalesced(self.result, self.operands)
        is_dense = len(sizes) == 1 and (sizes == (1,) or all(strides == (1,) for strides in (written, *read)))
        is_aligned = all(each.offset * each.dtype.itemsize % 16 == 0 for each in (*self.operands, self.result))
        return self.described(
            group, "vector" if is_dense and is_aligned and self.casts != CASTS else "strided",
            math.prod(sizes[:-1]), sizes[-1],
            operands=len(read), axes=len(sizes), casts=self.casts, function=self.cost,
            strided=min(3, sum(strides[-1] > 1 for strides in (written, *read))),
        )  # fmt: skip


class TorchCopy(Pointwise):
    names = ("_to_copy", "clone", "copy")
    family = "copy"

    @property
    def operands(self) -> Sequence[Tensor]:
        return self.inputs[-1:]

    @property
    def casts(self) -> int:
        source, target = self.operands[0].dtype, self.result.dtype
        if source.stored_as == FP32.stored_as and target.bits == 16 and not target.is_index:
            return NARROWS
        return NO_CAST if source == target else CASTS

    def elements_read(self) -> tuple[int, ...]:
        *targets, source = super().elements_read()
        return *(0 for _ in targets), source


class Fill(Pointwise):
    """These write values that depend on no tensor."""

    names = (
        *("arange", "eye", "fill", "full", "full_like", "linspace", "new_full", "new_ones", "new_zeros"),
        *("ones", "ones_like", "scalar_tensor", "zero", "zeros", "zeros_like"),
    )

    @property
    def operands(self) -> Sequence[Tensor]:
        return ()

    def elements_read(self) -> tuple[int, ...]:
        return (0,) * len(self.inputs)


def coalesced(result: Tensor, operands: Sequence[Tensor]) -> tuple[Shape, list[Shape]]:
    """Return the sizes that an elementwise kernel loops over, and the strides of the result and of each operand.

    As in PyTorch's `TensorIterator`, the axes are in the order of the result's memory, and neighbours merge wherever
    every tensor allows.
    """
    broadcast = [_broadcast_strides(each, len(result.shape)) for each in (result, *operands)]
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in broadcast]
    for axis in memory_order(result):
        size, pairs = result.shape[axis], list(zip(merged, broadcast, strict=True))
        if sizes and all(outer[-1] == size * strides[axis] for outer, strides in pairs):
            size *= sizes.pop()
            for outer in merged:
                outer.pop()
        sizes.append(size)
        for outer, strides in pairs:
            outer.append(strides[axis])
    return tuple(sizes) or (1,), [tuple(strides) or (1,) for strides in merged]


def _broadcast_strides(tensor: Tensor, axes: int) -> Shape:
    own = (stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    return *(0,) * (axes - len(tensor.shape)), *own
