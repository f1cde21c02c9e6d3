"""This module tries another dtype for the GEMMs, and finds the error that a narrower one costs."""

from collections.abc import Iterator

from engine.backends.registry import BACKENDS
from engine.base.capabilities import HOPPER
from engine.base.dtypes import FP8, FULL_SUMS
from engine.base.errors import InputError, MachineError
from engine.base.training_fields import trains
from engine.plan.planner import USUAL
from engine.result.advice import Item
from engine.result.parallel import own_steps
from engine.result.schema import Skipped, Variant
from engine.runner.runs import Strategy
from engine.tools.advice.difference import time_us
from engine.tools.advice.sizes import weight_bound_cause
from engine.tools.advice.trials import Trials, set_options
from engine.workload.schema import GemmList, Workload, with_dtype

TF32_CAUSE = "fp32 GEMMs leave the tensor cores unused"
_FASTEST = "best", "full"
_BUSY_SHARE = 0.5


def narrower(trials: Trials, has_error: bool) -> Iterator[Item]:
    """Try TF32 in place of fp32, and FP8 and int4 in place of 16 bits only where the time goes on reading weights.

    FP8 and int4 have no backward pass, so they are not tried for a training step.
    """
    dtype = trials.before.dtype
    if dtype == "fp32":
        yield from _in_dtype(trials, has_error, "tf32", "precision", TF32_CAUSE, "multiply in TF32")
    elif dtype in ("fp16", "bf16") and not trains(trials.workload) and (why := weight_bound_cause(trials.before)):
        change = "keep the weights in FP8 on cuBLASLt, and quantise each GEMM's input"
        yield from _in_dtype(trials, has_error, "fp8", "memory", why, change)
        if trials.device.capability == HOPPER:
            change = "keep the weights in int4" + ", and fuse every step" * (trials.strategy != _FASTEST)
            yield from _in_dtype(trials, has_error, "int4", "memory", why, change, _FASTEST)
    else:
        yield from _tf32_rows(trials, has_error)


def untried_fp8(trials: Trials) -> Iterator[str]:
    """Say that FP8 may still pay where most of the time is the tensor cores' work, for which it is not tried."""
    before = trials.before
    has_fp8 = before.dtype in ("fp16", "bf16") and trials.device.capability >= FP8.min_capability
    if not has_fp8 or trains(trials.workload) or weight_bound_cause(before):
        return
    busy = [step for step in before.steps if step.gemm and step.bound == "compute"]
    if time_us(busy) > _BUSY_SHARE * time_us(own_steps(before)):
        yield (
            "FP8 is tried only where GEMMs wait for their weights, but it can speed up large GEMMs too. To see its "
            f"gain and its error, run with --backend best --dtype {before.dtype},fp8."
        )


def unquantised(trials: Trials) -> Iterator[Item]:
    """Try 16 bits for weights or a cache that are expanded to them even under every fusion of every backend."""
    if not _expanded(trials.before) or not (fused := trials.after("every fusion", trials.workload, _FASTEST)):
        return
    own, expanded = trials.workload.activation_dtype.name, _expanded(fused)
    tried = {
        "weights": (_in(trials.workload, own), ["--dtype", own]),
        "KV cache": (trials.workload.model_copy(update={"kv_dtype": None}), set_options({"kv_dtype": "auto"})),
    }
    for what, (workload, options) in tried.items():
        if what in expanded and (found := trials.differing(f"the {what} in {own}", workload)):
            why, change = f"a step expands the {what} to 16 bits", f"keep the {what} in {own}, which takes more memory"
            item = found.item(cause="memory", why=why, change=change, options=options, keeps_function=False)
            if trials.keeps(item):
                yield item


def _expanded(variant: Variant) -> set[str]:
    return {"weights" if step.weight_format else "KV cache" for step in variant.steps if step.kind == "dequantise"}


def _in_dtype(
    trials: Trials, has_error: bool, dtype: str, cause: str, why: str, change: str, strategy: Strategy | None = None
) -> Iterator[Item]:
    backend, fusion = strategy or trials.strategy
    if not strategy and dtype not in BACKENDS[backend].dtypes:  # `best` keeps a backend's own fusions, if it has any
        backend = USUAL[0] if BACKENDS[backend].default_fusion == "none" else "best"
    found = trials.differing(dtype, _in(trials.workload, dtype), (backend, fusion))
    options = ["--dtype", dtype, "--backend", backend, "--fusion", fusion]
    if trials.workload.accumulate != FULL_SUMS:
        options += ["--accumulate", FULL_SUMS]
    item = found and found.item(cause=cause, why=why, change=change, options=options, keeps_function=False)
    if item and trials.keeps(item):
        if has_error:
            try_errors(item, trials, trials.original, dtype, (backend, fusion))
        yield item


def _tf32_rows(trials: Trials, has_error: bool) -> Iterator[Item]:
    """Try TF32 in the fp32 rows of a list whose other rows keep their dtypes, which `--dtype` would not let them."""
    listed = trials.workload
    if not isinstance(listed, GemmList):
        return
    if not (wide := tuple(row for row in listed.gemms if (row.dtype or listed.dtype) == "fp32")):
        return
    rows = tuple(row.model_copy(update={"dtype": "tf32"}) if row in wide else row for row in listed.gemms)
    found = trials.differing("tf32", listed.model_copy(update={"gemms": rows}), trials.strategy)
    change = "multiply the fp32 rows in TF32"
    item = found and found.item(cause="precision", why=TF32_CAUSE, change=change, options=[], keeps_function=False)
    if item and trials.keeps(item):
        if has_error:
            try_errors(item, trials, listed.model_copy(update={"gemms": wide}), "tf32", trials.strategy)
        yield item


def try_errors(item: Item, trials: Trials, workload: Workload, dtype: str, strategy: Strategy) -> None:
    try:
        _add_errors(item, trials, workload, _in(workload, dtype), strategy)
    except (InputError, MachineError, MemoryError) as error:
        trials.notes.append(f"The error in {dtype} is unknown: {error}.")


def _in(workload: Workload, dtype: str) -> Workload:
    return with_dtype(workload, dtype).model_copy(update={"accumulate": FULL_SUMS})


def _add_errors(item: Item, trials: Trials, workload: Workload, narrowed: Workload, strategy: Strategy) -> None:
    plans = []
    for side in ((workload, trials.strategy), (narrowed, strategy)):
        if isinstance(run := trials.run(*side), Skipped):
            raise MachineError(run.reason)
        plans.append((run.workload, run.plan))
    before, after = trials.device.errors(plans, trials.progress)
    if before.error is not None and after.error is not None:
        judged = "the gradients" if trains(workload) else "the output"
        item.error_before, item.error_after, item.error_of = before.error, after.error, judged
        return
    reached = [
        name for name, step in after.steps.items() if step.accumulated_error is not None and name in before.steps
    ]
    if not reached:
        raise MachineError((after.coverage.description or "").removesuffix("."))
    item.error_before, item.error_after = (side.steps[reached[-1]].accumulated_error for side in (before, after))
    item.error_of = reached[-1]
