"""This module sums a variant's collectives into a few rows."""

from collections import defaultdict
from typing import NamedTuple

from engine.analysis.summary import total_us
from engine.result.schema import StepResult, Variant
from engine.result.training import is_training


class CollectiveTotals(NamedTuple):
    """These figures are over all calls of one op among one group of ranks, whatever their sizes."""

    op: str
    among: str
    phase: str | None
    ranks: int
    calls: int
    bytes: int
    time_us: float
    exposed_us: float
    low_us: float
    high_us: float
    """The ends of the 90% interval of `time_us` are sums, since the calls share their link's error."""
    is_outside: bool


def collective_totals(variant: Variant) -> list[CollectiveTotals]:
    """Return the rows with the most exposed first. Only those of a training step have a phase."""
    groups: defaultdict[tuple[str, str, str | None, int], list[StepResult]] = defaultdict(list)
    trains = is_training(variant)
    for step in variant.steps:
        if sent := step.collective:
            groups["+".join(step.ops), sent.among, step.phase if trains else None, sent.ranks].append(step)
    rows = [
        CollectiveTotals(
            *key,
            calls=sum(step.count for step in steps),
            bytes=sum(step.collective.bytes * step.count for step in steps if step.collective),
            time_us=sum((step.time_us or 0) * step.count for step in steps),
            exposed_us=sum(map(total_us, steps)),
            low_us=sum(step.prediction.low_us * step.count for step in steps if step.prediction),
            high_us=sum(step.prediction.high_us * step.count for step in steps if step.prediction),
            is_outside=any(step.prediction and step.prediction.outside for step in steps),
        )
        for key, steps in groups.items()
    ]
    return sorted(rows, key=lambda row: -row.exposed_us)
