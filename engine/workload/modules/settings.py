"""Some settings decide what is recorded. They are taken out of the overrides, and the rest go to the workload."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from engine.base.spellings import field_name
from engine.base.values import MAX_SIZE, pair, parse_dtype, whole
from engine.workload.document import Document
from engine.workload.programs.schema import Program

Value = TypeVar("Value")

parse_size = whole(1, MAX_SIZE)
parse_image = pair(1)


class Settings:
    """These are the fields of a file with the overrides over them. A source takes those that it understands."""

    def __init__(self, document: Document, overrides: Mapping[str, Any]) -> None:
        self.document, self.overrides = document, dict(overrides)
        self._offered: list[str] = []

    def peek(self, field: str, parse: Callable[[Any], Value]) -> Value | None:
        given = [value for key, value in self.overrides.items() if field_name(key) == field]
        if given:
            self.document.overridden.add((field,))
        elif field not in self.document.fields:
            return None
        try:
            return parse(given[0] if given else self.document.fields[field])
        except ValueError as error:
            raise self.document.error((field,), str(error)) from None

    def take(self, field: str, parse: Callable[[Any], Value]) -> Value | None:
        value = self.peek(field, parse)
        self.offer(field)
        self.overrides = {key: each for key, each in self.overrides.items() if field_name(key) != field}
        self.document.fields.pop(field, None)
        return value

    def offer(self, name: str) -> None:
        self._offered.append(name)

    def refuse_others(self, subject: str, way_out: str) -> None:
        """Refuse what neither the source nor a program has, before the time is spent to record it."""
        overridden = [field_name(key.partition(".")[0]) for key in self.overrides]
        for field in (*overridden, *self.document.fields):
            if field not in Program.model_fields or field in RECORDED_FIELDS:
                self.document.overridden |= {(field,)} if field in overridden else set()
                names = ", ".join(dict.fromkeys([*self._offered, "dtype"]))
                message = f"cannot be set for {subject}, whose pass is decided by {names}; {way_out}"
                raise self.document.error((field,), message)


RECORDED_FIELDS = ("recorded_dtype", "recorded_with", "parameters", "storages", "held", "tensors", "calls", "outputs")


def chosen_dtype(document: Document, overrides: Mapping[str, Any]) -> str | None:
    return Settings(document, overrides).peek("dtype", parse_dtype)
