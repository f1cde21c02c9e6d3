"""PyTorch is optional, and is imported through here so that its absence has one message."""

from typing import Any

from engine.base.errors import MachineError

INSTALL = "install the extra `torch` with pip install 'gemmscope[torch]'"


def import_torch(purpose: str) -> Any:
    try:
        import torch
    except ImportError:
        raise MachineError(f"{purpose} needs PyTorch; {INSTALL}") from None
    return torch
