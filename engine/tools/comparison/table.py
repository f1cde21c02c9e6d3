"""This module lays out a comparison's matches as tables: each match for CSV, and the folded ones for the dashboard."""

from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from engine.analysis.summary import shape_text
from engine.tools.comparison.folding import fold_matches
from engine.tools.comparison.records import Comparison, Pair, Side, VariantTotals

if TYPE_CHECKING:
    import pandas as pd

_FOLDED_FIGURES = ("calls", "time_us", "kernels", "error")
_CHANGE = ("verdict", "change_us", "relative", "noise_us")
_FIGURES = ("dtype", "status", "calls", "time_us", "total_us", "kernels", "bytes", "error")
_SIDE = ("variant", "source", "steps", "ops", "shape", *_FIGURES)

COLUMNS = (
    "by", *_CHANGE, "impact_us", *(f"{side}_{column}" for side in "ab" for column in _SIDE), "notes", "phase",
    "a_steps_source", "b_steps_source",
)  # fmt: skip


def match_rows(comparison: Comparison) -> Iterator[list[Any]]:
    """Yield a row of `COLUMNS` for each match. Lists are joined with `; `."""
    change, figures = attrgetter(*_CHANGE), attrgetter(*_FIGURES)

    def cells(totals: VariantTotals, side: Side | None) -> list[Any]:
        if side is None:
            return [totals.id, totals.source, *[None] * (len(_SIDE) - 2)]
        steps, ops = "; ".join(side.steps), "; ".join(side.ops)
        return [totals.id, totals.source, steps, ops, shape_text(side.gemm), *figures(side)]

    for pair in comparison.pairs:
        for match in pair.matches:
            sides = *cells(pair.a, match.a), *cells(pair.b, match.b)
            last = "; ".join(match.notes), match.lead.phase, pair.a.steps_source, pair.b.steps_source
            yield [match.by, *change(match.per_call), match.impact_us, *sides, *last]


def match_table(comparison: Comparison) -> "pd.DataFrame":
    import pandas as pd

    numbers = [name for name in COLUMNS if name.endswith(("_us", "relative", "calls", "kernels", "bytes", "error"))]
    return pd.DataFrame(list(match_rows(comparison)), columns=list(COLUMNS)).astype(dict.fromkeys(numbers, "float64"))


def folded_match_table(pair: Pair) -> "pd.DataFrame":
    """Return a row for each of `fold_matches`. Times are for one call, and `impact_us` is over all of A's calls."""
    import pandas as pd  # which the terminal does without

    rows = []
    for each in fold_matches(pair.matches):
        first = each.matches[0]
        shape = shape_text(first.lead.gemm)
        row: list[Any] = [each.name, first.by, first.per_call.verdict, shape, "; ".join(first.notes), each.impact_us]
        for side in each.sides:
            row += [side.calls, side.time_us, side.first.kernels, side.error] if side else [None] * len(_FOLDED_FIGURES)
        rows.append(row)
    numbers = ["impact_us", *(f"{side}_{figure}" for side in "ab" for figure in _FOLDED_FIGURES)]
    table = pd.DataFrame(rows, columns=["step", "by", "verdict", "shape", "notes", *numbers])
    table = table.astype(dict.fromkeys(numbers, "float64"))
    relative = table["b_time_us"] / table["a_time_us"].where(table["a_time_us"] > 0) - 1
    verdict = table["verdict"].mask(table["by"] == "only_a", "only in A").mask(table["by"] == "only_b", "only in B")
    return table.assign(verdict=verdict, relative=relative, a_source=pair.a.steps_source, b_source=pair.b.steps_source)
