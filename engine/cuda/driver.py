"""These are the driver calls that CuPy lacks: loading a cubin, and launching it."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from cuda.bindings import driver as cuda

from engine.base.errors import MachineError
from engine.cuda.launch import Addresses, Argument, Launch, Operand, Pointers, TensorMap, address


def call(function: Any, *arguments: Any) -> Any:
    status, *values = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise MachineError(f"{function.__name__} failed with {status.name}")
    return values[0] if len(values) == 1 else values


@contextmanager
def allocation_allowed() -> Iterator[None]:
    """Under a strict capture, such as PyTorch's, allocating memory would otherwise end the capture with an error."""
    mode = call(cuda.cuThreadExchangeStreamCaptureMode, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call(cuda.cuThreadExchangeStreamCaptureMode, mode)


class Module:
    """A module is one of our kernels, loaded on the current device."""

    def __init__(self, cubin: bytes, name: str, max_shared_bytes: int) -> None:
        self._module = call(cuda.cuModuleLoadData, cubin)
        self.function = call(cuda.cuModuleGetFunction, self._module, f"gemmscope_{name}".encode())
        attribute = cuda.CUfunction_attribute
        static = call(cuda.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self.function)
        limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cuda.cuFuncSetAttribute, self.function, limit, max_shared_bytes - static)

    def launcher(self, launch: Launch) -> Callable[[int, Pointers], None]:
        """Return a function that launches on a stream with given pointers. The rest is worked out once, here."""
        config = self._config(launch)

        def enqueue(stream: int, pointers: Pointers) -> None:
            values = [_value(argument, pointers) for argument in launch.arguments]
            parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            config.hStream = stream
            call(cuda.cuLaunchKernelEx, config, self.function, ctypes.addressof(parameters), 0)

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


def _value(argument: Argument, pointers: Pointers) -> Any:
    if isinstance(argument, TensorMap):
        return _encoded(argument, address(pointers, argument.operand))
    if isinstance(argument, Addresses):
        return (ctypes.c_void_p * len(argument.operands))(*(address(pointers, each) for each in argument.operands))
    return ctypes.c_void_p(address(pointers, argument)) if isinstance(argument, Operand | None) else argument


@lru_cache(maxsize=4096)
def _encoded(tensor: TensorMap, start: int) -> Any:
    """The driver copies these 128 bytes at each launch. Elements are only moved, so fp16 stands for bf16 too."""
    opaque = (ctypes.c_char * 128)()
    if tensor.operand is not None:
        strides = (tensor.layout.ld, tensor.layout.batch_stride or tensor.layout.ld)
        encoded = call(
            cuda.cuTensorMapEncodeTiled, cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 3, start,
            [cuda.cuuint64_t(size) for size in tensor.shape[::-1]], [cuda.cuuint64_t(2 * each) for each in strides],
            [cuda.cuuint32_t(size) for size in (*tensor.box[::-1], 1)], [cuda.cuuint32_t(1)] * 3,
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * tensor.box[1]}B"),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )  # fmt: skip
        ctypes.memmove(opaque, encoded.getPtr(), len(opaque))
    return opaque
