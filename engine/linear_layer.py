"""`engine.linear`, and what can be checked of its arguments without a GPU."""

from functools import cache
from typing import Any

from engine.errors import InputError, suggest
from engine.gpu import require_cuda
from engine.plan.backends import BACKENDS

_ACTIVATIONS = tuple(BACKENDS["hgemm"].activations)
_require_cuda_once = cache(require_cuda)


def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    backend: str = "hgemm",
    out: Any = None,
) -> Any:
    """`activation(x @ w.T + bias) + residual`, enqueued on CuPy's current stream. Returns `out`, or a new CuPy array.

    The arrays are CuPy's or any DLPack tensors on one GPU, all of one dtype: x is [..., k], w [n, k], bias [n], and
    the residual and `out` [..., n]. `activation` is relu, gelu (erf), gelu_tanh, silu or swiglu, under which w holds
    the gate's rows and then the up projection's, and the result is n/2 wide. `backend` is hgemm, cublas or cublaslt.

    The first call with a shape compiles and tunes, and waits for the GPU. Later ones can be captured in a CUDA graph.
    Raises `InputError` for wrong arguments, and `MachineError` if the machine cannot run them.
    """
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise InputError(f"backend ({backend!r}) is not known; {suggest(str(backend), BACKENDS)}")
    if activation is not None and activation not in _ACTIVATIONS:
        raise InputError(f"activation ({activation!r}) is not known; {suggest(str(activation), _ACTIVATIONS)}")
    _require_cuda_once()
    from engine.gpu.linear import run_linear

    return run_linear(x, w, bias, activation, residual, backend, out)
