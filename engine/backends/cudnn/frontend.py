"""cuDNN's frontend imports PyTorch if it is installed, which takes three seconds and is of no use to us."""

import importlib
import sys
from typing import Any

_may_hide_pytorch = False


def allow_hiding_pytorch() -> None:
    """Only a command may do this, since in a user's process the frontend would go on without PyTorch for them too."""
    global _may_hide_pytorch
    _may_hide_pytorch = True


def import_frontend() -> Any:
    if not _may_hide_pytorch or "torch" in sys.modules:
        return importlib.import_module("cudnn")
    from cuda.pathfinder import load_nvidia_dynamic_lib

    load_nvidia_dynamic_lib("cudnn")  # the frontend looks in few folders, and would have found PyTorch's
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("cudnn")
    finally:
        del sys.modules["torch"]
