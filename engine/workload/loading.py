"""From a path and overrides to a validated workload."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engine.errors import InputError, suggest
from engine.files import bundled, read_text
from engine.workload.csv_file import read_csv
from engine.workload.document import Document
from engine.workload.fields import FieldError, FieldPath
from engine.workload.schema import KINDS, LAYER_TYPES, Workload
from engine.workload.values import choice, keyword, shown
from engine.workload.yaml_file import parse_value, read_yaml

MAX_FILE_MIB = 32


def load(path: str | os.PathLike[str], /, **overrides: Any) -> Workload:
    """Read a YAML or CSV workload, or a bundled one by name. Keywords override its fields.

    Raises `InputError` for anything wrong with it, and warns of the CSV columns that it ignores.
    """
    workload, notices = read(locate(path), overrides)
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    return workload


def locate(name: str | os.PathLike[str]) -> Path:
    path = Path(name)
    shipped = {file.stem: file for file in sorted(bundled("workloads").glob("*.yaml"))}
    if str(name) in shipped and not os.path.isfile(path):  # noqa: PTH113 - Path raises on a name too long
        return shipped[str(name)]
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{name}: no such file or bundled workload; {suggest(path.stem, shipped)}")
    return path


def read(path: Path, overrides: Mapping[str, Any]) -> tuple[Workload, list[str]]:
    """The workload, and what its user should be told about the file."""
    reader = read_csv if path.suffix.lower() in (".csv", ".tsv") else read_yaml
    document = reader(read_text(path, MAX_FILE_MIB), str(path))
    document.fields.setdefault("name", "".join(filter(str.isprintable, path.stem))[:200].strip() or "workload")
    for key, value in overrides.items():
        _override(document, key, value)
    return _validate(document), document.notices


def parse_setting(setting: str) -> tuple[str, Any]:
    """`KEY=VALUE` from the command line. The value is text, unless it opens a YAML list or mapping."""
    key, equals, value = setting.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {shown(setting)}: must be KEY=VALUE, such as batch=32")
    if value.lstrip().startswith(("[", "{")):
        return key, parse_value(value, Document(f"--set {shown(key)}"))
    return key, value


def _override(document: Document, key: str, value: Any) -> None:
    """Set a field; dots lead into lists, as in `gemms.0.m`."""
    parts = [keyword(part) for part in key.split(".")]
    holder: Any = document.fields
    path: FieldPath = ()
    for depth, part in enumerate(parts, start=1):
        is_last = depth == len(parts)
        if isinstance(holder, list) and part in map(str, range(len(holder))):
            path = (*path, int(part))
        elif isinstance(holder, dict) and (is_last or part in holder):
            path = (*path, part)
        else:
            raise InputError(f"{document.source}: cannot set {shown(key)}: it has no {shown('.'.join(parts[:depth]))}")
        if is_last:
            holder[path[-1]] = value
        holder = holder[path[-1]]
    document.overridden.add(path)


def _validate(document: Document) -> Workload:
    fields = document.fields
    if "kind" not in fields:
        raise document.error(("kind",), f"is missing; add a line `kind:` with one of {', '.join(KINDS)}")
    try:
        kind = choice(*KINDS)(fields["kind"])
    except ValueError as error:
        raise document.error(("kind",), str(error)) from None
    if kind == "gemm" and "batch" in fields:
        raise document.error(("batch",), "is for models; in a gemm list, give each row its own batch")
    try:
        return KINDS[kind].model_validate(fields | {"kind": kind})
    except ValidationError as error:
        raise _explain(document, error.errors(include_url=False)[0]) from None


def _explain(document: Document, problem: Mapping[str, Any]) -> InputError:
    path: FieldPath = tuple(part for part in problem["loc"] if part not in LAYER_TYPES)  # pydantic adds union tags
    context = problem.get("ctx", {})
    cause = context.get("error")
    if isinstance(cause, FieldError):
        return document.error((*path, *cause.path), str(cause))
    messages = {
        "missing": "is missing; add it",
        "tuple_type": f"({shown(problem['input'])}) must be a list",
        "too_short": f"must list at least {context.get('min_length')}",
        "too_long": f"must list at most {context.get('max_length')}",
    }
    return document.error(path, str(cause or messages.get(problem["type"], f"is wrong: {problem['msg']}")))
