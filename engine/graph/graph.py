"""Ops in the order they run, and the builder that model families write them with."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from engine.dtypes import DType
from engine.graph.arrays import Array, ArrayLibrary
from engine.graph.ops import Activation, Bias, Gemm, Layout, Op, Residual, Tensor

# Real initialisations zero the biases and set gains to one, which would hide a kernel that drops them.
SMALL_PARAMETER_STD = 0.02


@dataclass(frozen=True, eq=False)
class Graph:
    ops: tuple[Op, ...]
    seed: int
    notes: tuple[str, ...] = ()
    is_model: bool = True
    """False for a list of GEMMs, whose layers are independent and never run as one pass."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """The calls of a layer, where there is more than one."""

    @cached_property
    def sources(self) -> dict[str, Tensor]:
        """The inputs and weights: what no op computes."""
        computed = {op.output.name for op in self.ops}
        return {tensor.name: tensor for op in self.ops for tensor in op.inputs if tensor.name not in computed}

    @property
    def output(self) -> Tensor:
        return self.ops[-1].output

    @property
    def flops(self) -> int:
        return sum(op.flops * self.counts.get(op.layer, 1) for op in self.ops)

    @cached_property
    def dtypes(self) -> tuple[DType, ...]:
        return tuple(dict.fromkeys(op.output.dtype for op in self.ops))


def evaluate(lib: ArrayLibrary, ops: Iterable[Op], values: dict[str, Array]) -> None:
    """Add each op's output to `values`, which holds the ops' other inputs."""
    for op in ops:
        values[op.output.name] = op.apply(lib, *(values[tensor.name] for tensor in op.inputs))


class Builder:
    """Collects ops. Names are relative to `layer`, and an op's output takes the op's name."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.layer = ""
        self.ops: list[Op] = []

    def _name(self, name: str) -> str:
        return ".".join(part for part in (self.layer, name.strip(".")) if part)

    def input(self, name: str, shape: tuple[int, ...], std: float) -> Tensor:
        return Tensor(self._name(name), shape, self.dtype, std=std)

    def weight(self, name: str, shape: tuple[int, ...], std: float, mean: float = 0.0) -> Tensor:
        return Tensor(self._name(name), shape, self.dtype, is_weight=True, mean=mean, std=std)

    def add(self, op: type[Op], name: str, inputs: tuple[Tensor, ...], shape: tuple[int, ...], **fields: Any) -> Tensor:
        output = Tensor(self._name(name), shape, self.dtype)
        self.ops.append(op(name=output.name, layer=self.layer, inputs=inputs, output=output, **fields))
        return output

    def linear(self, name: str, x: Tensor, n: int, std: float, *, bias: bool, rows: range | None = None) -> Tensor:
        """`x @ w.T` along x's last axis, for all of x's rows or a run of them."""
        k = x.shape[-1]
        shape = (*x.shape[:-1], n) if rows is None else (len(rows), n)
        rows = range(x.size // k) if rows is None else rows
        w = self.weight(f"{name}.weight", (n, k), std)
        layouts = {"x": Layout(k, offset=rows.start * k), "w": Layout(k), "y": Layout(n)}
        y = self.add(Gemm, name, (x, w), shape, m=rows.stop - rows.start, n=n, k=k, **layouts)
        return self.bias(name, y) if bias else y

    def bias(self, site: str, x: Tensor) -> Tensor:
        vector = self.weight(f"{site}.bias.weight", x.shape[-1:], SMALL_PARAMETER_STD)
        return self.add(Bias, f"{site}.bias", (x, vector), x.shape)

    def activation(self, name: str, x: Tensor, function: str) -> Tensor:
        shape = (*x.shape[:-1], x.shape[-1] // 2) if function == "swiglu" else x.shape
        return x if function == "none" else self.add(Activation, name, (x,), shape, function=function)

    def residual(self, name: str, x: Tensor, skipped: Tensor) -> Tensor:
        return self.add(Residual, name, (x, skipped), x.shape)
