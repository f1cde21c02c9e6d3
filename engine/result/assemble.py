"""A plan, its timing and its errors, put together as a variant of a result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Any

from engine.graph.ops import Gemm
from engine.graph.window_ops import Im2col
from engine.numerics.error_pass import PlanErrors, StepError
from engine.plan.memory import needs
from engine.plan.steps import Plan, Step, dtype_label
from engine.result.savings import savings, unknown_baselines
from engine.result.schema import (
    AllReduce,
    ConvolutionResult,
    ErrorCoverage,
    Figures,
    GemmShape,
    LayerResult,
    Memory,
    Roofline,
    Status,
    StepResult,
    Variant,
)
from engine.result.timing import PlanTiming, total
from engine.units import size_text

_NO_ERROR = StepError()


def assemble(plan: Plan, timing: PlanTiming, errors: PlanErrors | None) -> Variant:
    step_errors = errors.steps if errors else {}
    work = cache(partial(_work, timing=timing))  # once for all the layers that repeat it
    steps = [_step(plan, step, work(step), timing, step_errors.get(step.name, _NO_ERROR)) for step in plan.steps]
    totals = _totals(steps, timing.roofline)
    steps_time_us = totals["time_us"]
    if plan.graph.is_model:
        output = steps[-1]
        totals |= {"error": output.accumulated_error, "nan_count": output.nan_count, "inf_count": output.inf_count}
    if whole := timing.whole:
        totals |= _rates(steps, whole.time_us, timing.roofline)
        totals |= {"kernels": whole.kernels, "spread_us": whole.spread_us, "clocks": whole.clocks}
    memory, deployment = _memory(plan, timing), plan.graph.deployment
    all_reduce = AllReduce(count=deployment.all_reduces, bytes=deployment.all_reduce_bytes)
    return Variant(
        id=plan.id,
        backend=plan.backend,
        fusion=plan.fusion,
        dtype=dtype_label(plan.graph),
        device=timing.device,
        source=timing.source,
        notes=[*plan.graph.notes, *timing.notes, *_size_notes(memory, timing), *unknown_baselines(plan, timing)],
        steps_time_us=steps_time_us,
        sustained_time_us=timing.sustained.time_us if timing.sustained else None,
        sustained_clocks=timing.sustained.clocks if timing.sustained else None,
        summed_blocks=timing.summed_blocks,
        tokens_per_s=1e6 * deployment.tokens / totals["time_us"] if deployment.tokens and totals["time_us"] else None,
        memory_bytes=memory.total_bytes,
        memory=memory,
        all_reduce=all_reduce if all_reduce.count else None,
        convolutions=list(_convolutions(plan, timing)),
        roofline=timing.roofline,
        error_coverage=errors.coverage if errors else ErrorCoverage(description="The error pass did not run."),
        savings=list(savings(plan, timing)),
        layers=list(_layers(steps, timing)),
        steps=steps,
        **totals,
    )


def _step(plan: Plan, step: Step, work: StepResult, timing: PlanTiming, error: StepError) -> StepResult:
    if step.name in timing.non_finite and not (error.nan_count or error.inf_count):
        error = replace(error, nan_count=timing.non_finite[step.name][0], inf_count=timing.non_finite[step.name][1])
    own = {
        "name": step.name,
        "layer": step.layer,
        "covers": [op.name for op in step.ops],
        "count": plan.graph.counts.get(step.layer, 1),
        "status": "overflow" if work.status == "ok" and (error.nan_count or error.inf_count) else work.status,
        "notes": [*step.notes, *work.notes],
    }
    return work.model_copy(update=own | vars(error))


def _work(step: Step, timing: PlanTiming) -> StepResult:
    """What equal steps have in common."""
    timed, notes = timing.steps[step], []
    if timed.failure:
        notes.append(f"The kernel's output is wrong, so it has no time: {timed.failure}.")
    elif timed.tuning:
        notes += [f"{c.name} was passed over: {c.failure}." for c in timed.tuning.candidates if c.failure]
    compute_us, memory_us = _floors_us(step.useful_flops, step.bytes, step.dtype.name, timing.roofline)
    return StepResult(
        name=step.name,
        layer=step.layer,
        kind=step.kind,
        dtype=step.dtype.name,
        ops=[op.label for op in step.ops],
        backend=step.backend,
        gemm=_shape(step.gemm),
        source=timing.source,
        status="wrong" if timed.failure else "ok",
        kernels=timed.kernels,
        kernel_names=None if timed.kernel_names is None else list(timed.kernel_names),
        other_nodes=timed.other_nodes,
        spread_us=timed.spread_us,
        clocks=timed.clocks,
        tuning=timed.tuning,
        flops=step.flops,
        useful_flops=step.useful_flops,
        bytes=step.bytes,
        intensity=step.useful_flops / step.bytes,
        bound="compute" if compute_us > memory_us else "memory",
        buffer_bytes=step.outputs[0].nbytes if isinstance(step.ops[0], Im2col) else None,
        notes=notes,
        **_per_time(step.useful_flops, max(compute_us, memory_us), timed.time_us),
    )


def _floors_us(flops: int, nbytes: int, dtype: str, roofline: Roofline) -> tuple[float, float]:
    return flops / roofline.peak_tflops[dtype] / 1e6, nbytes / roofline.bandwidth_gbs / 1e3


def _per_time(flops: int, floor_us: float, time_us: float | None) -> dict[str, Any]:
    if not time_us:
        return {"time_us": None, "tflops": None, "roofline_share": None}
    return {"time_us": time_us, "tflops": flops / time_us / 1e6, "roofline_share": floor_us / time_us}


def _rates(steps: Sequence[StepResult], time_us: float | None, roofline: Roofline) -> dict[str, Any]:
    """Several steps' share of the roofline is the sum of their floors over their time.

    A step that beats its floor, by working in L2, counts as at it: it must not hide what the others waste.
    """

    def floor_us(step: StepResult) -> float:
        floors = _floors_us(step.useful_flops or 0, step.bytes or 0, step.dtype or "", roofline)
        return step.count * min(max(floors), step.time_us or 0)

    return _per_time(_weighted(steps, "useful_flops"), sum(map(floor_us, steps)), time_us)


def _weighted(steps: Sequence[StepResult], field: str) -> Any:
    return total(None if getattr(step, field) is None else getattr(step, field) * step.count for step in steps)


def _worst_status(parts: Iterable[Figures]) -> Status:
    statuses = {part.status for part in parts}
    return "wrong" if "wrong" in statuses else "overflow" if "overflow" in statuses else "ok"


def _totals(steps: Sequence[StepResult], roofline: Roofline) -> dict[str, Any]:
    totals = {field: _weighted(steps, field) for field in ("spread_us", "kernels", "flops", "useful_flops", "bytes")}
    errors = [step.error for step in steps if step.error is not None]
    return totals | {
        **_rates(steps, _weighted(steps, "time_us"), roofline),
        "clocks": min((step.clocks for step in steps if step.clocks), key=lambda c: c.sm_mhz, default=None),
        "intensity": totals["useful_flops"] / totals["bytes"],
        "error": max(errors) if len(errors) == len(steps) else None,
        "nan_count": total(step.nan_count for step in steps),
        "inf_count": total(step.inf_count for step in steps),
        "status": _worst_status(steps),
    }


def _layers(steps: Sequence[StepResult], timing: PlanTiming) -> Iterator[LayerResult]:
    for name, group in groupby(steps, key=lambda step: step.layer):
        members = list(group)
        totals = _totals(members, timing.roofline)
        yield LayerResult(name=name, source=timing.source, accumulated_error=members[-1].accumulated_error, **totals)


def _memory(plan: Plan, timing: PlanTiming) -> Memory:
    needed = needs(plan)
    return Memory(
        weights_bytes=needed.weights,
        cache_bytes=needed.cache,
        activations_bytes=needed.activations,
        device_bytes=timing.memory_bytes,
        fits=needed.total <= timing.memory_bytes,
    )


def _size_notes(memory: Memory, timing: PlanTiming) -> Iterator[str]:
    if not memory.fits:
        needed, available = size_text(memory.total_bytes), size_text(memory.device_bytes)
        yield f"It does not fit: it needs {needed}, and {timing.device} has {available}."
        if timing.whole and not timing.summed_blocks:
            yield "It could be measured whole all the same, as the weights that this pass does not read were left out."
    if timing.summed_blocks:
        yield (
            f"Measured one distinct block at a time and summed, as the GPU had no room for the whole: each of the "
            f"{timing.summed_blocks} was replayed alone on drawn inputs. There is no sustained time."
        )


def _convolutions(plan: Plan, timing: PlanTiming) -> Iterator[ConvolutionResult]:
    """Both sides are the bare convolution, without its bias or activation."""
    unfused = {site.ops[0].name: (site.rewrites[0].before if site.rewrites else site.steps)[0] for site in plan.sites}
    for op in plan.graph.convolutions if timing.convolutions else ():
        im2col, cudnn = unfused.get(f"{op.name}.im2col"), timing.convolutions[op.name]
        yield ConvolutionResult(
            site=op.name,
            layer=op.layer,
            kernel=list(op.window.kernel),
            gemm=_shape(unfused[op.name].gemm),
            source=timing.source,
            im2col_us=timing.steps[im2col].time_us if im2col else 0.0,
            gemm_us=timing.steps[unfused[op.name]].time_us,
            cudnn_us=cudnn.time_us,
            cudnn_kernels=None if cudnn.kernel_names is None else list(cudnn.kernel_names),
            reason=cudnn.untimed or (cudnn.failure and f"cuDNN's output is wrong: {cudnn.failure}"),
        )


def _shape(gemm: Gemm | None) -> GemmShape | None:
    return GemmShape(**{field: getattr(gemm, field) for field in GemmShape.model_fields}) if gemm else None
