"""A training step's fields are fixed in a recording, so a change to them is tried by recording the module again."""

from collections.abc import Mapping
from typing import Any

from engine.base.errors import InputError
from engine.base.spellings import field_path
from engine.tools.advice.trials import Changes
from engine.workload.loading import read
from engine.workload.programs.schema import Program


def recorded_with(name: str, settings: Mapping[str, Any], changes: Changes) -> Program:
    """Record the source as `--set` would. A function may have a parameter of a field's name, and mean another thing."""
    kept = {key: value for key, value in settings.items() if field_path(key)[0] not in changes}
    program = read(name, kept | dict(changes)).workload
    assert isinstance(program, Program)
    stored = program.model_dump(include=set(changes), exclude_none=True) | {"batch": program.batch}
    if missed := [field for field, value in changes.items() if stored.get(field) != value]:
        raise InputError(f"{name} takes {missed[0]} as a parameter of its own, and the step's {missed[0]} differs")
    return program
