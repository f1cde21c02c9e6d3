"""This pass adds the backward pass of a graph's ops, from each one's `grad`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from engine.base.dtypes import DType
from engine.base.names import UniqueNames
from engine.graph.gradients import Placement
from engine.graph.op import Op
from engine.graph.tensor import Shape, Tensor
from engine.ops.accumulate import Accumulate
from engine.ops.activation_grad import ActivationGrad
from engine.ops.column_sum import ColumnSum
from engine.ops.gemm import Gemm
from engine.ops.residual import Residual
from engine.ops.scatter import Scatter
from engine.ops.softmax import RepeatedSoftmax, Softmax

RECOMPUTED = "recompute"
"""An op that the backward pass runs again has this at the end of its name."""

_Part = tuple[Tensor, Placement, Tensor | None]


class Backward:
    """This follows the protocol `Gradients`. With `sums`, each weight's gradient is added to the tensor there."""

    def __init__(self, forward: Sequence[Op], trained: Collection[str], sums: dict[str, Tensor] | None = None) -> None:
        self._trained, self._sums = trained, sums
        self._wanted = set(trained)
        for op in forward:
            if any(map(self.wants, op.inputs)):
                self._wanted.add(op.output.name)
        self._dead_ends = self._want_all_of_attention(forward)
        self.forward = [op.saving() if self.wants(op.output) else op for op in forward]
        self.ops: list[Op] = []
        self.recomputed_flops = 0
        self._producers = {op.output.name: op for op in self.forward}
        self._readers = {tensor.name: op for op in reversed(self.forward) for tensor in op.inputs}
        self._names = UniqueNames([*self._producers, *self._readers])
        self._gradients: dict[str, Tensor] = {}
        self._parts: defaultdict[str, list[_Part]] = defaultdict(list)
        self._saved: dict[str, Tensor] = {}
        self._waiting: list[tuple[Op, Tensor, Tensor]] = []
        self._current = self.forward[-1]

    def run(self, start: Callable[[], None]) -> dict[str, Tensor]:
        """Differentiate every op but the last, for which `start` stands. Return the weights' gradients by name."""
        start()
        for self._current in reversed(self.forward[:-1]):  # noqa: B020 - the new ops are named after it
            output = self._current.output
            if output.name not in self._dead_ends and (gradient := self._gradient(output)):
                self._current.grad(self, gradient)
            for weight in (each for each in self._current.inputs if each.name in self._trained):
                if self._parts.get(weight.name):
                    self._gather(weight)
        for self._current, weight, gradient in self._waiting:  # noqa: B020
            self._accumulate(weight, gradient)
        self._put_bias_sums_last()
        self._put_splits_inside_attention()
        return self._sums or {name: self._gradients[name] for name in self._trained}

    def wants(self, tensor: Tensor) -> bool:
        return tensor.name in self._wanted

    def saved(self, tensor: Tensor) -> Tensor:
        if tensor.name not in self._saved:
            producer = self._producers.get(tensor.name)
            self._saved[tensor.name] = (producer and producer.recomputed(self)) or tensor
        return self._saved[tensor.name]

    def producer(self, tensor: Tensor) -> Op:
        return self._producers[tensor.name]

    def reader(self, tensor: Tensor) -> Op:
        return self._readers[tensor.name]

    def tensor(self, suffix: str, shape: Shape, dtype: DType | None = None) -> Tensor:
        return Tensor(self._names.of(f"{self._current.name}.{suffix}"), shape, dtype or self._current.output.dtype)

    def add(self, op: type[Op], suffix: str, inputs: tuple[Tensor, ...], shape: Shape, **fields: Any) -> Tensor:
        output = self.tensor(suffix, shape, fields.pop("dtype", None))
        return self._append(op(name=output.name, layer=self._current.layer, inputs=inputs, output=output, **fields))

    def repeat(self, op: Op, name: str = "") -> Tensor:
        name = self._names.of(name or f"{op.name}.{RECOMPUTED}")
        self.recomputed_flops += op.flops
        return self._append(replace(op, name=name, output=replace(op.output, name=name)))

    def give(self, tensor: Tensor, gradient: Tensor) -> None:
        if not self.wants(tensor):
            return
        if self._sums is None or tensor.name not in self._trained:
            earlier = self._gradients.get(tensor.name)
            total = self.add(Residual, "grad_sum", (gradient, earlier), tensor.shape) if earlier else gradient
            self._gradients[tensor.name] = total
        elif isinstance(self.ops[-1], Gemm):
            self._accumulate(tensor, gradient)
        else:  # a vector's can wait, and would stand between ops that fuse
            self._waiting.append((self._current, tensor, gradient))

    def give_part(self, tensor: Tensor, source: Tensor, placement: Placement, angles: Tensor | None = None) -> None:
        if self.wants(tensor):
            self._parts[tensor.name].append((source, placement, angles))

    def update(self, weight: Tensor, add_to: Callable[[Tensor | None], Tensor]) -> None:
        if self.wants(weight):
            totals = self._gradients if self._sums is None else self._sums
            totals[weight.name] = add_to(totals.get(weight.name))

    def _want_all_of_attention(self, forward: Sequence[Op]) -> set[str]:
        """A fused kernel gives the gradients of Q, K and V together. Return those that nothing goes on from."""
        dead_ends: set[str] = set()
        for scores, softmax, context in zip(forward, forward[1:], forward[2:], strict=False):
            if isinstance(softmax, Softmax) and self.wants(context.output):
                dead_ends.update(each.name for each in (*scores.inputs, context.inputs[1]) if not self.wants(each))
                self._wanted.update((scores.output.name, softmax.output.name, *dead_ends))
        return dead_ends

    def _append(self, op: Op) -> Tensor:
        self.ops.append(op := replace(op, phase="backward"))
        self._producers[op.output.name] = op
        return op.output

    def _gradient(self, tensor: Tensor) -> Tensor | None:
        if self._parts.get(tensor.name):
            self._gather(tensor)
        return self._gradients.pop(tensor.name, None)

    def _gather(self, tensor: Tensor) -> None:
        sources, placements, tables = zip(*self._parts.pop(tensor.name), strict=True)
        angles = {each.name: each for each in tables if each}
        assert len(angles) <= 1, f"the parts of {tensor.name} are turned by different angles"
        self.give(
            tensor, self.add(Scatter, "scatter", (*sources, *angles.values()), tensor.shape, placements=placements)
        )

    def _accumulate(self, weight: Tensor, gradient: Tensor) -> None:
        def add_to(total: Tensor | None) -> Tensor:
            assert total
            return self.add(Accumulate, "accumulate", (gradient, total), total.shape, dtype=total.dtype)

        self.update(weight, add_to)

    def _put_bias_sums_last(self) -> None:
        """Put a bias's gradient after its weight's, whose GEMM can sum it. After an activation's, it can fuse there."""
        for place in range(1, len(self.ops) - 1):
            before, bias, after, *rest = self.ops[place - 1 : place + 3]
            is_pair = isinstance(bias, ColumnSum) and isinstance(after, Gemm) and after.trans_x
            is_taken = isinstance(before, ActivationGrad) or (rest and isinstance(rest[0], Accumulate))
            if is_pair and not is_taken and after.inputs[0].name == bias.inputs[0].name:
                self.ops[place : place + 2] = after, bias

    def _put_splits_inside_attention(self) -> None:
        """Put the gradient of a merge of heads after attention's weights are computed again, where it can fuse."""
        for place in range(len(self.ops) - 3):
            split, scores, softmax, reader = self.ops[place : place + 4]
            is_read = any(tensor.name == split.output.name for tensor in reader.inputs)
            if isinstance(split, Scatter) and isinstance(softmax, RepeatedSoftmax) and is_read:
                self.ops[place : place + 3] = scores, softmax, split
