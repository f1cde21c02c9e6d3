"""`--set` gives text. A parameter of the user's function gets it in the type of its annotation or of its default."""

import ast
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine.base.spellings import keyword
from engine.base.values import parse_dtype, parse_flag, shown, whole
from engine.workload.programs.record import torch_floats

_LARGEST = 2**63 - 1


def _integer(text: str) -> int:
    return int(text) if re.fullmatch(r"-\d{1,18}", text.strip()) else whole(0, _LARGEST)(text)


def _real(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"({shown(text)}) must be a number") from None


def _guessed(text: str) -> Any:
    """Read a number, a truth or none, and leave any other text as it is."""
    if keyword(text) in ("true", "false", "none"):
        return {"true": True, "false": False}.get(keyword(text))
    try:
        value = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return text
    return value if isinstance(value, int | float | tuple) else text


_PARSERS: dict[str, Callable[[str], Any]] = {
    "bool": parse_flag,
    "int": _integer,
    "float": _real,
    "str": str,
    "Path": Path,
    "dtype": lambda text: torch_floats(parse_dtype(text)),
}


def _types(parameter: inspect.Parameter) -> list[str]:
    """Return the names of the types that the parameter takes. An annotation may be text, and is never evaluated."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        is_given = parameter.default is not parameter.empty and parameter.default is not None
        return [type(parameter.default).__name__] if is_given else []
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"(?:Optional|Union)\[(.*)\]", lambda found: f"{found[1]}|{'None' * ('Optional' in found[0])}", text)
    return [name.strip().rpartition(".")[2] for name in re.split(r"[|,]", re.sub(r"\[.*\]", "", text)) if name.strip()]


def takes_torch_dtype(parameter: inspect.Parameter) -> bool:
    """A parameter that is named dtype and tells no type is taken to mean PyTorch's."""
    return "str" not in _types(parameter)


def argument_for(parameter: inspect.Parameter, value: Any) -> Any:
    """Return the value in the parameter's type. One from Python that is not text stays as it is."""
    types = _types(parameter)
    if isinstance(value, list | dict):
        return tuple(_within(value)) if "tuple" in map(str.lower, types) else _within(value)
    if not isinstance(value, str):
        return value
    if keyword(value) == "none" and ("None" in types or parameter.default is None):
        return None
    kinds = [name for name in types if name != "None"]
    is_loose = parameter.annotation is parameter.empty and kinds == ["int"] and isinstance(_guessed(value), float)
    if is_loose and "." in value:  # as with `dropout=0`
        return float(value)
    return _PARSERS[kinds[0]](value) if len(kinds) == 1 and kinds[0] in _PARSERS else _guessed(value)


def _within(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _within(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_within, value))
    return _guessed(value) if isinstance(value, str) else value
