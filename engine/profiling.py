"""A run: every variant of a workload planned, timed and compared with float64."""

import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import product
from typing import Any

import numpy as np

from engine import __version__
from engine.devices import Device, open_device
from engine.errors import InputError, MachineError
from engine.models import decompose
from engine.numerics.error_pass import PlanErrors
from engine.plan.backends import BACKENDS
from engine.plan.fusion import FUSIONS
from engine.plan.steps import Plan, dtype_label, variant_id
from engine.progress import Progress, silent
from engine.result.assemble import assemble
from engine.result.schema import ErrorCoverage, Result, Skipped
from engine.result.timing import PlanTiming
from engine.workload.loading import load
from engine.workload.schema import Workload, with_dtype
from engine.workload.values import choice, parse_dtype

Names = str | Sequence[str] | None

_DEFAULT_STRATEGIES = (
    ("cublas", "none"),
    ("cublaslt", "framework"),
    ("cublaslt", "epilogues"),
    ("hgemm", "epilogues"),
    ("best", "full"),
)


def profile(
    workload: Workload | str | os.PathLike[str],
    *,
    device: str | os.PathLike[str] = "auto",
    backend: Names = None,
    fusion: Names = None,
    dtype: Names = None,
    error: bool = True,
) -> Result:
    """Measure or predict a workload, as `gemmscope run` does.

    `backend`, `fusion` and `dtype` each take a name, names joined by commas, or a list; every combination runs.
    Raises `InputError` for a wrong argument, and `MachineError` if no variant can run.
    """
    if not isinstance(workload, Workload):
        workload = load(workload)
    return run_variants(workload, os.fspath(device), Selection.parse(backend, fusion, dtype), error, silent)


@dataclass(frozen=True)
class Selection:
    """The variants asked for. With no dtype, the workload's own apply."""

    strategies: tuple[tuple[str, str], ...]
    """Each backend with a fusion set."""
    dtypes: tuple[str, ...]

    @classmethod
    def parse(cls, backend: Names, fusion: Names, dtype: Names) -> "Selection":
        backends = parse_names("backend", backend, choice(*BACKENDS))
        if fusions := parse_names("fusion", fusion, choice(*FUSIONS)):
            strategies = tuple(product(backends or BACKENDS, fusions))
        else:
            strategies = tuple((name, BACKENDS[name].default_fusion) for name in backends) or _DEFAULT_STRATEGIES
        return cls(strategies, parse_names("dtype", dtype, parse_dtype))


def parse_names(option: str, names: Names, parse: Callable[[str], str]) -> tuple[str, ...]:
    try:
        return tuple(dict.fromkeys(map(parse, names.split(",") if isinstance(names, str) else names or ())))
    except ValueError as error:
        raise InputError(f"{option} {error}") from None


@dataclass(frozen=True)
class _Run:
    workload: Workload
    plan: Plan
    timing: PlanTiming


def run_variants(workload: Workload, device_name: str, selection: Selection, error: bool, progress: Progress) -> Result:
    with closing(open_device(device_name)) as device:
        outcomes = list(_time_variants(workload, device, selection, progress))
        skipped = [outcome for outcome in outcomes if isinstance(outcome, Skipped)]
        runs = [outcome for outcome in outcomes if isinstance(outcome, _Run)]
        if not runs:
            raise MachineError(f"no variant can run: {skipped[0].id}: {skipped[0].reason}")
        errors = _errors(runs, device, progress) if error else [None] * len(runs)
        # Last, because continuous load heats the GPU, and that would slow the bursts of later variants.
        for index, run in enumerate(runs):
            progress("Sustained load", index, len(runs))
            runs[index] = _sustained(run, device)
        return Result(
            workload=workload.model_dump(mode="json", exclude_none=True),
            environment=software() | device.environment(),
            skipped=skipped,
            variants=[assemble(run.plan, run.timing, found) for run, found in zip(runs, errors, strict=True)],
        )


def _time_variants(
    workload: Workload, device: Device, selection: Selection, progress: Progress
) -> Iterator[_Run | Skipped]:
    for typed in [with_dtype(workload, dtype) for dtype in selection.dtypes] or [workload]:
        graph = decompose(typed)
        for backend, fusion in selection.strategies:
            try:
                if reason := BACKENDS[backend].cannot_run(graph, device.capability):
                    raise MachineError(reason)
                plan = device.plan(graph, backend, fusion, progress)
                yield _Run(typed, plan, device.time(plan, progress))
            except MachineError as error:
                name = variant_id(graph, backend, fusion)
                yield Skipped(id=name, backend=backend, fusion=fusion, dtype=dtype_label(graph), reason=str(error))


def _errors(runs: Sequence[_Run], device: Device, progress: Progress) -> Sequence[PlanErrors | None]:
    try:
        return device.errors([(run.workload, run.plan) for run in runs], progress)
    except (MachineError, MemoryError) as error:  # the times are still worth having
        return [PlanErrors(ErrorCoverage(description=f"The error pass could not run: {error}."))] * len(runs)


def _sustained(run: _Run, device: Device) -> _Run:
    is_whole = run.plan.graph.is_model and not run.timing.summed_blocks
    if not is_whole or any(run.timing.steps[step].failure for step in run.plan.steps):
        return run
    try:
        return replace(run, timing=replace(run.timing, sustained=device.sustain(run.plan)))
    except MachineError as error:
        return replace(run, timing=replace(run.timing, notes=(*run.timing.notes, f"No sustained time: {error}.")))


def software() -> dict[str, Any]:
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "gemmscope": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
    }
