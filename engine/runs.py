"""The stages that each variant goes through on a device, from its graph to its place in a result."""

import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from engine import __version__
from engine.devices import Device
from engine.errors import MachineError
from engine.graph.graph import Graph
from engine.numerics.error_pass import PlanErrors
from engine.plan.backends import BACKENDS
from engine.plan.steps import Plan, variant_id
from engine.progress import Progress
from engine.result.assemble import assemble
from engine.result.schema import ErrorCoverage, Result, Skipped
from engine.result.timing import PlanTiming
from engine.workload.schema import Workload

Strategy = tuple[str, str]
"""A backend and a fusion set."""


@dataclass(frozen=True)
class Run:
    workload: Workload
    plan: Plan
    timing: PlanTiming


def timed(workload: Workload, graph: Graph, strategy: Strategy, device: Device, progress: Progress) -> Run | Skipped:
    backend, fusion = strategy
    try:
        if reason := BACKENDS[backend].cannot_run(graph, device.capability):
            raise MachineError(reason)
        plan = device.plan(graph, backend, fusion, progress)
        return Run(workload, plan, device.time(plan, progress))
    except MachineError as error:
        return skipped_for(graph, strategy, error)


def skipped_for(graph: Graph, strategy: Strategy, error: MachineError) -> Skipped:
    backend, fusion = strategy
    name = variant_id(graph, backend, fusion)
    return Skipped(id=name, backend=backend, fusion=fusion, dtype=graph.dtype_label, reason=str(error))


def separated(outcomes: Iterable[Run | Skipped]) -> tuple[list[Run], list[Skipped]]:
    """Raises `MachineError` if all were skipped."""
    outcomes = list(outcomes)
    runs = [each for each in outcomes if isinstance(each, Run)]
    skipped = [each for each in outcomes if isinstance(each, Skipped)]
    if not runs:
        furthest = next((each for each in skipped if each.backend == "best"), skipped[0])
        raise MachineError(f"no variant can run: {furthest.id}: {furthest.reason}")
    return runs, skipped


def errors_of(runs: Sequence[Run], device: Device, progress: Progress) -> Sequence[PlanErrors | None]:
    try:
        return device.errors([(run.workload, run.plan) for run in runs], progress)
    except (MachineError, MemoryError) as error:  # the times are still worth having
        return [PlanErrors(ErrorCoverage(description=f"The error pass could not run: {error}."))] * len(runs)


def result_of(
    workload: Workload,
    runs: Sequence[tuple[Run, PlanErrors | None]],
    skipped: list[Skipped],
    device: Device,
    progress: Progress,
) -> Result:
    """The sustained load comes only now, as it heats the GPU, and that would slow the bursts of later variants."""
    timings = []
    for done, (run, _) in enumerate(runs):
        progress("Sustained load", done, len(runs))
        timings.append(_sustained(run, device))
    return Result(
        workload=stored_workload(workload),
        environment=software() | device.environment(),
        skipped=skipped,
        variants=[assemble(run.plan, timing, errors) for (run, errors), timing in zip(runs, timings, strict=True)],
    )


def stored_workload(workload: Workload) -> dict[str, Any]:
    return workload.model_dump(mode="json", exclude_none=True)


def _sustained(run: Run, device: Device) -> PlanTiming:
    is_whole = run.plan.graph.is_model and not run.timing.summed_blocks
    if not is_whole or any(run.timing.steps[step].failure for step in run.plan.steps):
        return run.timing
    try:
        return replace(run.timing, sustained=device.sustain(run.plan))
    except MachineError as error:
        return replace(run.timing, notes=(*run.timing.notes, f"No sustained time: {error}."))


def software() -> dict[str, Any]:
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "gemmscope": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
    }
