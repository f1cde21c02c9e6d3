"""Predicted times and emulated errors, in the form that a GPU gives measured ones."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from engine.errors import MachineError
from engine.graph.graph import Graph
from engine.numerics.emulation import Emulator
from engine.numerics.error_pass import PlanErrors, error_pass
from engine.numerics.sampling import CPU_BUDGET
from engine.plan.fusion import make_plan
from engine.plan.rules import Target
from engine.plan.steps import Plan
from engine.progress import Progress, silent
from engine.result.schema import Roofline
from engine.result.timing import PlanTiming, Timing
from engine.simulate.device import DeviceProfile
from engine.simulate.model import step_time_us
from engine.workload.schema import Workload


class Predictor:
    def __init__(self, device: DeviceProfile, why: str | None = None) -> None:
        self._device = device
        self._notes: tuple[str, ...] = (why,) if why else ()
        self.capability = device.capability
        self._time_us = cache(partial(step_time_us, device=device))

    def environment(self) -> dict[str, Any]:
        return {"profile": self._device.model_dump()}

    def plan(self, graph: Graph, backend: str, fusion: str, progress: Progress = silent) -> Plan:
        for dtype in graph.dtypes:
            if dtype.name not in self._device.peak_tflops:
                raise MachineError(f"the profile of {self._device.name} has no {dtype.name}")
        return make_plan(graph, backend, fusion, Target(self.capability), self._time_us)

    def time(self, plan: Plan, progress: Progress) -> PlanTiming:
        device = self._device
        return PlanTiming(
            source="predicted",
            device=device.name,
            memory_bytes=int(device.memory_gib * 2**30),
            roofline=Roofline(peak_tflops=device.peak_tflops, bandwidth_gbs=device.bandwidth_gbs, source="predicted"),
            steps={step: Timing(self._time_us(step), kernels=1) for step in plan.distinct_steps},
            notes=self._notes,
        )

    def sustain(self, plan: Plan) -> Timing:
        times = {step: step_time_us(step, self._device, self._device.sustained_share) for step in set(plan.steps)}
        return Timing(sum(times[step] for step in plan.steps), kernels=len(plan.steps))

    def errors(self, runs: Sequence[tuple[Workload, Plan]], progress: Progress) -> list[PlanErrors]:
        return error_pass(runs, Emulator(), CPU_BUDGET, progress)

    def close(self) -> None:
        """It holds nothing."""
