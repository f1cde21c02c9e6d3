"""The op of a chain of pointwise functions over broadcast, strided operands. Its kernel is generated from the chain."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import c_longlong
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from engine.base.arrays import BLOCK_ELEMENTS, Array, ArrayLibrary, blocks
from engine.cuda.launch import Addresses, Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.op import Op, OutputBlock
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, streaming_work
from engine.ops import KERNELS
from engine.ops.functions import activated

ELEMENT_TYPES = {
    **{name: name for name in ("float32", "float16", "bfloat16")},
    **{"bool": "u8", "uint8": "u8", "int32": "int", "int64": "i64"},
}
"""An operand can be stored in these ways. Each has its type in the kernel beside it."""

_THREADS = 256
_CHEAP = ("add", "subtract", "multiply", "negative", "absolute", "minimum", "maximum")
_COSTLY = ("divide", "power", "sqrt", "exp", "log", "log1p", "tanh", "sin", "cos")
_COMPARISONS = ("less", "less_equal", "equal", "not_equal")


def _as_in_numpy(name: str, lib: ArrayLibrary, *arrays: Array) -> Array:
    return getattr(lib.xp, name)(*arrays)


def _as_activation(name: str, lib: ArrayLibrary, x: Array) -> Array:
    return activated(lib, name, x)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: partial(_as_in_numpy, name) for name in (*_CHEAP, *_COSTLY, *_COMPARISONS)},
    **{name: partial(_as_activation, name) for name in ("relu", "gelu", "gelu_tanh", "silu")},
    "rsqrt": lambda lib, x: 1 / lib.xp.sqrt(x),
    "sigmoid": lambda lib, x: 1 / (1 + lib.xp.exp(-x)),
    "erf": lambda lib, x: lib.erf(x),
    "where": lambda lib, truth, x, y: lib.xp.where(truth != 0, x, y),
}
"""The kernel has each of these under the same name."""


class Node(NamedTuple):
    """A node is a function of earlier values, which are numbered from the op's inputs on. Without one it is `value`."""

    function: str
    operands: tuple[int, ...] = ()
    value: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Elementwise(Op):
    """The inputs are views of one shape, and the output has the last value for each of their elements in order.

    Every value is a float, and a truth is zero or one.
    """

    kind = "pointwise"
    supports_pdl = reads_strided = True
    is_checked_whole = False
    nodes: tuple[Node, ...]

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[0].shape

    @property
    def functions(self) -> list[str]:
        return list(dict.fromkeys(node.function for node in self.nodes if node.function))

    @property
    def label(self) -> str:
        functions = self.functions
        return "chain" if len(functions) > 1 else functions[0] if functions else "copy"

    def group_kind(self, group: FusionGroup) -> str:
        return self.kind if self.nodes else "copy"

    def elements_read(self) -> tuple[int, ...]:
        sizes = ((size for size, stride in zip(t.shape, t.strides, strict=True) if stride) for t in self.inputs)
        return tuple(min(math.prod(each), t.base.size) for each, t in zip(sizes, self.inputs, strict=True))

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return self._computed(lib, arrays).reshape(self.output.shape)

    def _computed(self, lib: ArrayLibrary, arrays: Sequence[Array]) -> Array:
        precision = next((array.dtype for array in arrays if array.dtype.kind == "f"), np.dtype("float64"))
        values = [array.astype(precision) for array in arrays]
        with np.errstate(all="ignore"):  # a branch that `where` drops may overflow
            for function, operands, value in self.nodes:
                found = FUNCTIONS[function](lib, *(values[place] for place in operands)) if function else value
                values.append(lib.xp.asarray(found, precision))
        return lib.xp.ascontiguousarray(lib.xp.broadcast_to(values[-1], arrays[0].shape))

    def output_blocks(
        self, lib: ArrayLibrary, group: FusionGroup, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[OutputBlock]:
        shape = self.inputs[0].shape
        views = [lib.strided(array, t.offset, shape, t.strides) for t, array in zip(self.inputs, inputs, strict=True)]
        step = BLOCK_ELEMENTS // (math.prod(shape[1:]) * (1 + len(self.nodes) // 8))
        for part in blocks(shape[0], step):
            reference = self._computed(lib, [view[part].astype("float64") for view in views])
            yield OutputBlock(outputs[0].reshape(shape)[part], reference)

    @property
    def run(self) -> int:
        """Return the elements that a thread computes, which is as many as every operand can load in one piece."""
        adjacent = (tensor for tensor in self.inputs if tensor.strides[-1] == 1)
        steps = (step for tensor in adjacent for step in (tensor.offset, *tensor.strides[:-1]))
        return math.gcd(self.dtype.per_vector, self.inputs[0].shape[-1], *steps)

    def work(self, group: FusionGroup) -> Work:
        is_costly = any(name not in (*_CHEAP, *_COMPARISONS, "relu", "where") for name in self.functions)
        is_scattered = any(tensor.strides[-1] > 1 for tensor in self.inputs)
        return streaming_work(
            group, "gather" if is_scattered else "pointwise", self.output.shape[-1], 1 if is_scattered else self.run,
            function="gelu" if is_costly else "",
        )  # fmt: skip

    def launch(self, group: FusionGroup) -> Launch:
        shape, size, count = self.inputs[0].shape, self.output.size, len(self.inputs)
        operands = tuple(Operand(place, t.offset * t.dtype.itemsize) for place, t in enumerate(self.inputs))
        axes = [*shape, *(stride for tensor in self.inputs for stride in tensor.strides)]
        loads = (
            f"LOAD({place},{ELEMENT_TYPES[t.dtype.stored_as]},{min(2, t.strides[-1])})"
            for place, t in enumerate(self.inputs)
        )
        statements = (f"v[{place}]={_expression(node)};" for place, node in enumerate(self.nodes, count))
        return group.launch(
            KERNELS, "elementwise", math.ceil(size / (_THREADS * self.run)), _THREADS,
            (Addresses(operands), Operand(count), c_longlong(size), (c_longlong * len(axes))(*axes)),
            INPUTS=count, VALUES=count + len(self.nodes), AXES=len(shape), RUN=self.run,
            INDEX="u32" if size < 1 << 32 else "i64", LOADS="".join(loads), STATEMENTS="".join(statements),
            ACTIVATION="none", RESIDUAL="none",
        )  # fmt: skip


def _expression(node: Node) -> str:
    if node.function:
        return f"functions::{node.function}({','.join(f'v[{place}]' for place in node.operands)})"
    with np.errstate(over="ignore"):
        return f"__uint_as_float({int(np.float32(node.value).view(np.uint32))}u)"
