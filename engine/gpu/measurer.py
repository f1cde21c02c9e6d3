"""The measurer plans and times variants on one GPU."""

import gc
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import nvtx

from engine.backends import BEST
from engine.backends.cublaslt.library import has_finer_scales
from engine.backends.registry import ALL_BACKENDS
from engine.base.arrays import Array, NonFinite
from engine.base.capabilities import HOPPER
from engine.base.dtypes import DType
from engine.base.errors import MachineError, first_line
from engine.base.progress import Progress, silent
from engine.base.units import size_text
from engine.base.weight_formats import FP8_BLOCK
from engine.cuda.context import GpuContext
from engine.cuda.driver import retain_context
from engine.cuda.libraries import compiler_warnings
from engine.gpu.ceilings import Ceilings
from engine.gpu.executor import GpuExecutor
from engine.gpu.forward import ForwardPass
from engine.gpu.in_pass import InPassTimer
from engine.gpu.list_load import sustain_list
from engine.gpu.step_timer import SCRATCH_BYTES, StepTimer
from engine.gpu.sustained import ContinuousLoad
from engine.gpu.timer import RIVAL_MODELS, WHOLE_MODEL, CapturedGraph, time_bursts
from engine.graph.graph import OPTIMIZER_LAYER, Graph
from engine.ops.gemm import norm_after
from engine.plan.blocks import Block, block_plans, distinct_blocks
from engine.plan.memory import lay_out, measuring_footprint, peak_bytes
from engine.plan.planner import Target, make_plan
from engine.plan.steps import Plan, Step
from engine.plan.timing import PlanTiming, Timing
from engine.result.schema import EAGER, Roofline
from engine.result.specs import short_name

_VENDOR_HANDICAP = 1.12  # a vendor's kernel can win by a tenth alone, and still lose within a model
_NORM_HANDICAP = 1.15  # a norm that is timed alone finds more in L2 than it does within a model
_SLOW_TO_DRAW = 1 << 26  # elements, which take the host over half a second to draw and upload
_ONE_MICRO_BATCH = (
    "One micro-batch was timed with the optimizer. Each other counts as that, less the optimizer's own time."
)


def _is_ours(step: Step) -> bool:
    return not step.backend or ALL_BACKENDS[step.backend].is_ours


class Measurer:
    def __init__(self, index: int) -> None:
        try:
            self.context = GpuContext(index)
            retain_context(index)
            with self.context.active():
                self.executor = GpuExecutor(self.context)
        except RuntimeError as error:  # CUDA's own errors, and a library that cannot be found
            raise MachineError(first_line(error)) from None
        self.capability = self.context.capability
        self.block_formats = frozenset[DType]([FP8_BLOCK] if self.capability == HOPPER and has_finer_scales() else [])
        self.target = Target(self.capability, self._veto)
        self.ceilings = Ceilings(self.context, self.executor)
        self._step_timer = StepTimer(self.context, self.executor)
        self._in_pass_timer = InPassTimer(self.context)
        self._load = ContinuousLoad(self.context)
        self._resident: tuple[Graph, dict[str, Array]] | None = None

    def environment(self) -> dict[str, Any]:
        return self.context.describe()

    def warnings(self) -> list[str]:
        warnings = self.context.monitor.warnings()
        return warnings + compiler_warnings() if self.capability == HOPPER else warnings

    def prepare(self, graph: Graph, backend: str, fusion: str) -> None:
        with self.context.active():
            steps = make_plan(graph, backend, fusion, Target(self.capability)).distinct_steps
            self.executor.compile_ahead(filter(_is_ours, steps))

    def plan(self, graph: Graph, backend: str, fusion: str, progress: Progress = silent) -> Plan:
        if fusion == EAGER:
            return make_plan(graph, backend, fusion)
        with self.context.active():
            self._blocks(make_plan(graph, backend, fusion, Target(self.capability)))  # before a library is asked
            plan = make_plan(graph, backend, fusion, self.target)
            if backend != BEST:
                return plan
            with nvtx.annotate(f"rivals: {plan.id}"):
                blocks = self._blocks(plan)
                for block in blocks:
                    if any(step not in self._step_timer.timings for step in block.plan.distinct_steps):
                        self._step_timer.time(block.plan, self.sources(block.plan.graph), progress)
                mixed = make_plan(graph, backend, fusion, self.target, partial(map, self._cost_us))
                if not graph.is_model or blocks[0].plan is not plan:
                    return mixed
                ours = make_plan(graph, backend, fusion, self.target, partial(map, self._favouring_ours))
                return self._faster(mixed, ours)

    def time(self, plan: Plan, progress: Progress) -> PlanTiming:
        non_finite: dict[str, NonFinite] = {}
        with self.context.active():
            with nvtx.annotate("roofline ceilings"):
                roofline = self.ceilings.roofline(plan.graph.dtypes)
            if plan.is_eager:
                return self._time_eager(plan, roofline)
            blocks, passes = self._blocks(plan), []
            for block in blocks:
                with nvtx.annotate(f"steps alone: {plan.id}"):
                    non_finite |= self._step_timer.time(block.plan, self.sources(block.plan.graph), progress)
                if plan.graph.is_model:
                    passes.append((self._time_whole(block.plan), block.count))
                else:
                    self._step_timer.annotate_list(plan)
            convolutions = {}
            with nvtx.annotate("cuDNN convolutions"):
                for done, op in enumerate(plan.graph.convolutions):
                    progress("Timing cuDNN's convolutions", done, len(plan.graph.convolutions))
                    convolutions[op.name] = self._step_timer.time_convolution(op, plan.graph.seed)
        return PlanTiming(
            source="measured",
            device=short_name(self.context.name),
            memory_bytes=self.context.memory_bytes,
            roofline=roofline,
            steps={step: self._step_timer.timings[step] for step in plan.distinct_steps},
            whole=self._with_micro_batches(plan, Timing.sum(passes)) if passes else None,
            summed_blocks=None if blocks[0].plan is plan else len(blocks),
            convolutions=convolutions,
            non_finite=non_finite,
            notes=(_ONE_MICRO_BATCH,) if plan.graph.passes > 1 else (),
        )

    def _with_micro_batches(self, plan: Plan, once: Timing) -> Timing:
        """A replay has one micro-batch and the optimizer. Add the others, each as a replay less the optimizer."""
        others = plan.graph.passes - 1
        if not others:
            return once
        updates = [(self._step_timer.timings[step], -others) for step in plan.steps if step.layer == OPTIMIZER_LAYER]
        summed = Timing.sum([(once, others + 1), *updates])
        return replace(summed, spread_us=once.spread_us and once.spread_us * (others + 1), clocks=once.clocks)

    def _time_eager(self, plan: Plan, roofline: Roofline) -> PlanTiming:
        from engine.gpu.eager_timer import time_eager

        self._resident = None
        if (needed := peak_bytes(plan)) > (free := self.context.free_bytes()):
            raise MachineError(
                f"PyTorch needs {size_text(needed)} of GPU memory for it, and {self.context.name} has "
                f"{size_text(free)} free; record a smaller example, or predict it with --device h100"
            )
        with nvtx.annotate(f"eager passes: {plan.id}"):
            found = time_eager(plan, self.sources(plan.graph))
        return PlanTiming(
            source="measured",
            device=short_name(self.context.name),
            memory_bytes=self.context.memory_bytes,
            roofline=roofline,
            steps=found.steps,
            in_pass_us=found.in_pass_us,
            whole=found.whole,
            host_time_us=found.host_us,
            non_finite=found.non_finite,
            notes=found.notes,
        )

    def in_pass(self, plan: Plan, timing: PlanTiming) -> dict[str, float]:
        """A model that was summed from its blocks has each step's time within its block."""
        assert timing.whole and timing.whole.time_us
        with self.context.active(), nvtx.annotate(f"steps in the pass: {plan.id}"):
            found: dict[tuple[Step, ...], list[float]] = {}
            times_us: list[float] = []
            for part in block_plans(plan) if timing.summed_blocks else [plan]:
                if part.steps not in found:
                    pass_us = sum(timing.steps[step].time_us or 0 for step in part.steps)
                    found[part.steps] = self._in_pass_timer.time(self.forward_pass(part), pass_us)
                times_us += found[part.steps]
        return {step.name: time_us for step, time_us in zip(plan.steps, times_us, strict=True)}

    def sustain(self, plan: Plan, with_energy: bool = False) -> Timing:
        with self.context.active(), nvtx.annotate(f"sustained load: {plan.id}"):
            if not plan.graph.is_model:
                return sustain_list(self.context, self.executor, self._load, plan, self._step_timer.timings)
            forward = self.forward_pass(plan)
            graph = CapturedGraph(self.context, forward.enqueue)
            (sampled,), power_w = self._load.time([(graph, 1.0)], with_energy)
            once = Timing(sampled.median_us, len(graph.contents()[0]), sampled.spread_us, sampled.clocks)
        whole = self._with_micro_batches(plan, once)
        return replace(whole, energy_j=power_w and whole.time_us and power_w * whole.time_us / 1e6)

    def close(self) -> None:
        self._resident = None
        with suppress(MachineError), self.context.active():  # after a fault, which must not cost what was measured
            self.executor.close()
            self.context.release_cached_memory()

    def forward_pass(self, plan: Plan) -> ForwardPass:
        return ForwardPass(plan, self.executor, self.sources(plan.graph))

    def sources(self, graph: Graph) -> dict[str, Array]:
        """Return a model's input and weights, which stay on the GPU for the variants that share its graph."""
        if not graph.is_model:
            return {}
        if self._resident is None or self._resident[0] is not graph:
            self._resident = None
            is_large = sum(tensor.size for tensor in graph.sources.values()) > _SLOW_TO_DRAW
            upload = partial(self.executor.upload_source, graph, quickly=is_large)
            self._resident = graph, {name: upload(tensor) for name, tensor in graph.sources.items()}
        return self._resident[1]

    def _veto(self, step: Step) -> str | None:
        if not step.backend or _is_ours(step) or self.executor.candidates(step):
            return None
        return self.executor.library(step.backend).why_none(step)

    def _cost_us(self, step: Step) -> float:
        """A wrong kernel of ours is a fault to show, and not one for `best` to work around."""
        timing = self._step_timer.timings[step]
        if timing.time_us is None:
            return -1e30 if timing.failure and _is_ours(step) else math.inf
        return timing.time_us

    def _favouring_ours(self, step: Step) -> float:
        if step.gemm and norm_after(step):
            return self._cost_us(step) / _NORM_HANDICAP
        return self._cost_us(step) * (1 if _is_ours(step) else _VENDOR_HANDICAP)

    def _faster(self, *plans: Plan) -> Plan:
        """Return the plan whose whole pass is faster, since a step timed alone hides what PDL overlaps."""
        timings = (self._step_timer.timings[step] for plan in plans for step in plan.steps)
        if plans[0].steps == plans[1].steps or any(timing.time_us is None for timing in timings):
            return plans[0]
        if sum(lay_out(plan).nbytes for plan in plans) > self.context.free_bytes():
            return plans[0]
        passes = [self.forward_pass(plan) for plan in plans]
        times = time_bursts([CapturedGraph(self.context, forward.enqueue) for forward in passes], RIVAL_MODELS)
        return min(zip(plans, times, strict=True), key=lambda pair: pair[1].median_us)[0]

    def _blocks(self, plan: Plan) -> list[Block]:
        """Return the whole plan if the GPU has room for it, and otherwise its distinct blocks.

        A block's bursts are shorter than a whole pass's, so the power limit costs their sum less than it would the
        model.
        """
        held = sum(array.nbytes for array in self._resident[1].values()) if self._resident else 0
        needed, blocks = measuring_footprint(plan) + SCRATCH_BYTES, [Block(plan, 1)]
        if needed > self.context.free_bytes() + held:
            gc.collect()  # the traceback of a variant that failed can hold its arrays in a cycle
        free = self.context.free_bytes() + held
        if needed > free and plan.graph.is_model:
            blocks = distinct_blocks(plan)
            needed = max(measuring_footprint(block.plan) for block in blocks) + SCRATCH_BYTES
        if needed > free:
            least = ", even a block at a time" if plan.graph.is_model else ""
            raise MachineError(
                f"measuring it needs {size_text(needed)} of GPU memory{least}, and {self.context.name} has "
                f"{size_text(free)} free; make it smaller with --set, or predict it with --device h100"
            )
        return blocks

    def _time_whole(self, plan: Plan) -> Timing:
        forward = self.forward_pass(plan)
        forward.run_annotated()
        with nvtx.annotate(f"graph replays: {plan.id}"):
            graph = CapturedGraph(self.context, forward.enqueue)
            kernels = len(graph.contents()[0])
            if any(self._step_timer.timings[step].failure for step in plan.steps):
                return Timing(None, kernels)
            (sampled,) = time_bursts([graph], WHOLE_MODEL)
        return Timing(sampled.median_us, kernels, sampled.spread_us, sampled.clocks)
