"""These sentences say what is special about a recorded program's result, alike in every view."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from engine.base.names import first_of
from engine.base.units import time_text
from engine.result.in_pass import shown_sum_us, shown_us
from engine.result.schema import EAGER, Result, StepResult, Variant

TORCH = "torch"
"""Under this backend and the fusion `EAGER`, which has no rules, a recorded program runs as PyTorch runs it."""

EAGER_MEANING = "PyTorch itself, with a step for each call that the module makes"

_CLEARLY = 1.1  # the host's time moves this much from run to run
_MOST_OPS = 4


def is_program(result: Result) -> bool:
    return result.workload.get("kind") == "program"


def is_eager(variant: Variant) -> bool:
    return (variant.backend, variant.fusion) == (TORCH, EAGER)


def count_text(count: int) -> str:
    """Return a number of parameters as models are named by it, such as `1.24B`."""
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= 0.9995 * scale:
            return f"{count / scale:.3g}{suffix}"
    return f"{count:,}"


def limit(variant: Variant) -> str | None:
    """Return `host`, `GPU` or `both` for what limits a pass that Python launches, or None if that is unknown."""
    host_us, gpu_us = variant.host_time_us, variant.time_us
    if not host_us or not gpu_us:
        return None
    return "host" if host_us > _CLEARLY * gpu_us else "GPU" if gpu_us > _CLEARLY * host_us else "both"


def host_text(variant: Variant) -> str | None:
    if (found := limit(variant)) is None:
        return None
    verdict = "The host and the GPU both limit" if found == "both" else f"The {found} limits"
    host, gpu = time_text(variant.host_time_us or 0), time_text(variant.time_us or 0)
    return f"{verdict} {variant.id}: launching takes {host}, and the kernels {gpu}, {variant.source}."


def unknown_text(variant: Variant) -> str | None:
    """Give the share of the time in the calls that have no model of their own."""
    steps = [step for step in variant.steps if step.kind == "other" and step.backend == TORCH]
    if not steps:
        return None
    priced = "priced by their bytes" if variant.source == "predicted" else f"{variant.source} like any other"
    return f"Ops that gemmscope does not know take {_share(steps, variant)} of {variant.id}, {priced}: {_ops(steps)}."


def kept_text(variant: Variant) -> str | None:
    """Say which steps of one of our variants PyTorch still runs."""
    steps = [step for step in variant.steps if step.backend == TORCH]
    if is_eager(variant) or not steps:
        return None
    counted = f"{len(steps):,} of {len(variant.steps):,} steps {'stay' if steps[1:] else 'stays'} PyTorch's"
    return f"In {variant.id}, {counted}, with {_share(steps, variant)} of its time: {_ops(steps)}."


def program_lines(variants: Iterable[Variant]) -> Iterator[str]:
    """Yield every sentence on the variants. Unknown ops are the same in all, so only the first has that."""
    variants = list(variants)
    yield from filter(None, map(host_text, variants))
    yield from list(filter(None, map(unknown_text, variants)))[:1]
    yield from filter(None, map(kept_text, variants))


def main_program_lines(result: Result) -> list[str]:
    """Return the sentences on an error budget's choice, or else on the first eager variant and the fastest of ours."""
    chosen = [each for each in result.variants if result.error_budget and each.id == result.error_budget.chosen]
    ours = (each for each in result.variants if not is_eager(each) and each.time_us)
    eager = [each for each in result.variants if is_eager(each)]
    return list(program_lines(chosen or [*eager[:1], *sorted(ours, key=lambda each: each.time_us or 0)[:1]]))


def _share(steps: Sequence[StepResult], variant: Variant) -> str:
    if not (whole_us := shown_sum_us(variant)):
        return "an unknown share"
    share = sum((shown_us(step) or 0) * step.count for step in steps) / whole_us
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def _ops(steps: Sequence[StepResult]) -> str:
    """List the steps' ops, the costliest first."""
    times: Counter[str] = Counter()
    for step in steps:
        times["+".join(step.ops) or step.kind] += round(1e3 * (step.time_us or 0) * step.count)
    names = [name for name, _ in times.most_common()]
    return first_of(names, _MOST_OPS)
