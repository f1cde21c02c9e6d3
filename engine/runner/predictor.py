"""A profile as a `Device` gives predicted times and emulated errors, in the form that a GPU gives measured ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from engine.base.progress import Progress, silent
from engine.graph.graph import Graph
from engine.numerics.emulation import Emulator
from engine.numerics.error_pass import error_pass
from engine.numerics.findings import PlanErrors
from engine.numerics.sampling import CPU_BUDGET
from engine.plan.planner import Target, make_plan
from engine.plan.steps import Plan
from engine.plan.timing import PlanTiming, Timing
from engine.result.profile import Profile
from engine.result.schema import PassPrediction
from engine.simulate.caveats import beyond_calibration, lacking_kernels
from engine.simulate.other_ranks import with_other_ranks
from engine.simulate.simulator import Simulator
from engine.simulate.table_kinds import block_formats
from engine.workload.schema import Workload


class Predictor:
    def __init__(self, profile: Profile, notes: Sequence[str] = ()) -> None:
        self._profile, self._notes = profile, tuple(notes)
        self._simulator = Simulator(profile)
        self._passes: WeakKeyDictionary[Plan, PassPrediction] = WeakKeyDictionary()
        self._warnings: list[str] = []
        self.capability = profile.specs.capability
        self._target = Target(self.capability, has_others_kernels=True)
        self.block_formats = block_formats(profile)

    def environment(self) -> dict[str, Any]:
        return {"profile": self._profile.summary()}

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self._warnings))

    def prepare(self, graph: Graph, backend: str, fusion: str) -> None:
        """A predictor compiles nothing."""

    def plan(self, graph: Graph, backend: str, fusion: str, progress: Progress = silent) -> Plan:
        self._simulator.require_dtypes(graph)
        cost = partial(self._simulator.times_us, graph=graph)
        return make_plan(graph, backend, fusion, self._target, cost)

    def time(self, plan: Plan, progress: Progress) -> PlanTiming:
        simulator, profile = self._simulator, self._profile
        predictions, whole = simulator.plan(plan)
        self._passes[plan] = whole
        self._warnings += lacking_kernels(plan, profile)
        timing = PlanTiming(
            source="predicted",
            device=profile.name,
            memory_bytes=int(profile.specs.memory_gib * 2**30),
            roofline=simulator.roofline,
            steps={step: Timing(found.time_us, found.kernels) for step, found in predictions.items()},
            whole=Timing(whole.time_us, whole.kernels) if plan.graph.is_model else None,
            host_time_us=simulator.host_us(plan) if plan.is_eager else None,
            predictions=predictions,
            prediction=whole,
            quoted_tflops=profile.specs.quoted_tflops,
            notes=(*self._notes, *beyond_calibration(plan, predictions, whole, profile)),
        )
        return with_other_ranks(timing, plan, simulator, self._target)

    def in_pass(self, plan: Plan, timing: PlanTiming) -> dict[str, float]:
        return {}

    def sustain(self, plan: Plan, with_energy: bool = False) -> Timing:
        whole = self._passes.get(plan) or self._simulator.plan(plan)[1]
        return Timing(self._simulator.sustained_us(plan, whole.time_us), whole.kernels)

    def errors(
        self, runs: Sequence[tuple[Workload, Plan]], progress: Progress, has_steps: bool = True
    ) -> list[PlanErrors]:
        full = min((plan for _, plan in runs), key=lambda plan: plan.is_eager).graph  # our ops, if a plan has them
        return error_pass(runs, Emulator(full), CPU_BUDGET, progress, has_steps)

    def close(self) -> None:
        """A predictor holds nothing to release."""
