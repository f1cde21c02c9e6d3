"""These driver calls read a captured graph, and make a copy of it that a profiler disturbs less."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import driver as cuda

from engine.cuda.driver import Module, call
from engine.cuda.launch import KernelSource

FILL = KernelSource(Path(__file__).parent, "fill", ())
_FILL_THREADS, _LARGEST_FILL = 256, 64 << 10
_TYPES = cuda.CUgraphNodeType


def graph_contents(graph: int) -> tuple[tuple[str, ...], int]:
    """Return the names of a captured graph's kernels, and the number of its other nodes, such as memsets."""
    nodes = _nodes(graph)
    names = tuple(_kernel_name(node) for node in nodes if _type(node) == _TYPES.CU_GRAPH_NODE_TYPE_KERNEL)
    return names, len(nodes) - len(names)


def captured_nodes(stream: int) -> int:
    """Return how many nodes the graph that the stream is capturing has so far."""
    _, _, graph, *_ = call(cuda.cuStreamGetCaptureInfo, stream)
    return int(call(cuda.cuGraphGetNodes, graph, 0)[1])


def activity_flags(graph: int) -> list[bool]:
    """Tell for each of a graph's nodes whether it is a kernel, a memset or a copy, of which a profiler has records."""
    active = (_TYPES.CU_GRAPH_NODE_TYPE_KERNEL, _TYPES.CU_GRAPH_NODE_TYPE_MEMSET, _TYPES.CU_GRAPH_NODE_TYPE_MEMCPY)
    return [_type(node) in active for node in _nodes(graph)]


def small_memset_flags(graph: int) -> list[bool]:
    return list(map(_is_small_memset, _nodes(graph)))


@contextmanager
def with_memsets_as_kernels(graph: int, fill: Module, stream: int) -> Iterator[Callable[[], None]]:
    """Yield a function that replays a copy of the graph, in which the kernel of `FILL` does each small memset.

    The libraries clear a counter before many of their kernels, and under CUPTI each such memset takes 2 to 3 us longer.
    """
    copy = call(cuda.cuGraphClone, graph)
    try:
        for node in filter(_is_small_memset, _nodes(copy)):
            _replace_memset(copy, node, fill)
        executable = call(cuda.cuGraphInstantiate, copy, 0)
    finally:
        cuda.cuGraphDestroy(copy)
    try:
        yield lambda: call(cuda.cuGraphLaunch, executable, stream)
    finally:
        cuda.cuGraphExecDestroy(executable)


def _is_small_memset(node: Any) -> bool:
    if _type(node) != _TYPES.CU_GRAPH_NODE_TYPE_MEMSET:
        return False
    memset = call(cuda.cuGraphMemsetNodeGetParams, node)
    return bool(memset.height <= 1 and memset.width * memset.elementSize <= _LARGEST_FILL)


def _replace_memset(graph: Any, node: Any, fill: Module) -> None:
    memset = call(cuda.cuGraphMemsetNodeGetParams, node)
    nbytes = memset.width * memset.elementSize
    element = memset.value.to_bytes(4, "little")[: memset.elementSize]
    pattern = int.from_bytes(element * (4 // memset.elementSize), "little")
    values = (ctypes.c_void_p(int(memset.dst)), ctypes.c_uint(pattern), ctypes.c_int(nbytes))
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    kernel = cuda.CUDA_KERNEL_NODE_PARAMS()
    kernel.func, kernel.kernelParams = fill.function, ctypes.addressof(addresses)
    kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ = math.ceil(nbytes / _FILL_THREADS), 1, 1
    kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ = _FILL_THREADS, 1, 1
    before, after = (_neighbours(name, node) for name in ("cuGraphNodeGetDependencies", "cuGraphNodeGetDependentNodes"))
    added = call(cuda.cuGraphAddKernelNode, graph, before, len(before), kernel)
    for each in after:
        call(_with_edge_data("cuGraphAddDependencies"), graph, [added], [each], None, 1)
    call(cuda.cuGraphDestroyNode, node)


def _with_edge_data(name: str) -> Any:
    """CUDA 12 has this form of the function under the suffix `_v2`."""
    return getattr(cuda, f"{name}_v2", None) or getattr(cuda, name)


def _neighbours(function: str, node: Any) -> list[Any]:
    count = call(_with_edge_data(function), node, 0)[-1]
    return list(call(_with_edge_data(function), node, count)[0]) if count else []


def _nodes(graph: Any) -> list[Any]:
    _, count = call(cuda.cuGraphGetNodes, graph, 0)
    return list(call(cuda.cuGraphGetNodes, graph, count)[0])


def _type(node: Any) -> Any:
    return call(cuda.cuGraphNodeGetType, node)


def _kernel_name(node: Any) -> str:
    parameters = call(cuda.cuGraphKernelNodeGetParams, node)
    if int(parameters.func):
        return _demangled(call(cuda.cuFuncGetName, parameters.func))
    return _demangled(call(cuda.cuKernelGetName, parameters.kern))


@cache
def _demangled(name: bytes) -> str:
    """Return the name as Nsight Systems shows it, or unchanged if there is no C++ runtime."""
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return name.decode()
    demangle.restype = ctypes.c_char_p
    return bytes((name.startswith(b"_Z") and demangle(name, None, None, None)) or name).decode()
