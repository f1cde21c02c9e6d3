"""The gate makes a check for CI of a comparison. It passes only what it could judge."""

import re
from collections.abc import Iterator

from engine.base.errors import InputError
from engine.base.names import first_of
from engine.base.values import shown
from engine.tools.comparison.folding import fold_matches
from engine.tools.comparison.records import Change, Comparison, Gate, Pair

_LIMIT = re.compile(r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*(%?)", re.ASCII)
_MOST_NAMED = 3
_LEAST_MATCHED = 0.9


def parse_limit(text: str) -> float:
    """Return the limit as a fraction. A bare number is refused, as a wrong guess would loosen it a hundredfold."""
    found = _LIMIT.fullmatch(text.strip())
    if not found:
        raise InputError(f"--fail-over ({shown(text)}) must be a percentage of 0 or more, such as 5%")
    number = float(found[1])
    if number and not found[2]:
        readings = f"{number * 100:g}% or {number:g}%" if number <= 1 else f"{number:g}%"
        raise InputError(f"--fail-over ({shown(text)}) could be a share or a percentage; write {readings}")
    return number / 100


def judge(comparison: Comparison, limit: float) -> Gate:
    """Check that no pair's total is slower in B by more than `limit`, a fraction of A's time."""
    failures: list[str] = []
    warnings: list[str] = []
    for each in comparison.unpaired:
        if each.side == "A" and each.status != "skipped":
            failures.append(f"{each.id} cannot be checked: {each.reason}")
        elif each.side == "B" and each.status == "wrong":
            failures.append(f"{each.id}: B's output is wrong")
    for pair in comparison.pairs:
        if failure := _failure(pair, limit):
            failures.append(failure)
        else:
            warnings += _warnings(pair, limit)
    return Gate(limit, not failures, failures, warnings)


def _is_over(change: Change, limit: float) -> bool:
    return change.change_us is not None and change.change_us > limit * (change.a_us or 0)


def _failure(pair: Pair, limit: float) -> str | None:
    if pair.reason:
        return f"{pair.title} cannot be checked, as the totals do not compare: {pair.reason}"
    if pair.total.verdict == "slower" and _is_over(pair.total, limit):
        culprits = _slower_steps(pair, 0)
        return f"{pair.title} regressed: {_described(pair, limit)}" + (f"; slower are {culprits}" if culprits else "")
    if pair.matched.verdict == "slower" and _is_over(pair.matched, limit) and _has_dropped_work(pair):
        return f"{pair.title} regressed in what both do, which B's dropped steps hide: {_slower_steps(pair, 0)}"
    if not any(match.a and match.b for match in pair.matches):
        return f"{pair.title} cannot be checked: no step matches, so A and B are not the same work"
    return None


def _has_dropped_work(pair: Pair) -> bool:
    return pair.a.matched_share is not None and pair.a.matched_share < _LEAST_MATCHED


def _warnings(pair: Pair, limit: float) -> Iterator[str]:
    if _is_over(pair.total, limit):
        yield f"{pair.title}: {_described(pair, limit)} but within the noise of {pair.total.noise_us:,.1f} us"
    elif steps := _slower_steps(pair, limit):
        yield f"{pair.title}: the total is within the limit, but these steps are not: {steps}"
    for name, share in (("A", pair.a.matched_share), ("B", pair.b.matched_share)):
        if share is not None and share < _LEAST_MATCHED:
            yield f"{pair.title}: {1 - share:.0%} of {name}'s time is in steps that only it has"
    if pair.b.status == "overflow" and pair.a.status == "ok":
        yield f"{pair.title}: B overflows, and A does not"


def _described(pair: Pair, limit: float) -> str:
    total = pair.total
    share = "" if total.relative is None else f" {total.relative:+.1%},"
    times = f"{total.a_us:,.1f} us {pair.a.source} to {total.b_us:,.1f} us {pair.b.source}"
    return f"{times} is{share} over the limit of {limit * 100:g}%"


def _slower_steps(pair: Pair, limit: float) -> str:
    slower = [m for m in pair.matches if m.per_call.verdict == "slower" and _is_over(m.per_call, limit)]
    return first_of([f"{each.name} ({each.impact_us:+,.1f} us)" for each in fold_matches(slower)], _MOST_NAMED)
