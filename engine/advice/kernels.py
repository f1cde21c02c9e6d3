"""The same model on other kernels: fused ones, and another backend's."""

from collections import defaultdict
from collections.abc import Iterator

from engine.advice.difference import Difference, Steps
from engine.advice.schema import Item
from engine.advice.trials import Trials, is_worthwhile
from engine.simulate.nearby import GemmCall

_FOR_ANOTHER_BACKEND = 1.25
"""How much more a fusion must save to be worth a change of backend as well."""


def _ops(steps: Steps) -> str:
    return ", ".join("+".join(step.ops) for step in steps)


def _is_exact(part: Difference) -> bool:
    """cuBLASLt computes the tanh form in place of the erf GELU."""
    before, after = (sum("gelu_tanh" in step.ops for step in side) for side in part)
    return after == before


def fusions(trials: Trials) -> list[Item]:
    backend, fusion = trials.strategy
    kept: list[Item] = []
    for each in dict.fromkeys((backend, "best")):
        for item in _fusions_on(trials, each) if (each, "full") != (backend, fusion) else ():
            steps = set(item.steps)
            rivals = [k for k in kept if k.keeps_function >= item.keeps_function and steps.intersection(k.steps)]
            if each == backend or item.saved_us > _FOR_ANOTHER_BACKEND * sum(rival.saved_us for rival in rivals):
                kept = [k for k in kept if each == backend or k not in rivals] + [item]
    return kept


def _fusions_on(trials: Trials, backend: str) -> Iterator[Item]:
    alike: defaultdict[tuple[str, str], list[Difference]] = defaultdict(list)
    for part in trials.tried(f"every fusion on {backend}", trials.workload, (backend, "full")):
        if len(part.after) < len(part.before) and part.saved_us > 0:
            alike[_ops(part.before), _ops(part.after)].append(part)
    for (apart, fused), parts in alike.items():
        found = Difference.sum(parts)
        movers = {step.backend for step in found.after if step.gemm} - {step.backend for step in found.before}
        is_exact = _is_exact(found)
        item = found.item(
            cause="fusion",
            why=f"{apart} are separate kernels",
            change=f"fuse as {fused}"
            + f", on {' or '.join(sorted(map(str, movers)))}" * bool(movers)
            + ", whose GELU is the tanh form" * (not is_exact),
            options=["--backend", backend, "--fusion", "full"],
            keeps_function=is_exact,
        )
        if is_worthwhile(item, trials.total_us):
            yield item


def backends(trials: Trials) -> Iterator[Item]:
    """Misaligned GEMMs are an item of their own, since padding them is the other way to that saving."""
    backend, fusion = trials.strategy
    moved: defaultdict[tuple[str, bool], list[Difference]] = defaultdict(list)
    for part in trials.tried("the fastest backend", trials.workload, ("best", fusion)) if backend != "best" else ():
        was, now = (next((step for step in side if step.gemm), None) for side in part)
        is_clear = part.saved_us > part.uncertainty_us()
        if was and was.gemm and now and now.backend != backend and len(part.before) == len(part.after) and is_clear:
            moved[str(now.backend), bool(GemmCall.of(was.gemm, was.dtype or "").misaligned)].append(part)
    for (other, is_misaligned), parts in moved.items():
        yield Difference.sum(parts).item(
            cause="backend",
            why=f"{backend} is slow on misaligned rows"
            if is_misaligned
            else f"{other} has faster kernels for these shapes",
            change=f"run {'these GEMMs' if parts[1:] else 'this GEMM'} on {other}"
            + ", in place of padding" * is_misaligned,
            options=["--backend", "best", "--fusion", fusion],
        )
