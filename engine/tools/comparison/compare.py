"""This module pairs the variants of two results, and compares the totals of each pair."""

import math
from collections.abc import Sequence

from engine.analysis.context import headline
from engine.result.figures import total
from engine.result.in_pass import shown_source, without_in_pass
from engine.result.schema import Result, Variant
from engine.result.training import is_training
from engine.tools.comparison.differences import result_differences, variant_differences
from engine.tools.comparison.matches import matches_of
from engine.tools.comparison.noise import Sources, change, noise, predicted_noise, summed_noise
from engine.tools.comparison.pairing import pair_variants
from engine.tools.comparison.phases import as_training_steps, phase_changes
from engine.tools.comparison.records import Change, Comparison, Extent, Match, Origin, Pair, Side, VariantTotals

_EXTENTS = {"pass": "one pass", "list": "a list of GEMMs", "trace": "all the kernels of a trace"}
_BOTH_PREDICTED = ("predicted", "predicted")
_MOST_OUTSIDE = 0.1


def compare(a: Result, b: Result, files: tuple[str | None, str | None] = (None, None)) -> Comparison:
    """Compare B with the baseline A, so that `slower` is said of B. Raise `InputError` if no variants pair."""
    pairs, unpaired = pair_variants(a, b)
    return Comparison(
        a=Origin(headline(a), files[0], a.warnings),
        b=Origin(headline(b), files[1], b.warnings),
        differences=result_differences(a, b),
        unpaired=unpaired,
        pairs=[_pair((a, one), (b, other)) for one, other in pairs],
    )


def compare_variants(a: tuple[Result, Variant], b: tuple[Result, Variant]) -> Comparison:
    """Return a comparison whose only pair is these two variants, whatever their ids."""
    one, other = (result.model_copy(update={"variants": [variant], "skipped": []}) for result, variant in (a, b))
    return compare(one, other)


def _extent(result: Result, variant: Variant) -> Extent:
    if variant.source == "traced" and not variant.passes:
        return "trace"
    return "list" if result.workload.get("kind") == "gemm" else "pass"


def _timed_alike(a: Variant, b: Variant) -> tuple[Variant, Variant]:
    """Times within a pass compare only with their like, or with a trace's. Otherwise both sides give theirs alone."""
    if all(each.in_pass_us is not None or each.source == "traced" for each in (a, b)):
        return a, b
    return without_in_pass(a), without_in_pass(b)


def _pair(side_a: tuple[Result, Variant], side_b: tuple[Result, Variant]) -> Pair:
    alike = _timed_alike(side_a[1], side_b[1])
    training = as_training_steps(*alike)
    one, other = training or alike
    extent_a, extent_b = _extent(side_a[0], one), _extent(side_b[0], other)
    matches, sources = matches_of(one, other), (one.source, other.source)
    matched = [match for match in matches if match.a and match.b]
    a = _totals(one, extent_a, [m.a for m in matches if m.a], [m.a for m in matched if m.a])
    b = _totals(other, extent_b, [m.b for m in matches if m.b], [m.b for m in matched if m.b])

    reason = _untimed(a, b) or (None if training else _unlike(a, b, matches, matched))
    if reason and not training and is_training(one) and is_training(other):
        reason += "; a trace's training steps were not counted, so import it again, or record whole steps"
    if reason or a.time_us is None or b.time_us is None:
        overall = Change(a.time_us, b.time_us, None, None, None, "unknown")
    else:
        is_pass = "list" not in (extent_a, extent_b)  # a list may be a single GEMM, so it is no steadier than one
        if sources == _BOTH_PREDICTED:
            noise_us = predicted_noise(matches, a.time_us, b.time_us, is_pass and _are_calibrated(one, other))
        else:
            noise_us = noise(a, b, sources, is_pass)
        if noise_us is not None and sources == ("measured", "measured") and _sent_us(one) != _sent_us(other):
            collectives = [match for match in matches if match.lead.low_us is not None]  # no other step is predicted
            noise_us = math.hypot(noise_us, predicted_noise(collectives, a.time_us, b.time_us, False) or 0)
        overall = change(a.time_us, b.time_us, noise_us)
        reason = "a prediction has no interval" if noise_us is None else None
    in_common = _matched(matched, sources, extent_a == extent_b == "pass" and _are_calibrated(one, other))
    phases = phase_changes(one, other, matches, _are_calibrated(one, other)) if training else {}
    return Pair(a, b, overall, reason, in_common, variant_differences(one, other), matches, phases)


def _sent_us(variant: Variant) -> float:
    return variant.parallel.communication_us if variant.parallel else 0.0


def _are_calibrated(*variants: Variant) -> bool:
    return all(each.prediction and each.prediction.outside_share <= _MOST_OUTSIDE for each in variants)


def _totals(variant: Variant, extent: Extent, sides: Sequence[Side], matched: Sequence[Side]) -> VariantTotals:
    passes, prediction = variant.passes or 1, variant.prediction if variant.source == "predicted" else None
    steps_us = total(side.total_us for side in sides) if sides else None
    matched_us = total(side.total_us for side in matched)
    return VariantTotals(
        time_us=variant.time_us and variant.time_us / passes,
        spread_us=variant.spread_us,
        low_us=prediction.low_us if prediction else None,
        high_us=prediction.high_us if prediction else None,
        id=variant.id,
        source=variant.source,
        extent=extent,
        status=variant.status,
        steps_source=shown_source(variant),
        steps_time_us=steps_us,
        matched_share=matched_us / steps_us if steps_us and matched_us is not None else None,
        sustained_time_us=variant.sustained_time_us,
        kernels=variant.kernels and variant.kernels / passes,
        memory_bytes=variant.memory_bytes,
        error=variant.error,
        error_source=variant.error_coverage.source,
    )


def _untimed(a: VariantTotals, b: VariantTotals) -> str | None:
    for name, totals in (("B", b), ("A", a)):
        if totals.status == "wrong":
            return f"{name}'s output is wrong"
        if totals.time_us is None:
            return f"{name} has no time"
    return None


def _unlike(a: VariantTotals, b: VariantTotals, matches: Sequence[Match], matched: Sequence[Match]) -> str | None:
    """Return why the totals cover different work, if they do. Only its calls tell how many passes a trace holds."""

    def counts_agree(some: Sequence[Match]) -> bool:
        return bool(some) and all(m.a and m.b and m.a.calls == m.b.calls for m in some)

    if counts_agree(matches):
        return None
    if a.extent != b.extent:
        return f"A's is of {_EXTENTS[a.extent]}, and B's of {_EXTENTS[b.extent]}"
    if "traced" not in (a.source, b.source) or counts_agree([m for m in matched if m.a and m.a.gemm] or matched):
        return None
    return "their steps are not called equally often" if matched else "no step matches"


def _matched(matched: Sequence[Match], sources: Sources, are_calibrated: bool) -> Change:
    """Return the change in the steps that both sides have, each called as often as in A."""
    a_us = total(m.a.total_us for m in matched if m.a)
    b_us = total(m.b.time_us and m.b.time_us * m.a.calls for m in matched if m.a and m.b)
    if not matched or a_us is None or b_us is None:
        return change(None, None, None)
    if sources == _BOTH_PREDICTED:
        return change(a_us, b_us, predicted_noise(matched, a_us, b_us, are_calibrated, at_calls_of_a=True))
    return change(a_us, b_us, summed_noise(matched))
