"""A config's keys, read by type. An error names the key as the file spells it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from engine.base.errors import InputError, suggest
from engine.base.spellings import keyword
from engine.base.values import MAX_LAYERS, MAX_SIDE, MAX_SIZE, parse_flag, parse_positive, shown, whole

Value = TypeVar("Value")


class UnmodelledError(InputError):
    """The config asks for a family or a feature that only transformers has. The message still lacks its way out."""

    def __init__(self, message: str, feature: str) -> None:
        super().__init__(message)
        self.feature = feature


@dataclass(frozen=True)
class Config:
    """A config's keys are asked for by Llama's names for them, which `spellings` maps to a family's own."""

    source: str
    values: Mapping[str, Any]
    lines: Mapping[str, int] = field(default_factory=dict)
    """The line of each key in the whole file, by dotted name."""
    prefix: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The family's names for each key. The first in the file wins, and a key with none takes its default."""
    notes: list[str] = field(default_factory=list)
    written: Mapping[str, Any] = field(default_factory=dict)
    """The whole file's keys and values, as it spells them."""
    modelopt: "Config | None" = None
    """ModelOpt may say how the checkpoint is quantised in this file alone, which lies beside the config."""

    def name(self, key: str) -> str:
        return self.prefix + self._spelling(key)

    def place(self, key: str) -> str:
        """Return the start of a message about the key, such as `config.json:7: n_embd`."""
        line = self.lines.get(self.name(key))
        return f"{self.source}{f':{line}' if line else ''}: {shown(self.name(key), 100)}"

    def with_usual_keys(self) -> Self:
        """Return the config with its keys in lower case, and without stray spaces."""
        values: dict[str, Any] = {}
        for key, value in self.values.items():
            if (word := keyword(key)) in values:
                raise InputError(f"{self.place(word)} is given twice, once as {shown(key)}; remove one")
            values[word] = value
        return replace(self, values=values)

    def has(self, key: str) -> bool:
        return self.values.get(self._spelling(key)) is not None

    def get(self, key: str) -> Any:
        """Return the value or its default. A null stays null: `sliding_window: null` turns off a default window."""
        return self.values.get(self._spelling(key), self.defaults.get(key))

    def error(self, key: str, message: str) -> InputError:
        value = self.get(key)
        if value is None and self._spelling(key) not in self.values:
            return InputError(f"{self.place(key)} is missing, and {message}")
        return InputError(f"{self.place(key)} ({shown(json.dumps(value))}) {message}")

    def refusal(self, key: str, feature: str, is_in_transformers: bool = True) -> InputError:
        message = f"{self.place(key)} asks for {feature}, which changes the matrix work and is not modelled"
        if is_in_transformers:
            return UnmodelledError(message, feature)
        return InputError(f"{message}; transformers has dropped it too, so list the model's GEMMs in a CSV instead")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def section(self, key: str) -> Self:
        """Return a nested object, which is empty if the file has none."""
        values = self.get(key)
        if not isinstance(values, dict | None):
            raise self.error(key, "must be an object")
        return replace(
            self, values=values or {}, prefix=f"{self.name(key)}.", defaults={}, spellings={}
        ).with_usual_keys()

    def size(self, key: str, least: int = 1, most: int = MAX_SIZE) -> int:
        return self._parsed(key, whole(least, most), self.get(key))

    def optional_size(self, key: str, least: int = 1, most: int = MAX_SIZE) -> int | None:
        return None if self.get(key) is None else self.size(key, least, most)

    def sizes(self, key: str, least: int = 1, most: int = MAX_SIZE) -> list[int]:
        values = self.get(key)
        if not isinstance(values, list):
            raise self.error(key, f"must be a list of whole numbers from {least} to {most:,}")
        return [self._parsed(key, whole(least, most), value) for value in values]

    def sides(self, key: str) -> list[int]:
        """Return a height and a width."""
        if not isinstance(self.get(key), list):
            return [self.size(key, most=MAX_SIDE)] * 2
        if len(self.get(key)) != 2:
            raise self.error(key, "must be one number or [height, width]")
        return self.sizes(key, most=MAX_SIDE)

    def number(self, key: str, parse: Callable[[Any], float] = parse_positive) -> float:
        return self._parsed(key, parse, self.get(key))

    def optional_number(self, key: str) -> float | None:
        """Return the number, or None if it is not set. transformers takes 0, like null, for that."""
        return None if self.get(key) in (None, 0, "0", "0.0") else self.number(key)

    def flag(self, key: str) -> bool:
        return self.get(key) is not None and self._parsed(key, parse_flag, self.get(key))

    def text(self, key: str) -> str:
        value = self.get(key)
        if not isinstance(value, str):
            raise self.error(key, "must be text")
        return value.strip().lower()

    def texts(self, key: str) -> list[str]:
        values = [] if self.get(key) is None else self.get(key)
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise self.error(key, "must be a list of names")
        return [value.strip().lower() for value in values]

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

    def _parsed(self, key: str, parse: Callable[[Any], Value], value: Any) -> Value:
        try:
            return parse(value)
        except ValueError as error:
            raise self.error(key, str(error).removeprefix(f"({shown(value)}) ")) from None

    def _spelling(self, key: str) -> str:
        present = [name for name in self.spellings.get(key, (key,)) if name in self.values]
        given = [name for name in present if self.values[name] is not None]
        return next(iter(given or present or self.spellings.get(key, (key,))), "")
