"""A runner runs points on devices that stay open. It is all that a worker holds."""

import gc
import hashlib
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from engine import __version__
from engine.analysis.context import step_notes, warning_lines
from engine.backends.registry import cannot_run
from engine.base.errors import InputError, MachineError, first_line
from engine.base.progress import silent
from engine.numerics.findings import PlanErrors
from engine.passes.precision import decompose
from engine.result.profile import Profile
from engine.result.programs import host_text, limit
from engine.result.schema import Skipped, Variant
from engine.result.sweep import Point, SweptDevice
from engine.runner.assemble import assemble
from engine.runner.devices import Device, open_gpu
from engine.runner.formats import as_runnable
from engine.runner.predictor import Predictor
from engine.runner.runs import Run, timed, with_errors
from engine.tools.sweep.grid import Task
from engine.workload.schema import Workload

_MAX_STEP_NOTES = 10
_DATA_FIELDS = ("seed", "input_scale", "weights", "input", "text")

Target = Profile | int
"""A profile to predict with, or the number of a GPU to measure on."""


@dataclass(frozen=True)
class Reply:
    point: Point
    needs_restart: bool = False
    """This says whether the worker must be replaced before another point runs."""
    needs_retry: bool = False
    """The point must run again, since what earlier points left in the process may have made it fail."""


@cache
def build_version() -> str:
    """Return the version with a hash of the source, since a checkout's figures change while its version stays."""
    package, digest = Path(__file__).resolve().parents[2], hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".cu", ".cuh") and "_bundled" not in path.relative_to(package).parts:
            digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:12]}"


def described(profile: Profile) -> SweptDevice:
    return SweptDevice(source="predicted", gpu=profile.gpu, environment={"profile": profile.summary()})


class Runner:
    def __init__(self) -> None:
        self._devices: dict[str, Device] = {}
        self._gpu: str | None = None
        self._has_faulted: Callable[[], bool] = lambda: False
        self._watch_afresh: Callable[[], None] = lambda: None
        self._has_measured = False
        self._index = 0
        self._data: list[object] | None = None

    def open(self, targets: Mapping[str, Target]) -> tuple[str, dict[str, SweptDevice]] | MachineError:
        """Open the devices, and return this process's version of gemmscope with a description of each."""
        found = {}
        for name, target in targets.items():
            if isinstance(target, Profile):
                self._devices[name], found[name] = Predictor(target), described(target)
                continue
            try:
                environment = self._open_gpu(name, target).environment()
            except MachineError as error:
                return error
            found[name] = SweptDevice(source="measured", gpu=environment["gpu"], environment=environment)
        return build_version(), found

    def _open_gpu(self, name: str, index: int) -> Device:
        self._devices[name] = gpu = open_gpu(index)
        self._index, self._gpu, self._has_faulted = index, _machine_gpu(index), gpu.context.has_faulted
        self._watch_afresh = gpu.context.monitor.reset
        return gpu

    def _device(self, name: str, workload: Workload) -> Device:
        """Return the device. A GPU checks and times equal steps only once, so it is opened again for other data."""
        data = [getattr(workload, field, None) for field in _DATA_FIELDS]
        if self._gpu is not None and self._data not in (None, data):
            self._devices[name].close()
            self._open_gpu(name, self._index)
        self._data = data
        self._watch_afresh()
        return self._devices[name]

    def run(self, task: Task) -> Reply:
        assert task.workload
        fields: dict[str, Any] = {"node": socket.gethostname(), "gpu": self._gpu}
        is_unexplained = False
        try:
            self._evaluate(task, task.workload, fields)
        except InputError as error:
            fields |= {"status": "invalid", "reason": str(error)}
        except MachineError as error:
            fields |= {"status": "skipped", "reason": str(error)}
            is_unexplained = True
        except Exception as error:  # whatever one point raises, the others still run
            fields |= {"status": "failed", "reason": f"{type(error).__name__}: {first_line(error)}"}
            is_unexplained = True
        if self._gpu is None:
            return Reply(task.point.model_copy(update=fields))
        gc.collect()  # a traceback's cycles would keep the point's GPU memory
        has_faulted = self._has_faulted()
        if has_faulted and fields["status"] == "skipped":
            fields["status"] = "failed"
        needs_retry = is_unexplained and self._has_measured
        self._has_measured |= "source" in fields
        return Reply(task.point.model_copy(update=fields), has_faulted or needs_retry, needs_retry)

    def _evaluate(self, task: Task, workload: Workload, fields: dict[str, Any]) -> None:
        """Add the point's figures to `fields`. No sustained load runs, as its heat would slow the next point."""
        device, graph = self._device(task.point.device, workload), decompose(workload)
        fields |= {"dtype": graph.dtype_label, "accumulate": workload.accumulate}
        _, runnable = as_runnable(workload, graph, task.point.backend, device)
        if reason := cannot_run(task.point.backend, runnable, device.capability):
            fields |= {"status": "skipped", "reason": reason}  # whatever state the GPU is in, so it needs no retry
            return
        run = timed(workload, graph, (task.point.backend, task.point.fusion), device, silent)
        if isinstance(run, Skipped):
            raise MachineError(run.reason)
        errors = self._errors(run, device) if task.error else None
        if errors and self._has_faulted():
            raise MachineError(errors.coverage.description)
        variant = assemble(run.plan, run.timing, errors, has_savings=False)
        fields |= _figures(variant, workload) | _verdict(variant)
        fields["notes"] += warning_lines(device.warnings())
        if task.error and variant.error is None and variant.error_coverage.description:
            fields["notes"].append(variant.error_coverage.description)

    def _errors(self, run: Run, device: Device) -> PlanErrors | None:
        # BLAS sums in an order that depends on its threads, and emulated rounding carries that to an error's 4th digit.
        with threadpool_limits(1) if self._gpu is None else nullcontext():
            return with_errors([run], device, silent)[0].errors


def _figures(variant: Variant, workload: Workload) -> dict[str, Any]:
    time_us, interval = variant.time_us, variant.prediction if variant.source == "predicted" else None
    samples = (getattr(workload, "batch", None) or 0) * getattr(workload, "micro_batches", 1)
    samples *= variant.parallel.data_parallel if variant.parallel else 1
    return {
        "source": variant.source,
        "time_us": time_us,
        "spread_us": variant.spread_us,
        "low_us": interval and interval.low_us,
        "high_us": interval and interval.high_us,
        "tokens_per_s": variant.tokens_per_s,
        "samples_per_s": 1e6 * samples / time_us if time_us and samples else None,
        "tflops": variant.tflops,
        "memory_bytes": variant.memory_bytes,
        "error": variant.error,
        "error_sampled": variant.error_coverage.sampled,
        "notes": [*variant.notes, *_host_notes(variant), *step_notes(variant)[:_MAX_STEP_NOTES]],
    }


def _host_notes(variant: Variant) -> list[str]:
    """A point's time and speed are the GPU's, so say where the host would not keep up with them."""
    return [host_text(variant) or ""] if limit(variant) == "host" else []


def _verdict(variant: Variant) -> dict[str, Any]:
    if variant.status == "wrong":
        step = next(step for step in variant.steps if step.status == "wrong")
        return {"status": "wrong", "reason": f"{step.name}: {step.notes[-1].removesuffix('.')}"}
    if (memory := variant.memory) and not memory.fits:
        return {"status": "too_large", "reason": memory.shortfall(variant.device)}
    if variant.summed_blocks:
        reason = "too little memory was free, so its blocks were timed apart and summed"
        return {"status": "too_large", "reason": reason}
    if variant.status == "overflow":
        return {"status": "overflow", "reason": f"{variant.first_overflow} gives NaN or Inf"}
    return {"status": "ok"}


def _machine_gpu(index: int) -> str:
    """Return the machine's own number for a GPU, which Ray and users renumber through CUDA_VISIBLE_DEVICES."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index].strip() if visible else str(index)
