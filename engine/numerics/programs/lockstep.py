"""A program's tensors can hold masks, integers and complex numbers, which are compared otherwise than activations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from engine.base.arrays import Array
from engine.base.dtypes import TF32
from engine.base.errors import MachineError
from engine.graph.data import source_values
from engine.graph.graph import Graph
from engine.graph.tensor import Tensor
from engine.graph.tolerance import rounding_error
from engine.numerics.distances import Distance, distance
from engine.numerics.lockstep import Executor, Lockstep, PartitionErrors, StepError, VariantPass
from engine.numerics.programs.indices import require_indices_in_range
from engine.numerics.programs.masks import masked_places
from engine.numerics.programs.stand_ins import stand_in
from engine.numerics.programs.tf32 import read_in_tf32
from engine.numerics.threads import Tasks, in_turn
from engine.ops.aten.call import TorchCall
from engine.passes.fusion_rules import Ops
from engine.plan.steps import Plan, Step

_HEADS = ("lm_head", "head", "fc", "classifier")
"""A last layer with such a name gives logits."""


class ProgramLockstep(Lockstep):
    """The graph's first `returned` outputs are the module's. The others are what it keeps, such as a KV cache."""

    def __init__(self, plain: Graph, plans: Sequence[Plan], executor: Executor, has_steps: bool, returned: int) -> None:
        super().__init__(plain, plans, executor, has_steps)
        self._returned = returned
        self._masks: dict[str, Array | None] = {}

    def advance(self, index: int, run: Tasks = in_turn) -> list[PartitionErrors]:
        self._masks = {}
        return super().advance(index, run)

    @cached_property
    def _as_written(self) -> dict[str, Tensor]:
        return self._graph.sources | {tensor.name: tensor for op in self._graph.ops for tensor in op.outputs}

    def _source_values(self, tensor: Tensor) -> Array:
        xp, values = self._executor.lib.xp, super()._source_values(tensor)
        if tensor.dtype.storage.kind != "c":
            return values
        angles = source_values(self._graph, replace(tensor, mean=0.0, std=2.0))
        return xp.exp(1j * xp.asarray(angles, xp.float64))  # as a table of rotations has

    def _rounded_reference(self, variant: VariantPass, tensor: Tensor) -> Array:
        """Memory that is viewed in another dtype keeps the one that it was written in."""
        written = self._as_written.get(tensor.name, tensor)
        return super()._rounded_reference(variant, written if written.size != tensor.size else tensor)

    def _evaluate(self, ops: Ops) -> None:
        lib, reference = self._executor.lib, self._reference
        for op in ops:
            if isinstance(op, TorchCall):
                if op.is_random:
                    raise MachineError(f"{op.name} draws random numbers, which the reference cannot draw alike")
                require_indices_in_range(op, lib, reference)
            if (output := stand_in(op, lib, reference)) is None:
                super()._evaluate((op,))
            else:
                reference[op.output.name] = output

    def _judged(self, step: Step) -> Sequence[Tensor]:
        """Leave out a call's by-products, such as a norm's moments and the places of a pool's maxima."""
        outputs = step.outputs
        return outputs if step.quantised else [each for each in outputs if each.dtype == outputs[0].dtype]

    def _comparable(self, name: str, array: Array) -> Array:
        lib, reference = self._executor.lib, self._reference.get(name)
        if array.dtype.kind == "c":
            return array.reshape(-1).view(array.real.dtype)
        if array.dtype.kind in "biu":
            return array.astype(lib.xp.float64)
        if name not in self._masks:
            self._masks[name] = None if reference is None else masked_places(lib, reference)
            if self._masks[name] is not None and bool(lib.xp.isnan(reference).all()):
                raise MachineError(f"{name} is NaN even in float64, on the drawn weights and inputs")
        if (masked := self._masks[name]) is None:
            return array
        return lib.xp.where(masked.reshape(array.shape), 0, array.astype(lib.xp.float64))

    def _distance(self, variant: VariantPass, step: Step, stored: Mapping[str, Array]) -> Distance:
        """The error of integers or truths is the share of them that differ."""
        if not (first := step.outputs[0]).dtype.is_index:
            return super()._distance(variant, step, stored)
        return Distance(float((stored[first.name].reshape(-1) != self._reference[first.name].reshape(-1)).mean()))

    def _step_error(self, variant: VariantPass, step: Step, stored: Mapping[str, Array]) -> StepError:
        error = super()._step_error(variant, step, stored)
        if step.outputs[0].dtype.is_index:
            return replace(error, expected_error=None, max_magnitude=None, format_max=None)
        # A step can read a narrower dtype than it writes, as a cast to fp32 does.
        read = [each.dtype for each in step.inputs if not each.dtype.is_index and each.dtype != TF32]
        least = [*map(rounding_error, read), math.sqrt(len(read_in_tf32(step.anchor))) * rounding_error(TF32)]
        return replace(error, expected_error=max(error.expected_error or 0, *least))

    def _outputs(self) -> Sequence[Tensor]:
        outputs = self._graph.outputs[: self._returned] or self._graph.outputs
        return [each for each in outputs if not each.dtype.is_index] or outputs

    def _output_error(self, found: Sequence[Array], wanted: Sequence[Array]) -> float | None:
        """Take the worst output's error. Pooled with a large KV cache, that of the logits would hardly count."""
        errors = [distance([ours], [theirs]).relative for ours, theirs in zip(found, wanted, strict=True)]
        return None if None in errors else max(error or 0.0 for error in errors)

    def _has_logits(self) -> bool:
        last, output = self._graph.ops[-1], self._outputs()[-1]
        return last.layer.rpartition(".")[2] in _HEADS and last.output.name == output.name and len(output.shape) > 1

    def _selected(self, tensor: Tensor, arrays: Mapping[str, Array]) -> Array:
        array = self._comparable(tensor.name, arrays[tensor.name])
        return tensor.select(self._executor.lib, array) if array.size == tensor.base.size else array
