"""This module describes a result in words: where it ran, on which workload, and with which caveats."""

from collections import defaultdict
from collections.abc import Iterable

from engine.base.names import first_of
from engine.result.in_pass import waits_remark
from engine.result.programs import is_program
from engine.result.schema import Result, Variant


def headline(result: Result) -> str:
    """Return a line such as `bert, measured on NVIDIA H100` or `bert, predicted for h100`."""
    places = dict.fromkeys(
        f"predicted for {variant.device or 'an unnamed GPU'}"
        if variant.source == "predicted"
        else f"{variant.source} on {result.environment.get('gpu') or variant.device or 'an unnamed GPU'}"
        + (" block by block and summed" if variant.summed_blocks else "")
        + waits_remark(variant)
        for variant in result.variants
    )
    return ", ".join([str(result.workload.get("name") or "unnamed workload"), *places])


def plain_fields(fields: dict[str, object]) -> dict[str, str]:
    """Return the known fields of a workload or an environment that fit on a line."""

    def fits(value: object) -> bool:
        if isinstance(value, list):
            return 0 < len(value) <= 16 and all(isinstance(item, int | float) for item in value)
        return isinstance(value, str | int | float)

    return {key: str(value) for key, value in fields.items() if fits(value)}


def workload_fields(result: Result) -> dict[str, str]:
    """Return the workload's plain fields. A nested one has the name that `--set` takes, such as `experts.top_k`."""
    fields: dict[str, object] = {}
    for key, value in result.workload.items():
        fields |= {f"{key}.{name}": inner for name, inner in value.items()} if isinstance(value, dict) else {key: value}
    fields.pop("extra_parameters", None)  # it follows from the other fields, and changes no figure but the count
    if is_program(result):
        fields.pop("outputs", None)  # these are places in its list of tensors
    return plain_fields(fields)


def environment_fields(result: Result) -> dict[str, str]:
    """Return the environment's plain fields. A prediction ran on no GPU, so it names the one in its profile."""
    profile = result.environment.get("profile")
    predicted_for = profile.get("gpu") if isinstance(profile, dict) else None
    return plain_fields({"predicted for": predicted_for} | result.environment)


def warning_lines(warnings: Iterable[str]) -> list[str]:
    return [f"Warning: {warning}" for warning in warnings]


def variant_notes(result: Result) -> list[str]:
    """Return each distinct note, after its variant's id unless all variants have it."""
    lines = (
        note if all(note in other.notes for other in result.variants) else f"{variant.id}: {note}"
        for variant in result.variants
        for note in variant.notes
    )
    return list(dict.fromkeys(lines))


def step_notes(variant: Variant) -> list[str]:
    """Return each distinct note on a step, after the names of the steps that carry it."""
    carriers: defaultdict[str, list[str]] = defaultdict(list)
    for step in variant.steps:
        for note in step.notes:
            carriers[note].append(step.name)
    return [f"{variant.id}, {first_of(names)}: {note}" for note, names in carriers.items()]


def note_lines(result: Result) -> list[str]:
    return [*variant_notes(result), *(line for variant in result.variants for line in step_notes(variant))]
