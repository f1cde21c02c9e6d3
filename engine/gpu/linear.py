"""`engine.linear` on a GPU: other people's arrays and streams, and a tuned kernel for each kind of call."""

import math
import threading
from functools import cache
from typing import Any

import cupy as cp

from engine.dtypes import BF16, FP16, FP32, DType
from engine.errors import InputError, MachineError, first_line
from engine.gpu.card import Card, cuda_errors_explained
from engine.gpu.driver import Kernel, allocation_allowed
from engine.gpu.executor import GpuExecutor
from engine.gpu.race import Race
from engine.gpu.rig import ROTATE_L2S, Rig
from engine.gpu.vendor_sequences import vendor_sequences
from engine.graph.arrays import Array
from engine.plan.backends import BACKENDS
from engine.plan.linear_call import LinearCall, Matrix, as_matrix, byte_range, result_shape
from engine.plan.steps import Step

_DTYPES = {dtype.storage: dtype for dtype in (FP32, FP16, BF16)}
_DLPACK_GPUS = (2, 13)  # kDLCUDA and kDLCUDAManaged
_DEFAULT_STREAMS = (0, 1, 2)  # the null, the legacy and the per-thread one
_lock = threading.Lock()  # handles and launch settings are shared, so one call enqueues at a time


def run_linear(x: Any, w: Any, bias: Any, activation: str | None, residual: Any, backend: str, out: Any) -> Any:
    optional = {"bias": bias, "residual": residual, "out": out}
    given = {"x": x, "w": w} | {name: tensor for name, tensor in optional.items() if tensor is not None}
    with cuda_errors_explained():
        arrays = {name: _as_cupy(name, tensor) for name, tensor in given.items()}
        shape = result_shape({name: array.shape for name, array in arrays.items()}, activation)
        dtype, device = _common_dtype(arrays, backend), arrays["x"].device
        for name, array in arrays.items():
            if array.device != device:
                raise InputError(f"{name} is on GPU {array.device.id} and x on GPU {device.id}; move them to one")
        with _lock, device:
            cp.cuda.runtime.setDevice(device.id)  # a new thread has no context yet, which the driver's calls need
            with allocation_allowed():
                y = arrays.pop("out") if out is not None else cp.empty(shape, dtype.storage)
            if y.size:
                _runner(device.id).enqueue(arrays, y, dtype, activation, backend)
    return y if out is None else out


def _as_cupy(name: str, tensor: Any) -> Array:
    if isinstance(tensor, cp.ndarray):
        return tensor
    if not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] not in _DLPACK_GPUS:
        raise InputError(f"{name} ({type(tensor).__name__}) is no CuPy array or DLPack tensor on a GPU; move it there")
    try:
        with cp.cuda.Device(tensor.__dlpack_device__()[1]):
            # The owner makes our stream wait for its own, which would break a capture. -1 asks it not to.
            return cp.from_dlpack(tensor.__dlpack__(stream=-1) if _is_capturing() else tensor)
    except (BufferError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be shared through DLPack: {first_line(error)}") from None


def _common_dtype(arrays: dict[str, Array], backend: str) -> DType:
    stored = arrays["x"].dtype
    for name, array in arrays.items():
        if array.dtype != stored:
            raise InputError(f"{name} is {array.dtype} and x is {stored}; convert them to one dtype")
    taken = [dtype for dtype in _DTYPES.values() if dtype.name in BACKENDS[backend].dtypes]
    if _DTYPES.get(stored) not in taken:
        raise InputError(f"x is {stored}, and {backend} takes {', '.join(dtype.stored_as for dtype in taken)}")
    return _DTYPES[stored]


def _is_capturing() -> bool:
    stream = cp.cuda.get_current_stream()
    return bool(stream.ptr) and bool(stream.is_capturing())


class _Runner:
    """One GPU's, for the life of the process: graphs that captured its kernels may be replayed at any time."""

    def __init__(self, index: int) -> None:
        self._card = Card(index)
        self._executor = GpuExecutor(self._card)
        self._kernels: dict[LinearCall, Kernel] = {}

    def enqueue(self, inputs: dict[str, Array], y: Array, dtype: DType, activation: str | None, backend: str) -> None:
        """What a kernel cannot use where it lies goes through the stream's scratch memory."""
        (x, x_address), (w, w_address) = self._operand("x", inputs["x"]), self._operand("w", inputs["w"])
        m, (n, k) = y.size // y.shape[-1], inputs["w"].shape
        call = LinearCall(backend, dtype, m, n, k, x, w, "bias" in inputs, activation, "residual" in inputs)
        if call not in self._kernels:
            self._kernels[call] = self._tuned(call)

        extras = {name: array for name, array in inputs.items() if name in ("bias", "residual")}
        extras = {name: array if _is_packed(array) else self._copy(name, array) for name, array in extras.items()}
        read = inputs | extras
        if backend == "hgemm" and "residual" in read and read["residual"].data.ptr == y.data.ptr:
            del read["residual"]  # our kernels read each element of it before they write that element
        is_direct = _is_packed(y) and not any(_overlap(y, array) for array in read.values())
        target = y if is_direct else self._buffer("out", y)
        self._kernels[call].launch([x_address, w_address, *(array.data.ptr for array in (*extras.values(), target))])
        if not is_direct:
            cp.copyto(y, target)

    def _operand(self, name: str, array: Array) -> tuple[Matrix, int]:
        """With the address that its layout's offset counts from."""
        matrix = as_matrix(array.shape, array.strides, array.data.ptr, array.itemsize)
        if matrix is None:
            return self._operand(name, self._copy(name, array))
        return matrix, array.data.ptr - matrix.layout.offset * array.itemsize

    def _buffer(self, name: str, like: Array) -> Array:
        return cp.ndarray(like.shape, like.dtype, self._card.scratch(name, like.nbytes))

    def _copy(self, name: str, array: Array) -> Array:
        copy = self._buffer(name, array)
        cp.copyto(copy, array)
        return copy

    def _tuned(self, call: LinearCall) -> Kernel:
        if _is_capturing():
            raise InputError(
                "the first call with these shapes, strides and alignments tunes, which a capture cannot hold; "
                "make one call before it"
            )
        needed = max(BACKENDS[call.backend].min_capability, call.dtype.min_capability)
        if self._card.capability < needed:
            raise MachineError(
                f"{call.backend} in {call.dtype.name} needs sm_{needed}, and this GPU is sm_{self._card.capability}"
            )
        stream, step = cp.cuda.get_current_stream(), call.step()
        stream.synchronize()
        try:
            # The caller's stream if it can be captured, since much work on a second one slows every later graph.
            with self._card.active(None if stream.ptr in _DEFAULT_STREAMS else stream):
                return self._race(step, call.backend)
        finally:
            self._card.release_cached_memory()

    def _race(self, step: Step, backend: str) -> Kernel:
        """On seeded random operands: the caller's may be zeros, which hide faults and run faster."""
        executor, is_ours = self._executor, backend == "hgemm"
        candidates = executor.candidates(step) if is_ours else vendor_sequences(self._card, executor, step.ops, backend)
        if len(candidates) == 1 and is_ours:
            return candidates[0]  # an earlier process raced and checked it
        inputs = [executor.upload(tensor, seed=0) for tensor in step.inputs]
        race = Race(Rig(self._card, step, inputs, ROTATE_L2S * self._card.l2_bytes), candidates)
        race.run()
        chosen = race.winner(is_ours)
        if failure := race.failure(chosen):
            raise MachineError(f"{candidates[chosen].name} is wrong on this shape: {failure}")
        if is_ours:
            executor.own.remember(step, candidates[chosen].name)
        return candidates[chosen]


@cache
def _runner(index: int) -> _Runner:
    return _Runner(index)


def _overlap(*pair: Array) -> bool:
    """By address. CuPy's own test goes by allocation, and each tensor that came through DLPack counts as one."""
    first, second = (byte_range(array.shape, array.strides, array.data.ptr, array.itemsize) for array in pair)
    return first.start < second.stop and second.start < first.stop


def _is_packed(array: Array) -> bool:
    """Contiguous, and aligned as its rows' length leads the libraries to expect."""
    alignment = max(16, math.gcd(256, array.shape[-1] * array.itemsize))
    return bool(array.flags.c_contiguous and array.data.ptr % alignment == 0)
