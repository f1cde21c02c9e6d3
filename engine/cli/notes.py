"""This module chooses what the user is told beside a result's figures, and says each thing once."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from engine.analysis.context import variant_notes, warning_lines
from engine.analysis.error_summary import overflow_text
from engine.analysis.summary import is_untimed_collective
from engine.analysis.trace_summary import brief
from engine.base.names import first_of
from engine.base.units import with_human_times
from engine.result.schema import Result, Saving, Skipped, Variant

FRAMEWORK = "PyTorch's fusions on our kernels"

_ROUTINE = (
    "The embedding lookup is left out",
    "Batch norm is folded",
    "These passes were launched step by step",
)
"""The starts of the stored notes that every run of a kind has. The manual has them, and a screen does not."""
_MISFIT = "It does not fit"
_WRONG = "The kernel's output is wrong"
_OTHER_DTYPE, _BY_CUSTOM = ": It runs in ", "name it in step_dtypes"
_NUMBERS = re.compile(r"Under 1|\d[\d,.]*")
_ALIKE_CHARACTERS = 40


def notices(result: Result) -> list[str]:
    """Return all that the run left out, fell back on or skipped, for any output but a screen."""
    skipped = (f"Skipped {each.id}: {each.reason}." for each in result.skipped)
    return list(map(with_human_times, [*variant_notes(result), *skipped, *warning_lines(result.warnings)]))


def framework_label(variant_ids: Iterable[str]) -> list[str]:
    """Return the sentence that says what `framework` is, if one of the variants has that fusion set."""
    return [f"framework is {FRAMEWORK}."] if any("framework" in each.split("/") for each in variant_ids) else []


def is_routine(note: str) -> bool:
    return note.startswith(_ROUTINE)


def dtype_refusals_first(notes: Iterable[str]) -> list[str]:
    """Put first the notes on GEMMs that cannot take their variant's dtype.

    The LM head and the routers stay in 16 bits only by custom, so their notes keep their place.
    """
    return sorted(notes, key=lambda note: _OTHER_DTYPE not in note or _BY_CUSTOM in note)


def likeness(note: str) -> str:
    """Return what notes have in common if they say one thing with other figures or about other steps."""
    return _NUMBERS.sub("", note)[:_ALIKE_CHARACTERS]


def worth_telling(notes: Iterable[str]) -> list[str]:
    return [with_human_times(note) for note in dict.fromkeys(notes) if not is_routine(note)]


def alarms(result: Result) -> list[str]:
    """Return a line for each way in which the result's variants fail, however many do, and then its warnings."""
    wrong = [each for each in result.skipped if _is_wrong(each)]
    left_out = [f"WRONG kernel, so skipped {first_of([s.id for s in wrong])}: {wrong[0].reason}."] if wrong else []
    return [*_failures(result.variants), *left_out, *warning_lines(worth_telling(result.warnings))]


def _failures(variants: Sequence[Variant]) -> Iterator[str]:
    def named(failed: Sequence[Variant]) -> str:
        return f"{len(failed):,} of {len(variants):,} variants" if failed[1:] else brief(failed[0].id)

    def first(failed: Sequence[Variant]) -> str:
        return f"in {brief(failed[0].id)}, " if failed[1:] else ""

    if wrong := [variant for variant in variants if variant.status == "wrong"]:
        step = next((step for step in wrong[0].steps if step.status == "wrong"), None)
        why = step and next((note.partition(": ")[2] for note in step.notes if note.startswith(_WRONG)), None)
        where = f"{brief(step.name) if step else 'a step'} has no time, as its output is wrong"
        yield f"WRONG kernel in {named(wrong)}: {first(wrong)}{where}{f': {why}' if why else '.'}"
    if unfused := [(v, s) for v in variants if v.status != "wrong" for s in v.savings if "wrong" in _statuses(s)]:
        ids = first_of(list(dict.fromkeys(brief(variant.id) for variant, _ in unfused)))
        yield f"WRONG kernel in the baseline of {ids}, at {brief(unfused[0][1].site)}, so savings there are unknown."
    if overflowed := [variant for variant in variants if variant.status == "overflow"]:
        step = next((step for step in overflowed[0].steps if step.status == "overflow"), None)
        text = overflow_text(step.model_copy(update={"name": brief(step.name)})) if step else "it has Inf or NaN"
        yield f"OVERFLOW in {named(overflowed)}: {first(overflowed)}{text}."
    if misfits := [(v, v.memory) for v in variants if v.memory and not v.memory.fits]:
        misfits.sort(key=lambda each: each[1].total_bytes)
        (least, memory), failed = misfits[0], [variant for variant, _ in misfits]
        even = f"even as {brief(least.id)}, " if failed[1:] else ""
        yield f"It does not fit the GPU in {named(failed)}: {even}{memory.shortfall(least.device)}."


def _is_wrong(skipped: Skipped) -> bool:
    """Tell whether a capture left the variant out for a wrong kernel."""
    return "is wrong" in skipped.reason


def _statuses(saving: Saving) -> tuple[str, str]:
    return saving.before.status, saving.after.status


def screen_notes(result: Result) -> list[str]:
    """Return the notes that no alarm has: those of all variants, what was skipped, and then those of some."""
    common, own = [], []
    for note, carriers in _alike_notes(result.variants):
        if len(carriers) == len(result.variants) and all(note in variant.notes for variant in carriers):
            common.append(note)
        else:
            likewise = f" (alike in {len(carriers) - 1:,} more)" if carriers[1:] else ""
            own.append(f"{brief(carriers[0].id)}{likewise}: {note}")
    skipped = defaultdict(list)
    for each in result.skipped:
        if not _is_wrong(each):
            skipped[likeness(each.reason)].append(each)
    skips = (f"Skipped {first_of([s.id for s in alike])}: {alike[0].reason}." for alike in skipped.values())
    return dtype_refusals_first([*common, *skips, *own, *_step_notes(result.variants)])


def _alike_notes(variants: Sequence[Variant]) -> Iterable[tuple[str, list[Variant]]]:
    """Group the notes of different variants that start alike but for their figures, under the first one's text."""
    groups: dict[tuple[str, int], tuple[str, list[Variant]]] = {}
    for variant in variants:
        seen: Counter[str] = Counter()
        for note in dict.fromkeys(variant.notes):
            if not (is_routine(note) or note.startswith(_MISFIT)):
                start = likeness(note)
                seen[start] += 1
                groups.setdefault((start, seen[start]), (note, []))[1].append(variant)
    return groups.values()


def _step_notes(variants: Sequence[Variant]) -> Iterator[str]:
    carriers: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for variant in variants:
        for step in variant.steps:
            for note in step.notes:
                if not (is_untimed_collective(step) or note.startswith(_WRONG)):
                    carriers[note][variant.id].append(step.name)
    for note, by_variant in carriers.items():
        steps = first_of([brief(name) for name in next(iter(by_variant.values()))])
        yield f"{first_of([brief(each) for each in by_variant])}, at {steps}: {note}"
