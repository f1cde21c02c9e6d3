"""Each step's error against float64, alone and accumulated through the model.

All variants walk the graph together, so the reference is computed once and only one site's weights are in memory.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from engine.dtypes import DType
from engine.graph.arrays import BLOCK_ELEMENTS, Array, ArrayLibrary
from engine.graph.graph import Graph, evaluate
from engine.models import decompose
from engine.numerics.data import draw
from engine.numerics.sampling import Budget, sample, sampled_sizes
from engine.plan.fusion import make_plan
from engine.plan.steps import Plan, Site, Step
from engine.progress import Progress
from engine.result.schema import ErrorCoverage, Source
from engine.workload.schema import Workload


class Executor(Protocol):
    """Runs steps in their dtype: the real kernels, or their emulation."""

    @property
    def lib(self) -> ArrayLibrary: ...

    @property
    def source(self) -> Source: ...

    def store(self, values: Array, dtype: DType) -> Array:
        """The values rounded to the dtype, in the form that `run` takes."""

    def run(self, step: Step, inputs: Sequence[Array]) -> list[Array]: ...


@dataclass(frozen=True)
class StepError:
    error: float | None = None
    accumulated_error: float | None = None
    nan_count: int | None = None
    inf_count: int | None = None


@dataclass(frozen=True)
class PlanErrors:
    coverage: ErrorCoverage
    steps: dict[str, StepError] = field(default_factory=dict)
    """By step name. The steps past the budget are absent."""


def error_pass(
    runs: Sequence[tuple[Workload, Plan]], executor: Executor, budget: Budget, progress: Progress
) -> list[PlanErrors]:
    """The errors of plans whose workloads differ in nothing but dtype."""
    samples = [sample(workload, budget) for workload, _ in runs]
    plans = [_fused_alike(plan, decompose(sampled)) for (_, plan), sampled in zip(runs, samples, strict=True)]
    sites = list(_affordable(plans[0], budget))
    coverage = _coverage(runs[0][0], samples[0], plans[0], sites, executor.source)
    results = [PlanErrors(coverage) for _ in plans]

    walk = _Walk(plans[0].graph, executor, len(plans))
    with np.errstate(all="ignore"):  # overflow is a finding, and is counted
        for done, index in enumerate(sites):
            progress("Error against float64", done, len(sites))
            for result, errors in zip(results, walk.visit([plan.sites[index] for plan in plans]), strict=True):
                result.steps.update(errors)
    return results


def _fused_alike(plan: Plan, graph: Graph) -> Plan:
    """The sample's plan, which leaves unfused whatever the library refused at full size."""
    fused_ops = {site.steps[0].name: len(site.steps[0].ops) for site in plan.sites}
    return make_plan(
        graph, plan.backend, plan.fusion, lambda step: "refused" if len(step.ops) > fused_ops[step.name] else None
    )


def _affordable(plan: Plan, budget: Budget) -> Iterator[int]:
    """The sites within the budget. A model stops at its first that is not; a list passes over it."""
    flops = parameters = 0
    for index, site in enumerate(plan.sites):
        tensors = [tensor for op in site.ops for tensor in (*op.inputs, op.output)]
        more_flops = flops + sum(op.flops for op in site.ops)
        more_parameters = parameters + sum(tensor.size for tensor in tensors if tensor.is_weight)
        too_large = max(tensor.size for tensor in tensors) > budget.max_tensor
        if not too_large and more_flops <= budget.max_flops and more_parameters <= budget.max_parameters:
            flops, parameters = more_flops, more_parameters
            yield index
        elif plan.graph.is_model:
            return


def _coverage(workload: Workload, sampled: Workload, plan: Plan, sites: list[int], source: Source) -> ErrorCoverage:
    layers = {site.ops[0].layer for site in plan.sites}
    left_out = {plan.sites[index].ops[0].layer for index in set(range(len(plan.sites))) - set(sites)}
    sizes = sampled_sizes(workload, sampled)
    if sampled == workload:
        extent = "the whole workload"
    elif sizes:
        extent = "a sample with " + " and ".join(f"{name} {size}" for name, size in sizes.items())
    else:
        extent = "a sample of the larger GEMMs' rows, columns and batches, with all of k"
    how = "Measured with the GPU's kernels" if source == "measured" else "Predicted by emulating the rounding in NumPy,"
    reach = f", through {len(layers) - len(left_out)} of {len(layers)} layers; the rest exceed the budget"
    return ErrorCoverage(
        source=source,
        sampled=sampled != workload,
        sample=sizes,
        layers_covered=len(layers) - len(left_out),
        layers_total=len(layers),
        description=f"{how} on {extent}{reach if left_out else ''}.",
    )


class _Walk:
    """The live tensors of the float64 reference, and of each variant's own forward pass."""

    def __init__(self, graph: Graph, executor: Executor, variants: int) -> None:
        self._graph, self._executor = graph, executor
        self._reference: dict[str, Array] = {}
        self._forward: list[dict[str, Array]] = [{} for _ in range(variants)]

    def visit(self, sites: Sequence[Site]) -> list[dict[str, StepError]]:
        """Advance through one site, which each variant has fused in its own way."""
        lib, reference = self._executor.lib, self._reference
        for tensor in (tensor for op in sites[0].ops for tensor in op.inputs if tensor.name not in reference):
            reference[tensor.name] = lib.xp.asarray(draw(tensor, self._graph.seed)).astype(lib.xp.float64)
        evaluate(lib, sites[0].ops, reference)

        rounded: dict[tuple[str, DType], Array] = {}
        errors = []
        for site, forward in zip(sites, self._forward, strict=True):
            errors.append({step.name: self._step_error(step, forward, rounded) for step in site.steps})
            for name in site.last_uses:
                forward.pop(name, None)
        for name in sites[0].last_uses:
            del reference[name]
        return errors

    def _step_error(self, step: Step, forward: dict[str, Array], rounded: dict[tuple[str, DType], Array]) -> StepError:
        executor, xp = self._executor, self._executor.lib.xp
        for tensor in step.inputs:
            if (tensor.name, tensor.dtype) not in rounded:
                rounded[tensor.name, tensor.dtype] = executor.store(self._reference[tensor.name], tensor.dtype)
        ideal = [rounded[tensor.name, tensor.dtype] for tensor in step.inputs]
        real = [forward.get(tensor.name, array) for tensor, array in zip(step.inputs, ideal, strict=True)]
        expected = [self._reference[tensor.name] for tensor in step.outputs]

        outputs = executor.run(step, ideal)
        error = accumulated = relative_error(outputs, expected)
        if any(tensor.name in forward for tensor in step.inputs):
            outputs = executor.run(step, real)
            accumulated = relative_error(outputs, expected)
        forward.update({tensor.name: array for tensor, array in zip(step.outputs, outputs, strict=True)})
        if accumulated is not None:
            return StepError(error, accumulated, 0, 0)
        wide = [array.astype(xp.float32) for array in outputs]
        return StepError(error, None, *(sum(int(test(array).sum()) for array in wide) for test in (xp.isnan, xp.isinf)))


def relative_error(outputs: Sequence[Array], references: Sequence[Array]) -> float | None:
    """‖output - reference‖ / ‖reference‖, or None if the output is not finite."""
    missed = expected = 0.0
    for output, reference in zip(outputs, references, strict=True):
        for start in range(0, reference.size, BLOCK_ELEMENTS):
            part = slice(start, start + BLOCK_ELEMENTS)
            wanted = reference.reshape(-1)[part]
            miss = output.reshape(-1)[part].astype(wanted.dtype) - wanted
            missed, expected = missed + float(miss.dot(miss)), expected + float(wanted.dot(wanted))
    if missed == 0:
        return 0.0
    return math.sqrt(missed / expected) if expected > 0 and math.isfinite(missed) else None
