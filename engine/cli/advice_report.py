"""Advice in the terminal."""

import re
from collections import Counter

from rich.console import Console

from engine.advice.advise import advise_result
from engine.advice.schema import Advice, Item
from engine.advice.trials import LEAST_SHARE
from engine.analysis.trace_summary import brief
from engine.cli.table import number
from engine.errors import InputError, MachineError
from engine.result.schema import Result

_HEADINGS = {
    True: "Changes that keep the model's function",
    False: "Changes that alter its architecture or its results",
}
_MOST_NAMES = 3


def print_advice(advice: Advice, console: Console) -> None:
    where = f"{'for' if advice.source == 'predicted' else 'on'} {advice.device or 'an unnamed GPU'}"
    console.print(f"{advice.workload} as {advice.variant}: {number(advice.time_us)} us, {advice.source} {where}\n")
    for keeps, heading in _HEADINGS.items():
        ranked = [(rank, item) for rank, item in enumerate(advice.items, 1) if item.keeps_function is keeps]
        if ranked:
            console.print(heading, style="bold")
        for rank, item in ranked:
            lines = [f"{rank:>2}. {_saving(item)}: {item.change}.", *_details(item)]
            console.print(*lines, sep="\n    ", end="\n\n", soft_wrap=True)
    console.print("Each saving is for that change alone, so they do not add up." if advice.items else _nothing(advice))


def _nothing(advice: Advice) -> str:
    if advice.time_us is None:
        return "It has no times, so there is no advice."
    if not advice.is_complete:
        return f"No change clearly saves {LEAST_SHARE:.0%}, but some could not be tried or judged."
    return f"Nothing is worth changing: no change that was tried clearly saves {LEAST_SHARE:.0%}."


def _saving(item: Item) -> str:
    return f"{item.saved_us:,.1f} +-{item.uncertainty_us:,.1f} us ({number(item.share, '.0%')}), {item.source}"


def _details(item: Item) -> list[str]:
    work = f" for {item.work_ratio:.3g} times the work" * (item.work_ratio != 1)
    lines = [
        f"Cause, {item.cause}: {item.why}.",
        f"Steps: {_steps(item.steps)}; from {item.before_us:,.1f} to {item.after_us:,.1f} us{work}.",
    ]
    if item.error_of:
        errors = " to ".join(number(error, ".1e") for error in (item.error_before, item.error_after))
        lines.append(f"Error of {item.error_of} against float64: from {errors}.")
    return lines + [f"Try: {' '.join(item.options)}"] * bool(item.options)


def _steps(names: list[str]) -> str:
    """Those of numbered layers are counted under one name."""
    patterns = [re.sub(r"\b(layer|block|encoder|decoder)\d+", r"\1*", name) for name in names]
    counts, firsts = Counter(patterns), dict(zip(reversed(patterns), reversed(names), strict=True))
    shown = [brief(f"{each} ({count})" if count > 1 else firsts[each]) for each, count in counts.items()]
    more = sum(list(counts.values())[_MOST_NAMES:])
    return ", ".join(shown[:_MOST_NAMES]) + f" and {more:,} more" * bool(more)


def print_top_advice(result: Result, console: Console, profile: str | None = None) -> None:
    """The last line of a run's summary. It is predicted, so that it costs the run little."""
    try:
        advice = advise_result(result, profile, error=False, only_top=True)
    except (InputError, MachineError) as error:
        console.print(f"No advice: {error}.", soft_wrap=True)
        return
    if not advice.items:
        more = " `gemmscope advise` says which." * (not advice.is_complete and advice.time_us is not None)
        console.print(f"Advice for {advice.variant}: {_nothing(advice)}{more}", soft_wrap=True)
        return
    top = advice.items[0]
    text = f"{top.change} ({_steps(top.steps)}), to save {_saving(top)}" + "; this alters the model" * (
        not top.keeps_function
    )
    console.print(f"Top advice for {advice.variant}: {text}. `gemmscope advise` has more.", soft_wrap=True)
