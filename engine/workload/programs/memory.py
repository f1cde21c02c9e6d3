"""This works out the most memory that PyTorch holds during a recorded pass."""

from collections.abc import Sequence

from engine.graph.tensor import Tensor
from engine.ops.aten.call import TorchCall

_BLOCK = 512  # its caching allocator rounds every size up to this
_CUBLAS, _CUBLASLT = 32 << 20, 1 << 20  # it takes their workspaces from that allocator, at these sizes on Hopper


def peak_bytes(ops: Sequence[TorchCall], held: Sequence[Tensor]) -> int:
    """Return the peak of `torch.cuda.max_memory_allocated`, less the parameters and buffers.

    A tensor lives for as long as the module holds it, which is often long after its last reader.
    """
    live = {tensor.name: 0 if tensor.is_weight else _allocated(tensor) for tensor in held}
    total = peak = sum(live.values())
    for op in ops:
        fresh = [result for result, updated in zip(op.results, op.updates, strict=True) if updated is None]
        for tensor in (*op.inputs, *fresh):  # an input is new if the module only allocated it
            if tensor.name not in live:
                live[tensor.name] = _allocated(tensor.base)
                total += live[tensor.name]
        for result, updated in zip(op.results, op.updates, strict=True):
            if updated is not None and result.name not in live:
                live[result.name] = live.pop(op.inputs[updated].name)
        peak = max(peak, total + op.workspace_bytes)
        total -= sum(live.pop(name, 0) for name in op.frees)
    gemms = {op.operator for op in ops if op.family == "gemm"}
    return peak + (_CUBLAS if gemms else 0) + (_CUBLASLT if "addmm" in gemms else 0)


def _allocated(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _BLOCK) * _BLOCK
