"""Linear layers that follow each other on one input become one GEMM, as those of Q, K and V or of a gate do."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby

from engine.base.arrays import Layout
from engine.graph.op import Op
from engine.graph.tensor import Tensor
from engine.ops.aten.call import TorchCall
from engine.ops.aten.moves import Concatenate
from engine.ops.bias import Bias
from engine.ops.gemm import Gemm
from engine.passes.recognition.dataflow import Dataflow
from engine.passes.recognition.epilogues import gate_of, next_in_epilogue, with_bias
from engine.passes.recognition.views import columns, is_in_order, permuted, viewed

_READS_SLICES = ("pointwise", "copy", "attention", "norm", "gemm")
"""Calls of these families may read a part of the packed result."""

Weights = dict[tuple[tuple[str, Tensor], ...], Tensor]


def pack_siblings(flow: Dataflow) -> None:
    packed: Weights = {}  # a module that is called twice has its weights packed once
    for key, run in groupby([op for op in flow.ops if op.flops], key=_shared_input):
        gemms = [op for op in run if isinstance(op, Gemm) and _can_be_sliced(flow, op)] if key else []
        for siblings in _sibling_sets(flow, gemms) if len(gemms) > 1 else ():
            _pack(flow, siblings, packed)
    for gemm in flow.each(Gemm):
        _put_gate_first(flow, gemm, packed)
    for gemm in flow.each(Gemm):
        _store_by_rows(flow, gemm, packed)


def _store_by_rows(flow: Dataflow, gemm: Gemm, packed: Weights) -> None:
    """Store a weight of [k, n] as [n, k], which FP8 needs, if that changes no alignment and duplicates nothing."""
    is_aligned = not (gemm.n % flow.dtype.per_vector or gemm.k % flow.dtype.per_vector)
    if gemm.trans_w and is_aligned and _shared_input(gemm) and flow.sole_reader(gemm.inputs[1]):
        (transposed,) = _packed_ops(flow, gemm, gemm.name, [_matrix(gemm)], (), packed)
        flow.update(gemm, replace(transposed, output=gemm.output))


def _put_gate_first(flow: Dataflow, gemm: Gemm, packed: Weights) -> None:
    """Swap the halves of a layer whose second half is the gate of its first, since our kernels have the gate first."""
    layer, half = with_bias(flow, gemm), gemm.n // 2
    both = layer[-1].output
    gate = gate_of(flow, both) if _shared_input(gemm) and not (gemm.n % 2 or gemm.packs) else None
    if not gate or gate.gate.offset != half or flow.is_output(both):
        return
    readers = [op for op in flow.readers(both) if isinstance(op, TorchCall) and op.overwritten is None]
    views = [each for op in readers for each in op.inputs if each.name == both.name]
    halves = {start: columns(both, start, start + half) for start in (half, 0)}
    if len(readers) < len(flow.readers(both)) or any(each.dtype != both.dtype for each in views):
        return
    if not all(each.offset in halves and is_in_order(each, halves[each.offset]) for each in views):
        return
    matrices = [permuted(columns(permuted(_matrix(gemm), (1, 0)), start, start + half), (1, 0)) for start in halves]
    vectors = [columns(op.inputs[1], start, start + half) for op in layer[1:] for start in halves]
    ops = _packed_ops(flow, gemm, gemm.name, matrices, vectors, packed)
    for op in readers:
        inputs = (
            viewed(ops[-1].output, t.shape, t.strides, half - t.offset) if t.name == both.name else t for t in op.inputs
        )
        flow.update(op, replace(op, inputs=tuple(inputs)))
    flow.replace(layer, ops)


def _matrix(gemm: Gemm) -> Tensor:
    """Return the weight with a row for each of the output's columns."""
    return permuted(gemm.inputs[1], (1, 0)) if gemm.trans_w else gemm.inputs[1]


def _shared_input(op: Op) -> tuple[str, Tensor] | None:
    is_linear = isinstance(op, Gemm) and op.batch == 1 and op.inputs[1].is_weight
    return (op.inputs[0].name, op.inputs[0]) if is_linear else None


def _can_be_sliced(flow: Dataflow, gemm: Gemm) -> bool:
    """Each part must start on 16 bytes, and have readers that can step over the other parts."""
    result = with_bias(flow, gemm)[-1].output
    within_wider = columns(replace(result, shape=(gemm.m, 2 * gemm.n)), 0, gemm.n)
    readers = flow.redirected(result, within_wider)
    is_aligned = gemm.n % flow.dtype.per_vector == 0
    if any(isinstance(op, Concatenate) and op.inputs[1:] and op.is_dense for op in flow.readers(result)):
        return False  # one strided part would slow the copy of a whole KV cache
    return bool(is_aligned and readers and all(op.family in _READS_SLICES for op in readers))


def _sibling_sets(flow: Dataflow, gemms: Sequence[Gemm]) -> Iterator[list[Gemm]]:
    """A gate goes with what it scales. A layer with any other epilogue stays alone, where it can fuse that."""
    left = {with_bias(flow, gemm)[-1].output.name: gemm for gemm in gemms}
    for name, gemm in list(left.items()):
        gate = gate_of(flow, with_bias(flow, gemm)[-1].output) if name in left else None
        if gate and gate.up.name != name and gate.up.name in left and left[gate.up.name].n == gemm.n:
            yield [left.pop(name), left.pop(gate.up.name)]
    others = [gemm for gemm in left.values() if not next_in_epilogue(flow, with_bias(flow, gemm))]
    if len(others) > 1:
        yield others


def _pack(flow: Dataflow, gemms: Sequence[Gemm], packed: Weights) -> None:
    layers, first = [with_bias(flow, gemm) for gemm in gemms], min(gemms, key=flow.position)
    names, vectors = tuple(gemm.name for gemm in gemms), list[Tensor]()
    if any(len(layer) > 1 for layer in layers):
        vectors = [ops[1].inputs[1] if ops[1:] else flow.constant(0, ops[0].output.shape[1]) for ops in layers]
    name = flow.op_name(_joined(names))
    ops = _packed_ops(flow, replace(first, packs=names), name, list(map(_matrix, gemms)), vectors, packed)
    for gemm, layer, stop in zip(gemms, layers, accumulate(gemm.n for gemm in gemms), strict=True):
        flow.redirect(layer[-1].output, columns(ops[-1].output, stop - gemm.n, stop))
    flow.replace([first, *(op for layer in layers for op in layer if op is not first)], ops)


def _packed_ops(
    flow: Dataflow, like: Gemm, name: str, matrices: Sequence[Tensor], vectors: Sequence[Tensor], packed: Weights
) -> list[Op]:
    """Return a GEMM whose weight is the matrices one below another, and its bias if there are vectors."""
    m, n, k = like.m, sum(each.shape[0] for each in matrices), like.k

    def weight(suffix: str, parts: Sequence[Tensor], *shape: int) -> Tensor:
        if (key := tuple((part.name, part) for part in parts)) not in packed:
            std = max(part.std for part in parts)
            packed[key] = flow.tensor(f"{name}.{suffix}", shape, is_weight=True, std=std, parts=tuple(parts))
        return packed[key]

    inputs, product = (like.inputs[0], weight("weight", matrices, n, k)), flow.tensor(name, (m, n))
    gemm = replace(like, name=name, inputs=inputs, output=product, n=n, trans_w=False, w=Layout(k), y=Layout(n))
    if not vectors:
        return [gemm]
    inputs, output = (product, weight("bias", vectors, n)), flow.tensor(f"{name}.biased", (m, n))
    return [gemm, Bias(name=flow.op_name(f"{name}.bias"), layer=like.layer, inputs=inputs, output=output)]


def _joined(names: Sequence[str]) -> str:
    """Join the names after the path that they share, as in `attn.q+k+v`."""
    path = names[0].rpartition(".")[0]
    while path and not all(name.startswith(f"{path}.") for name in names):
        path = path.rpartition(".")[0]
    start = len(path) + 1 if path else 0
    return names[0][:start] + "+".join(name[start:] for name in names)
