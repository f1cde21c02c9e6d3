"""This module prints a comparison as terminal tables: each pair's steps, what else differs, and last the totals."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console

from engine.analysis.summary import shape_text
from engine.analysis.trace_summary import brief
from engine.base.names import printable
from engine.base.units import with_human_times
from engine.cli.cells import MAX_ROWS, Row, both, duration, number, signed_duration, size, time_or_failure
from engine.cli.compare_screen import passed_text, phase_table
from engine.cli.table import print_filled
from engine.result.figures import total
from engine.tools.comparison.differences import difference_lines, unknown_totals
from engine.tools.comparison.folding import FoldedMatch, fold_matches
from engine.tools.comparison.records import Change, Comparison, Gate, Pair, VariantTotals

_MOST_PAIRS = 8
_MOST_UNMATCHED = 12
_ELSEWHERE = "are in --format csv or json"


def print_comparison(comparison: Comparison, console: Console) -> None:
    for pair in comparison.pairs[:_MOST_PAIRS]:
        _print_matches(pair, console)
        _print_unmatched(pair, "A", pair.a, console)
        _print_unmatched(pair, "B", pair.b, console)
    if unshown := comparison.pairs[_MOST_PAIRS:]:
        console.print(f"The steps of the other {len(unshown):,} pairs {_ELSEWHERE}.\n")
    origins = (("A", comparison.a), ("B", comparison.b))
    _print_lines(console, (f"{name}: {origin.file}: {origin.headline}" for name, origin in origins))
    _print_lines(console, difference_lines(comparison))
    console.print()
    for pair in comparison.pairs:
        if pair.phases:
            _print_filled(console, *phase_table(pair), 2, ("noise",))
    _print_totals(comparison.pairs, console)
    _print_lines(console, unknown_totals(comparison))


def notices(comparison: Comparison, has_tables: bool) -> list[str]:
    """Return the lines for stderr, without those that the tables already have."""
    lines = [f"Not compared: {each.id} of {each.side}, as {each.reason}." for each in comparison.unpaired]
    if not has_tables:
        lines += [*difference_lines(comparison), *unknown_totals(comparison)]
    for name, origin in (("A", comparison.a), ("B", comparison.b)):
        lines += [f"Warning, of {name}: {warning}" for warning in origin.warnings]
    return list(map(printable, lines))


def gate_lines(gate: Gate) -> list[str]:
    lines = [*(f"warning: {line}" for line in gate.warnings), *(f"error: {line}" for line in gate.failures)]
    if gate.passed:
        lines.append(passed_text(gate))
    return [with_human_times(printable(line)) for line in lines]


def _print_lines(console: Console, lines: Iterable[str]) -> None:
    for line in lines:
        console.print(printable(line), soft_wrap=True)


def _print_filled(
    console: Console, title: str, headers: Row, rows: Sequence[Row], text_columns: int, dispensable: Row
) -> None:
    cells = [list(map(printable, row)) for row in rows]
    print_filled(console, printable(title), headers, cells, text_columns, dispensable)


def _count(value: float) -> str:
    return f"{value:,.2f}".removesuffix(".00")


def _error(value: float) -> str:
    return f"{value:.1e}"


def _print_matches(pair: Pair, console: Console) -> None:
    folded = fold_matches([match for match in pair.matches if match.a and match.b])
    if not folded:
        _print_lines(console, [f"No step of {pair.title} matches.", ""])
        return
    times = (f"A\n{pair.a.source}", f"B\n{pair.b.source}", "B vs A", "in all")
    headers = ("step", "match", "verdict", "calls", *times, "kernels", "own error")
    rows = [_match_row(each) for each in folded[:MAX_ROWS]]
    title = f"Steps of {pair.title}, for one call{pair.how_measured}"
    _print_filled(console, title, headers, rows, 3, ("own error", "kernels", "calls", "match"))
    if rest := Counter(each.matches[0].per_call.verdict for each in folded[MAX_ROWS:]):
        verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in rest.items())
        _print_lines(console, [f"{rest.total():,} more rows ({verdicts}) {_ELSEWHERE}."])
    _print_lines(console, [*_note_lines(folded[:MAX_ROWS]), *_matched_lines(pair), ""])


def _print_unmatched(pair: Pair, name: str, totals: VariantTotals, console: Console) -> None:
    folded = fold_matches([match for match in pair.matches if match.by == f"only_{name.lower()}"])
    if not folded:
        return
    rows = [
        (
            *(brief(each.name), "+".join(side.first.ops), shape_text(side.first.gemm), _count(side.calls)),
            *(time_or_failure(side.time_us, side.first.status), duration(each.impact_us and abs(each.impact_us))),
        )
        for each in folded[:_MOST_UNMATCHED]
        for side in filter(None, each.sides)
    ]
    sum_us = total(each.impact_us for each in folded)
    title = f"Only in {name}, {totals.id}: {duration(sum_us and abs(sum_us))}, {totals.source}"
    _print_filled(console, title, ("step", "ops", "MxNxK", "calls", "each", "in all"), rows, 3, ("ops", "MxNxK"))
    more = [f"{len(folded) - len(rows):,} more rows {_ELSEWHERE}."] if len(folded) > len(rows) else []
    if lines := [*more, *_note_lines(folded[:_MOST_UNMATCHED])]:
        _print_lines(console, [*lines, ""])


def _note_lines(folded: Sequence[FoldedMatch]) -> Iterator[str]:
    carriers: defaultdict[str, list[str]] = defaultdict(list)
    for each in folded:
        if notes := each.matches[0].notes:
            carriers["; ".join(notes)].append(brief(each.name))
    return (f"{', '.join(names)}: {notes}." for notes, names in carriers.items())


def _match_row(folded: FoldedMatch) -> Row:
    first, (a, b) = folded.matches[0], folded.sides
    assert a and b
    sizes = f" {len(a.first.steps)}:{len(b.first.steps)}"
    return (
        brief(folded.name),
        ("fused" if first.by == "covers" else first.by) + ("" if sizes == " 1:1" else sizes),
        first.per_call.verdict,
        both(a.calls, b.calls, _count),
        *(time_or_failure(side.time_us, side.first.status) for side in (a, b)),
        number(b.time_us / a.time_us - 1 if a.time_us and b.time_us is not None else None, "+.1%"),
        signed_duration(folded.impact_us),
        both(a.first.kernels, b.first.kernels, _count),
        both(a.error, b.error, _error),
    )


def _matched_lines(pair: Pair) -> Iterator[str]:
    matched = pair.matched
    if matched.change_us is not None:
        shares = f"{number(pair.a.matched_share, '.0%')} of A's time and {number(pair.b.matched_share, '.0%')} of B's"
        yield (
            f"The matched steps are {shares}. At A's counts: {duration(matched.a_us)} -> {duration(matched.b_us)}, "
            f"{number(matched.relative, '+.1%')}, {matched.verdict} (noise {duration(matched.noise_us)})."
        )


def _print_totals(pairs: Sequence[Pair], console: Console) -> None:
    def heading(name: str, sides: Iterable[VariantTotals]) -> str:
        return f"{name}\n{', '.join(dict.fromkeys(side.source for side in sides))}"

    def noise_share(change: Change) -> float | None:
        return change.noise_us / change.a_us if change.noise_us is not None and change.a_us else None

    rows = [
        (
            *(pair.title, pair.total.verdict),
            *(time_or_failure(totals.time_us, totals.status) for totals in (pair.a, pair.b)),
            *(number(pair.total.relative, "+.1%"), number(noise_share(pair.total), ".1%")),
            both(pair.a.kernels, pair.b.kernels, _count),
            both(pair.a.error, pair.b.error, _error),
            both(pair.a.memory_bytes, pair.b.memory_bytes, size),
        )
        for pair in pairs
    ]
    times = heading("A", (pair.a for pair in pairs)), heading("B", (pair.b for pair in pairs))
    error_sources = ", ".join(dict.fromkeys(t.error_source for p in pairs for t in (p.a, p.b) if t.error_source))
    others = ("kernels", f"error\n{error_sources}", "memory\ncomputed")
    headers = ("variant", "verdict", *times, "B vs A", "noise", *others)
    _print_filled(console, "Totals: B against A", headers, rows, 2, (*reversed(others), "noise"))
