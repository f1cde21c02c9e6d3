"""The CUDA driver calls that CuPy does not offer: loading a cubin, launching it, and reading a captured graph."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from cuda.bindings import driver as cuda

from engine.errors import MachineError
from engine.gpu.launches import Launch, Operand

Pointers = Sequence[int]
"""The addresses of a step's inputs, then of its outputs. Each is aligned to 256 bytes."""


@dataclass(frozen=True)
class Kernel:
    """One way to run a step. It enqueues on the run's stream, and can be captured once it has run."""

    name: str
    launch: Callable[[Pointers], None]


def address(pointers: Pointers, operand: Operand | None) -> int:
    return 0 if operand is None else pointers[operand.place] + operand.offset


def _call(function: Any, *arguments: Any) -> Any:
    status, *values = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise MachineError(f"{function.__name__} failed with {status.name}")
    return values[0] if len(values) == 1 else values


class Module:
    """One of our kernels, loaded on the current device."""

    def __init__(self, cubin: bytes, name: str, max_shared_bytes: int) -> None:
        self._module = _call(cuda.cuModuleLoadData, cubin)
        self._function = _call(cuda.cuModuleGetFunction, self._module, f"gemmscope_{name}".encode())
        attribute = cuda.CUfunction_attribute
        static = _call(cuda.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function)
        limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(cuda.cuFuncSetAttribute, self._function, limit, max_shared_bytes - static)

    def launch(self, launch: Launch, stream: int, pointers: Pointers) -> None:
        values = tuple(
            ctypes.c_void_p(address(pointers, argument)) if isinstance(argument, Operand | None) else argument
            for argument in launch.arguments
        )
        parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = (launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
        _call(cuda.cuLaunchKernel, self._function, *shape, stream, ctypes.addressof(parameters), 0)

    def unload(self) -> None:
        cuda.cuModuleUnload(self._module)


def graph_contents(graph: int) -> tuple[tuple[str, ...], int]:
    """The names of a captured graph's kernels, and the number of its other nodes, such as memsets."""
    _, count = _call(cuda.cuGraphGetNodes, graph, 0)
    nodes, _ = _call(cuda.cuGraphGetNodes, graph, count)
    kernel_type = cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
    names = tuple(_kernel_name(node) for node in nodes if _call(cuda.cuGraphNodeGetType, node) == kernel_type)
    return names, count - len(names)


def _kernel_name(node: Any) -> str:
    parameters = _call(cuda.cuGraphKernelNodeGetParams, node)
    if int(parameters.func):
        return _demangled(_call(cuda.cuFuncGetName, parameters.func))
    return _demangled(_call(cuda.cuKernelGetName, parameters.kern))


@cache
def _demangled(name: bytes) -> str:
    """As Nsight Systems shows it. Without the C++ runtime, the name stays as the driver gives it."""
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return name.decode()
    demangle.restype = ctypes.c_char_p
    return bytes((name.startswith(b"_Z") and demangle(name, None, None, None)) or name).decode()
