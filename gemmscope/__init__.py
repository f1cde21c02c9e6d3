"""gemmscope: where a model's time goes on an NVIDIA GPU. Only the names in `__all__` are a stable interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import engine
from engine import InputError, MachineError

__version__ = engine.__version__
__all__ = [
    "Advice",
    "Comparison",
    "InputError",
    "MachineError",
    "Result",
    "Sizing",
    "Sweep",
    "advise",
    "compare",
    "from_module",
    "import_trace",
    "linear",
    "load",
    "profile",
    "quantise",
    "size",
    "sweep",
]

# These are imported on first use, so that `import gemmscope` does not wait for NumPy and pydantic.
_HOMES = dict.fromkeys(engine.__all__, "engine") | {
    "Advice": "engine.result.advice",
    "Comparison": "engine.tools.comparison.records",
    "Sizing": "engine.result.sizing",
    "Sweep": "engine.api.sweeping",
    "advise": "engine.api.advising",
    "compare": "engine.api.comparing",
    "from_module": "engine.api.recording",
    "import_trace": "engine.api.importing",
    "size": "engine.api.sizing",
    "sweep": "engine.api.sweeping",
}

if TYPE_CHECKING:
    from engine import Result, linear, load, profile, quantise
    from engine.api.advising import advise
    from engine.api.comparing import compare
    from engine.api.importing import import_trace
    from engine.api.recording import from_module
    from engine.api.sizing import size
    from engine.api.sweeping import Sweep, sweep
    from engine.result.advice import Advice
    from engine.result.sizing import Sizing
    from engine.tools.comparison.records import Comparison
    from gemmscope import nn as nn
else:  # a type checker that saw it would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name == "nn":  # it is not in `__all__`, since a star import must not need PyTorch
            return import_module("gemmscope.nn")
        if name not in _HOMES:
            raise AttributeError(f"module 'gemmscope' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
