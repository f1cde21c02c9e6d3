"""This is the entry to `engine.linear`, with the checks of its arguments that need no GPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

from engine.backends.registry import BACKENDS
from engine.base.arguments import flag
from engine.base.errors import InputError, suggest
from engine.cuda import require_cuda
from engine.gpu.quantised_weight import QuantisedWeight, require_dlpack
from engine.ops.functions import GATES

_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "tanh", *GATES)
_require_cuda_once = cache(require_cuda)
_repeat: Callable[..., Any] | None = None
"""This is `repeat_linear`, once a call has loaded CUDA."""


def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    backend: str = "hgemm",
    out: Any = None,
    tune: bool = False,
) -> Any:
    """Compute `activation(x @ w.T + bias) + residual` on a GPU with fp32 sums, and return `out` or a new CuPy array.

    `torch.from_dlpack` takes the result without a copy. There is no backward pass; `gemmscope.nn.linear` has one.
    Raises `InputError` for wrong arguments, and `MachineError` if the machine cannot run them.

    - The arrays are CuPy's or any DLPack tensors on one GPU, all of one dtype: x is [..., k], w [n, k], bias [n], and
      the residual and `out` [..., n]. Pass a PyTorch parameter as `w.detach()`. x and w are read in place if their rows
      or columns are contiguous, and any other view costs a copy. `out` may be any of the inputs. On Hopper, w may also
      be what `quantise` returns.
    - `activation` is relu, gelu (erf), gelu_tanh, silu or swiglu. Under swiglu, w holds the gate's rows and then the up
      projection's, and the result is n/2 wide.
    - `backend` is hgemm, which takes fp16 and bf16, or cublas or cublaslt, which also take fp32. best is hgemm where
      that can run, and otherwise cublaslt. What a vendor cannot fuse exactly runs as a second kernel.
    - With `tune`, the first call of its kind times the candidates, under best those of every backend, and checks the
      winner on random operands. That takes seconds, and runs on CuPy's stream if you gave it one, which other threads
      must keep off meanwhile. Later calls use the winner with or without `tune`, and hgemm's is kept on disk.
    - Without `tune`, nothing is timed or checked. hgemm takes a winner from disk, or else picks its tile by an estimate
      of the cost, and a vendor's library runs its own first choice.

    A layer's first call compiles for up to a second, unless its kernel is on disk. When another number of rows needs
    another kernel, that compiles in the background while a loaded one is used, so the last bits of a result can change
    once. Under a capture or `torch.use_deterministic_algorithms`, the call waits for the compiler instead.

    A call may come from any thread, and leaves the current streams and device as they were. It keeps its place on
    CuPy's current stream and, if any array is PyTorch's, on PyTorch's too. CuPy's is the default stream unless you
    change it, so calls on PyTorch's side streams take turns. To let them overlap, from PyTorch 2.10 on, call it under
    `torch.cuda.stream(side)` and `cupy.cuda.Stream.from_external(side)`. With the arrays of another library, such as
    JAX, it follows that library's earlier work and returns only once the GPU has finished.

    Any call but the first of its kind can be captured in a CUDA graph, by CuPy or PyTorch. A first call raises
    `InputError` and leaves the capture intact. Under `torch.cuda.graph` a new result is in the graph's pool, and under
    CuPy's capture you must keep it for as long as the graph. Always keep the arrays from outside the capture that a
    call used. JAX cannot export an array during a capture, so pass it through `cupy.from_dlpack` beforehand.

    Scratch memory is kept until the process ends: 32 MiB for the vendor libraries, and room for any copied or repacked
    operand, or for the partial sums of a long k. Each stream has one set for its calls, and another that all graphs
    captured on it share. To replay two graphs at the same time, capture them on different streams, for which
    `torch.cuda.graph` needs `stream=`. Otherwise they may give wrong results, or wait for each other for ever.
    """
    global _repeat
    if _repeat and (y := _repeat((activation, backend, tune), (x, w, bias, residual, out))) is not None:
        return y
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise InputError(f"backend ({backend!r}) is not known; {suggest(str(backend), BACKENDS)}")
    if activation is not None and (not isinstance(activation, str) or activation not in _ACTIVATIONS):
        raise InputError(f"activation ({activation!r}) is not known; {suggest(str(activation), _ACTIVATIONS)}")
    options = activation, backend, flag("tune", tune)
    if isinstance(w, QuantisedWeight) and backend not in ("hgemm", "best"):
        raise InputError(f"backend ({backend}) reads no quantised weights; use hgemm, or pass w.dequantise()")
    optional = {"bias": bias, "residual": residual, "out": out}
    tensors = {"x": x, "w": w} | {name: tensor for name, tensor in optional.items() if tensor is not None}
    for name, tensor in tensors.items():
        if not (name == "w" and isinstance(w, QuantisedWeight)):
            require_dlpack(name, tensor)
    _require_cuda_once()
    from engine.gpu.linear import repeat_linear, run_linear

    _repeat = repeat_linear
    return run_linear(options, tensors)
