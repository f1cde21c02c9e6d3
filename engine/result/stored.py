"""Open and write the JSON files that gemmscope stores, each of which has a `type` and a `format`."""

import gc
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ValidationError

from engine.base.errors import InputError
from engine.base.files import read_text, write_atomically
from engine.base.json_nesting import MAX_NESTING, nests_too_deep
from engine.base.values import shown

MAX_FILE_MIB = 8192  # a run's largest result must open: a million steps, of up to 3.3 kB and their names
"""A result, sweep, sizing, benchmark or measurements file is at most this large, which any run's result is within. That
of Llama 3 8B in five variants has 3.5 MB. Opening a result takes about eleven times its size in memory."""
MAX_PIPE_MIB = 256
"""Such a file is at most this large when it is read from a pipe."""

_LINE = 110
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_TRAILING_COMMA = re.compile(r",\s*[]}]")
WAY_OUT = "mend it, or have gemmscope write the file again"

Model = TypeVar("Model", bound=BaseModel)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the collector. A large file is millions of objects and no cycles, and rescans would triple its loading."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def claims_type(text: str) -> bool:
    """Return whether the text is meant as a stored file, whole or not."""
    return text.lstrip().startswith(("{", "//", "/*")) and '"type"' in text


def read_stored(path: Path, model: type[Model], file_type: str, newest_format: int) -> Model:
    return parse_stored(stored_text(path), path, model, file_type, newest_format)


def stored_text(path: Path) -> str:
    """Return a stored file's text. A pipe tells no size, so its limit is what may be read just to refuse it."""
    is_file = os.path.isfile(path)  # noqa: PTH113 - Path's raises on a name too long
    return read_text(path, MAX_FILE_MIB if is_file else MAX_PIPE_MIB)


@_collector_paused()
def parse_stored(text: str, path: Path, model: type[Model], file_type: str, newest_format: int) -> Model:
    data = _parsed(text, path, file_type)
    found = data.get("type") if isinstance(data, dict) else None
    if found != file_type:
        instead = f"its type is {shown(found)}" if found else f'it lacks "type": "{file_type}"'
        way_out = "; `gemmscope run --out FILE` saves one" if file_type == "result" else ""
        raise InputError(f"{path}: is not a {file_type} file: {instead}{way_out}")
    version = data.get("format")
    if type(version) not in (int, float) or version < 1 or version % 1 != 0:
        raise InputError(f"{path}: format ({shown(json.dumps(version))}) must be a whole number, such as 1")
    if version > newest_format:
        raise InputError(
            f"{path}: is a {file_type} of format {shown(version)}, and this gemmscope reads up to "
            f"{newest_format}; upgrade gemmscope"
        )
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InputError(f"{path}: {_explained(error)}; {WAY_OUT}") from None


def _parsed(text: str, path: Path, file_type: str) -> Any:
    if not text or text.isspace():
        raise InputError(f"{path}: is empty, as if cut short; have gemmscope write it again")
    if nests_too_deep(text):
        raise InputError(f"{path}: is not a {file_type} file: it nests deeper than the limit of {MAX_NESTING}")
    try:
        data = json.loads(text, object_pairs_hook=_mapping, parse_constant=_not_finite)
        if _SURROGATE.search(text):
            json.dumps(data, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{_fault(error, file_type)}") from None
    except UnicodeEncodeError:
        raise InputError(f"{path}: has a \\u escape that is half of a character; {WAY_OUT}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ValueError:
        raise InputError(f"{path}: has a number of thousands of digits; {WAY_OUT}") from None
    return data


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        first, second, *_ = (shown(value) for name, value in pairs if name == key)
        raise InputError(f"has the duplicate key {shown(key)}, as {first} and as {second}; remove one")
    return mapping


def _not_finite(word: str) -> NoReturn:
    raise InputError(f"has {word}, which is no finite number; write null for an unknown value")


def _fault(error: json.JSONDecodeError, file_type: str) -> str:
    """Return the line of a JSON error, and what is wrong there."""
    text, place = error.doc, error.pos
    if text.startswith(("//", "/*", "#"), place):
        return f"{error.lineno}: has a comment, which JSON does not allow; remove it"
    upto = text[: place + 1]  # Python 3.13 stops at a trailing comma, and earlier ones at the bracket after it
    comma = len(upto.removesuffix("]").removesuffix("}").rstrip()) - 1
    if _TRAILING_COMMA.match(text, comma):
        line = text.count("\n", 0, comma) + 1
        return f"{line}: has a trailing comma, which JSON does not allow; remove it"
    return f"{error.lineno}: is not a {file_type} file, or is cut short: {error.msg}: column {error.colno}"


def _explained(error: ValidationError) -> str:
    problem = error.errors(include_url=False)[0]
    field, message = ".".join(map(shown, problem["loc"])), problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        return f"{field} is missing"
    if problem["type"] == "extra_forbidden":
        return f"{field} is not a known field"
    if problem["type"] == "value_error":
        separator = " " if message.startswith("(") else ": "
        return f"{field}{separator}{message}" if field else message
    return f"{field} ({shown(problem['input'])}): {message}"


def write_readable(path: Path, data: dict[str, Any]) -> None:
    write_atomically(path, (_laid_out(data, "") + "\n").encode())


def _laid_out(value: Any, indent: str) -> str:
    """Return JSON in which a long mapping takes a line for each key, and a long table one for each row."""
    flat, inner = json.dumps(value, separators=(",", ":") if isinstance(value, list) else None), indent + " "
    if isinstance(value, dict) and len(flat) > _LINE:
        lines = (f"{inner}{json.dumps(key)}: {_laid_out(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and len(flat) > _LINE and not isinstance(value[0], str):
        rows = (inner + json.dumps(row, separators=(",", ":") if isinstance(row, list) else None) for row in value)
        return "[\n" + ",\n".join(rows) + f"\n{indent}]"
    return flat
