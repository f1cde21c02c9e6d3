"""Measuring plans on a GPU."""

import os
from collections.abc import Sequence
from typing import Any

import nvtx

from engine.bench.cases import Case
from engine.bench.schema import Row
from engine.dtypes import TF32
from engine.errors import MachineError, first_line
from engine.gpu.benchmark import Benchmark
from engine.gpu.card import CUPY, Card, short_name
from engine.gpu.ceilings import Ceilings
from engine.gpu.executor import GpuExecutor
from engine.gpu.forward import ForwardPass
from engine.gpu.rig import ROTATE_L2S
from engine.gpu.step_timing import time_step
from engine.gpu.timer import WHOLE_MODEL, Captured, time_bursts, time_sustained
from engine.graph.arrays import Array
from engine.graph.graph import Graph
from engine.numerics.error_pass import PlanErrors, count_non_finite, error_pass
from engine.numerics.sampling import GPU_BUDGET
from engine.plan.fusion import make_plan
from engine.plan.memory import footprint, measuring_footprint
from engine.plan.steps import Plan, Site, Step
from engine.progress import Progress
from engine.result.timing import PlanTiming, Timing
from engine.units import size_text
from engine.workload.schema import Workload

_SCRATCH_BYTES = 1536 << 20  # the checks' float64 blocks, the rotated weights, and the libraries' code


class Measurer:
    """A `Device`. Equal steps are measured once, whichever layer or variant they are in."""

    def __init__(self, index: int) -> None:
        try:
            self.card = Card(index)
            with self.card.active():
                self.executor = GpuExecutor(self.card)
        except RuntimeError as error:  # CUDA's own errors, and a library that cannot be found
            raise MachineError(first_line(error)) from None
        self.capability = self.card.capability
        self.ceilings = Ceilings(self.card, self.executor)
        self._timings: dict[Step, Timing] = {}
        self._resident: tuple[Graph, dict[str, Array]] | None = None

    def environment(self) -> dict[str, Any]:
        return self.card.describe()

    def plan(self, graph: Graph, backend: str, fusion: str) -> Plan:
        def veto(step: Step) -> str | None:
            return None if self.executor.candidates(step) else "cuBLASLt has no kernel for this shape with it"

        with self.card.active():
            plan = make_plan(graph, backend, fusion)
            self._require_memory(plan)
            return make_plan(graph, backend, fusion, veto) if backend == "cublaslt" else plan

    def time(self, plan: Plan, progress: Progress) -> PlanTiming:
        with self.card.active():
            with nvtx.annotate("roofline ceilings"):
                roofline = self.ceilings.roofline(plan.graph.dtypes)
            self.executor.own.prepare(plan.distinct_steps, progress)
            with nvtx.annotate(f"steps alone: {plan.id}"):
                non_finite = self._time_steps(plan, progress)
            if not plan.graph.is_model:
                self._annotate_list(plan)
            whole = self._time_whole(plan) if plan.graph.is_model else None
        timings = {step: self._timings[step] for step in plan.distinct_steps}
        notes: tuple[str, ...] = ()
        if TF32 in plan.graph.dtypes and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
            notes = ("NVIDIA_TF32_OVERRIDE=0 is set, so the libraries ran these tf32 GEMMs in fp32.",)
        device = short_name(self.card.name)
        return PlanTiming("measured", device, roofline, timings, whole, non_finite=non_finite, notes=notes)

    def sustain(self, plan: Plan) -> Timing:
        with self.card.active(), nvtx.annotate(f"sustained load: {plan.id}"):
            forward = self.forward_pass(plan)
            graph = Captured(self.card, forward.enqueue)
            sampled = time_sustained(graph)
            return Timing(sampled.median_us, len(graph.contents()[0]), sampled.spread_us, sampled.clocks)

    def errors(self, runs: Sequence[tuple[Workload, Plan]], progress: Progress) -> list[PlanErrors]:
        with self.card.active(), nvtx.annotate("error pass"):
            return error_pass(runs, self.executor, GPU_BUDGET, progress)

    def benchmark(self, cases: Sequence[Case], ladder: bool, progress: Progress) -> list[Row]:
        return Benchmark(self.card, self.executor).run(cases, ladder, progress)

    def close(self) -> None:
        self._resident = None
        with self.card.active():
            self.executor.close()
            self.card.release_cached_memory()

    def forward_pass(self, plan: Plan) -> ForwardPass:
        return ForwardPass(plan, self.executor, self._sources(plan.graph))

    def _require_memory(self, plan: Plan) -> None:
        held = sum(array.nbytes for array in self._resident[1].values()) if self._resident else 0
        needed, free = measuring_footprint(plan) + _SCRATCH_BYTES, self.card.free_bytes() + held
        if needed > free:
            raise MachineError(
                f"measuring it needs {size_text(needed)} of GPU memory, and {self.card.name} has {size_text(free)} "
                "free; make it smaller with --set, or predict it with --device h100"
            )

    def _sources(self, graph: Graph) -> dict[str, Array]:
        """A model's input and weights, kept on the GPU for the variants that share its graph."""
        if self._resident is None or self._resident[0] is not graph:
            self._resident = None
            arrays = {name: self.executor.upload(tensor, graph.seed) for name, tensor in graph.sources.items()}
            self._resident = graph, arrays
        return self._resident[1]

    def _time_steps(self, plan: Plan, progress: Progress) -> dict[str, tuple[int, int]]:
        """A real pass, which stops at each new step to measure it on the data that reaches it.

        Returns the NaNs and Infs in each planned step's output.
        """
        rotate_bytes = ROTATE_L2S * self.card.l2_bytes
        values: dict[str, Array] = {}
        non_finite: dict[str, tuple[int, int]] = {}
        if plan.graph.is_model:
            rotate_bytes = min(rotate_bytes, footprint(plan))  # a model that fits L2 keeps its weights there
            values |= self._sources(plan.graph)
        for done, site in enumerate(plan.sites):
            progress(f"Timing {plan.id}", done, len(plan.sites))
            if not plan.graph.is_model:
                values |= self._site_sources(plan.graph, site)
            for stage in site.stages:
                if stage is site.steps or any(step not in self._timings for step in stage):
                    non_finite |= {step.name: self._visit(step, values, rotate_bytes) for step in stage}
            for name in site.last_uses:
                values.pop(name, None)  # a fused step's inner results never existed
        return non_finite

    def _visit(self, step: Step, values: dict[str, Array], rotate_bytes: int) -> tuple[int, int]:
        with nvtx.annotate(step.name):
            if step not in self._timings:
                inputs, candidates = [values[tensor.name] for tensor in step.inputs], self.executor.candidates(step)
                kernel, timing = time_step(self.card, step, candidates, inputs, rotate_bytes)
                self.executor.chosen[step], self._timings[step] = kernel, timing
                if step.backend == "hgemm" and len(candidates) > 1 and not timing.failure:
                    self.executor.own.remember(step, kernel.name)
            self._advance(step, values)
            return count_non_finite(CUPY, [values[tensor.name] for tensor in step.outputs])

    def _advance(self, step: Step, values: dict[str, Array]) -> None:
        outputs = self.executor.run(step, [values[tensor.name] for tensor in step.inputs])
        values.update({tensor.name: array for tensor, array in zip(step.outputs, outputs, strict=True)})

    def _site_sources(self, graph: Graph, site: Site) -> dict[str, Array]:
        tensors = (tensor for op in site.ops for tensor in op.inputs if tensor.name in graph.sources)
        return {tensor.name: self.executor.upload(tensor, graph.seed) for tensor in tensors}

    def _time_whole(self, plan: Plan) -> Timing:
        forward = self.forward_pass(plan)
        forward.run_annotated()
        with nvtx.annotate(f"graph replays: {plan.id}"):
            graph = Captured(self.card, forward.enqueue)
            kernels = len(graph.contents()[0])
            if any(self._timings[step].failure for step in plan.steps):
                return Timing(None, kernels)
            (sampled,) = time_bursts([graph], WHOLE_MODEL)
        return Timing(sampled.median_us, kernels, sampled.spread_us, sampled.clocks)

    def _annotate_list(self, plan: Plan) -> None:
        """A list has no pass to time, and need not fit in memory at once: its rows run under ranges one by one."""
        with nvtx.annotate(plan.id):
            for site in plan.sites:
                values = self._site_sources(plan.graph, site)
                with nvtx.annotate(site.ops[0].layer):
                    for step in site.steps:
                        with nvtx.annotate(step.name):
                            self._advance(step, values)
            self.card.stream.synchronize()
