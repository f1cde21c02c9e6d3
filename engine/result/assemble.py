"""A plan, its timing and its errors, put together as a variant of a result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar

from engine.graph.ops import Im2col
from engine.numerics.error_pass import PlanErrors, StepError
from engine.plan.memory import footprint
from engine.plan.steps import Plan, Step, dtype_label
from engine.result.schema import (
    ErrorCoverage,
    Figures,
    GemmShape,
    LayerResult,
    Outcome,
    Roofline,
    Saving,
    SiteCost,
    Status,
    StepResult,
    Variant,
)
from engine.result.timing import PlanTiming

Number = TypeVar("Number", int, float)

_SAME_WITHIN = 0.01  # of a site's time; a smaller difference does not repeat from run to run


def assemble(plan: Plan, timing: PlanTiming, errors: PlanErrors | None) -> Variant:
    step_errors = errors.steps if errors else {}
    steps = [_step(plan, step, timing, step_errors.get(step.name, StepError())) for step in plan.steps]
    totals = _totals(steps, timing.roofline)
    steps_time_us = totals["time_us"]
    if plan.graph.is_model:
        output = steps[-1]
        totals |= {"error": output.accumulated_error, "nan_count": output.nan_count, "inf_count": output.inf_count}
    if whole := timing.whole:
        totals |= _rates(steps, whole.time_us, timing.roofline)
        totals |= {"kernels": whole.kernels, "spread_us": whole.spread_us, "clocks": whole.clocks}
    return Variant(
        id=plan.id,
        backend=plan.backend,
        fusion=plan.fusion,
        dtype=dtype_label(plan.graph),
        device=timing.device,
        source=timing.source,
        notes=[*plan.graph.notes, *timing.notes, *_wrong_baselines(plan, timing)],
        steps_time_us=steps_time_us,
        sustained_time_us=timing.sustained.time_us if timing.sustained else None,
        sustained_clocks=timing.sustained.clocks if timing.sustained else None,
        memory_bytes=footprint(plan),
        roofline=timing.roofline,
        error_coverage=errors.coverage if errors else ErrorCoverage(description="The error pass did not run."),
        savings=list(_savings(plan, timing)),
        layers=list(_layers(steps, timing)),
        steps=steps,
        **totals,
    )


def _wrong_baselines(plan: Plan, timing: PlanTiming) -> Iterator[str]:
    """Wrong steps that are not the plan's own, and so have no entry to carry the reason."""
    planned = set(plan.steps)
    for step, timed in timing.steps.items():
        if timed.failure and step not in planned:
            ops = "+".join(op.label for op in step.ops)
            yield f"{step.name} as {ops} is wrong, so the savings against it are unknown: {timed.failure}."


def _step(plan: Plan, step: Step, timing: PlanTiming, error: StepError) -> StepResult:
    timed, gemm = timing.steps[step], step.gemm
    notes = list(step.notes)
    if step.name in timing.non_finite and not (error.nan_count or error.inf_count):
        error = replace(error, nan_count=timing.non_finite[step.name][0], inf_count=timing.non_finite[step.name][1])
    status: Status = "overflow" if error.nan_count or error.inf_count else "ok"
    if timed.failure:
        status = "wrong"
        notes.append(f"The kernel's output is wrong, so it has no time: {timed.failure}.")
    elif timed.tuning:
        notes += [f"{c.name} was passed over: {c.failure}." for c in timed.tuning.candidates if c.failure]
    compute_us, memory_us = _floors_us(step.flops, step.bytes, step.dtype.name, timing.roofline)
    return StepResult(
        name=step.name,
        layer=step.layer,
        kind=step.kind,
        dtype=step.dtype.name,
        ops=[op.label for op in step.ops],
        covers=[op.name for op in step.ops],
        gemm=GemmShape(**{field: getattr(gemm, field) for field in GemmShape.model_fields}) if gemm else None,
        count=plan.graph.counts.get(step.layer, 1),
        source=timing.source,
        status=status,
        kernels=timed.kernels,
        kernel_names=None if timed.kernel_names is None else list(timed.kernel_names),
        other_nodes=timed.other_nodes,
        spread_us=timed.spread_us,
        clocks=timed.clocks,
        tuning=timed.tuning,
        flops=step.flops,
        useful_flops=step.flops,  # batched GEMMs compute the masked half too
        bytes=step.bytes,
        intensity=step.flops / step.bytes,
        bound="compute" if compute_us > memory_us else "memory",
        buffer_bytes=step.outputs[0].nbytes if isinstance(step.ops[0], Im2col) else None,
        notes=notes,
        **_per_time(step.flops, max(compute_us, memory_us), timed.time_us),
        **vars(error),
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


def _total(values: Iterable[Number | None]) -> Number | None:
    """A sum with an unknown term is unknown."""
    terms = list(values)
    known = [term for term in terms if term is not None]
    return sum(known) if len(known) == len(terms) else None


def _weighted(steps: Sequence[StepResult], field: str) -> Any:
    return _total(None if getattr(step, field) is None else getattr(step, field) * step.count for step in steps)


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
        "nan_count": _total(step.nan_count for step in steps),
        "inf_count": _total(step.inf_count for step in steps),
        "status": _worst_status(steps),
    }


def _layers(steps: Sequence[StepResult], timing: PlanTiming) -> Iterator[LayerResult]:
    for name, group in groupby(steps, key=lambda step: step.layer):
        members = list(group)
        totals = _totals(members, timing.roofline)
        yield LayerResult(name=name, source=timing.source, accumulated_error=members[-1].accumulated_error, **totals)


def _savings(plan: Plan, timing: PlanTiming) -> Iterator[Saving]:
    for site in plan.sites:
        for rewrite in site.rewrites:
            before, after = _site_cost(rewrite.before, timing), _site_cost(rewrite.after, timing)
            yield Saving(
                rule=rewrite.rule,
                site=site.ops[0].name,
                layer=site.ops[0].layer,
                count=plan.graph.counts.get(site.ops[0].layer, 1),
                source=timing.source,
                outcome="not_fused" if rewrite.refusal else _outcome(before, after),
                reason=rewrite.refusal,
                before=before,
                after=after,
            )


def _site_cost(steps: Sequence[Step], timing: PlanTiming) -> SiteCost:
    timed = [timing.steps[step] for step in steps]
    return SiteCost(
        steps=[[op.label for op in step.ops] for step in steps],
        time_us=_total(part.time_us for part in timed),
        spread_us=_total(part.spread_us for part in timed),
        kernels=sum(part.kernels for part in timed),
        bytes=sum(step.bytes for step in steps),
        status="wrong" if any(part.failure for part in timed) else "ok",
    )


def _outcome(before: SiteCost, after: SiteCost) -> Outcome:
    if before.time_us is None or after.time_us is None:
        return "unknown"
    noise_us = max(_SAME_WITHIN * before.time_us, before.spread_us or 0, after.spread_us or 0)
    if abs(before.time_us - after.time_us) <= noise_us:
        return "same"
    return "faster" if after.time_us < before.time_us else "slower"
