"""This module advises on a traced program, from its ranking, its unfused kernels, its copies and its gaps."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from engine.analysis.trace_summary import shared_paddings
from engine.base.dtypes import TF32
from engine.result.advice import Item
from engine.result.schema import StepResult, Variant
from engine.result.traced_records import Recoverable, Unfused
from engine.simulate.nearby import VECTOR_BYTES, GemmCall
from engine.simulate.simulator import Simulator
from engine.tools.advice.precision import TF32_CAUSE
from engine.tools.advice.waiting import waiting_items
from engine.traces.ranking import TRACING_US, can_predict

_TF32_SPEEDUP = 3.0
"""The speedup assumed for a GEMM of unknown shape. TF32's peak is about 8 times fp32's on an A100 or an H100."""
_SHORTEST_GEMM_US = 5.0
_AMPERE_OR_LATER = re.compile(r"sm_?([89]\d|1\d\d)_|ampere_|cutlass_80_")

_WHY = {
    "alignment": f"rows do not start at multiples of {VECTOR_BYTES} bytes",
    "wave tail": "the last wave of tiles is nearly empty",
    "slow kernel": "it takes clearly longer than is predicted for its shape",
}


def traced_items(variant: Variant, simulator: Simulator | None, capability: int | None) -> Iterator[Item]:
    steps = {step.name: step for step in variant.steps}
    changes = {index: shared.change for shared in shared_paddings(variant) for index in shared.indices}
    for index, entry in enumerate(variant.recoverable):
        if entry.cause in _WHY and entry.recoverable_us:
            yield _ranked(entry, entry.cause, changes.get(index, entry.fix or ""), entry.recoverable_us)
    yield from _fusions(variant.unfused, steps, simulator)
    yield from waiting_items(variant)
    yield from _tf32(variant, simulator, capability)


def _ranked(entry: Recoverable, cause: str, change: str, saved_us: float) -> Item:
    """Return an item with the ranking's cautious saving. Its uncertainty is how much more the prediction expects."""
    is_reshaped = cause != "slow kernel" and entry.nearby_us
    before_us = entry.observed_us * entry.count
    expected_us = before_us - ((entry.nearby_us if is_reshaped else entry.predicted_us) or 0) * entry.count
    return Item(
        cause=cause,
        why=_WHY[cause],
        change=change,
        keeps_function=not (cause == "wave tail" and entry.nearby and entry.nearby.n != entry.gemm.n),
        steps=entry.steps,
        source="predicted",
        before_us=before_us,
        after_us=before_us - saved_us,
        uncertainty_us=max(expected_us - saved_us, TRACING_US * entry.count),
    )


def _call(step: StepResult, simulator: Simulator | None) -> GemmCall | None:
    if not step.gemm:
        return None
    call = GemmCall.of(step.gemm, step.dtype or "", step.ops)
    return call if can_predict(call, step.groups, simulator) else None


def _fusions(unfused: Sequence[Unfused], steps: dict[str, StepResult], simulator: Simulator | None) -> Iterator[Item]:
    """Yield each fusion's saving: the kernels' traced time, less what the epilogue is predicted to add to the GEMMs."""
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
        change = f"move {'+'.join(ops)} into the GEMM's epilogue"
        if "gelu" in ops:
            change += " (hgemm has the erf form, and cuBLASLt only the tanh one)"
        if unknown_us:
            change += "; that is taken to cost nothing where the GEMM is not predicted"
        yield Item(
            cause="fusion",
            why=f"{'+'.join(ops)} is a kernel of its own, after a GEMM",
            change=change,
            steps=list(dict.fromkeys(each.step for each in group)),
            source="predicted" if calls else "traced",
            before_us=sum(each.total_us for each in group),
            after_us=added_us,
            uncertainty_us=math.hypot(added_us, unknown_us / 2),
        )


def _tf32(variant: Variant, simulator: Simulator | None, capability: int | None) -> Iterator[Item]:
    """Predict each fp32 GEMM in TF32, or estimate it from its traced time where it has no shape or no profile."""
    steps = [step for step in variant.steps if step.kind == "gemm" and step.dtype == "fp32" and step.time_us]
    speedup = _tf32_speedup(steps, simulator, capability)
    if not steps or speedup is None:
        return
    entries = [entry for entry in variant.recoverable if entry.dtype == "fp32" and entry.predicted_us and simulator]
    works = [GemmCall.of(entry.gemm, "tf32", entry.ops).work() for entry in entries]
    pairs = list(zip(entries, simulator.rows(works) if simulator and works else (), strict=True))
    names = dict.fromkeys(name for entry in entries for name in entry.steps)
    before_us, after_us = sum(e.count * e.observed_us for e in entries), sum(e.count * p.time_us for e, p in pairs)
    margins_us, guessed_us = [e.count * (p.high_us - p.time_us + TRACING_US) for e, p in pairs], 0.0
    for step in steps:
        if step.name not in names and not any("gemv" in name.lower() for name in step.kernel_names or ()):
            each_us = (step.time_us or 0) - (step.overlap_us or 0)
            guessed_us += step.count * max(0.0, each_us - _SHORTEST_GEMM_US) * (1 - 1 / speedup)
            before_us, after_us = before_us + step.count * each_us, after_us + step.count * each_us
            names[step.name] = None
    guess = f"; those that are not predicted are taken to run {speedup:.2g} times as fast" if guessed_us else ""
    yield Item(
        cause="precision",
        why=TF32_CAUSE + guess,
        change='multiply in TF32, with torch.set_float32_matmul_precision("high"), for an error near 3e-4 in each',
        keeps_function=False,
        steps=list(names),
        source="predicted",
        before_us=before_us,
        after_us=after_us - guessed_us,
        uncertainty_us=math.hypot(*margins_us, guessed_us / 2),
    )


def _tf32_speedup(steps: Sequence[StepResult], simulator: Simulator | None, capability: int | None) -> float | None:
    """Return None unless the GPU is known to have TF32, if only by the architecture in its kernels' names."""
    if simulator:
        peaks = simulator.profile.specs.peak_tflops
        return min(_TF32_SPEEDUP, peaks["tf32"] / peaks["fp32"]) if {"tf32", "fp32"} <= peaks.keys() else None
    names = [name for step in steps for name in step.kernel_names or ()]
    if any(name.startswith("Cijk_") for name in names):  # rocBLAS's kernels; an AMD GPU's capability is not NVIDIA's
        return None
    has_tf32 = capability >= TF32.min_capability if capability else any(map(_AMPERE_OR_LATER.search, names))
    return _TF32_SPEEDUP if has_tf32 else None
