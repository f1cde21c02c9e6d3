"""Advice on a traced program, from its ranking, its unfused kernels and its gaps."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from engine.advice.precision import TF32_CAUSE
from engine.advice.recorded import graph_item
from engine.advice.schema import Item
from engine.importers.ranking import TRACING_US
from engine.result.schema import StepResult, Variant
from engine.result.traced_records import Recoverable, Unfused
from engine.simulate.nearby import GemmCall
from engine.simulate.simulator import Simulator

_IN_A_GRAPH_US = 1.4  # between two kernels, at most: all that an empty one takes
_PROFILERS_PART = 0.5  # of the gaps, at most

_WHY = {
    "alignment": "rows do not start at multiples of 16 bytes",
    "wave tail": "the last wave of tiles is nearly empty",
    "slow kernel": "it takes clearly longer than is predicted for its shape",
}


def traced_items(variant: Variant, simulator: Simulator | None) -> Iterator[Item]:
    steps = {step.name: step for step in variant.steps}
    for entry in variant.recoverable:
        if entry.cause in _WHY and entry.recoverable_us:
            yield _ranked(entry, entry.cause, entry.recoverable_us)
    yield from _fusions(variant.unfused, steps, simulator)
    yield from _launches(variant)
    if simulator:
        yield from _tf32(variant.recoverable, simulator)


def _ranked(entry: Recoverable, cause: str, at_least_us: float) -> Item:
    """The ranking's figure is the least saving, and the prediction's own is the expected one."""
    is_reshaped = cause != "slow kernel" and entry.nearby_us
    before_us = entry.observed_us * entry.count
    after_us = ((entry.nearby_us if is_reshaped else entry.predicted_us) or 0) * entry.count
    return Item(
        cause=cause,
        why=_WHY[cause],
        change=entry.fix or "",
        keeps_function=not (cause == "wave tail" and entry.nearby and entry.nearby.n != entry.gemm.n),
        steps=entry.steps,
        source="predicted",
        before_us=before_us,
        after_us=after_us,
        uncertainty_us=max(before_us - after_us - at_least_us, TRACING_US * entry.count),
    )


def _call(step: StepResult, simulator: Simulator | None) -> GemmCall | None:
    gemm = step.gemm
    if not gemm or not simulator or step.dtype not in simulator.profile.specs.peak_tflops:
        return None
    return GemmCall.of(gemm, step.dtype, step.ops)


def _fusions(unfused: Sequence[Unfused], steps: dict[str, StepResult], simulator: Simulator | None) -> Iterator[Item]:
    """The kernels' traced time, less what the epilogue is predicted to add to each GEMM whose shape is known."""
    alike: defaultdict[tuple[str, ...], list[Unfused]] = defaultdict(list)
    for each in unfused:
        alike[tuple("residual" if op == "add" else op for op in each.ops)].append(each)
    for ops, group in alike.items():
        calls: Counter[GemmCall] = Counter()
        unknown_us = 0.0
        for each in group:
            if call := _call(steps[each.after], simulator):
                calls[call] += each.count
            else:
                unknown_us += each.total_us
        works = [
            side._replace(backend="cublaslt").work() for c in calls for side in (c, c._replace(ops=(*c.ops, *ops)))
        ]
        found = [each.time_us for each in simulator.rows(works)] if simulator and works else []
        added_us = sum(
            count * max(0.0, fused - plain)
            for count, plain, fused in zip(calls.values(), found[::2], found[1::2], strict=True)
        )
        before_us = sum(each.total_us for each in group)
        yield Item(
            cause="fusion",
            why=f"{'+'.join(ops)} is a kernel of its own, after a GEMM",
            change=f"move {'+'.join(ops)} into the GEMM's epilogue"
            + " (hgemm has the erf form, and cuBLASLt only the tanh one)" * ("gelu" in ops)
            + "; without shapes, that is taken to cost nothing" * bool(unknown_us),
            steps=list(dict.fromkeys(each.step for each in group)),
            source="predicted" if calls else "traced",
            before_us=before_us,
            after_us=added_us,
            uncertainty_us=math.hypot(added_us, unknown_us / 2),
        )


def _launches(variant: Variant) -> Iterator[Item]:
    gaps, kernels_us = variant.gaps, variant.time_us
    if gaps and gaps.launch_bound and kernels_us and not variant.passes:  # the gaps in our own passes are the capture's
        before_us, after_us = kernels_us + gaps.launch_us, kernels_us + _IN_A_GRAPH_US * (variant.kernels or 0)
        why = f"the GPU waits {gaps.launch_us:,.0f} us for launches, partly because of the profiler"
        yield graph_item(
            variant, why, "replay it as a CUDA graph", before_us, after_us, _PROFILERS_PART * gaps.launch_us
        )


def _tf32(ranking: Sequence[Recoverable], simulator: Simulator) -> Iterator[Item]:
    entries = [entry for entry in ranking if entry.dtype == "fp32" and entry.predicted_us]
    if not entries or "tf32" not in simulator.profile.specs.peak_tflops:
        return
    found = simulator.rows([GemmCall.of(entry.gemm, "tf32", entry.ops).work() for entry in entries])
    pairs = list(zip(entries, found, strict=True))
    before_us, after_us = sum(e.count * e.observed_us for e in entries), sum(e.count * p.time_us for e, p in pairs)
    yield Item(
        cause="precision",
        why=TF32_CAUSE,
        change='multiply in TF32, with torch.set_float32_matmul_precision("high"), for an error near 3e-4 in each',
        keeps_function=False,
        steps=[name for entry in entries for name in entry.steps],
        source="predicted",
        before_us=before_us,
        after_us=after_us,
        uncertainty_us=math.hypot(*(e.count * (p.high_us - p.time_us + TRACING_US) for e, p in pairs)),
    )
