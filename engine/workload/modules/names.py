"""This tells which names stand for a module. Only a name from the command line or from Python is ever asked about."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from engine.base.errors import InputError
from engine.base.pytorch import import_torch
from engine.base.values import shown
from engine.workload.document import Document
from engine.workload.modules.settings import Settings
from engine.workload.sources import Source

TIMM = "timm:"
_SCRIPT = re.compile(r"(?P<path>.+\.py)(?::(?P<function>[^:/\\]*))?", re.IGNORECASE | re.DOTALL)
_ARCHIVE = ".pt2"


@dataclass(frozen=True)
class ModuleSource:
    record: Callable[[Settings], dict[str, Any]]
    """This takes the settings that it understands, and returns the program's fields."""


def names_module(name: str) -> bool:
    return name.startswith(TIMM) or name.lower().endswith(_ARCHIVE) or bool(_SCRIPT.fullmatch(name))


def open_module(name: str) -> tuple[Document, ModuleSource]:
    if name.startswith(TIMM):
        model = name.removeprefix(TIMM).strip()
        title = Source(Path(), name, model).name
        return Document(shown(name, 100), {"name": title}), ModuleSource(partial(_timm, model))
    script = _SCRIPT.fullmatch(name)
    path = Path(os.path.expanduser(script["path"] if script else name))  # noqa: PTH111 - Path raises on an unknown user
    if not os.path.isfile(path):  # noqa: PTH113 - and on a name too long
        raise InputError(f"{path}: no such file")
    if script and not script["function"]:
        raise InputError(
            f"{path}: is run only with a function's name, as in {path}:build, where build() returns (module, args)"
        )
    record = partial(_script, path, script["function"]) if script else partial(_archive, path)
    return Document(name, {"name": Source(path, name, path.stem).name}, files=[path]), ModuleSource(record)


def _script(path: Path, function: str, settings: Settings) -> dict[str, Any]:
    import_torch(f"{settings.document.source}: recording a module")
    from engine.workload.modules.script import record_script

    return record_script(path, function, settings)


def _archive(path: Path, settings: Settings) -> dict[str, Any]:
    import_torch(f"{settings.document.source}: recording an exported graph")
    from engine.workload.modules.exported import record_archive

    return record_archive(path, settings)


def _timm(model: str, settings: Settings) -> dict[str, Any]:
    import_torch(f"{settings.document.source}: recording a model of timm's")
    from engine.workload.modules.timm_model import record_timm

    return record_timm(model, settings)
