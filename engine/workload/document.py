"""A file's fields as plain text, lists and mappings, with the place that each came from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.workload.fields import FieldPath
from engine.workload.values import shown


@dataclass
class Document:
    source: str
    fields: dict[str, Any] = field(default_factory=dict)
    lines: dict[FieldPath, int] = field(default_factory=dict)
    overridden: set[FieldPath] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)
    origins: dict[FieldPath, str] = field(default_factory=dict)
    """For a field that a model's config gave: that file, and its own key."""
    files: list[Path] = field(default_factory=list)
    """All that was read."""

    def error(self, path: FieldPath, message: str) -> InputError:
        """`bert.yaml:7: hidden` and then the message, at the line of the field or of what should hold it."""
        name = ".".join(shown(part) for part in path)
        for prefix in (path[:length] for length in range(len(path), 0, -1)):
            if prefix in self.overridden:
                return InputError(f"{self.source}, as overridden: {name} {message}")
            if prefix in self.lines:
                return InputError(f"{self.source}:{self.lines[prefix]}: {name} {message}")
            if prefix in self.origins:
                return InputError(f"{self.origins[prefix]} {message}")
        return InputError(f"{self.source}: {name} {message}")
