"""PyTorch works on our memory and our stream through these functions."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy as cp

from engine.base.arrays import Array
from engine.base.dtypes import TF32, DType
from engine.base.errors import MachineError
from engine.graph.tensor import Tensor
from engine.ops.aten.invoke import torch, torch_dtype


def current_device() -> Any:
    if not torch.cuda.is_available():
        raise MachineError(f"PyTorch {torch.__version__} cannot use this GPU; install a build of it for CUDA")
    return torch.device("cuda", cp.cuda.runtime.getDevice())


@contextmanager
def on_current_stream(dtype: DType) -> Iterator[None]:
    """Make PyTorch launch on CuPy's current stream, and multiply fp32 matrices in TF32 only if that is the dtype."""
    matmul, stream = torch.backends.cuda.matmul, cp.cuda.get_current_stream().ptr
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if dtype == TF32 else "ieee"
    try:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream, current_device())), torch.no_grad():
            yield
    finally:
        matmul.fp32_precision = before


@contextmanager
def drawing_in_capture(kept: list[Any]) -> Iterator[None]:
    """Let PyTorch draw random numbers on a stream that we capture.

    Its generator refuses to, unless PyTorch is capturing too. So PyTorch captures an empty graph on another stream
    meanwhile. That graph owns the seed that the kernel reads, so it is added to `kept`.
    """
    if not cp.cuda.get_current_stream().is_capturing():
        yield
        return
    graph, aside = torch.cuda.CUDAGraph(keep_graph=True), torch.cuda.Stream()
    with torch.cuda.stream(aside):
        graph.capture_begin(capture_error_mode="relaxed")
    try:
        yield
    finally:
        with torch.cuda.stream(aside), warnings.catch_warnings(action="ignore"):
            graph.capture_end()
        kept.append(graph)


def storage_at(address: int, base: Tensor, device: Any) -> Any:
    """Return a flat PyTorch tensor over memory that it does not own."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, base.nbytes)
    return torch.empty(0, dtype=torch_dtype(base.dtype), device=device).set_(storage, 0, (base.size,), (1,))


def as_array(storage: Any, base: Tensor) -> Array:
    """Return a CuPy array that keeps a flat PyTorch tensor alive."""
    memory = cp.cuda.UnownedMemory(storage.data_ptr(), base.nbytes, storage, storage.device.index)
    return cp.ndarray(base.shape, base.dtype.storage, cp.cuda.MemoryPointer(memory, 0))
