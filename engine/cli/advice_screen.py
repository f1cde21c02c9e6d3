"""This module puts advice on one screen, and words the first of it for the screens of other commands."""

import re
from collections.abc import Sequence

from engine.analysis.context import warning_lines
from engine.analysis.trace_summary import brief
from engine.base.errors import InputError, MachineError
from engine.cli.cells import duration
from engine.cli.layout import Line
from engine.cli.notes import framework_label, worth_telling
from engine.cli.screen import Part, Room, Screen
from engine.result.advice import FIT, FOOTPRINT, OVERFLOW, Advice, Item, memory_change_text
from engine.result.schema import Result
from engine.tools.advice.advise import advise_result
from engine.tools.advice.trials import LEAST_SHARE
from engine.tools.advice.wording import (
    cause_text,
    detail_lines,
    headline_of,
    leading,
    saving_text,
    share_text,
    steps_text,
    total_text,
    why_none,
)

_LEAST_ITEMS = 3
_ALARMING = re.compile(r"^It does not fit| overflowed at |output is wrong")


def advice_screen(advice: Advice, notices: Sequence[str]) -> Screen:
    notes = [*advice.notes, *notices]
    context = [subject_text(advice), total_text(advice), *framework_label([advice.variant])]
    return Screen(
        _finding(advice),
        [" ".join(filter(None, context))],
        [*filter(_ALARMING.search, notes), *warning_lines(worth_telling(advice.warnings))],
        [_items(advice)],
        [note for note in notes if not _ALARMING.search(note)],
        whole="--format json",
        repeats_alarms=bool(advice.warnings),
    )


def subject_text(advice: Advice) -> str:
    where = f"{'for' if advice.source == 'predicted' else 'on'} {advice.device or 'an unnamed GPU'}"
    time = f"{duration(advice.kernel_time_us)}{' of kernels' if advice.time_of == 'span' else ''}"
    return f"Baseline: {brief(advice.workload or 'the workload')} as {advice.variant}, {time}, {advice.source} {where}."


def heading(item: Item) -> str:
    if item.cause in (OVERFLOW, FIT):
        return "Before any change for speed"
    if not item.is_for_speed:
        return "Changes for the gradients' range, or for memory"
    if item.keeps_function:
        return "Changes that keep the model's function"
    return "Changes that alter its architecture or its results"


def _finding(advice: Advice) -> str:
    if not advice.items:
        return why_none(advice)
    top = advice.items[0]
    if top.cause == OVERFLOW:
        return "The output overflows to Inf or NaN, so mend that before any change for speed."
    alters = "" if top.keeps_function else ", which alters the model"
    if top.cause == FIT:
        return f"{top.why[0].upper()}{top.why[1:]}. To fit{alters}: {top.change}."
    if not top.is_for_speed:
        return f"No change clearly saves {LEAST_SHARE:.0%} of the time. Those below are for other ends."
    return f"To save {share_text(top.share or 0)}{alters}: {top.change}."


def _items(advice: Advice) -> Part:
    """Return the list of changes. A long one keeps the first, and the largest saving wherever it ranks."""
    ranks = list(dict.fromkeys([*(rank for rank, _ in leading(advice, 1)), *range(1, len(advice.items) + 1)]))

    def draw(count: int, room: Room) -> list[Line]:
        lines, last = [], ""
        for rank in sorted(ranks[:count]):
            item = advice.items[rank - 1]
            if heading(item) != last:
                lines += [*([Line("")] if last else []), Line(f"{heading(item)}:", "faint")]
                last = heading(item)
            steps = f" At {steps_text(item.steps)}." if _needs_steps(item) else ""
            costs = [line for line in detail_lines(item) if line.startswith(("Error", "Try"))]
            alters = "" if item.keeps_function or item.is_for_speed else " This alters the results."
            details = (f"    {line}" for line in (cause_text(item) + steps + alters, *costs))
            lines += room.prose([f"{rank:>2}. {headline_of(item)}.", *details], indent=4)
        return lines

    return Part(draw, "change", len(ranks), _LEAST_ITEMS, len(ranks))


def _needs_steps(item: Item) -> bool:
    """A change that starts with the modules to make it in has said where already. Others are of the whole step."""
    return (
        bool(item.steps) and item.is_for_speed and item.memory_after_bytes is None and not item.change.startswith("`")
    )


def top_advice(result: Result, profile: str | None = None) -> list[str]:
    """Return the first advice for a result. It is predicted, so that it costs a run little."""
    has_errors = any(variant.error_coverage.source for variant in result.variants)
    try:
        advice = advise_result(result, profile, error=has_errors, only_top=True)
    except (InputError, MachineError) as error:
        return [f"No advice: {error}."]
    if not advice.items or advice.items[0].cause == FOOTPRINT:
        more = " `gemmscope advise` says which." if not advice.is_complete and advice.time_us is not None else ""
        return [f"Advice for {advice.variant}: {why_none(advice)}{more}"]
    top, *larger = (_change_text(item) for _, item in leading(advice, 1))
    shares = f" {total_text(advice)}" if advice.time_of != "kernels" and advice.items[0].is_for_speed else ""
    return [f"Top advice for {advice.variant}: {top}.{shares}", *(f"This saves more: {each}." for each in larger)]


def _change_text(item: Item) -> str:
    options = f"; try {' '.join(item.options)}" if item.options else ""
    if item.cause == OVERFLOW:
        return item.change + options
    steps = f" ({steps_text(item.steps, 1)})" if _needs_steps(item) else ""
    alters = "" if item.keeps_function else "; this alters the model"
    if not item.is_for_speed:
        text = headline_of(item)
        return f"{text[0].lower()}{text[1:]}{alters}{options}"
    memory = f", with memory from {sizes}" if (sizes := memory_change_text(item)) else ""
    return f"{item.change}{steps}, to save {saving_text(item)}{memory}{alters}{options}"
