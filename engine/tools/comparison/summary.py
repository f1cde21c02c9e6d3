"""This module has what a comparison shows of itself in Python."""

from engine.base.display import Row, Summary, figure_text
from engine.base.units import time_text, with_human_times
from engine.result.training import PHASES
from engine.tools.comparison.differences import difference_lines, unknown_totals
from engine.tools.comparison.records import Change, Comparison, Pair, VariantTotals


def comparison_summary(comparison: Comparison) -> Summary:
    """Summarise the pairs' totals. A regression comes first, since only the first few may be shown."""
    a, b, gate = comparison.a, comparison.b, comparison.gate
    notes: list[str] = []
    if gate:
        verdict = f"{'Passed' if gate.passed else 'Failed'} the limit of {gate.limit * 100:g}%."
        notes += map(with_human_times, [" ".join([verdict, *gate.failures[:1]]), *gate.failures[1:], *gate.warnings])
    notes += [f"Warning, of {name}: {text}" for name, side in (("A", a), ("B", b)) for text in side.warnings]
    notes += [*unknown_totals(comparison), *difference_lines(comparison)]
    notes += [f"Not compared: {each.id} of {each.side}, as {each.reason}." for each in comparison.unpaired]
    sides = f"A and B are {a.headline}" if a.headline == b.headline else f"A is {a.headline}; B is {b.headline}"
    pairs = sorted(comparison.pairs, key=lambda pair: pair.total.verdict != "slower")
    figures = ("A", "B", "B against A", *PHASES)
    return Summary(f"Comparison: {sides}", map(_row, pairs), len(pairs), "pairs", figures, notes)


def _row(pair: Pair) -> Row:
    return {
        "variant": pair.a.id if pair.a.id == pair.b.id else f"{pair.a.id} -> {pair.b.id}",
        "A": _time(pair.a),
        "B": _time(pair.b),
        "B against A": figure_text(pair.total.relative, "+.1%"),
        "verdict": pair.total.verdict,
        **{phase: _phase(pair.phases.get(phase)) for phase in PHASES},
    }


def _phase(change: Change | None) -> str | None:
    if change is None:
        return None
    return " -> ".join("-" if time_us is None else time_text(time_us) for time_us in (change.a_us, change.b_us))


def _time(totals: VariantTotals) -> str:
    time = "-" if totals.time_us is None else time_text(totals.time_us)
    return time if totals.status == "ok" else f"{time} ({totals.status})"
