"""This launches hgemm on PyTorch's tensors and its current stream. All that a call's layouts decide is kept."""

import threading
from concurrent.futures import wait
from functools import cache
from typing import Any, NamedTuple

import torch

from engine.base.dtypes import BF16, FP16
from engine.base.errors import InputError
from engine.cuda import require_cuda
from engine.plan.linear_call import LinearCall, Shape, as_matrix, is_aligned_as_rows, result_shape

DTYPES = {torch.float16: FP16, torch.bfloat16: BF16}

_MOST_KEPT = 8192
_lock = threading.Lock()  # a launcher has one set of arguments, and the backward pass runs on another thread
_thread = threading.local()
_require_cuda_once = cache(require_cuda)


class _Plan(NamedTuple):
    shape: Shape
    choice: Any = None
    """This is None if there is nothing to compute, or if some tensors must be copied first."""
    offsets: tuple[int, int] = (0, 0)
    """The layouts of x and w count from this many bytes before their addresses."""
    copied: tuple[bool, ...] = ()


_plans: dict[object, _Plan] = {}


def launch(x: Any, w: Any, bias: Any, activation: str | None, residual: Any) -> Any:
    index = x.get_device()
    if index != torch._C._cuda_getDevice() or index != getattr(_thread, "index", None):
        return _on_gpu(index, x, w, bias, activation, residual)
    pointers = [x.data_ptr(), w.data_ptr()]
    key = [index, activation, bias is None, x.shape, x.stride(), x.dtype, w.shape, w.stride(), w.dtype, w.get_device()]
    for tensor in (bias, residual):
        if tensor is not None:
            pointers.append(tensor.data_ptr())
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()
    signature = (*key, *[pointer & 255 for pointer in pointers])
    plan = _plans.get(signature)
    if plan is None or (plan.choice and plan.choice.compiling and _is_outdated(plan.choice)):
        plan = _kept(signature, _plan(x, w, bias, activation, residual))
    shape, choice, offsets, copied = plan
    if copied:
        x, w, bias, residual = map(_packed, (x, w, bias, residual), copied)
        return launch(x, w, bias, activation, residual)
    y = x.new_empty(shape)
    if choice:
        pointers[0] -= offsets[0]
        pointers[1] -= offsets[1]
        pointers.append(y.data_ptr())
        if choice.scratch_bytes:  # PyTorch's allocator keeps it for this stream, or for the graph that is captured
            scratch = x.new_empty(choice.scratch_bytes, dtype=torch.uint8)
            pointers.append(scratch.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(index)  # as Triton does; a `Stream` takes longer than the launch
        with _lock:
            for launcher in choice.launchers:
                launcher(stream, pointers)
    return y


def forget_choices() -> None:
    """Let later calls take the tiles that a race has found since."""
    _plans.clear()


def wait_for_compiler() -> None:
    """Wait until no call that has been made so far needs a stand-in."""
    wait([job for plan in list(_plans.values()) if plan.choice for job in plan.choice.compiling])


def _on_gpu(index: int, *arguments: Any) -> Any:
    """The driver's calls need the GPU's context, which PyTorch gives a new thread only once it launches."""
    _require_cuda_once()
    from cupy.cuda.runtime import setDevice

    with torch.cuda.device(index):
        setDevice(index)
        _thread.index = index
        return launch(*arguments)


@cache
def _kernels(index: int) -> Any:
    from engine.gpu.untuned import UntunedKernels

    return UntunedKernels(index)


def _packed(tensor: Any, is_copied: bool) -> Any:
    return tensor.clone(memory_format=torch.contiguous_format) if is_copied else tensor


def _must_wait() -> bool:
    """A graph would keep a stand-in for good, and a change of tile can change the order of the sums."""
    return bool(torch.cuda.is_current_stream_capturing() or torch.are_deterministic_algorithms_enabled())


def _is_outdated(choice: Any) -> bool:
    return all(job.done() for job in choice.compiling) or _must_wait()


def _kept(signature: object, plan: _Plan) -> _Plan:
    if len(_plans) >= _MOST_KEPT:
        _plans.clear()
    _plans[signature] = plan
    return plan


def _plan(x: Any, w: Any, bias: Any, activation: str | None, residual: Any) -> _Plan:
    from engine.cuda.driver import allocation_allowed

    given = {"x": x, "w": w, "bias": bias, "residual": residual}
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    shape = result_shape({name: tuple(tensor.shape) for name, tensor in tensors.items()}, activation)
    for name, tensor in tensors.items():
        if (tensor.dtype, tensor.device) != (x.dtype, x.device):
            raise InputError(
                f"{name} is {tensor.dtype} on {tensor.device}, and x is {x.dtype} on {x.device}; match them"
            )
    if 0 in shape:
        return _Plan(shape)
    itemsize = x.element_size()
    rows, weights = (
        as_matrix(t.shape, tuple(itemsize * s for s in t.stride()), t.data_ptr(), itemsize) for t in (x, w)
    )
    loose = [
        t is not None and not (t.is_contiguous() and is_aligned_as_rows(t.data_ptr(), itemsize * t.shape[-1]))
        for t in (bias, residual)
    ]
    if rows is None or weights is None or any(loose):
        return _Plan(shape, copied=(rows is None, weights is None, *loose))
    (n, k), epilogue = w.shape, (bias is not None, activation, residual is not None)
    call = LinearCall("hgemm", DTYPES[x.dtype], x.numel() // k, n, k, rows, weights, *epilogue)
    with _lock, allocation_allowed():
        choice = _kernels(x.get_device()).choose(call, _must_wait())
    return _Plan(shape, choice, (itemsize * rows.layout.offset, itemsize * weights.layout.offset))
