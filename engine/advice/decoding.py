"""A model that spends its time reading weights: more rows for each read, or fewer bytes to read."""

from collections.abc import Iterator

from engine.advice.difference import Difference, time_us
from engine.advice.schema import Item
from engine.advice.trials import Trials, is_worthwhile, set_options
from engine.errors import InputError, MachineError
from engine.result.schema import Skipped, Variant
from engine.workload.schema import Workload, with_dtype

_FEW_ROWS = 128
_WEIGHT_BOUND_SHARE = 0.25


def weight_bound_share(variant: Variant) -> float:
    """Of its time, in GEMMs of few rows; or 0 if that is too little to advise on."""
    thin = [s for s in variant.steps if s.gemm and s.gemm.m <= _FEW_ROWS and s.bound in ("memory", "launch")]
    share = time_us(thin) / time_us(variant.steps)
    return share if share >= _WEIGHT_BOUND_SHARE else 0


def _why(trials: Trials) -> str:
    return f"{weight_bound_share(trials.before):.0%} of the time is in GEMMs of few rows, which wait for their weights"


def larger_batch(trials: Trials, batch: int) -> Iterator[Item]:
    changes = {"batch": 2 * batch}
    if found := trials.resized(changes):
        longer = -found.saved_us / time_us(trials.before.steps)
        change = f"double the batch to {2 * batch}, so that a pass takes {longer:.0%} longer for twice the work"
        yield found.item(2, cause="memory", why=_why(trials), change=change, options=set_options(changes))


def fp8(trials: Trials, has_error: bool) -> Iterator[Item]:
    backend, fusion = trials.strategy
    if trials.before.dtype not in ("fp16", "bf16"):
        return
    backend = backend if backend == "best" else "cublaslt"
    found = trials.tried("FP8", with_dtype(trials.workload, "fp8"), (backend, fusion))
    parts = [part for part in found if any(step.dtype == "fp8" for step in part.after)]
    if not parts:
        return
    item = Difference.sum(parts).item(
        cause="memory",
        why=_why(trials),
        change="keep the weights in FP8, and quantise each GEMM's input",
        options=["--dtype", "fp8", "--backend", backend, "--fusion", fusion],
        keeps_function=False,
    )
    if has_error and is_worthwhile(item, trials.total_us):
        try:
            _add_errors(
                item, trials, [(trials.given, trials.strategy), (with_dtype(trials.given, "fp8"), (backend, fusion))]
            )
        except (InputError, MachineError, MemoryError) as error:
            trials.notes.append(f"FP8's error is unknown: {error}.")
    yield item


def _add_errors(item: Item, trials: Trials, sides: list[tuple[Workload, tuple[str, str]]]) -> None:
    plans = []
    for workload, strategy in sides:
        if isinstance(run := trials.run(workload, strategy), Skipped):
            raise MachineError(run.reason)
        plans.append((workload, run.plan))
    before, after = trials.device.errors(plans, trials.progress)
    if before.error is not None and after.error is not None:
        item.error_before, item.error_after, item.error_of = before.error, after.error, "the output"
        return
    reached = [
        name for name, step in after.steps.items() if step.accumulated_error is not None and name in before.steps
    ]
    if not reached:
        raise MachineError(after.coverage.description)
    item.error_before, item.error_after = (side.steps[reached[-1]].accumulated_error for side in (before, after))
    item.error_of = reached[-1]
