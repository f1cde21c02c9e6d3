"""This module has what a result and advice show of themselves in Python."""

from collections import Counter
from collections.abc import Iterator

from engine.base.display import Row, Summary, figure_text
from engine.base.units import energy_text, size_text, time_text
from engine.result.advice import OVERFLOW, Advice, Item, memory_change_text
from engine.result.in_pass import waits_remark
from engine.result.parallel import UNTIMED, has_untimed_collectives, parallel_lines
from engine.result.programs import count_text, main_program_lines
from engine.result.schema import Result, Variant
from engine.result.training import (
    PHASES,
    gradients_text,
    is_planned_training,
    peak_parts_text,
    percent_text,
    phase_times,
    room_text,
)

_TOTALS = {"kernels": "", "span": " with its copies and idle time", "eager": " when launched step by step"}


def place_text(source: str, device: str | None) -> str:
    """Return words such as `predicted for h100` or `measured on NVIDIA H100`."""
    return f"{source} {'for' if source == 'predicted' else 'on'} {device or 'an unnamed GPU'}"


def result_summary(result: Result) -> Summary:
    """Summarise the variants. The fastest comes first, and those with a fault last."""
    gpu = result.environment.get("gpu")
    places = dict.fromkeys(
        place_text(each.source, each.device if each.source == "predicted" else gpu or each.device) + waits_remark(each)
        for each in result.variants
    )
    ranked = sorted(result.variants, key=lambda each: (bool(_faults(each)), not each.time_us, each.time_us or 0))
    sizes = [f"{count_text(each.parameters)} parameters" for each in result.variants[:1] if each.parameters]
    title = ", ".join([f"Result: {result.workload.get('name') or 'unnamed workload'}", *sizes, *places])
    figures = ("time", *PHASES, "tokens/s", "MFU", "host", "span", "kernels", "memory", "error")
    notes = list(_result_notes(result, ranked[:1]))
    return Summary(title, map(_variant_row, ranked), len(ranked), "variants", figures, notes)


def variant_line(variant: Variant) -> str:
    row = _variant_row(variant)
    figures = (f"{header} {row[header]}" for header in ("host", "kernels", "memory", "error") if row[header])
    time = f"{row['time'] or 'no time'} {place_text(variant.source, variant.device)}{waits_remark(variant)}"
    return ", ".join([time, *figures, *_faults(variant)])


def _variant_row(variant: Variant) -> Row:
    return {
        "variant": variant.id,
        "time": None if variant.time_us is None else time_text(variant.time_us),
        **_training_cells(variant),
        "host": None if variant.host_time_us is None else time_text(variant.host_time_us),
        "span": None if variant.span_us is None or variant.passes else time_text(variant.span_us),
        "kernels": figure_text(variant.kernels, ","),
        "memory": None if variant.memory_bytes is None else size_text(variant.memory_bytes),
        "energy": None if variant.energy_j is None else energy_text(variant.energy_j),
        "error": figure_text(variant.error, ".1e"),
        "note": ", ".join(_faults(variant)),
    }


def _training_cells(variant: Variant) -> Row:
    if not is_planned_training(variant):
        return dict.fromkeys((*PHASES, "tokens/s", "MFU"))
    times = phase_times(variant.steps)
    cells = {phase: None if (time_us := times.get(phase)) is None else time_text(time_us) for phase in PHASES}
    mfu = None if variant.mfu is None else percent_text(variant.mfu)
    return cells | {"tokens/s": figure_text(variant.tokens_per_s, ",.0f"), "MFU": mfu}


def _training_notes(variant: Variant) -> Iterator[str]:
    """Yield notes that are short enough for the prompt, which shows only the first few."""
    if is_planned_training(variant) and (memory := variant.memory):
        yield f"{variant.id} peaks at {size_text(memory.total_bytes)}, computed. {room_text(memory)}".strip()
        yield f"At that peak: {peak_parts_text(memory)}."
        yield f"The peak is in {memory.peak_step}."
        yield from filter(None, [gradients_text(variant)])


def _faults(variant: Variant) -> list[str]:
    faults = {
        "wrong output": variant.status == "wrong",
        "overflow": variant.status == "overflow",
        "does not fit": variant.memory and not variant.memory.fits,
        "blocks timed apart": variant.summed_blocks,
    }
    return [fault for fault, applies in faults.items() if applies]


def _result_notes(result: Result, best: list[Variant]) -> Iterator[str]:
    yield from (f"Warning: {warning}" for warning in result.warnings)
    faults = Counter(fault for variant in result.variants for fault in _faults(variant))
    if faults and len(result.variants) > 1:
        yield "; ".join(f"{fault}: {count} of {len(result.variants)} variants" for fault, count in faults.items())
    yield from (note for variant in best for note in (*parallel_lines(variant), *_training_notes(variant)))
    if any(map(has_untimed_collectives, result.variants)):
        yield UNTIMED
    if budget := result.error_budget:
        yield f"Chosen for an error budget of {budget.error_limit}: {budget.chosen or 'nothing keeps to it'}."
    yield from (f"Skipped {each.id}: {each.reason}" for each in result.skipped)
    yield from main_program_lines(result)
    entries = (entry for variant in result.variants for entry in variant.recoverable)
    top = max(entries, key=lambda entry: entry.recoverable_us or 0, default=None)
    if top and top.recoverable_us:
        shape = f"{top.gemm.m}x{top.gemm.n}x{top.gemm.k}"
        yield f"The GEMM {shape} wastes most, a predicted {time_text(top.recoverable_us)}: {top.fix or top.cause}."
    yield from dict.fromkeys(note for variant in result.variants for note in variant.notes)


def advice_summary(advice: Advice) -> Summary:
    time = "no time" if advice.time_us is None else time_text(advice.time_us) + _TOTALS[advice.time_of]
    title = f"Advice: {advice.workload} as {advice.variant}, {time}, {place_text(advice.source, advice.device)}"
    notes = [f"Warning: {warning}" for warning in advice.warnings]
    if not advice.items:
        notes.append("No change clearly helps" + ("." if advice.is_complete else ", but not all could be judged."))
    elif advice.items[1:]:
        notes.append("Each saving is for that change alone, so they do not add up.")
    rows = map(_item_row, advice.items)
    return Summary(title, rows, len(advice.items), "changes", ("saves", "share", "memory"), [*notes, *advice.notes])


def _item_row(item: Item) -> Row:
    is_cure = item.cause == OVERFLOW or not item.is_timed
    return {
        "saves": None if is_cure else time_text(item.saved_us),
        "share": None if is_cure else figure_text(item.share, ".1%"),
        "memory": memory_change_text(item),
        "source": item.source,
        "cause": item.cause,
        "change": item.change,
        "note": None if item.keeps_function else "alters the model",
    }
