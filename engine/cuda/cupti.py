"""CUPTI records when each kernel, memset and copy ran on the GPU, within the replay of a graph too."""

import ctypes
import gc
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

from engine.base.errors import MachineError

Span = tuple[int, int]
"""A span is the start and the end of an activity, in nanoseconds."""

_KINDS = (1, 2, 10)  # MEMCPY, MEMSET and CONCURRENT_KERNEL, of CUpti_ActivityKind
_RECORD = struct.Struct("=I12xQQ")  # all three start with their kind, and have their start and end at byte 16
_MULTIPLE_SUBSCRIBERS = 39
_FORCED_FLUSH = 1
_BUFFER_BYTES = 8 << 20


class CuptiInUseError(MachineError):
    """A process can have only one profiler."""


class _Cupti:
    """CUPTI keeps the addresses of the callbacks, so one of these lives as long as the process."""

    def __init__(self) -> None:
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)
        except (DynamicLibNotFoundError, OSError, RuntimeError):
            raise MachineError("CUPTI was not found; install the CUDA extra again, which brings it") from None
        self._buffers: dict[int, Any] = {}
        self._filled: dict[int, int] = {}
        self._on_request = CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))(self._lend)
        self._on_complete = CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)(self._take_back)

    def record(self, work: Callable[[], None], synchronize: Callable[[], None]) -> list[Span]:
        subscriber = c_void_p()
        with ExitStack() as cleanup:
            self._call("cuptiSubscribe", byref(subscriber), None, None)
            if gc.isenabled():  # a collection inside a callback could free GPU memory, and so call CUDA from CUPTI
                cleanup.callback(gc.enable)
                gc.disable()
            cleanup.callback(self._release)
            # Detaching leaves CUPTI as a later profiler expects to find it, and keeps it out of later timings.
            cleanup.callback(self._library.cuptiFinalize)
            cleanup.callback(self._library.cuptiUnsubscribe, subscriber)
            self._call("cuptiActivityRegisterCallbacks", self._on_request, self._on_complete)
            with ExitStack() as recording:
                recording.callback(self._library.cuptiActivityFlushAll, _FORCED_FLUSH)
                for kind in _KINDS:
                    self._call("cuptiActivityEnable", kind)
                    recording.callback(self._library.cuptiActivityDisable, kind)
                recording.callback(synchronize)
                work()
            return [span for filled in list(self._filled.items()) for span in self._spans(*filled)]

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = (ctypes.c_uint64 * (_BUFFER_BYTES // 8))()
        self._buffers[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0

    def _take_back(self, _context: int, _stream: int, address: int, _size: int, filled: int) -> None:
        self._filled[address] = filled

    def _release(self) -> None:
        """A buffer that CUPTI has not given back stays, since it may still write there."""
        while self._filled:
            del self._buffers[self._filled.popitem()[0]]

    def _spans(self, address: int, filled: int) -> Iterator[Span]:
        buffer, record = self._buffers[address], c_void_p()
        while not self._library.cuptiActivityGetNextRecord(buffer, c_size_t(filled), byref(record)):
            kind, start, end = _RECORD.unpack_from(buffer, (record.value or 0) - address)
            if kind in _KINDS and end:  # a record without times has zeros
                yield start, end

    def _call(self, function: str, *arguments: Any) -> None:
        if (status := getattr(self._library, function)(*arguments)) == _MULTIPLE_SUBSCRIBERS:
            raise CuptiInUseError("another profiler holds CUPTI, such as Nsight Systems, or PyTorch's once it has run")
        if status:
            name = c_char_p()
            self._library.cuptiGetResultString(status, byref(name))
            raise MachineError(f"{function} failed with {name.value.decode() if name.value else status}")


_cupti = cache(_Cupti)


def gpu_spans(work: Callable[[], None], synchronize: Callable[[], None]) -> list[Span]:
    """Do the work, wait for the GPU, and return the spans of its activities in the order that CUPTI reports them."""
    return _cupti().record(work, synchronize)
