"""A variant's steps and savings, folded over its repeated layers."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, Self

from engine.result.schema import GemmShape, Outcome, Result, Saving, SiteCost, StepResult, Variant


def role(name: str, layer: str | None) -> str:
    """A step's name within its layer: `mlp.up` for `layer3.mlp.up`."""
    return name.removeprefix(f"{layer}.")


def shape_text(gemm: GemmShape | None) -> str:
    """m x n x k, after the batch if there is one."""
    if gemm is None:
        return ""
    return f"{f'{gemm.batch} of ' if gemm.batch > 1 else ''}{gemm.m}x{gemm.n}x{gemm.k}"


def has_wrong_kernel(result: Result) -> bool:
    """In a plan, or among the unfused steps that its savings were to be measured against."""
    return any(
        variant.status == "wrong" or any("wrong" in (s.before.status, s.after.status) for s in variant.savings)
        for variant in result.variants
    )


@dataclass(frozen=True)
class FoldedStep:
    """The steps that do the same work in different layers."""

    name: str
    """Their common role, or the step's full name if it stands alone."""
    first: StepResult
    calls: int
    total_us: float | None
    worst_error: float | None
    status: str


def fold_steps(variant: Variant) -> list[FoldedStep]:
    groups: defaultdict[object, list[StepResult]] = defaultdict(list)
    for step in variant.steps:
        key = (role(step.name, step.layer), shape_text(step.gemm), tuple(step.ops), step.bytes, step.time_us)
        groups[key].append(step)
    roles = Counter(role(steps[0].name, steps[0].layer) for steps in groups.values())
    folded = []
    for steps in groups.values():
        first, calls = steps[0], sum(step.count for step in steps)
        name = role(first.name, first.layer)
        folded.append(
            FoldedStep(
                name=name if len(steps) > 1 and roles[name] == 1 else first.name,
                first=first,
                calls=calls,
                total_us=None if first.time_us is None else first.time_us * calls,
                worst_error=max((step.error for step in steps if step.error is not None), default=None),
                status=next((step.status for step in steps if step.status != "ok"), "ok"),
            )
        )
    return folded


def difference(field: str, before: SiteCost, after: SiteCost, count: int) -> Any:
    """What a site saves of one figure over all its calls, or None if either side is unknown."""
    was, now = getattr(before, field), getattr(after, field)
    return None if was is None or now is None else (was - now) * count


@dataclass(frozen=True)
class Saved:
    """What fusion takes away, over all calls. A negative figure is a loss."""

    time_us: float | None
    kernels: int | None
    bytes: int | None

    @classmethod
    def by(cls, savings: list[Saving]) -> Self:
        def total(field: str) -> int | None:
            terms = [difference(field, s.before, s.after, s.count) for s in savings]
            return None if None in terms else sum(terms)

        return cls(total("time_us"), total("kernels"), total("bytes"))


@dataclass(frozen=True)
class FoldedSaving:
    """One rule at the sites that have the same role and outcome in different layers."""

    site: str
    rule: str
    outcome: Outcome
    reason: str | None
    sites: int
    saved: Saved


def fold_savings(variant: Variant) -> list[FoldedSaving]:
    groups: defaultdict[tuple[str, str, Outcome, str | None], list[Saving]] = defaultdict(list)
    for saving in variant.savings:
        groups[role(saving.site, saving.layer), saving.rule, saving.outcome, saving.reason].append(saving)
    return [
        FoldedSaving(site if len(group) > 1 else group[0].site, rule, outcome, reason, len(group), Saved.by(group))
        for (site, rule, outcome, reason), group in groups.items()
    ]


def site_totals(variant: Variant) -> list[tuple[Saving, SiteCost]]:
    """For each site, its first rule's entry, whose `before` is unfused, and its cost after the last rule."""
    first: dict[str, Saving] = {}
    last: dict[str, SiteCost] = {}
    for saving in variant.savings:
        first.setdefault(saving.site, saving)
        last[saving.site] = saving.after
    return [(saving, last[site]) for site, saving in first.items()]


def tuning_gain_us(variant: Variant) -> float | None:
    """What the races' winners save over their first candidates, by the races' own times. None if there was no race."""
    races = [(step.tuning, step.count) for step in variant.steps if step.tuning]
    times = [(tuning.first_time_us, tuning.candidates[tuning.chosen].time_us, count) for tuning, count in races]
    gains = [(first - chosen) * count for first, chosen, count in times if first and chosen]
    return sum(gains) if gains else None
