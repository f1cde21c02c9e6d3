"""Running and timing plans on a GPU. Only this package imports CUDA libraries, and only once a driver is found."""

import ctypes
import sys
from typing import TYPE_CHECKING

from engine.errors import MachineError, first_line
from engine.gpu.cupy_cache import spare_unwritable_cache

if TYPE_CHECKING:
    from engine.gpu.measurer import Measurer


def require_driver() -> None:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise MachineError("this machine has no NVIDIA driver") from None


def require_cuda() -> None:
    """Raises `MachineError`, with the reason, unless there is a driver and the CUDA packages import."""
    require_driver()
    spare_unwritable_cache()
    try:
        import engine.gpu.measurer  # noqa: F401
    except ImportError as error:
        raise MachineError(
            f"the CUDA packages are missing or broken ({first_line(error)}); install the extra cuda13 or cuda12"
        ) from None


def open_gpu(index: int) -> "Measurer":
    require_cuda()
    from engine.gpu.measurer import Measurer

    return Measurer(index)


def gpu_count() -> int:
    require_cuda()
    from engine.gpu.card import count_gpus

    return count_gpus()
