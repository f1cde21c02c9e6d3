"""What a traced variant says of its idle time, and of the fusions left undone."""

from collections.abc import Iterator

from engine.analysis.summary import role
from engine.result.schema import Variant
from engine.result.traced_records import Unfused

_BRIEF = 56


def brief(name: str) -> str:
    """Programs put sizes and hashes into their ranges' names, and the end of a step's says what it is."""
    return name if len(name) <= _BRIEF else f"{name[:12]}...{name[15 - _BRIEF :]}"


def copy_lines(variant: Variant, unit: str) -> Iterator[str]:
    if variant.gaps and (transfer_us := variant.gaps.transfer_us) > (variant.time_us or 0):
        yield (
            f"It waits longer for copies than it computes: they alone run for {transfer_us:,.1f} {unit}. Keep the data "
            "on the GPU, or copy from pinned memory on another stream."
        )


def gap_lines(variant: Variant, unit: str) -> Iterator[str]:
    """Nothing for our own passes, whose gaps are the capture's."""
    gaps = variant.gaps
    if gaps is None or variant.passes:
        return
    yield from copy_lines(variant, unit)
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
    """The same op after the same GEMM of different layers is one entry; the costliest first."""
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
