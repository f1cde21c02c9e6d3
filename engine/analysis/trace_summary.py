"""Summaries of a traced variant's GEMMs, its idle time and the fusions that it leaves undone."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from engine.analysis.folding import role
from engine.analysis.summary import shape_text, total_us
from engine.result.schema import Variant
from engine.result.traced_records import Recoverable, Unfused
from engine.simulate.nearby import VECTOR_BYTES

_BRIEF = 56


def brief(name: str) -> str:
    """Shorten a name in its middle.

    Programs put sizes and hashes into ranges' names, and the end says what a step is.
    """
    return name if len(name) <= _BRIEF else f"{name[:12]}...{name[15 - _BRIEF :]}"


def ranked_shape(entry: Recoverable) -> str:
    return f"{shape_text(entry.gemm)} in {entry.groups} groups" if entry.groups else shape_text(entry.gemm)


def judged_lines(variant: Variant) -> Iterator[str]:
    """Say what share of the GEMMs' time was compared with a prediction, and so how far any verdict reaches."""
    gemms = [step for step in variant.steps if step.kind == "gemm"]
    whole_us = sum(map(total_us, gemms))
    if not whole_us:
        return
    times: Counter[str] = Counter()
    for step in gemms:
        if not step.prediction:
            reason = "has no shape" if not step.gemm else "is grouped" if step.groups else "has no prediction"
            times[reason] += round(1e3 * (step.time_us or 0) * step.count)
    others = {reason: time_ns / 1e3 / whole_us for reason, time_ns in times.most_common() if time_ns}
    rest = ", ".join(f"{_percent(share)} {reason}" for reason, share in others.items())
    judged = f"{_percent(1 - sum(others.values()))} of the GEMM time was judged against a prediction"
    yield f"{judged}; {rest}." if rest else f"{judged}."


def _percent(share: float) -> str:
    """Format a share, without rounding a part to none or to all."""
    share = round(max(share, 0.0), 6)
    return "under 1%" if 0 < share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


class SharedPadding(NamedTuple):
    change: str
    indices: list[int]
    """The indices of the ranking's entries that the change mends."""


def shared_paddings(variant: Variant) -> list[SharedPadding]:
    """Return the paddings that mend several GEMMs. A layer's odd n is also the k and the m of its backward GEMMs."""
    by_size: defaultdict[int, list[tuple[int, str, int]]] = defaultdict(list)
    for index, entry in enumerate(variant.recoverable):
        if entry.cause == "alignment" and entry.recoverable_us and entry.nearby and "contiguous" not in str(entry.fix):
            padded = [axis for axis in "mnk" if getattr(entry.gemm, axis) != getattr(entry.nearby, axis)]
            if len(padded) == 1:
                by_size[getattr(entry.gemm, padded[0])].append((index, padded[0], getattr(entry.nearby, padded[0])))
    return [
        SharedPadding(
            f"pad {' and '.join(dict.fromkeys(axis for _, axis, _ in uses))} from {size} to "
            f"{max(padded for _, _, padded in uses)}, so that every row starts at a multiple of {VECTOR_BYTES} bytes",
            [index for index, _, _ in uses],
        )
        for size, uses in by_size.items()
        if len(uses) > 1
    ]


def shared_padding_lines(variant: Variant, unit: str, most_ranks: int) -> Iterator[str]:
    for shared in shared_paddings(variant):
        if shared.indices[0] < most_ranks:
            recovered_us = sum(variant.recoverable[index].recoverable_us or 0 for index in shared.indices)
            ranks = ", ".join(str(index + 1) for index in shared.indices)
            yield f"Rows {ranks} are one change, which recovers {recovered_us:,.1f} {unit}: {shared.change}."


def gap_lines(variant: Variant, unit: str) -> Iterator[str]:
    """Describe a trace's idle time. Our own passes get no lines, since their gaps are the capture's."""
    gaps = variant.gaps
    if gaps is None or variant.passes:
        return
    if not gaps.is_reliable:
        yield "Its idle time is unknown, since the kernels that the trace lacks may have filled the gaps."
        return
    if (copies_us := gaps.transfer_us + gaps.outside_us) > (variant.time_us or 0):
        yield f"It waits longer for copies than it computes: they alone run for {copies_us:,.1f} {unit}."
    if not variant.idle_us:
        return
    parts = {"between launches": gaps.launch_us, "within graphs": gaps.graph_us, "in longer pauses": gaps.pause_us}
    where = ", ".join(f"{time_us:,.1f} {unit} {place}" for place, time_us in parts.items() if time_us)
    longest = "".join(
        f" The longest gap is {gap.time_us:,.1f} {unit}, before {brief(gap.before)}." for gap in gaps.longest[:1]
    )
    yield f"The GPU is idle for {where}.{longest}"
    if gaps.launch_bound:
        yield (
            "It is launch-bound: it waits for the host, so faster kernels would gain little. Use CUDA graphs, fewer "
            "kernels or a larger batch. A profiler slows the host, so the gaps are shorter without one."
        )


def fold_unfused(variant: Variant) -> list[Unfused]:
    """Merge the entries for the same op after the same GEMM of different layers. The costliest comes first."""
    layers = {step.name: step.layer for step in variant.steps}
    groups: dict[tuple[str, ...], list[Unfused]] = {}
    for each in variant.unfused:
        groups.setdefault((role(each.after, layers.get(each.after)), *each.ops), []).append(each)
    folded = [
        Unfused(
            after=after if len({each.after for each in group}) > 1 else group[0].after,
            step=group[0].step,
            ops=ops,
            count=sum(each.count for each in group),
            total_us=sum(each.total_us for each in group),
        )
        for (after, *ops), group in groups.items()
    ]
    return sorted(folded, key=lambda each: -each.total_us)
