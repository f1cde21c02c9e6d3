"""The error pass of a training step compares each layer's gradients with those of float64."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from engine.base.arrays import Array, blocks
from engine.graph.graph import Graph
from engine.graph.tensor import Tensor
from engine.numerics.distances import squared_distance
from engine.numerics.lockstep import Executor, LayerGradients, Lockstep, PartitionErrors, VariantPass
from engine.numerics.threads import Tasks
from engine.ops.gemm import linear_gemms
from engine.ops.loss import LossGrad
from engine.passes.training import loss_scale
from engine.plan.steps import Plan, Step

ROUNDS_TO_ZERO = 2.0**-25  # half of fp16's smallest number


def without_optimizer(sample: Graph, full: Graph) -> Graph:
    """Return the sample's two passes. Its gradients start from zero, with the size that they have in the full step."""
    assert sample.training
    scale = next(op.scale for op in full.ops if isinstance(op, LossGrad))
    passes = (op for op in sample.ops if op.phase != "optimizer")
    sums = {name: partial(np.zeros, t.shape, np.float32) for name, t in sample.sources.items() if t.role == "gradient"}
    return replace(
        sample,
        ops=tuple(replace(op, scale=scale) if isinstance(op, LossGrad) else op for op in passes),
        outputs=sample.outputs[:1],
        real_values=sums,
        precision=sample.precision and replace(sample.precision, plain=without_optimizer(sample.plain, full)),
    )


@dataclass
class _Ratio:
    """A ratio of two sums is unknown while the second is zero, or once the first is not finite."""

    above: float = 0.0
    below: float = 0.0

    def add(self, above: float, below: float) -> None:
        self.above, self.below = self.above + above, self.below + below

    @property
    def value(self) -> float | None:
        return self.above / self.below if self.below and math.isfinite(self.above) else None

    @property
    def root(self) -> float | None:
        return None if self.value is None else math.sqrt(self.value)


class TrainingLockstep(Lockstep):
    """A variant's `error` is that of all its weights' gradients together."""

    def __init__(self, plain: Graph, plans: Sequence[Plan], executor: Executor, has_steps: bool = True) -> None:
        super().__init__(plain, plans, executor, has_steps)
        assert plain.training
        self._finished = {tensor.name for tensor in plain.training.gradients.values()}
        linear = {op.name for op in linear_gemms(op for op in plain.ops if op.phase == "forward")}
        self._of_weights = {f"{name}.wgrad" for name in linear}
        """The first input of each of these is the gradient of a linear layer's output."""
        self._least = ROUNDS_TO_ZERO * loss_scale(plain.ops[0].output.dtype)
        self._misses = {variant: defaultdict[str, _Ratio](_Ratio) for variant in self.passes}
        self._underflows = defaultdict[str, _Ratio](_Ratio)

    def layer_gradients(self, variant: VariantPass) -> dict[str, LayerGradients]:
        misses, underflows = self._misses[variant], self._underflows
        return {layer: LayerGradients(misses[layer].root, underflows[layer].value) for layer in {*misses, *underflows}}

    def _advance(self, index: int, variants: list[VariantPass], run: Tasks) -> list[PartitionErrors]:
        errors = super()._advance(index, variants, run)
        for op in self.partitions[index]:
            for name in (tensor.name for tensor in op.outputs if tensor.name in self._finished):
                for variant in variants:
                    self._misses[variant][op.layer].add(
                        *squared_distance([variant.live[name]], [self._reference[name]])
                    )
            if op.name in self._of_weights and variants[0] is self.passes[0]:
                self._count_underflows(op.layer, self._reference[op.inputs[0].name])
        return errors

    def _count_underflows(self, layer: str, gradient: Array) -> None:
        for part in blocks(gradient.size):
            sizes = abs(gradient.reshape(-1)[part])
            self._underflows[layer].add(int(((sizes > 0) & (sizes <= self._least)).sum()), int((sizes > 0).sum()))

    def _finish(self, variant: VariantPass) -> None:
        total = _Ratio()
        for each in self._misses[variant].values():
            total.add(each.above, each.below)
        variant.error = total.root

    def _judged(self, step: Step) -> Sequence[Tensor]:
        """A mask is no number, and a side output's size may have nothing to do with the result's."""
        return [op.output for op in step.stored_ops]
