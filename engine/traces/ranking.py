"""This module ranks a trace's GEMMs by the time that they could recover.

Each GEMM is predicted in its own shape and in those `nearby`. Its traced time is set against the slow end of the better
prediction's 90% interval, with an allowance for the profiler, so that the simulator's own error does not pass for
waste.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import nlargest
from itertools import islice
from typing import NamedTuple

from engine.backends.registry import BACKENDS
from engine.base.arrays import Layout
from engine.base.dtypes import DTYPES
from engine.result.gemm_shape import GemmShape
from engine.result.schema import Prediction, StepResult
from engine.result.traced_records import Recoverable
from engine.simulate.nearby import VECTOR_BYTES, GemmCall, nearby, same_work
from engine.simulate.simulator import Simulator
from engine.traces.folding import CallGroup
from engine.traces.kernel_names import is_for_unaligned

TRACING_US = 2.0
"""The extra time that a kernel may take when it is launched alone under a profiler, and not in a graph."""

MAX_PREDICTED = 2000
"""At most this many of a trace's GEMMs are predicted. The cheapest have only their traced time."""

_WORTH_A_CHANGE = 1.1
_CLEARLY_BETTER = 1.05
_MISALIGNED_KERNEL = 1.25  # such kernels differ twofold, so any more time is put down to them too
_CONTENDED_SHARE = 0.25
_UNALIGNED_VIEW = (
    "alignment",
    f"its kernel is for unaligned operands, so one is a view whose rows do not start at multiples of {VECTOR_BYTES} "
    "bytes; clone it, or pad what it is cut from",
)

Calls = list[tuple[StepResult, CallGroup]]


class _Key(NamedTuple):
    """The things that the calls of one entry share."""

    call: GemmCall
    is_view: bool
    groups: int | None


class _Option(NamedTuple):
    call: GemmCall
    time_us: float
    high_us: float


def can_predict(call: GemmCall, groups: int | None, simulator: Simulator | None) -> bool:
    """Tell whether the simulator has the call's dtype, and the trace says enough of the call.

    No trace has the sizes of a grouped GEMM's groups, or the format of the weights that a kernel dequantises.
    """
    is_plain = not groups and "dequantise" not in call.ops
    return is_plain and simulator is not None and call.dtype in simulator.profile.specs.peak_tflops


def ranked(steps: Sequence[StepResult], folds: Sequence[CallGroup], simulator: Simulator | None) -> list[Recoverable]:
    """Rank every GEMM that has a shape. One that cannot be simulated has its observed time and at most a cause."""
    groups: defaultdict[_Key, Calls] = defaultdict(list)
    for step, fold in zip(steps, folds, strict=True):
        if (gemm := step.gemm) and step.time_us and (owner := fold.call.scope.owner) and owner.shape:
            backend = step.backend if step.backend in BACKENDS and step.backend != "best" else None
            call = GemmCall.of(gemm, step.dtype or "", step.ops)._replace(
                backend=backend, x=owner.shape.x, w=owner.shape.w
            )
            groups[_Key(call, _is_unaligned_view(call, step.kernel_names or ()), step.groups)].append((step, fold))
    plain = (key for key in groups if can_predict(key.call, key.groups, simulator))
    costliest = nlargest(MAX_PREDICTED, plain, key=lambda key: sum(f.calls * f.time_us for _, f in groups[key]))
    options = {key.call: [key.call, *nearby(key.call)] for key in costliest}
    found = iter(
        simulator.rows([each.work() for near in options.values() for each in near]) if simulator and options else ()
    )
    predicted = {call: list(zip(near, islice(found, len(near)), strict=True)) for call, near in options.items()}
    entries = [_entry(key, calls, [] if key.groups else predicted.get(key.call, [])) for key, calls in groups.items()]
    return sorted(entries, key=lambda entry: (-(entry.recoverable_us or 0), -entry.observed_us * entry.count))


def _is_unaligned_view(call: GemmCall, kernels: Iterable[str]) -> bool:
    """Return whether the choice of kernel shows an unaligned view. No trace has addresses, and some lack strides."""
    dtype = DTYPES.get(call.dtype)
    return bool(dtype and not call.misaligned and any(is_for_unaligned(name, dtype.per_vector) for name in kernels))


def _entry(key: _Key, calls: Calls, predictions: list[tuple[GemmCall, Prediction]]) -> Recoverable:
    call, is_view, groups = key
    count = sum(step.count for step, _ in calls)
    entry = Recoverable(
        gemm=_shape(call),
        groups=groups,
        dtype=call.dtype or None,
        ops=list(call.ops),
        steps=[step.name for step, _ in calls],
        count=count,
        observed_us=sum(fold.calls * (fold.time_us - fold.waited_us) for _, fold in calls) / count,
    )
    if groups:
        return entry
    if not predictions:
        if call.dtype in DTYPES and call.misaligned:
            entry.cause, entry.fix = "alignment", _alignment_fix(call, call.aligned())
        elif is_view:
            entry.cause, entry.fix = _UNALIGNED_VIEW
        return entry
    for step, _ in calls:
        step.prediction = predictions[0][1]
    own, *others = (_Option(c, p.time_us * same_work(call, c), p.high_us * same_work(call, c)) for c, p in predictions)
    best = _best(own, others)
    entry.predicted_us = own.time_us
    if best is not own:
        entry.nearby, entry.nearby_us = _shape(best.call), best.time_us
    entry.recoverable_us = count * max(0.0, entry.observed_us - min(own.high_us, best.high_us) - TRACING_US)
    if entry.recoverable_us:
        shared_us = sum(fold.calls * fold.shared_us for _, fold in calls) / count
        entry.cause, entry.fix = _UNALIGNED_VIEW if is_view else _explained(own, best, entry.observed_us, shared_us)
    return entry


def _best(own: _Option, others: Iterable[_Option]) -> _Option:
    """Return the fastest option. A later one is a larger change, so it must be clearly better."""
    best = own
    for other in others:
        if other.time_us * (_WORTH_A_CHANGE if best is own else _CLEARLY_BETTER) < best.time_us:
            best = other
    return best


def _explained(own: _Option, best: _Option, observed_us: float, shared_us: float) -> tuple[str, str]:
    call = own.call
    if shared_us > _CONTENDED_SHARE * observed_us and observed_us - own.time_us > own.time_us - best.time_us:
        return "contention", (
            f"kernels of other streams run during {shared_us / observed_us:.0%} of it; nothing is lost if that "
            "overlap is meant"
        )
    is_the_shape = best is not own and own.time_us - best.time_us > observed_us - own.time_us
    if call.misaligned and (is_the_shape or own.time_us > _MISALIGNED_KERNEL * best.time_us):
        return "alignment", _alignment_fix(call, best.call)
    if is_the_shape:
        size = "m" if best.call.m != call.m else "n"
        return "wave tail", (
            f"make {size} {getattr(best.call, size)} in place of {getattr(call, size)}, so that the last wave of tiles "
            "is not nearly empty"
        )
    return "slow kernel", "save it with --gemms and run that, to see whether another kernel is faster on this GPU"


def _alignment_fix(call: GemmCall, aligned: GemmCall) -> str:
    changes = [
        f"pad {size} from {getattr(call, size)} to {getattr(aligned, size)}"
        for size in "mnk"
        if getattr(call, size) != getattr(aligned, size)
    ]
    changes += [
        f"make {operand} contiguous ({_strides(call.layout(operand))})"
        for operand in call.misaligned
        if getattr(call, call.rows[operand]) == getattr(aligned, call.rows[operand])
    ]
    return f"{' and '.join(changes)}, so that every row starts at a multiple of {VECTOR_BYTES} bytes"


def _strides(layout: Layout) -> str:
    matrices = f", and its matrices {layout.batch_stride}" if layout.batch_stride else ""
    return f"its rows lie {layout.ld} apart{matrices}"


def _shape(call: GemmCall) -> GemmShape:
    return GemmShape.model_validate(dict(zip(GemmShape.model_fields, call, strict=False)))
