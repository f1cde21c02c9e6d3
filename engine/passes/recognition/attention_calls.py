"""This finds the operands of attention among PyTorch's calls, from before any copies and scalings that lead to it."""

import math
from typing import NamedTuple

from engine.graph.tensor import Shape, Tensor
from engine.ops.aten.attention import WIDEST_HEAD, TorchAttention
from engine.ops.aten.call import TorchCall
from engine.ops.aten.matmul import Matmul
from engine.passes.recognition.attention_masks import Term
from engine.passes.recognition.dataflow import Dataflow, either_order, is_plain_sum, number
from engine.passes.recognition.rotary import is_copy
from engine.passes.recognition.views import (
    Axis,
    axes_of,
    broadcast,
    is_dense,
    is_same,
    permuted,
    reshaped,
    storage_order,
    through,
    traced,
    with_axes,
)

_MOST_CALLS = 8  # from the first product to the softmax


class AttentionCalls(NamedTuple):
    """Q, K, V and the result are views of [sequence, head, position, width]."""

    name: str
    last: TorchCall
    q: Tensor
    k: Tensor
    v: Tensor
    result: Tensor
    scale: float
    terms: tuple[Term, ...]
    is_causal: bool
    is_safe: bool


def fused_call(flow: Dataflow, call: TorchAttention) -> AttentionCalls | None:
    """A call that cuDNN cannot fuse stays PyTorch's, which has another fused kernel for it."""
    q, k, v, mask = (call[name] for name in ("query", "key", "value", "attn_mask"))
    if flow.dtype.bits != 16 or any(each.dtype != flow.dtype for each in call.inputs) or call["dropout_p"]:
        return None
    if any(each.shape[3] % 8 or each.shape[3] > WIDEST_HEAD for each in (q, v)) or axes_of(call.result)[3].stride != 1:
        return None
    if k.shape[:3] != v.shape[:3] or k.shape[0] != q.shape[0] or q.shape[1] % k.shape[1]:
        return None
    if (
        call["is_causal"] and q.shape[2] != k.shape[2]
    ):  # PyTorch's diagonal starts at the first key, and ours ends at the last
        return None
    scale = number(call["scale"])
    q, k, v, factor = _sources(flow, q, k, v)
    scale = factor * (q.shape[3] ** -0.5 if scale is None else scale)
    terms = (Term(mask),) if mask else ()
    last, result = _merged_heads(flow, call, call.result)
    return AttentionCalls(call.module, last, q, k, v, result, scale, terms, bool(call["is_causal"]), True)


def spelled_out(flow: Dataflow, softmax: TorchCall) -> AttentionCalls | None:
    """Match a product, scalings, masks, a softmax and a product, where nothing else reads the values between them."""
    scores = softmax.inputs[0]
    if softmax.operator == "_log_softmax" or softmax["dim"] not in (-1, len(scores.shape) - 1):
        return None
    if not 2 <= len(scores.shape) <= 4 or softmax.result.is_strided:
        return None
    shape = (1, 1, *scores.shape)[-4:]
    guard = _zeroing_hidden_rows(flow, softmax)
    if not (guard or flow.sole_reader(scores)):
        return None
    before, context = _scores(flow, scores, scores.shape), _context(flow, (guard or softmax).result)
    if not (before and context):
        return None
    product, scale, terms = before
    if context.result.is_strided:
        return None
    if product.result.shape[-2:] != shape[2:] or context.factors[0].shape[-2:] != shape[2:]:
        return None
    q, k, v = (_by_head(each, shape) for each in (*product.factors, context.factors[1]))
    q, k, v, factor = _sources(flow, q, permuted(k, (0, 1, 3, 2)), v)
    last, result = _narrowed(flow, context, reshaped(context.result, *shape[:3], v.shape[3]))
    if any(each.dtype != flow.dtype for each in (q, k, v, result)):
        return None
    last, result = _merged_heads(flow, last, result)
    return AttentionCalls(softmax.module, last, q, k, v, result, scale * factor, terms, False, bool(guard))


def _zeroing_hidden_rows(flow: Dataflow, softmax: TorchCall) -> TorchCall | None:
    """Return the call by which PyTorch's unfused attention gives zeros to a row whose scores are all minus infinity."""
    where, scores = flow.sole_reader(softmax.result), softmax.inputs[0]
    if not isinstance(where, TorchCall) or where.operator != "where" or flow.call(where["other"], "_softmax") is None:
        return None
    zero, rows = flow.call(where["self"], "scalar_tensor"), flow.call(where["condition"], "all")
    hidden = rows and flow.call(rows["self"], "isneginf")
    if not (zero and rows and hidden) or zero["s"] != 0 or rows["dim"] != softmax["dim"] or not rows["keepdim"]:
        return None
    is_alone = len(flow.readers(scores)) == 2 and not flow.is_output(scores)
    return where if is_alone and is_same(hidden["self"], scores) and is_same(where["other"], softmax.result) else None


class _Scores(NamedTuple):
    """The softmax's input is a product times a scale, with the terms added after that."""

    product: Matmul
    scale: float
    terms: tuple[Term, ...]


def _scores(flow: Dataflow, tensor: Tensor, shape: Shape, most_calls: int = _MOST_CALLS) -> _Scores | None:
    call = flow.writer(tensor, "bmm", "mm", "mul", "div", "add", "masked_fill", "clone", "_to_copy")
    if not (call and most_calls) or tensor.is_strided or call.result.is_strided:
        return None
    if isinstance(call, Matmul):
        return _Scores(call, 1.0, ())

    def before(operand: Tensor) -> _Scores | None:
        is_link = operand.shape == call.result.shape and flow.sole_reader(operand)
        return _scores(flow, operand, shape, most_calls - 1) if is_link else None

    if call.operator in ("clone", "_to_copy"):
        return before(call.inputs[0]) if flow.is_exact_cast(call) else None
    if factor := _factor(call):
        found = before(call.inputs[0])
        return found._replace(scale=found.scale * factor) if found and not found.terms else None
    for operand, term in _terms(flow, call) if call.result.shape == shape else ():
        if term.tensor.name != operand.name and (found := before(operand)):
            return found._replace(terms=(*found.terms, term))
    return None


def _terms(flow: Dataflow, call: TorchCall) -> list[tuple[Tensor, Term]]:
    """Return each way to read a call as scores and a term. A mask of a wider dtype could overflow in the program's."""
    if len(call.inputs) == 2 and call.operator == "masked_fill" and number(call["value"]) == -math.inf:
        return [(call["self"], Term(call["mask"], hides=True))]
    pairs = either_order(call) if len(call.inputs) == 2 and is_plain_sum(call) else ()
    return [(scores, Term(term)) for scores, term in pairs if term.dtype == flow.dtype]


def _factor(call: TorchCall) -> float | None:
    """Return the constant that a call multiplies by."""
    if call.operator not in ("mul", "div") or call["rounding_mode"] or not (scalar := number(call["other"])):
        return None
    return scalar if call.operator == "mul" else 1 / scalar


def _context(flow: Dataflow, weights: Tensor) -> Matmul | None:
    while isinstance(call := flow.sole_reader(weights), TorchCall) and flow.is_plain(call):
        if call.inputs[0].name != weights.name or call.inputs[0].is_strided or call.result.is_strided:
            return None
        if isinstance(call, Matmul):
            return call if call.operator in ("bmm", "mm") and call.inputs[1].name != weights.name else None
        if call.operator not in ("clone", "_to_copy") or not flow.is_exact_cast(call):
            return None
        weights = call.result
    return None


def _by_head(factor: Tensor, shape: Shape) -> Tensor:
    *batch, rows, cols = axes_of(factor)
    stride = batch[0].stride if batch else 0
    return with_axes(factor, [Axis(shape[0], shape[1] * stride), Axis(shape[1], stride), rows, cols])


def _narrowed(flow: Dataflow, context: TorchCall, result: Tensor) -> tuple[TorchCall, Tensor]:
    """Take in the cast back from fp32, which PyTorch's unfused attention computes in, as fused kernels do inside."""
    call = flow.sole_reader(result)
    if result.dtype == flow.dtype or not isinstance(call, TorchCall) or call.operator != "_to_copy":
        return context, result
    is_whole = flow.is_plain(call) and flow.is_exact_cast(call) and is_dense(call.inputs[0])
    moved = through(result, call.inputs[0], call.result) if is_whole else None
    return (call, moved) if moved and is_dense(moved) and storage_order(moved)[-1] == 3 else (context, result)


def _merged_heads(flow: Dataflow, context: TorchCall, result: Tensor) -> tuple[TorchCall, Tensor]:
    """Take in a copy that puts the heads side by side. Return the last call, and the result as a view of its own."""
    call = flow.sole_reader(result)
    if isinstance(call, TorchCall) and is_copy(flow, call) and is_dense(call.inputs[0]):
        moved = through(result, call.inputs[0], call.result)
        if moved and is_dense(moved) and storage_order(moved)[-1] == 3:
            return call, moved
    return context, result


def _sources(flow: Dataflow, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, float]:
    """Return the operands from before their copies, and the factor that Q and K were scaled by on the way."""
    for groups in (True, False):  # K and V must have been repeated alike
        (q_source, q_factor), (k_source, k_factor) = _source(flow, q, True, False), _source(flow, k, True, groups)
        v_source, _ = _source(flow, v, False, groups)
        if k_source.shape[1] == v_source.shape[1]:
            break
    return q_source, k_source, v_source, q_factor * k_factor


def _source(flow: Dataflow, view: Tensor, takes_factors: bool, takes_groups: bool) -> tuple[Tensor, float]:
    scale = 1.0
    while (call := flow.writer(view, "clone", "cat", "_to_copy", "mul", "div")) and flow.sole_reader(view):
        widens = call.operator == "_to_copy" and call.inputs[0].dtype == flow.dtype and flow.is_exact_cast(call)
        factor = 1.0 if widens or is_copy(flow, call) else _factor(call) if takes_factors else None
        if not factor or not (widens or call.inputs[0].dtype == view.dtype):
            break
        if not (found := traced(view, call.result, broadcast(call.inputs[0], call.result.shape))):
            break
        axes, offset = found
        if takes_groups and axes[1] and not axes[1][-1].stride:  # each KV head was repeated for its group
            axes[1].pop()
        if any(len(pieces) > 1 for pieces in axes) or axes[3] != [Axis(view.shape[3], 1)]:
            break
        view = with_axes(call.inputs[0], [pieces[0] if pieces else Axis(1, 0) for pieces in axes], offset)
        scale *= factor
    return view, scale
