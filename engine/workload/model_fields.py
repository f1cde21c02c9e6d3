"""The fields that tie a described model to a real one: its weights, its input and its count of parameters."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from engine.base.fields import FieldError
from engine.base.training_fields import TrainableFields
from engine.base.values import keyword, shown

REAL_VALUES = ("weights", "text", "input")

UNKNOWN = "unknown"

_NOT_READ = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".npz")


def parse_path(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError(f"({shown(value)}) must be a path, or none")
    return text


def _texts(value: Any) -> str | tuple[str, ...]:
    """Parse a text or a list of them, to the letter, since a tokenizer reads spaces and line breaks too."""
    texts = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(f"({shown(value)}) must be some text, or a list of texts; quote one that has a colon")
    if any(text.encode(errors="ignore").decode() != text for text in texts):
        raise ValueError(f"({shown(value)}) must be valid Unicode; save it as UTF-8")
    return value if isinstance(value, str) else texts


def _extra_parameters(value: Any) -> int | str:
    if keyword(value) != UNKNOWN and not re.fullmatch(r"-?\d{1,18}", str(value).strip(), re.ASCII):
        raise ValueError(f"({shown(value)}) must be a whole number in plain digits, or {UNKNOWN}")
    return UNKNOWN if keyword(value) == UNKNOWN else int(value)


class ModelFields(TrainableFields):
    weights: Annotated[str, BeforeValidator(parse_path)] | None = None
    text: Annotated[str | tuple[str, ...], BeforeValidator(_texts)] | None = None
    input: Annotated[str, BeforeValidator(parse_path)] | None = None
    extra_parameters: Annotated[int | str, BeforeValidator(_extra_parameters)] | None = None
    """The real model has so many more parameters than the fields describe, as in a table of positions."""

    def _check_input(self, takes_text: bool) -> None:
        if self.trains and (field := next((field for field in REAL_VALUES if getattr(self, field)), None)):
            raise FieldError("is not read for a training step, whose values are seeded; remove it", field)
        if self.text and self.input:
            raise FieldError("and input both give the input; remove one, or set it to none", "text")
        file = Path(self.input or "")
        if file.suffix.lower() in _NOT_READ:
            raise FieldError(
                f"({shown(file.name)}) is a pickle or an archive; write one array with numpy.save", "input"
            )
        if not self.text and (not self.input or file.name.lower().endswith(".npy")):
            return
        field, value = ("text", self.text) if self.text else ("input", file.name)
        if not takes_text:
            raise FieldError(f"({shown(value)}) is not for this model, which takes a .npy file as input", field)
        if not self.weights:
            raise FieldError(f"({shown(value)}) needs weights, for their tokenizer and embedding; add them", field)
