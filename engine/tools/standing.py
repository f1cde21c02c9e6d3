"""This module finds which of a result's variants wins, and what each dtype costs."""

from collections.abc import Iterable
from typing import NamedTuple

from engine.base.dtypes import FULL_SUMS
from engine.base.errors import InputError
from engine.plan.planner import TORCH_EAGER, USUAL
from engine.result.figures import budgeted
from engine.result.programs import is_eager
from engine.result.schema import Result, Variant
from engine.tools.comparison.compare import compare_variants
from engine.tools.comparison.noise import noise
from engine.tools.comparison.records import Timed


def subject(result: Result) -> Variant:
    """An error budget's choice, else the variant that runs as PyTorch does, else the first."""
    if not result.variants:
        raise InputError("the result has no variants, so there is nothing to advise on")
    chosen = result.error_budget and result.error_budget.chosen
    return max(
        result.variants,
        key=lambda v: (v.id == chosen, v.time_us is not None, is_usual(v), is_eager(v), (v.backend, v.fusion) == USUAL),
    )


def is_usual(variant: Variant) -> bool:
    return (variant.backend, variant.fusion) in (USUAL, TORCH_EAGER) and _sums(variant) == FULL_SUMS


def _sums(variant: Variant) -> str:
    return str(variant.options.get("accumulate", FULL_SUMS))


def fits(variant: Variant) -> bool:
    return variant.memory is None or variant.memory.fits


def fastest(variants: Iterable[Variant]) -> Variant | None:
    """One that overflows or is wrong does not win, and one that does not fit only if none does."""
    return min(_sound(variants), key=lambda variant: (not fits(variant), _time_us(variant)), default=None)


def _sound(variants: Iterable[Variant]) -> list[Variant]:
    return [variant for variant in variants if variant.status == "ok" and variant.time_us]


def _time_us(variant: Variant) -> float:
    return variant.time_us or 0


class Standing(NamedTuple):
    winner: Variant
    baseline: Variant | None
    """The variant that runs as PyTorch does, in the winner's dtype; if that is the winner or absent, the slowest.
    Under an error budget it is the variant in the workload's own dtype, if that is slower."""
    ties: list[Variant]
    """The others that could win, and that a comparison does not tell from the winner."""

    @property
    def speedup(self) -> float | None:
        return _time_us(self.baseline) / _time_us(self.winner) if self.baseline else None


def standing(result: Result) -> Standing | None:
    """Return None if nothing can win."""
    winner, baseline = leaders(result)
    if winner is None:
        return None
    return Standing(winner, baseline, [v for v in _allowed(result) if v is not winner and is_tie(result, winner, v)])


def leaders(result: Result) -> tuple[Variant | None, Variant | None]:
    """Return the winner and the baseline of a `Standing`, without its ties, which are slow to find."""
    if (winner := fastest(_allowed(result))) is None:
        return None, None
    slower = [v for v in _rivals(result) if v is not winner and _time_us(v) >= _time_us(winner)]
    if is_eager(winner):
        return winner, min(slower, key=_time_us, default=None)
    if result.error_budget and (own := [v for v in slower if v.dtype == result.workload.get("dtype")]):
        return winner, own[0]
    usual = [v for v in slower if is_usual(v) and v.dtype == winner.dtype]
    return winner, max(usual or slower, key=lambda v: (bool(usual) and is_eager(v), _time_us(v)), default=None)


def _rivals(result: Result) -> list[Variant]:
    """A trace's GPUs are no rivals."""
    return [variant for variant in _sound(result.variants) if variant.source != "traced" or variant.passes]


def _allowed(result: Result) -> list[Variant]:
    """A variant over an error budget cannot win."""
    budget = result.error_budget
    return [v for v in _rivals(result) if not budget or budget.error_limit.keeps(budgeted(v, budget.measure, False))]


def is_tie(result: Result, a: Variant, b: Variant) -> bool:
    """Matching the steps is slow, so it is left for those that are within the widest noise there can be."""
    widest_us = noise(_timed(a), _timed(b), (a.source, b.source))
    if widest_us is None or abs(_time_us(a) - _time_us(b)) > widest_us:
        return False
    return compare_variants((result, a), (result, b)).pairs[0].total.verdict == "same"


def _timed(variant: Variant) -> Timed:
    interval = variant.prediction
    ends = (interval.low_us, interval.high_us) if interval else (None, None)
    return Timed(variant.time_us, variant.spread_us, *ends)


class DTypeCost(NamedTuple):
    """Two variants that differ in precision alone."""

    variant: Variant
    reference: Variant
    time_ratio: float | None
    error_ratio: float | None
    is_tie: bool


def dtype_costs(result: Result) -> list[DTypeCost]:
    """Each other dtype against the first, on the way of running where it is fastest among those that both have."""

    def way(variant: Variant) -> object:
        return variant.backend, variant.fusion, _sums(variant)

    variants, costs = result.variants, []
    references = {way(v): v for v in variants if v.dtype == variants[0].dtype and v.backend}
    for dtype in list(dict.fromkeys(variant.dtype for variant in variants))[1:]:
        paired = [v for v in variants if v.dtype == dtype and way(v) in references and v.time_us]
        if own := min(paired, key=_time_us, default=None):
            other = references[way(own)]
            ratios = _ratio(own.time_us, other.time_us), _ratio(own.error, other.error)
            costs.append(DTypeCost(own, other, *ratios, is_tie(result, other, own)))
    return costs


def _ratio(value: float | None, reference: float | None) -> float | None:
    return value / reference if value is not None and reference else None
