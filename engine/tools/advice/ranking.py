"""This module ranks the items that were found, with each change listed once and every share taken of one total."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from engine.result.advice import FIT, FOOTPRINT, OVERFLOW, UNDERFLOW, Advice, Item, TimeOf
from engine.result.schema import Variant
from engine.tools.advice.trials import is_worthwhile

MAX_ITEMS = 8


def ranked(
    name: str | None, variant: Variant, found: Iterable[Item], notes: list[str], is_complete: bool,
    warnings: Sequence[str],
) -> Advice:  # fmt: skip
    found = list(found)
    kernels_us, (total_us, time_of) = variant.time_us or 0, total_time(variant, found)
    # The threshold is a share of the kernels' time, or one long pause would hide all that matters once it is gone.
    changes = _merged(item for item in found if item.is_for_speed)
    items = [item for item in changes if kernels_us and is_worthwhile(item, kernels_us)]
    items.sort(key=lambda item: -item.saved_us)
    keeping, altering = (
        [each for each in items if each.keeps_function is keeps][:MAX_ITEMS] for keeps in (True, False)
    )
    first, last = (
        [item for cause in causes for item in found if item.cause == cause]
        for causes in ((OVERFLOW, FIT), (UNDERFLOW, FOOTPRINT))
    )
    fitting = [item.options for item in first if item.cause == FIT and item.options]
    items = [*first, *(item for item in (*keeping, *altering, *last) if item.options not in fitting)]
    for item in items:
        item.share = item.saved_us / total_us if total_us else None
    return Advice(
        workload=name,
        variant=variant.id,
        source=variant.source,
        device=variant.device,
        time_us=None if variant.time_us is None else total_us,
        time_of=time_of,
        kernel_time_us=variant.time_us,
        is_complete=is_complete,
        warnings=list(warnings),
        items=items,
        notes=list(dict.fromkeys(notes)),
    )


def total_time(variant: Variant, found: Sequence[Item]) -> tuple[float, TimeOf]:
    """Return the time that every share is of, which holds all that any item saves."""
    kernels_us = variant.time_us or 0
    if variant.gaps and variant.span_us is not None and not variant.passes:
        return variant.span_us + variant.gaps.outside_us, "span"
    for item in found:
        if item.cause == "launch" and is_worthwhile(item, kernels_us):
            return item.before_us, "eager"
    return kernels_us, "kernels"


def _merged(items: Iterable[Item]) -> list[Item]:
    """Merge the items that make one change to several groups of steps, and sum their savings."""
    alike: defaultdict[object, list[Item]] = defaultdict(list)
    for item in items:
        alike[item.cause, item.change, item.keeps_function, item.source].append(item)
    return [group[0] if len(group) == 1 else _sum(group) for group in alike.values()]


def _sum(group: Sequence[Item]) -> Item:
    before_us, after_us = sum(item.before_us for item in group), sum(item.after_us for item in group)
    scaled_us = sum(item.after_us / item.work_ratio for item in group)
    options = list(dict.fromkeys(tuple(item.options) for item in group))
    are_settings = all(each[:1] == ("--set",) for each in options)
    return Item(
        cause=group[0].cause,
        why="; ".join(dict.fromkeys(item.why for item in group)),
        change=group[0].change,
        options=[word for each in options for word in each] if are_settings else group[0].options,
        keeps_function=group[0].keeps_function,
        steps=list(dict.fromkeys(name for item in group for name in item.steps)),
        source=group[0].source,
        before_us=before_us,
        after_us=after_us,
        work_ratio=after_us / scaled_us if scaled_us else 1.0,
        uncertainty_us=sum(item.uncertainty_us for item in group),
    )
