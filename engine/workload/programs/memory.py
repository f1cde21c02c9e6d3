"""This works out the memory that PyTorch holds during a recorded pass or training step."""

from collections import Counter
from collections.abc import Iterator, Sequence

from engine.graph.gradient_terms import gradient_terms
from engine.graph.graph import LiveBytes
from engine.graph.tensor import Tensor
from engine.ops.aten.call import TorchCall

_BLOCK = 512  # its caching allocator rounds every size up to this
_CUBLAS, _CUBLASLT = 32 << 20, 1 << 20  # it takes their workspaces from that allocator, at these sizes on Hopper


def peak_bytes(ops: Sequence[TorchCall], held: Sequence[Tensor]) -> int:
    """Return the peak of `torch.cuda.max_memory_allocated`, less the parameters, buffers and an optimizer's states."""
    return max(map(sum, live_bytes(ops, held)))


def live_bytes(ops: Sequence[TorchCall], held: Sequence[Tensor]) -> Iterator[LiveBytes]:
    """Yield what is held during each call.

    A tensor lives for as long as the module holds it, which is often long after its last reader.
    """
    saved = {tensor.name for op in ops for tensor in op.inputs if tensor.role == "saved"}
    live: dict[str, tuple[str, int]] = {}
    totals, terms = Counter({"fixed": _library_bytes(ops)}), gradient_terms(ops)

    def hold(tensor: Tensor) -> None:
        part = LiveBytes.part_of(tensor, saved, terms)
        live[tensor.name] = part, 0 if tensor.is_weight or tensor.role == "optimizer" else _allocated(tensor.base)
        totals[part] += live[tensor.name][1]

    for tensor in held:
        hold(tensor)
    for op in ops:
        fresh = [result for result, updated in zip(op.results, op.updates, strict=True) if updated is None]
        for tensor in (*op.inputs, *fresh):  # an input is new if the module only allocated it
            if tensor.name not in live:
                hold(tensor)
        for result, updated in zip(op.results, op.updates, strict=True):
            if updated is not None and result.name not in live:
                part, nbytes = live[result.name] = live.pop(op.inputs[updated].name)
                if result.name in saved:
                    live[result.name] = "saved", nbytes
                    totals[part] -= nbytes
                    totals["saved"] += nbytes
        yield LiveBytes(totals["gradients"], totals["saved"], totals["other"] + op.workspace_bytes, totals["fixed"])
        for part, nbytes in [live.pop(name) for name in op.frees if name in live]:
            totals[part] -= nbytes


def _library_bytes(ops: Sequence[TorchCall]) -> int:
    """Autograd has a thread of its own, and each thread has its own workspaces."""
    gemms = {(op.phase, op.operator) for op in ops if op.family == "gemm"}
    return _CUBLAS * len({phase for phase, _ in gemms}) + _CUBLASLT * sum(name == "addmm" for _, name in gemms)


def _allocated(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _BLOCK) * _BLOCK
