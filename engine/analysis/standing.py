"""How a result's variants stand against each other: which wins, and what each dtype costs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from engine.comparison.noise import noise
from engine.comparison.records import Timed
from engine.errors import InputError
from engine.plan.fusion import USUAL
from engine.result.schema import Result, Variant


def subject(result: Result) -> Variant:
    """An error budget's choice, else the variant that runs as PyTorch does, else the first."""
    if not result.variants:
        raise InputError("the result has no variants, so there is nothing to advise on")
    chosen = result.error_budget and result.error_budget.chosen
    return max(result.variants, key=lambda v: (v.id == chosen, v.time_us is not None, is_usual(v)))


def is_usual(variant: Variant) -> bool:
    return (variant.backend, variant.fusion) == USUAL


def fastest(variants: Iterable[Variant]) -> Variant | None:
    """One that overflows or is wrong does not win."""
    return min(_sound(variants), key=_time_us, default=None)


def _sound(variants: Iterable[Variant]) -> list[Variant]:
    return [variant for variant in variants if variant.status == "ok" and variant.time_us]


def _time_us(variant: Variant) -> float:
    return variant.time_us or 0


class Standing(NamedTuple):
    winner: Variant
    baseline: Variant | None
    """The variant that runs as PyTorch does, in the winner's dtype; if that is the winner or absent, the slowest."""
    ties: list[Variant]
    """The others that are within the noise of the winner, or within both predictions' intervals."""

    @property
    def speedup(self) -> float | None:
        return _time_us(self.baseline) / _time_us(self.winner) if self.baseline else None


def standing(result: Result) -> Standing | None:
    """None if nothing can win. A trace's GPUs are no rivals."""
    rivals = [variant for variant in _sound(result.variants) if variant.source != "traced" or variant.passes]
    if (winner := fastest(rivals)) is None:
        return None
    others = [variant for variant in rivals if variant is not winner]
    baseline = max(others, key=lambda v: (is_usual(v) and v.dtype == winner.dtype, _time_us(v)), default=None)
    return Standing(winner, baseline, [other for other in others if is_tie(winner, other)])


def is_tie(a: Variant, b: Variant) -> bool:
    noise_us = noise(_timed(a), _timed(b), (a.source, b.source), is_pass=True)
    return noise_us is not None and abs(_time_us(a) - _time_us(b)) <= noise_us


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


def dtype_costs(variants: Sequence[Variant]) -> Iterator[DTypeCost]:
    """Each other dtype against the first, on the backend and fusion where it is fastest among those that both have."""
    references = {(v.backend, v.fusion): v for v in reversed(variants) if v.dtype == variants[0].dtype}
    for dtype in list(dict.fromkeys(variant.dtype for variant in variants))[1:]:
        paired = [
            v for v in variants if v.dtype == dtype and (v.backend, v.fusion) in references and v.backend and v.time_us
        ]
        if own := min(paired, key=_time_us, default=None):
            other = references[own.backend, own.fusion]
            yield DTypeCost(own, other, _ratio(own.time_us, other.time_us), _ratio(own.error, other.error))


def _ratio(value: float | None, reference: float | None) -> float | None:
    return value / reference if value is not None and reference else None
