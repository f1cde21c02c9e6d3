"""What this machine has of what measuring needs. Asking needs no GPU, and starts none."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import NamedTuple

from engine.errors import first_line
from engine.gpu.cupy_cache import spare_unwritable_cache
from engine.gpu.probe import OLDEST_DRIVERS


class Found(NamedTuple):
    version: str | None
    reason: str | None = None
    """Why there is none."""


def _driver() -> str:
    import pynvml

    pynvml.nvmlInit()
    return str(pynvml.nvmlSystemGetDriverVersion())


def _asked(library: str, function: str) -> str:
    """Not through the bindings: cuBLAS's need a driver, and cuDNN's import PyTorch wherever that is installed."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    number = ctypes.CDLL(load_nvidia_dynamic_lib(library).abs_path)[function]()
    return f"{number // 10000}.{number % 10000 // 100}.{number % 100}"


def _nvrtc() -> str:
    from engine.gpu.compiler import nvrtc_version

    return nvrtc_version()


def _cupy() -> str:
    spare_unwritable_cache()
    import cupy

    return str(cupy.__version__)


LIBRARIES: dict[str, Callable[[], str]] = {
    "driver": _driver,
    "cublas": lambda: _asked("cublasLt", "cublasLtGetVersion"),
    "cudnn": lambda: _asked("cudnn", "cudnnGetVersion"),
    "nvrtc": _nvrtc,
    "cupy": _cupy,
    "nvmath": lambda: version("nvmath-python"),
    "cudnn_frontend": lambda: version("nvidia-cudnn-frontend"),
}
TIMED_LIBRARIES = ("driver", "cublas", "cudnn", "nvrtc")
"""Those whose version can change a kernel's time."""


def find(library: str) -> Found:
    try:
        return Found(LIBRARIES[library]())
    except Exception as error:  # each library has errors of its own, and none can be imported to name them
        return Found(None, first_line(error))


def timed_versions() -> dict[str, str | None]:
    return {library: find(library).version for library in TIMED_LIBRARIES}


def expose_runtime() -> None:
    """For cuDNN's frontend, which opens the CUDA runtime by its bare name and so cannot find the wheel's.

    It refuses to work if it finds two major versions, so a runtime that the system has is left to it.
    """
    for major in OLDEST_DRIVERS:
        with suppress(OSError):
            ctypes.CDLL(f"libcudart.so.{major}")
            return
    from cuda.pathfinder import load_nvidia_dynamic_lib

    load_nvidia_dynamic_lib("cudart")
