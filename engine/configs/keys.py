"""A config's keys, read by type. An error names the key as the file spells it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from engine.errors import InputError, suggest
from engine.workload.values import MAX_LAYERS, MAX_SIDE, MAX_SIZE, shown


@dataclass(frozen=True)
class Config:
    """Keys are asked for by Llama's names for them, which `spellings` maps to a family's own."""

    source: str
    values: Mapping[str, Any]
    prefix: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The first that the file gives wins. With none, the family has no such key, and always takes the default."""
    notes: list[str] = field(default_factory=list)

    def name(self, key: str) -> str:
        return self.prefix + self._spelling(key)

    def has(self, key: str) -> bool:
        return self.values.get(self._spelling(key)) is not None

    def get(self, key: str) -> Any:
        """A null in the file stays null: `sliding_window: null` turns off a window that is on by default."""
        return self.values.get(self._spelling(key), self.defaults.get(key))

    def error(self, key: str, message: str) -> InputError:
        value = self.get(key)
        if value is None and self._spelling(key) not in self.values:
            return InputError(f"{self.source}: {self.name(key)} is missing, and {message}")
        return InputError(f"{self.source}: {self.name(key)} ({shown(json.dumps(value))}) {message}")

    def refusal(self, key: str, feature: str) -> InputError:
        return InputError(
            f"{self.source}: {self.name(key)} asks for {feature}, which changes the matrix work and is not modelled; "
            "list the model's GEMMs in a CSV instead"
        )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def section(self, key: str) -> Self:
        """A nested object, which is empty if the file has none."""
        values = self.get(key)
        if not isinstance(values, dict | None):
            raise self.error(key, "must be an object")
        return replace(self, values=values or {}, prefix=f"{self.name(key)}.", defaults={}, spellings={})

    def size(self, key: str, least: int = 1, most: int = MAX_SIZE) -> int:
        if not _is_whole(self.get(key), least, most):
            raise self.error(key, f"must be a whole number from {least} to {most:,}")
        return int(self.get(key))

    def optional_size(self, key: str, least: int = 1, most: int = MAX_SIZE) -> int | None:
        return None if self.get(key) is None else self.size(key, least, most)

    def sizes(self, key: str, least: int = 1, most: int = MAX_SIZE) -> list[int]:
        values = self.get(key)
        if not isinstance(values, list) or not all(_is_whole(value, least, most) for value in values):
            raise self.error(key, f"must be a list of whole numbers from {least} to {most:,}")
        return [int(value) for value in values]

    def sides(self, key: str) -> list[int]:
        """Height and width."""
        if not isinstance(self.get(key), list):
            return [self.size(key, most=MAX_SIDE)] * 2
        if len(self.get(key)) != 2:
            raise self.error(key, "must be one number or [height, width]")
        return self.sizes(key, most=MAX_SIDE)

    def number(self, key: str) -> float:
        value = self.get(key)
        if type(value) not in (int, float) or not 1e-30 <= value <= 1e30:
            raise self.error(key, "must be a number from 1e-30 to 1e30")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        """transformers takes 0, like null, for a value that is not set."""
        return None if self.get(key) in (None, 0) else self.number(key)

    def flag(self, key: str) -> bool:
        if not isinstance(self.get(key), bool | None):
            raise self.error(key, "must be true or false")
        return bool(self.get(key))

    def text(self, key: str) -> str:
        value = self.get(key)
        if not isinstance(value, str):
            raise self.error(key, "must be text")
        return value

    def texts(self, key: str) -> list[str]:
        values = [] if self.get(key) is None else self.get(key)
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise self.error(key, "must be a list of names")
        return values

    def choice(self, key: str, *choices: str) -> str:
        if self.text(key) not in choices:
            raise self.error(key, f"is not known; {suggest(self.text(key), choices)}")
        return self.text(key)

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers", most=MAX_LAYERS)

    @property
    def head_width(self) -> int:
        return self.size("hidden_size") // self.size("num_attention_heads")

    def _spelling(self, key: str) -> str:
        present = [name for name in self.spellings.get(key, (key,)) if name in self.values]
        given = [name for name in present if self.values[name] is not None]
        return next(iter(given or present or self.spellings.get(key, (key,))), "")


def _is_whole(value: Any, least: int, most: int) -> bool:
    return type(value) in (int, float) and least <= value <= most and value == int(value)
