"""Matrix products become GEMMs, and what `addmm` adds becomes a bias or a residual."""

from dataclasses import replace

from engine.base.arrays import Layout
from engine.graph.tensor import Tensor
from engine.ops.aten.matmul import Matmul
from engine.ops.bias import Bias
from engine.ops.gemm import Gemm
from engine.ops.residual import Residual
from engine.passes.recognition.dataflow import Dataflow, stored
from engine.passes.recognition.views import Axis, axes_of, broadcast, merged, reshaped, with_axes


def recognise_linear_layers(flow: Dataflow) -> None:
    for call in flow.each(Matmul):
        if call.factors[1].is_weight:
            _recognise(flow, call)


def recognise_products(flow: Dataflow) -> None:
    """Take the products that are neither linear layers nor attention."""
    for call in flow.each(Matmul):
        _recognise(flow, call)


def as_vector(operand: Tensor, length: int) -> Tensor | None:
    """Return the base of a broadcast operand, if each run of this length has all of that and nothing else."""
    axes = merged(axes_of(operand))
    is_repeated = axes[-1:] == merged([Axis(length, 1)])[-1:] and not any(axis.stride for axis in axes[:-1])
    return reshaped(operand, length) if is_repeated and operand.base.size == length else None


def _recognise(flow: Dataflow, call: Matmul) -> None:
    is_unscaled = call["alpha"] in (1, None) and call["beta"] in (1, None)
    if call.operator not in ("mm", "addmm", "bmm", "baddbmm") or not is_unscaled or call.result.is_strided:
        return
    if any(each.dtype != flow.dtype for each in (*call.inputs, call.result)) or not (gemm := _gemm(call)):
        return
    if not call.addend:
        return flow.replace([call], [gemm])
    addend = broadcast(call.addend, call.result.shape)
    vector = as_vector(addend, gemm.n)
    bias = vector if vector and vector.is_weight else None
    if bias or not addend.is_strided:
        kind, term = (Bias, bias) if bias else (Residual, reshaped(addend, *gemm.output.shape))
        product, name = flow.tensor(f"{call.name}.product", gemm.output.shape), f"{call.name}.{kind.stage}"
        added = kind(name=flow.op_name(name), layer=call.layer, inputs=(product, term), output=gemm.output)
        flow.replace([call], [replace(gemm, output=product), added])


def _gemm(call: Matmul) -> Gemm | None:
    """Return the product, if a GEMM can read both factors where they lie. They stay views until a plan is made."""
    left, right = call.factors
    *batches, m, k = left.shape
    n, batch = right.shape[-1], batches[0] if batches else 1
    x, w = _matrices(left, batch), _matrices(right, batch)
    trans_w = not w.is_strided and n > 1 and k > 1
    if not trans_w:
        w = _matrices(right, batch, is_transposed=True)

    def dense(rows: int, cols: int) -> Layout:
        return Layout(cols, rows * cols if batch > 1 else 0)

    gemm = Gemm(
        name=call.name, layer=call.layer, inputs=(x, w), output=stored(call.result, batch * m, n),
        m=m, n=n, k=k, batch=batch, trans_w=trans_w, x=dense(m, k), w=dense(*w.shape[-2:]), y=dense(m, n),
    )  # fmt: skip
    return None if any(each.is_strided for each in gemm.with_views_absorbed().inputs) else gemm


def _matrices(factor: Tensor, batch: int, is_transposed: bool = False) -> Tensor:
    """Return a factor without a batch of one, and with the strides of a row-major matrix on any axis of length 1."""
    *outer, rows, cols = axes_of(factor)
    if is_transposed:
        rows, cols = cols, rows
    if cols.size == 1:
        cols = Axis(1, 1)
    if rows.size == 1:
        rows = Axis(1, cols.size if cols.stride == 1 else 1)
    return with_axes(factor, [*(outer if batch > 1 else ()), rows, cols])
