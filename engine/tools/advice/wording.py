"""This module puts advice in words, for the terminal and the dashboard."""

import re
from collections import Counter

from engine.analysis.folding import starred
from engine.analysis.trace_summary import brief
from engine.base.units import time_text, time_unit, with_human_times
from engine.result.advice import FIT, OVERFLOW, Advice, Item, memory_change_text
from engine.result.programs import TORCH
from engine.tools.advice.trials import LEAST_SHARE

_MOST_NAMES = 3
_NUMBERED = re.compile(r"\b(layer|block|encoder|decoder)\d+")


def leading(advice: Advice, count: int) -> list[tuple[int, Item]]:
    """Return the first items with their ranks, and the largest saving too, which ranks low if it alters the model.

    No saving is added to an overflow, since it would be of a variant whose output is useless. Nor is one
    added to a step that does not fit.
    """
    ranked = list(enumerate(advice.items, 1))
    if not ranked or advice.items[0].cause in (OVERFLOW, FIT):
        return ranked[:count]
    rank, largest = max(ranked, key=lambda each: (each[1].is_for_speed, each[1].saved_us))
    return ranked[:count] if rank <= count else [*ranked[:count], (rank, largest)]


def why_none(advice: Advice) -> str:
    if advice.time_us is None:
        return "It has no times, so there is no advice."
    if not advice.is_complete:
        return f"No change clearly saves {LEAST_SHARE:.0%}, but some could not be tried or judged."
    return f"Nothing is worth changing: no change that was tried clearly saves {LEAST_SHARE:.0%}."


def total_text(advice: Advice) -> str:
    """Say what the shares are of, where that is more than the kernels' time."""
    if advice.time_us is None or advice.time_of == "kernels":
        return ""
    if advice.time_of == "span":
        return f"Shares are of the {time_text(advice.time_us)} that the trace spans, with its copies and idle time."
    if advice.variant.startswith(f"{TORCH}/"):
        return f"Shares are of the {time_text(advice.time_us)} that the host takes to launch it, {advice.source}."
    return f"Shares are of the {time_text(advice.time_us)} that launching it step by step is predicted to take."


def headline_of(item: Item) -> str:
    if item.cause == OVERFLOW:
        where = f" at {brief(item.steps[0])}" if item.steps else ""
        return f"It overflows to Inf or NaN{where}: {item.change}"
    if item.cause == FIT:
        return f"To fit, {item.change}" + (f": {trade_text(item)}" if item.is_timed else "")
    if not item.is_for_speed:
        return f"{item.change[0].upper()}{item.change[1:]}: {trade_text(item)}"
    memory = f" (memory from {sizes})" if (sizes := memory_change_text(item)) else ""
    return f"{saving_text(item)}: {item.change}{memory}"


def trade_text(item: Item) -> str:
    """Return what a change that is not for speed does to the time and to the memory."""
    size = item.model_copy(update={"saved_us": abs(item.saved_us), "share": abs(item.share or 0)})
    verb = "save" if item.saved_us > 0 else "cost"
    if abs(item.saved_us) > item.uncertainty_us:
        time = f"it {verb}s {saving_text(size)}"
    elif abs(item.share or 0) >= LEAST_SHARE:
        time = f"it may {verb} {saving_text(size)}"
    else:
        within = f", within {time_text(item.uncertainty_us)}" if item.uncertainty_us else ""
        time = f"it takes the same time{within}, {item.source}"
    if item.memory_after_bytes == item.memory_before_bytes:
        return time
    return f"{time}, and memory goes from {memory_change_text(item)}"


def saving_text(item: Item) -> str:
    """Return the saving and its uncertainty in one unit, such as `2.65 +-0.42 ms (53%), predicted`."""
    saved, unit = time_text(item.saved_us).split()
    decimals = len(saved.partition(".")[2])
    uncertainty = item.uncertainty_us / time_unit(item.saved_us)[1]
    return f"{saved} +-{uncertainty:,.{decimals}f} {unit} ({share_text(item.share or 0)}), {item.source}"


def share_text(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{share:.2%}"


def cause_text(item: Item) -> str:
    # The stored reason for im2col ends in a second time, which has no unit of its own.
    why = re.sub(r"(?<=their GEMMs )[\d,]+$", r"\g<0> us", item.why)
    return f"Cause, {item.cause}: {with_human_times(why)}."


def detail_lines(item: Item) -> list[str]:
    work = f" for {item.work_ratio:.3g} times the work" if item.work_ratio != 1 else ""
    times = f"from {time_text(item.before_us)} to {time_text(item.after_us)}{work}"
    lines = [cause_text(item)]
    if not item.is_timed:
        return lines
    if item.cause != OVERFLOW:
        lines.append(f"Steps: {steps_text(item.steps)}; {times}." if item.steps else f"Time: {times}.")
    elif item.uncertainty_us:
        lines.append(f"Time of all steps: {times}, {item.source}.")
    if item.error_of:
        before, after = ("-" if error is None else f"{error:.1e}" for error in (item.error_before, item.error_after))
        lines.append(f"Error of {item.error_of} against float64: from {before} to {after}.")
    if item.options:
        lines.append(f"Try: {' '.join(item.options)}")
    return lines


def steps_text(names: list[str], most: int = _MOST_NAMES) -> str:
    """List the first few steps, counting those of numbered layers under one name."""
    patterns = [starred(name) if starred(name) != name else _NUMBERED.sub(r"\1*", name) for name in names]
    counts, firsts = Counter(patterns), dict(zip(reversed(patterns), reversed(names), strict=True))
    shown = [brief(f"{each} ({count})" if count > 1 else firsts[each]) for each, count in counts.items()]
    more = sum(list(counts.values())[most:])
    return ", ".join(shown[:most]) + (f" and {more:,} more" if more else "")
