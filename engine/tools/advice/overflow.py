"""Advice on an overflow to Inf or NaN comes first, since no time matters until the output is right."""

from collections.abc import Iterator
from typing import NamedTuple

from engine.analysis.error_summary import overflow_text
from engine.base.dtypes import BF16, DTYPES, FP16, FULL_SUMS
from engine.plan.planner import USUAL
from engine.result.advice import OVERFLOW, Item
from engine.result.programs import is_eager
from engine.result.schema import Variant
from engine.runner.runs import Run, Strategy, with_errors
from engine.tools.advice.difference import Difference
from engine.tools.advice.trials import Trials, variant_of
from engine.workload.schema import Workload, with_dtype, without_real_values

_NO_CURE = "scale its inputs or weights down, and look for Inf or NaN among them"


class _Cure(NamedTuple):
    change: str
    options: list[str]
    workload: Workload
    strategy: Strategy


def can_overflow(workload: Workload, variant: Variant) -> bool:
    """Tell whether an overflow is possible. Drawn values of the usual size stay far within every range but fp16's."""
    is_drawn = workload == without_real_values(workload) and workload.input_scale == 1
    return not is_drawn or _has_fp16(variant)


def _has_fp16(variant: Variant) -> bool:
    return FP16.name in {variant.dtype, *(step.dtype for step in variant.steps)}


def overflow_item(variant: Variant, workload: Workload, trials: Trials | None, has_error: bool) -> Item:
    """Return the smallest change that is seen to cure the overflow, or else the likeliest, and say which it is."""
    step = next((each for each in variant.steps if each.status == "overflow"), None)
    why = overflow_text(step) if step else "its output has Inf or NaN"
    item = Item(
        cause=OVERFLOW,
        why=why,
        change=f"{_NO_CURE}, since no dtype has a wider range",
        steps=[step.name] if step else [],
        source=variant.source,
        before_us=variant.time_us or 0,
        after_us=variant.time_us or 0,
        uncertainty_us=0,
    )
    cures = list(_cures(variant, workload, trials.device.capability if trials else BF16.min_capability))
    if not cures:
        return item
    before, tried = _tried(trials, workload, cures, has_error) if trials else (None, [])
    # Where the overflow did not recur, as beyond the error pass's reach, a finite output shows nothing.
    is_checked = before is not None and before.status == "overflow" and bool(tried)
    if is_checked:
        tried = [(cure, after) for cure, after in tried if after.status == "ok"]
        if not tried:
            item.change = f"{_NO_CURE}, since it overflows in a wider dtype too"
            return item
    cure, after = (tried[0] if is_checked else tried[-1]) if tried else (cures[-1], None)
    outcome = "which was tried and stays finite" if is_checked else "which should cure it but was not checked"
    words = {"change": f"{cure.change}, {outcome}", "options": cure.options, "steps": item.steps}
    if before and after:
        item = Difference(before.steps, after.steps).item(cause=OVERFLOW, why=why, change=cure.change)
    return item.model_copy(update=words)


def _cures(variant: Variant, workload: Workload, capability: int) -> Iterator[_Cure]:
    """Yield the possible cures, with the smaller change first and the surer one last."""
    backend, fusion = str(variant.backend), str(variant.fusion)
    summed = workload.model_copy(update={"accumulate": FULL_SUMS})
    sums = [] if workload.accumulate == FULL_SUMS else ["--accumulate", FULL_SUMS]
    if sums:
        yield _Cure("sum the GEMMs' products in fp32", sums, summed, (backend, fusion))
    is_scaled = any(step.dtype in DTYPES and DTYPES[step.dtype].scales for step in variant.steps)
    if _has_fp16(variant) or is_scaled:
        has_bf16 = capability >= BF16.min_capability
        dtype, backend = ("bf16", backend) if has_bf16 else ("fp32", backend if is_eager(variant) else USUAL[0])
        options = ["--dtype", dtype, "--backend", backend, "--fusion", fusion, *sums]
        yield _Cure(f"run it in {dtype}", options, with_dtype(summed, dtype), (backend, fusion))


def _tried(
    trials: Trials, workload: Workload, cures: list[_Cure], has_error: bool
) -> tuple[Variant | None, list[tuple[_Cure, Variant]]]:
    """Run the variant and each cure that can run. A GPU counts Inf and NaN even without the error pass."""
    base = trials.run(workload, trials.strategy)
    if not isinstance(base, Run):
        return None, []
    outcomes = [(cure, trials.run(cure.workload, cure.strategy)) for cure in cures]
    ran = [(cure, run) for cure, run in outcomes if isinstance(run, Run)]
    runs = [base, *(run for _, run in ran)]
    if has_error:
        runs = with_errors(runs, trials.device, trials.progress)
    before, *afters = map(variant_of, runs)
    return before, [(cure, after) for (cure, _), after in zip(ran, afters, strict=True) if after.status != "wrong"]
