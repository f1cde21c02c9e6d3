"""This runs `engine.linear` on the caller's arrays and streams, with a tuned kernel for each kind of call."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import cupy as cp

from engine.backends.backend import Backend
from engine.backends.registry import BACKENDS, members
from engine.base.arrays import Array, Layout, non_finite
from engine.base.dtypes import BF16, FP16, FP32, DType
from engine.base.errors import InputError, MachineError, first_line
from engine.base.weight_formats import WeightFormat
from engine.cuda.context import CUPY, GpuContext, cuda_errors_explained
from engine.cuda.driver import allocation_allowed
from engine.cuda.launch import Kernel
from engine.gpu.executor import GpuExecutor
from engine.gpu.linear_streams import UNORDERED, CallStreams, is_torch_tensor, record_event
from engine.gpu.quantised_weight import QuantisedWeight
from engine.gpu.race import Race
from engine.gpu.rotating_buffers import ROTATE_L2S, RotatingBuffers
from engine.gpu.scaled import quantised
from engine.gpu.vendor_sequences import vendor_sequences
from engine.ops.dequantise import RUN
from engine.plan.linear_call import LinearCall, Matrix, as_matrix, byte_range, is_aligned_as_rows, result_shape
from engine.plan.steps import Step

_DTYPES = {dtype.storage: dtype for dtype in (FP32, FP16, BF16)}
_DLPACK_GPUS = (2, 13)  # kDLCUDA and kDLCUDAManaged
_lock = threading.Lock()  # handles and launch settings are shared, so one call enqueues at a time
_runners: dict[int, "_Runner"] = {}
_FIRST_CALL_CAPTURED = (
    "the first call with these shapes, strides and alignments tunes, which a capture cannot hold; "
    "make one call before it"
)


def run_linear(tensors: dict[str, Any], activation: str | None, backend: str, packed: QuantisedWeight | None) -> Any:
    """`tensors` are the arguments that were given, by name. Each offers DLPack, and a `packed` w is its buffer."""
    index = _common_gpu(tensors)
    with cuda_errors_explained(), cp.cuda.Device(index):
        cp.cuda.runtime.setDevice(index)  # a new thread has no context yet, which the driver's calls need
        with allocation_allowed():  # for the whole call, since the strict capture may also be another thread's
            with _lock:
                streams = CallStreams.current(tensors.values())
                with streams.ordered():
                    arrays = {name: _as_cupy(name, tensor, streams) for name, tensor in tensors.items()}
                    y = _enqueue(arrays, activation, backend, streams, packed)
                # Other libraries do not tell their streams, so only the host can keep them from going ahead.
                must_wait = not streams.is_captured and not all(map(_has_known_stream, tensors.values()))
                finished = record_event(streams.stream) if must_wait else None
            if finished is not None:
                finished.synchronize()
    return tensors.get("out", y)


def run_quantise(tensor: Any, form: WeightFormat) -> QuantisedWeight:
    with cuda_errors_explained(), cp.cuda.Device(_gpu_of("w", tensor)), _lock:
        streams = CallStreams.current([tensor])
        if streams.is_captured:
            raise InputError("quantising waits for the GPU, which a capture cannot hold; do it before the capture")
        with streams.ordered():
            w = _as_cupy("w", tensor, streams)
            if w.ndim != 2 or not w.size or w.shape[1] % RUN:
                raise InputError(f"w has the shape {w.shape}, and must be [n, k] with k a multiple of {RUN}")
            if w.dtype not in _DTYPES:
                raise InputError(
                    f"w is {w.dtype}, and must be {', '.join(each.stored_as for each in _DTYPES.values())}"
                )
            if any(non_finite(CUPY, [w])[:2]):
                raise InputError("w holds a NaN or an infinity, which no scale can cover")
            return QuantisedWeight(w.shape, form, quantised(w, form).codes)


def _enqueue(
    arrays: dict[str, Array], activation: str | None, backend: str, streams: CallStreams, packed: QuantisedWeight | None
) -> Array:
    shapes = {name: packed.shape if packed and name == "w" else array.shape for name, array in arrays.items()}
    shape, index = result_shape(shapes, activation), arrays["x"].device.id
    dtype = _common_dtype({name: array for name, array in arrays.items() if not (packed and name == "w")}, backend)
    y = arrays["out"] if "out" in arrays else streams.new_result(shape, dtype)
    if not y.size:
        return y
    if any(size > 1 and not stride for size, stride in zip(y.shape, y.strides, strict=True)):
        raise InputError("out is a broadcast view, whose elements share memory; pass an array of its own")
    if index not in _runners:
        if streams.is_captured:
            raise InputError(_FIRST_CALL_CAPTURED)
        _runners[index] = _Runner(index)
    inputs = {name: array for name, array in arrays.items() if name != "out"}
    _runners[index].enqueue(inputs, y, dtype, activation, backend, streams, packed)
    return y


def _has_known_stream(tensor: Any) -> bool:
    return isinstance(tensor, cp.ndarray) or is_torch_tensor(tensor)


def _common_gpu(tensors: dict[str, Any]) -> int:
    gpus = {name: _gpu_of(name, tensor) for name, tensor in tensors.items()}
    for name, index in gpus.items():
        if index != gpus["x"]:
            raise InputError(f"{name} is on GPU {index} and x on GPU {gpus['x']}; move them to one")
    return gpus["x"]


def _gpu_of(name: str, tensor: Any) -> int:
    if isinstance(tensor, cp.ndarray):
        return int(tensor.device.id)
    with _export_errors_explained(name):
        kind, index = tensor.__dlpack_device__()
    if kind not in _DLPACK_GPUS:
        raise InputError(f"{name} ({type(tensor).__name__}) is no CuPy array or DLPack tensor on a GPU; move it there")
    return int(index)


def _as_cupy(name: str, tensor: Any, streams: CallStreams) -> Array:
    if isinstance(tensor, cp.ndarray):
        return tensor
    # Exporting makes our stream wait for the owner's. That is done already for PyTorch, and would break a capture.
    if is_torch_tensor(tensor):
        with _export_errors_explained(name):
            return cp.from_dlpack(tensor.__dlpack__(stream=UNORDERED))
    if streams.is_captured:  # JAX refuses this form
        with _export_errors_explained(name, "; pass it through cupy.from_dlpack before the capture"):
            return cp.from_dlpack(tensor.__dlpack__(stream=UNORDERED))
    with _export_errors_explained(name):
        return cp.from_dlpack(tensor)


@contextmanager
def _export_errors_explained(name: str, way_out: str = "") -> Iterator[None]:
    try:
        yield
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be shared through DLPack: {first_line(error)}{way_out}") from None


def _common_dtype(arrays: dict[str, Array], backend: str) -> DType:
    stored = arrays["x"].dtype
    for name, array in arrays.items():
        if array.dtype != stored:
            raise InputError(f"{name} is {array.dtype} and x is {stored}; convert them to one dtype")
    taken = [dtype for dtype in _DTYPES.values() if dtype.name in BACKENDS[backend].dtypes]
    if _DTYPES.get(stored) not in taken:
        raise InputError(f"x is {stored}, and {backend} takes {', '.join(dtype.stored_as for dtype in taken)}")
    return _DTYPES[stored]


class _Runner:
    """A GPU's runner lasts as long as the process, since graphs that captured its kernels may be replayed at any
    time."""

    def __init__(self, index: int) -> None:
        self._context = GpuContext(index)
        self._executor = GpuExecutor(self._context)
        self._kernels: dict[LinearCall, Kernel] = {}

    def enqueue(
        self,
        inputs: dict[str, Array],
        y: Array,
        dtype: DType,
        activation: str | None,
        backend: str,
        streams: CallStreams,
        packed: QuantisedWeight | None,
    ) -> None:
        """Enqueue the call. An array that the kernel cannot use in place goes through the stream's scratch memory."""
        with self._context.scratch.for_graphs() if streams.is_captured else nullcontext():
            m, (n, k) = y.size // y.shape[-1], (packed or inputs["w"]).shape
            x, x_address = self._operand("x", inputs["x"])
            if packed and x.transposed:
                x, x_address = self._operand("x", self._copy("x", inputs["x"]))
            w, w_address = (
                (Matrix(Layout(k), False), packed.buffer.data.ptr) if packed else self._operand("w", inputs["w"])
            )
            epilogue = ("bias" in inputs, activation, "residual" in inputs)
            call = LinearCall(backend, dtype, m, n, k, x, w, *epilogue, form=packed.form if packed else None)
            if call not in self._kernels:
                self._kernels[call] = self._tuned(call, streams)
            self._launch(call, [x_address, w_address], inputs, y)

    def _launch(self, call: LinearCall, operands: list[int], inputs: dict[str, Array], y: Array) -> None:
        extras = {name: array for name, array in inputs.items() if name in ("bias", "residual")}
        extras = {name: array if _is_packed(array) else self._copy(name, array) for name, array in extras.items()}
        read = inputs | extras
        if BACKENDS[call.backend].is_ours and "residual" in read and read["residual"].data.ptr == y.data.ptr:
            del read["residual"]  # our kernels read each element of it before they write that element
        is_direct = _is_packed(y) and not any(_overlap(y, array) for array in read.values())
        target = y if is_direct else self._buffer("out", y)
        self._kernels[call].launch([*operands, *(array.data.ptr for array in (*extras.values(), target))])
        if not is_direct:
            cp.copyto(y, target)

    def _operand(self, name: str, array: Array) -> tuple[Matrix, int]:
        """Return the array as a matrix, and the address that its layout's offset counts from."""
        matrix = as_matrix(array.shape, array.strides, array.data.ptr, array.itemsize)
        if matrix is None:
            return self._operand(name, self._copy(name, array))
        return matrix, array.data.ptr - matrix.layout.offset * array.itemsize

    def _buffer(self, name: str, like: Array) -> Array:
        return cp.ndarray(like.shape, like.dtype, self._context.scratch.get(name, like.nbytes))

    def _copy(self, name: str, array: Array) -> Array:
        copy = self._buffer(name, array)
        cp.copyto(copy, array)
        return copy

    def _tuned(self, call: LinearCall, streams: CallStreams) -> Kernel:
        if streams.is_captured:
            raise InputError(_FIRST_CALL_CAPTURED)
        needed = max(BACKENDS[call.backend].min_capability, call.dtype.min_capability)
        if self._context.capability < needed:
            raise MachineError(
                f"{call.backend} in {call.dtype.name} needs sm_{needed}, and this GPU is sm_{self._context.capability}"
            )
        if call.form and (reason := BACKENDS[call.backend].refusal(call.step(), self._context.capability)):
            raise MachineError(f"{reason}; pass w.dequantise() in x's dtype")
        streams.stream.synchronize()
        try:
            # The caller's stream if it can be captured, since much work on a second one slows every later graph.
            with self._context.active(streams.tuning_stream):
                return self._fastest(call)
        finally:
            self._context.release_cached_memory()

    def _fastest(self, call: LinearCall) -> Kernel:
        """Under `best`, each backend's winner enters a last race."""
        backends = members(call.backend, call.dtype, self._context.capability)
        steps = [replace(call, backend=backend.name).step() for backend in backends]
        winners = [self._winner(step, backend) for step, backend in zip(steps, backends, strict=True)]
        return winners[0] if len(winners) == 1 else self._race(steps[0], winners, is_ours=False)

    def _winner(self, step: Step, backend: Backend) -> Kernel:
        executor = self._executor
        if not backend.is_ours:
            return self._race(step, vendor_sequences(self._context, executor, step.ops, backend.name), is_ours=False)
        candidates = executor.candidates(step)
        if len(candidates) == 1:
            return candidates[0]  # an earlier process raced and checked it
        winner = self._race(step, candidates, is_ours=True)
        executor.library(backend.name).remember(step, winner.name)
        return winner

    def _race(self, step: Step, candidates: list[Kernel], is_ours: bool) -> Kernel:
        """Tune on seeded random operands, since the caller's may be zeros, which hide faults and run faster."""
        inputs = [self._executor.upload(tensor, seed=0) for tensor in step.inputs]
        race = Race(RotatingBuffers(self._context, step, inputs, ROTATE_L2S * self._context.l2_bytes), candidates)
        race.run()
        chosen = race.winner(is_ours)
        if failure := race.failure(chosen):
            raise MachineError(f"{candidates[chosen].name} is wrong on this shape: {failure}")
        return candidates[chosen]


def _overlap(*pair: Array) -> bool:
    """Compare addresses, since CuPy's test compares allocations and takes each DLPack tensor for a separate one."""
    first, second = (byte_range(array.shape, array.strides, array.data.ptr, array.itemsize) for array in pair)
    return first.start < second.stop and second.start < first.stop


def _is_packed(array: Array) -> bool:
    return bool(array.flags.c_contiguous and is_aligned_as_rows(array.data.ptr, array.shape[-1] * array.itemsize))
