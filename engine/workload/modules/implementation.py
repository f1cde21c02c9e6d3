"""A config runs as our own description of its family, or as transformers' module. This chooses between the two."""

from functools import partial
from importlib.util import find_spec
from typing import Any

from engine.base.errors import InputError, MachineError, first_line
from engine.base.pytorch import INSTALL
from engine.base.values import choice
from engine.workload.configs.keys import Config, UnmodelledError
from engine.workload.modules.names import ModuleSource
from engine.workload.modules.settings import Settings

parse_implementation = choice("native", "transformers")

NOT_HERE = "save transformers' module with `gemmscope record config.json --out model.json`, and give that file"


def has_transformers() -> bool:
    return all(find_spec(name) for name in ("torch", "transformers"))


def transformers_source(config: Config) -> ModuleSource:
    return ModuleSource(partial(_record, config))


def instead_of(refusal: UnmodelledError, config: Config, is_native_asked: bool, may_record: bool) -> ModuleSource:
    """Return transformers' module for a config that we do not model, or else raise the refusal with its way out."""
    if not may_record:
        raise InputError(f"{refusal}; {NOT_HERE}")
    if not has_transformers():
        raise InputError(f"{refusal}; to run transformers' own module, {INSTALL}")
    if is_native_asked:
        raise InputError(f"{refusal}; to run transformers' own module, set implementation to transformers")
    config.notes[:] = [f"gemmscope has no description of {refusal.feature}, so this is transformers' module, recorded."]
    return transformers_source(config)


def _record(config: Config, settings: Settings) -> dict[str, Any]:
    if not has_transformers():
        raise MachineError(f"{config.source}: transformers' module needs PyTorch and transformers; {INSTALL}")
    try:
        from engine.workload.modules.transformers_model import record_transformers
    except (ImportError, RuntimeError) as error:  # a torchvision that does not match its torch raises the second
        message = f"{config.source}: transformers cannot be imported ({first_line(error)}); {INSTALL}"
        raise MachineError(message) from None
    return record_transformers(config, settings)
