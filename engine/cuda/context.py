"""A context holds the GPU of a run, with its properties, its one stream and its scratch memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy as cp
from cupyx.scipy.special import erf
from nvmath.bindings import cublas, cublasLt

from engine.base.arrays import ArrayLibrary
from engine.base.errors import MachineError, first_line
from engine.base.units import aligned
from engine.cuda.compiler import nvrtc_version, supported_capabilities
from engine.cuda.driver import allocation_allowed
from engine.cuda.libraries import TIMED_LIBRARIES, find
from engine.cuda.loader import KernelLoader
from engine.cuda.monitor import Monitor

CUPY = ArrayLibrary(cp, erf)
WORKSPACE_BYTES = 32 << 20
MIN_CAPABILITY = 75
_CLOCK, _MEMORY_CLOCK, _BUS_WIDTH = 13, 36, 37  # of cudaDeviceAttr
_CUDA_ERRORS = (
    cublas.cuBLASError,
    cublasLt.cuBLASLtError,
    cp.cuda.runtime.CUDARuntimeError,
    cp.cuda.driver.CUDADriverError,
)


@cache
def _stream(index: int) -> Any:
    """Return the stream that every run of this process shares on the GPU.

    After a few hundred launches on a second stream, an H100 takes about 0.35 us longer over each kernel of any graph,
    and stays so. With a stream of its own, a later run would not agree with the first.
    """
    with cp.cuda.Device(index):
        return cp.cuda.Stream(non_blocking=True)


@contextmanager
def cuda_errors_explained() -> Iterator[None]:
    """Turn the errors of CUDA and its libraries into `MachineError`."""
    try:
        yield
    except cp.cuda.memory.OutOfMemoryError as error:
        raise MachineError(f"the GPU's memory ran out ({first_line(error).rstrip('.')})") from None
    except _CUDA_ERRORS as error:
        raise MachineError(f"{type(error).__name__}: {first_line(error)}") from None
    except OSError as error:  # CuPy compiles through files, and a disk can fill during a run
        raise MachineError(first_line(error)) from None


def count_gpus() -> int:
    with cuda_errors_explained():
        return int(cp.cuda.runtime.getDeviceCount())


def current_stream() -> int:
    return int(cp.cuda.get_current_stream().ptr)


def stream_identity() -> tuple[int, int]:
    """The per-thread default stream has one handle, and is a different stream in each thread."""
    return current_stream(), threading.get_ident() if current_stream() == cp.cuda.Stream.ptds.ptr else 0


@contextmanager
def using_stream(stream: Any) -> Iterator[None]:
    """CuPy's own `with stream` ends on the stream of the enclosing `with`, and so forgets one set by `use()`."""
    previous = cp.cuda.get_current_stream()
    try:
        with stream:
            yield
    finally:
        previous.use()


class Scratch:
    """Each stream has its own scratch memory for each purpose."""

    def __init__(self) -> None:
        self._scratch: dict[tuple[int, int, str], list[Any]] = {}
        self._graph_scratch: dict[tuple[int, int, str], list[Any]] = {}

    @contextmanager
    def for_graphs(self) -> Iterator[None]:
        """Launches inside use a second set of scratch memory, so that a graph which captures them can be replayed on
        any stream while the stream that it was captured on does other work."""
        usual, self._scratch = self._scratch, self._graph_scratch
        try:
            yield
        finally:
            self._scratch = usual

    @property
    def nbytes(self) -> int:
        """Return the size of the set that is in use."""
        return sum(each.mem.size for held in self._scratch.values() for each in held)

    def get(self, purpose: str, nbytes: int) -> Any:
        """Return memory for the current stream, and for the graphs captured on it. Those hold its address, so a buffer
        that is outgrown is kept, and a new one is at least twice as large."""
        held = self._scratch.setdefault((*stream_identity(), purpose), [])
        if not held or held[-1].mem.size < nbytes:
            size = aligned(max(nbytes, 2 * held[-1].mem.size if held else 0))
            with allocation_allowed():
                held.append(cp.cuda.MemoryPointer(cp.cuda.Memory(size), 0))
        return held[-1]


class GpuContext:
    def __init__(self, index: int) -> None:
        count = cp.cuda.runtime.getDeviceCount()
        if index >= count:
            raise MachineError(f"this machine has {count} GPU{'' if count == 1 else 's'}, numbered from 0")
        properties = cp.cuda.runtime.getDeviceProperties(index)
        self.name: str = properties["name"].decode()
        self.capability: int = 10 * properties["major"] + properties["minor"]
        self.sms: int = properties["multiProcessorCount"]
        self.l2_bytes: int = properties["l2CacheSize"]
        self.max_shared_bytes: int = properties["sharedMemPerBlockOptin"]
        self.memory_bytes: int = properties["totalGlobalMem"]
        if self.capability < MIN_CAPABILITY:
            raise MachineError(f"{self.name} is sm_{self.capability}, and gemmscope needs sm_{MIN_CAPABILITY} or later")
        if self.capability not in supported_capabilities():
            raise MachineError(f"NVRTC {nvrtc_version()} cannot compile for {self.name}, which is sm_{self.capability}")
        self._device = cp.cuda.Device(index)
        self.stream = _stream(index)
        self._pool = cp.cuda.MemoryPool()  # our own, so that closing frees nothing of the caller's
        self.scratch = Scratch()
        self.loader = KernelLoader(self.capability, self.max_shared_bytes, current_stream, self.scratch.get)
        self.clock_mhz = self._attribute(_CLOCK) / 1000
        self.bandwidth_gbs = round(2 * self._attribute(_MEMORY_CLOCK) * self._attribute(_BUS_WIDTH) / 8e6)
        self.monitor = Monitor(self._device.pci_bus_id, self.clock_mhz)

    @contextmanager
    def active(self, stream: Any = None) -> Iterator[None]:
        """Make CuPy use this GPU and pool, and the context's stream unless another is given."""
        allocator = cp.cuda.using_allocator(self._pool.malloc)
        with cuda_errors_explained(), self._device, using_stream(stream or self.stream), allocator:
            yield

    def workspace(self) -> int:
        """Return the address of the vendor libraries' workspace, which has `WORKSPACE_BYTES`."""
        return int(self.scratch.get("workspace", WORKSPACE_BYTES).ptr)

    def has_faulted(self) -> bool:
        """After an illegal address or the like, CUDA refuses everything until the process ends."""
        try:
            self.stream.synchronize()
        except cp.cuda.runtime.CUDARuntimeError:
            return True
        return False

    def free_bytes(self) -> int:
        self.release_cached_memory()
        return int(cp.cuda.runtime.memGetInfo()[0])

    def release_cached_memory(self) -> None:
        self._pool.free_all_blocks()

    def describe(self) -> dict[str, Any]:
        cuda = cp.cuda.runtime.driverGetVersion()
        return {
            "gpu": self.name,
            "capability": self.capability,
            "sms": self.sms,
            "memory_bytes": self.memory_bytes,
            "l2_bytes": self.l2_bytes,
            "power_limit_w": self.monitor.power_limit_w(),
            "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}",
            **{library: find(library).version for library in (*TIMED_LIBRARIES, "cupy", "nvmath")},
        }

    def _attribute(self, number: int) -> int:
        return int(cp.cuda.runtime.deviceGetAttribute(number, self._device.id))
