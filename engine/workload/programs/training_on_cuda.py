"""In a training step CUDA has fused kernels, and keeps other tensors, than the meta device. These follow CUDA.

The functions take what those of `on_cuda` do.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from engine.ops.aten.attention import statistics_length, suits_cudnn
from engine.ops.aten.stand_ins import ATTENTION, ATTENTION_BACKWARD, RMS_NORM, RMS_NORM_BACKWARD, with_aligned_rows
from engine.workload.programs import on_cuda
from engine.workload.programs.on_cuda import Arguments, Record, aten
from engine.workload.programs.tape import UnrecordableError

RecordAny = Callable[[Any, Arguments, Any], Any]
"""This records a call of any operator, with the result that it is given."""

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BIAS_ALIGNMENT = 16  # the memory-efficient kernel pads the rows of a mask's gradient to so many elements


def _fp32(*shape: int) -> Any:
    return torch.empty(shape, dtype=torch.float32, device="meta")


def _by_position(like: Any, width: int) -> Any:
    """Return heads that lie side by side."""
    return torch.empty_permuted((*like.shape[:3], width), (0, 2, 1, 3), dtype=like.dtype, device=like.device)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, mask: Any, options: Arguments, record: RecordAny) -> Any:
        is_efficient = options["efficient"]
        out = _by_position(query, value.shape[3]) if is_efficient else on_cuda.attention_result(query, value)
        statistics = _fp32(*query.shape[:2], statistics_length(query.shape[2], is_efficient))
        record(ATTENTION, {"query": query, "key": key, "value": value, "attn_mask": mask} | options, (out, statistics))
        ctx.save_for_backward(query, key, value, mask, out, statistics)
        ctx.options, ctx.record = options, record
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        query, key, value, mask, out, statistics = ctx.saved_tensors
        if ctx.options["efficient"]:
            results = [_by_position(each, each.shape[3]) for each in (query, key, value)]
        else:
            results = [torch.empty_like(each) for each in (query, key, value)]
        if is_mask_trained := ctx.needs_input_grad[3]:
            keys = key.shape[2]
            results.append(query.new_empty(*query.shape[:3], keys + -keys % _BIAS_ALIGNMENT)[..., :keys])
        grad = grad if grad.stride(3) == 1 else torch.empty_like(out).copy_(grad)
        tensors = {"grad_out": grad, "query": query, "key": key, "value": value, "out": out, "logsumexp": statistics}
        options = ctx.options | {"attn_mask": mask, "mask_gradient": is_mask_trained}
        ctx.record(ATTENTION_BACKWARD, tensors | options, results)
        return *results[:3], results[3].sum_to_size(mask.shape) if is_mask_trained else None, None, None


def _attention(arguments: Arguments, record: RecordAny) -> Any:
    """Only the memory-efficient kernel gives a mask's gradient, and it takes no heads that share their keys."""
    query, key, value, mask = (arguments[name] for name in ("query", "key", "value", "attn_mask"))
    is_mask_trained = mask is not None and mask.requires_grad
    is_efficient = is_mask_trained or not suits_cudnn(query.itemsize, query.shape[-1], value.shape[-1])
    is_ragged = any(each.shape[-1] * each.itemsize % 16 for each in (query, value))
    if not on_cuda.is_fused_attention(arguments) or (is_efficient and (is_ragged or key.shape[1] != query.shape[1])):
        return on_cuda.unfused_attention(arguments)
    options = {name: arguments[name] for name in ("dropout_p", "is_causal", "scale")} | {"efficient": is_efficient}
    mask = on_cuda.additive(mask, query)
    if is_efficient and mask is not None:
        mask = with_aligned_rows(mask)  # here, so that the padding is saved for the backward call and has a gradient
    return _Attention.apply(query, key, value, mask, options, record)


class _RmsNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, row: list[int], eps: float, record: RecordAny) -> Any:
        dense, rstd = x.contiguous(), _fp32(*x.shape[: -len(row)], *[1] * len(row))
        arguments = {"input": dense, "normalized_shape": row, "weight": weight, "eps": eps}
        out, _ = record(RMS_NORM, arguments, (x.new_empty(x.shape), rstd))
        ctx.save_for_backward(x, weight, rstd)
        ctx.row, ctx.record = row, record
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        (x, weight, rstd), wanted = ctx.saved_tensors, ctx.needs_input_grad[:2]
        results = [
            x.new_empty(shape) if is_wanted else None
            for shape, is_wanted in zip((x.shape, ctx.row), wanted, strict=True)
        ]
        arguments = {"grad_out": grad.contiguous(), "input": x.contiguous(), "normalized_shape": ctx.row}
        ctx.record(RMS_NORM_BACKWARD, arguments | {"rstd": rstd, "weight": weight, "output_mask": wanted}, results)
        return *results, None, None, None


def _rms_norm(arguments: Arguments, record: RecordAny) -> Any:
    x, row, weight, eps = (arguments[name] for name in ("input", "normalized_shape", "weight", "eps"))
    if weight is not None and weight.dtype != x.dtype:  # which has no fused kernel
        return aten.rms_norm.default._op_dk(_COMPOSITE, x, row, weight, eps)
    return _RmsNorm.apply(x, weight, list(row), torch.finfo(torch.float32).eps if eps is None else eps, record)


def _dropout(arguments: Arguments, record: RecordAny) -> Any:
    x, share, is_training = arguments.values()
    if is_training and 0 < share < 1 and x.numel():
        return aten.native_dropout.default(x, share, True)[0]
    return aten.dropout.default._op_dk(_COMPOSITE, x, share, is_training)


def _recurrent(arguments: Arguments, record: RecordAny) -> Any:
    raise UnrecordableError("runs cuDNN's RNN, whose backward pass is not recorded; use its cell, such as nn.LSTMCell")


def _embedding_bag(arguments: Arguments, record: Record) -> Any:
    raise UnrecordableError("trains an EmbeddingBag, whose backward pass is not recorded; use nn.Embedding and a sum")


def _convolution_backward(arguments: Arguments, record: Record) -> Any:
    """Each gradient has kernels of its own, and is recorded as a call of its own."""
    layout = on_cuda.convolution_layout(arguments["input"], arguments["weight"])
    dense = {name: arguments[name].contiguous(memory_format=layout) for name in ("grad_output", "input", "weight")}
    results: list[Any] = [None] * 3
    for place, name in enumerate(("input", "weight")):
        if arguments["output_mask"][place]:
            only = {"output_mask": [each == place for each in range(3)], "bias_sizes": None}
            results[place] = record(arguments | dense | only, torch.empty_like(dense[name], memory_format=layout))
    if arguments["output_mask"][2]:
        results[2] = arguments["grad_output"].sum([0, *range(2, dense["input"].dim())])
    return tuple(results)


def _batch_norm(arguments: Arguments, record: Record) -> Any:
    """The running statistics are updated too, though the operator's schema does not say so."""
    x = arguments["input"]
    results = (torch.empty_like(x), _fp32(x.shape[1]), _fp32(x.shape[1]))
    running = (arguments["running_mean"], arguments["running_var"]) if arguments["training"] else ()
    record(arguments, (*results, *running))
    return results


def _batch_norm_backward(arguments: Arguments, record: Record) -> Any:
    x, weight, grad = (arguments[name] for name in ("input", "weight", "grad_out"))
    if x.itemsize == 4:  # cuDNN takes both in one layout
        grad = grad.contiguous(memory_format=suggest_memory_format(x))
    likes = zip((x, weight, weight), arguments["output_mask"], strict=True)
    return record(arguments | {"grad_out": grad}, tuple(torch.empty_like(t) if wanted else None for t, wanted in likes))


def _on_dense(names: tuple[str, ...], arguments: Arguments, record: Record) -> Any:
    return record(arguments | {name: arguments[name].contiguous() for name in names})


def _pool_backward(arguments: Arguments, record: Record) -> Any:
    layout = suggest_memory_format(arguments["self"])
    dense = {name: arguments[name].contiguous(memory_format=layout) for name in ("grad_output", "self")}
    return record(arguments | dense, torch.empty_like(dense["self"], memory_format=layout))


def _adaptive_average_backward(arguments: Arguments, record: Record) -> Any:
    """The kernel for channels-last images reads the gradient by its strides."""
    if suggest_memory_format(arguments["self"]) != torch.channels_last:
        return _pool_backward(arguments, record)
    return record(arguments, torch.empty_like(arguments["self"], memory_format=torch.channels_last))


def _in_zeros(view: Any, arguments: Arguments, record: Record) -> Any:
    """The gradient of a part of a tensor is copied into zeros of the whole one's shape."""
    grad, shape, *place = arguments.values()
    whole = torch.zeros(shape, dtype=grad.dtype, device=grad.device)
    view(whole, *place).copy_(grad)
    return whole


def _optimizer(written: tuple[str, ...], arguments: Arguments, record: Record) -> None:
    """The schema has the gradients as written too, which they are only if they were scaled."""
    record(arguments, [arguments[name] for name in written])


COMPOSITES: dict[Any, Callable[[Arguments, RecordAny], Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.rms_norm.default: _rms_norm,
    aten.dropout.default: _dropout,
    **dict.fromkeys(on_cuda.RECURRENT, _recurrent),
}
"""These run above autograd, and so decide what the backward pass is."""

_POOLS = (aten.max_pool2d_with_indices_backward, aten.avg_pool2d_backward, aten._adaptive_avg_pool2d_backward)

ON_CUDA: dict[Any, Callable[[Arguments, Record], Any]] = {
    **{func: function for func, function in on_cuda.ON_CUDA.items() if func not in on_cuda.COMPOSITES},
    aten._embedding_bag.default: _embedding_bag,
    aten.convolution_backward.default: _convolution_backward,
    aten.native_batch_norm.default: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.native_layer_norm_backward.default: partial(_on_dense, ("grad_out", "input")),
    aten._log_softmax_backward_data.default: partial(_on_dense, ("grad_output", "output")),
    aten.embedding_dense_backward.default: partial(_on_dense, ("grad_output", "indices")),
    aten._fused_adamw_.default: partial(_optimizer, ("self", "exp_avgs", "exp_avg_sqs")),
    aten._fused_sgd_.default: partial(_optimizer, ("self",)),
    **dict.fromkeys((aten.silu_backward.default, aten.mish_backward.default), on_cuda.whole),
    **{packet.default: _pool_backward for packet in _POOLS},
    aten._adaptive_avg_pool2d_backward.default: _adaptive_average_backward,
    aten.slice_backward.default: partial(_in_zeros, aten.slice.Tensor),
    aten.select_backward.default: partial(_in_zeros, aten.select.int),
}
