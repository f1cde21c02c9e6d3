"""These are the driver calls that CuPy lacks: loading a cubin, and launching it."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

from cuda.bindings import driver as cuda

from engine.base.errors import MachineError
from engine.cuda.launch import Addresses, Argument, Launch, Operand, Pointers, TensorMap

Launcher = Callable[[int, Pointers], None]
"""A launcher enqueues one kernel on a stream. Two threads must not call it at once."""

_TENSOR_MAP_BYTES, _KEPT_MAPS = 128, 256
_SUCCESS, _RELAXED = cuda.CUresult.CUDA_SUCCESS, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def call(function: Any, *arguments: Any) -> Any:
    status, *values = function(*arguments)
    if status != _SUCCESS:
        raise _failure(function, status)
    return values[0] if len(values) == 1 else values


def _failure(function: Any, status: Any) -> MachineError:
    return MachineError(f"{function.__name__} failed with {status.name}")


@cache
def retain_context(index: int) -> None:
    """Keep the GPU's primary context from being destroyed when the libraries release it at exit.

    That happens if the driver started before they were loaded. CUPTI then reports it to PyTorch's profiler, which has
    been freed by that time, and the process can hang or abort.
    """
    call(cuda.cuDevicePrimaryCtxRetain, call(cuda.cuDeviceGet, index))


def exchange_capture_mode(mode: Any = _RELAXED) -> Any:
    """Set this thread's capture mode, and return the one that it had. It takes a third of `call`'s time."""
    status, previous = cuda.cuThreadExchangeStreamCaptureMode(mode)
    if status != _SUCCESS:
        raise _failure(cuda.cuThreadExchangeStreamCaptureMode, status)
    return previous


@contextmanager
def allocation_allowed() -> Iterator[None]:
    """Under a strict capture, such as PyTorch's, allocating memory would otherwise end the capture with an error."""
    mode = exchange_capture_mode()
    try:
        yield
    finally:
        exchange_capture_mode(mode)


class Module:
    """A module is one of our kernels, loaded on the current device."""

    def __init__(self, cubin: bytes, name: str, max_shared_bytes: int) -> None:
        self._module = call(cuda.cuModuleLoadData, cubin)
        self.function = call(cuda.cuModuleGetFunction, self._module, f"gemmscope_{name}".encode())
        attribute = cuda.CUfunction_attribute
        static = call(cuda.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self.function)
        limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cuda.cuFuncSetAttribute, self.function, limit, max_shared_bytes - static)

    def launcher(self, launch: Launch) -> Launcher:
        """Return a function that launches on a stream with given pointers. The rest is worked out once, here."""
        config, function, table_at = self._config(launch), self.function, _Parameters(launch.arguments).at

        def enqueue(stream: int, pointers: Pointers) -> None:
            config.hStream = stream
            (status,) = cuda.cuLaunchKernelEx(config, function, table_at(pointers), 0)
            if status != _SUCCESS:
                raise _failure(cuda.cuLaunchKernelEx, status)

        return enqueue

    def _config(self, launch: Launch) -> Any:
        config, names = cuda.CUlaunchConfig(), cuda.CUlaunchAttributeID
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes = launch.shared_bytes
        cluster, pdl = cuda.CUlaunchAttribute(), cuda.CUlaunchAttribute()
        cluster.id, pdl.id = (
            names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
            names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        )
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster, 1, 1
        pdl.value.programmaticStreamSerializationAllowed = 1
        if launch.grid != "whole":
            config.attrs, config.numAttrs = [cluster], 1
            clusters = launch.blocks // launch.cluster
            resident = min(clusters, call(cuda.cuOccupancyMaxActiveClusters, self.function, config))
            even = math.ceil(clusters / math.ceil(clusters / resident))
            config.gridDimX = launch.cluster * (even if launch.grid == "even waves" else resident)
        attributes = [each for each, is_used in ((cluster, launch.cluster > 1), (pdl, launch.uses_pdl)) if is_used]
        if attributes:
            config.attrs = attributes
        config.numAttrs = len(attributes)
        return config

    def unload(self) -> None:
        cuda.cuModuleUnload(self._module)


class _Parameters:
    """The driver copies a launch's arguments, so one set serves every launch, and only its addresses change."""

    def __init__(self, arguments: Sequence[Argument]) -> None:
        self._cells: list[tuple[Any, int, int, int]] = []
        self._maps: list[tuple[int, Callable[[int], tuple[int, Any]], int, int]] = []
        self._values = [self._value(place, argument) for place, argument in enumerate(arguments)]
        self._table = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._values))

    def at(self, pointers: Pointers) -> int:
        """Return the address of the table of arguments, for these pointers."""
        for cells, cell, place, offset in self._cells:
            cells[cell] = pointers[place] + offset
        for argument, encoded, place, offset in self._maps:
            self._table[argument], self._values[argument] = encoded(pointers[place] + offset)
        return ctypes.addressof(self._table)

    def _value(self, place: int, argument: Argument) -> Any:
        if isinstance(argument, TensorMap):
            if argument.operand:
                self._maps.append((place, _encoder(argument), *argument.operand))
            return (ctypes.c_char * _TENSOR_MAP_BYTES)()
        if not isinstance(argument, Addresses | Operand | None):
            return argument
        operands = argument.operands if isinstance(argument, Addresses) else (argument,)
        cells = (ctypes.c_void_p * len(operands))()
        self._cells += [(cells, cell, *operand) for cell, operand in enumerate(operands) if operand]
        return cells


def _encoder(tensor: TensorMap) -> Callable[[int], tuple[int, Any]]:
    """Return a function from a tensor's address to that of its map, and the map's owner."""
    strides = (tensor.layout.ld, tensor.layout.batch_stride or tensor.layout.ld)
    layout = (
        [cuda.cuuint64_t(size) for size in tensor.shape[::-1]], [cuda.cuuint64_t(2 * each) for each in strides],
        [cuda.cuuint32_t(size) for size in (*tensor.box[::-1], 1)], [cuda.cuuint32_t(1)] * 3,
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * tensor.box[1]}B"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )  # fmt: skip

    @lru_cache(maxsize=_KEPT_MAPS)
    def encoded(start: int) -> tuple[int, Any]:
        """Elements are only moved, so fp16 stands for bf16 too."""
        fp16 = cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16
        owner = call(cuda.cuTensorMapEncodeTiled, fp16, 3, start, *layout)
        return owner.getPtr(), owner

    return encoded
