"""JSON text into a `Config`."""

import json
from functools import partial
from typing import Any

from engine.configs.keys import Config
from engine.errors import InputError
from engine.workload.values import shown

MAX_DEPTH = 32


def parse_config(text: str, source: str) -> Config:
    if not text.strip():
        raise InputError(f"{source}: is empty; download it again")
    try:
        values = json.loads(text, object_pairs_hook=partial(_without_conflicts, source))
        _require_shallow(values, MAX_DEPTH)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{source}:{error.lineno}: is not valid JSON: {error.msg} at column {error.colno}; "
            "JSON allows no comments and no comma before a closing bracket"
        ) from None
    except RecursionError:
        raise InputError(f"{source}: nests too deeply to be a model's config") from None
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{source}: holds a number with too many digits") from None
    if not isinstance(values, dict):
        raise InputError(f'{source}: must be a JSON object, such as {{"model_type": "llama", ...}}')
    if "model_type" not in values and {"type", "format"} <= values.keys():
        raise InputError(
            f"{source}: is a {shown(values['type'])} file that gemmscope saved, not a workload; "
            "give a workload, or a model's config.json"
        )
    return Config(source, values)


def _require_shallow(value: Any, levels: int) -> None:
    """What Python's parser takes can still be too deep to copy or print."""
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _require_shallow(item, levels - 1)


def _without_conflicts(source: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise InputError(f"{source}: {shown(key)} is given twice, with different values; remove one")
        values[key] = value
    return values
