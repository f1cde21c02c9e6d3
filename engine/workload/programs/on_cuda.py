"""Some operators launch other kernels on CUDA than the meta device suggests. These functions call what CUDA would.

Each takes the operator's named arguments, and `record`, which records the operator as one call and returns its result.
With a second argument, `record` takes that as the result. Any other op that a function calls is recorded as usual.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from engine.workload.programs.tape import UnrecordableError

aten = torch.ops.aten
Arguments = dict[str, Any]
Record = Callable[..., Any]


def _attention(arguments: Arguments, record: Record) -> Any:
    if not is_fused_attention(arguments):
        return unfused_attention(arguments)
    query = arguments["query"]
    mask = additive(arguments["attn_mask"], query)
    return record(arguments | {"attn_mask": mask}, attention_result(query, arguments["value"]))


def is_fused_attention(arguments: Arguments) -> bool:
    """The fused kernels take four axes and an additive mask. Other arguments get batched GEMMs and a softmax."""
    query, key, value, mask = (arguments[name] for name in ("query", "key", "value", "attn_mask"))
    tensors = (query, key, value)
    cuda = torch.backends.cuda
    is_fused = cuda.cudnn_sdp_enabled() or cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled()
    is_fused = is_fused and all(
        each.dim() == 4 and each.stride(-1) == 1 and len(each) == len(query) for each in tensors
    )
    is_fused = is_fused and (mask is None or mask.dtype == torch.bool or mask.stride(-1) == 1)
    is_grouped = is_fused and key.shape[1] != query.shape[1]
    return bool(is_fused and query.itemsize <= 4 and not (is_grouped and query.itemsize == 4))


def unfused_attention(arguments: Arguments) -> Any:
    named = {name: each for name, each in arguments.items() if each is not None}
    return aten.scaled_dot_product_attention.default._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, **named)


def additive(mask: Any, query: Any) -> Any:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype, device=query.device))


def attention_result(query: Any, value: Any) -> Any:
    """cuDNN lays the result out as the queries are, and the kernel for fp32 puts the heads side by side."""
    order = [0, 2, 1] if query.itemsize == 4 else sorted(range(3), key=lambda axis: -query.stride(axis))
    shape = (*query.shape[:3], value.shape[3])
    return torch.empty_permuted(shape, (*order, 3), dtype=query.dtype, device=query.device)


def convolution_layout(x: Any, weight: Any) -> Any:
    layouts = [suggest_memory_format(each) for each in (x, weight) if x.dim() > 3]
    return next((each for each in layouts if each != torch.contiguous_format), torch.contiguous_format)


def _convolution(arguments: Arguments, record: Record) -> Any:
    """cuDNN takes dense tensors that are both in one layout, and the bias is added by a kernel after it."""
    x, weight, bias, groups = (arguments[name] for name in ("input", "weight", "bias", "groups"))
    layout = convolution_layout(x, weight)
    is_native = layout == torch.contiguous_format and 1 < groups == x.shape[1] and not arguments["transposed"]
    dense = {"input": x.contiguous(memory_format=layout), "weight": weight.contiguous(memory_format=layout)}
    result = torch.empty(_convolved_shape(arguments), dtype=x.dtype, device=x.device, memory_format=layout)
    record(arguments | dense | {"bias": bias if is_native else None}, result)
    return result if bias is None or is_native else result.add_(bias.view(1, -1, *[1] * (x.dim() - 2)))


def _convolved_shape(arguments: Arguments) -> tuple[int, ...]:
    with torch._C._DisableTorchDispatch():
        return tuple(aten.convolution.default(*arguments.values()).shape)


def _on_dense_input(arguments: Arguments, record: Record) -> Any:
    name, x = next(iter(arguments.items()))
    return record(arguments | {name: x.contiguous()})


def _in_own_layout(arguments: Arguments, record: Record) -> Any:
    """The kernel has a form for images with the channels last, and its result is then so too."""
    name, x = next(iter(arguments.items()))
    return record(arguments | {name: x.contiguous(memory_format=suggest_memory_format(x))})


def _batch_norm(arguments: Arguments, record: Record) -> Any:
    return record(arguments, torch.empty_like(arguments["input"]))


def _embedding_bag(func: Any, arguments: Arguments, record: Record) -> Any:
    """Only the first result is recorded. The others serve the backward pass, and their shapes differ by device."""
    with torch._C._DisableTorchDispatch():
        results = func(*arguments.values())
    record(arguments, results[0])
    return results


def _roll(arguments: Arguments, record: Record) -> Any:
    """The kernel rolls one axis of a contiguous tensor."""
    x, shifts, dims = arguments["self"], arguments["shifts"], arguments["dims"]
    for place in range(max(1, len(dims))):
        x = x.contiguous()
        one = {"self": x, "shifts": shifts[place : place + 1], "dims": dims[place : place + 1]}
        x = record(one, torch.empty_like(x))
    return x


def _cat(arguments: Arguments, record: Record) -> Any:
    """A lone tensor is copied. An empty one, such as a KV cache starts as, counts but is recorded as None."""
    tensors = arguments["tensors"]
    if len(tensors) == 1:
        return tensors[0].clone(memory_format=suggest_memory_format(tensors[0]))
    with torch._C._DisableTorchDispatch():
        result = torch.cat(tensors, arguments["dim"])
    return record(arguments | {"tensors": [each if each.numel() else None for each in tensors]}, result)


def _arithmetic(arguments: Arguments, record: Record) -> Any:
    """A single image with a scalar keeps its strides, where the meta device would round them to a named layout.

    Those strides decide whether a later convolution takes the channels to be last.
    """
    x, other = arguments["self"], arguments["other"]
    is_single = isinstance(x, torch.Tensor) and x.dim() == 4 and len(x) == 1 and not isinstance(other, torch.Tensor)
    if is_single and x.is_floating_point() and x.is_contiguous(memory_format=torch.channels_last):
        order = sorted(range(4), key=lambda axis: (-x.stride(axis), -x.shape[axis]))
        return record(arguments, torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device))
    return record(arguments)


def with_host_scalars(func: Any, arguments: Arguments) -> Arguments:
    """Arithmetic takes a scalar tensor on the host as a number, and passes it to its kernel as one."""
    if func not in _ARITHMETIC:
        return arguments
    scalars = (name for name, each in arguments.items() if isinstance(each, torch.Tensor) and each.is_cpu)
    return arguments | {name: arguments[name].item() for name in scalars if not arguments[name].dim()}


def _stack(arguments: Arguments, record: Record) -> Any:
    """PyTorch concatenates along the dimension that follows the new one, where there is one, and splits it after."""
    tensors, shape = arguments["tensors"], arguments["tensors"][0].shape
    if (dim := arguments["dim"] % (len(shape) + 1)) < len(shape) and all(each.shape == shape for each in tensors):
        return torch.cat(tensors, dim).unflatten(dim, (len(tensors), shape[dim]))
    return torch.cat([each.unsqueeze(dim) for each in tensors], dim)


def _safe_softmax(arguments: Arguments, record: Record) -> Any:
    """Unfused attention gives zeros to a row whose scores are all minus infinity, which takes four more kernels."""
    scores, dim = arguments["self"], arguments["dim"]
    weights, is_hidden = scores.softmax(dim, dtype=arguments["dtype"]), scores.isneginf()
    zero = torch.scalar_tensor(0.0, dtype=weights.dtype, device=weights.device)
    return torch.where(is_hidden.all(dim, keepdim=True), zero, weights)


def _product(arguments: Arguments, record: Record) -> Any:
    """The meta device multiplies matrices of any dtypes."""
    if len(dtypes := {str(each.dtype) for each in arguments.values() if isinstance(each, torch.Tensor)}) > 1:
        raise UnrecordableError(f"multiplies {' by '.join(sorted(dtypes))}, which PyTorch refuses; convert one of them")
    return record(arguments)


def _packed_sequences(arguments: Arguments, record: Record) -> Any:
    raise UnrecordableError("packs sequences, whose sizes then depend on their lengths; record it on the padded batch")


def _as_parts(func: Any, arguments: Arguments, record: Record) -> Any:
    return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments.values())


def whole(arguments: Arguments, record: Record) -> Any:
    return record(arguments)


_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_OF_PARTS = (
    aten.constant_pad_nd.default,
    aten.masked_fill.Scalar,
    aten.masked_fill.Tensor,
    aten.repeat.default,
)
_BAGS = (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
_ROW_WISE = (aten.native_layer_norm, aten._softmax, aten._log_softmax)
_POOLS = (aten.max_pool2d_with_indices, aten.avg_pool2d, aten._adaptive_avg_pool2d)

COMPOSITES: dict[Any, Callable[[Arguments, Record], Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.rms_norm.default: _on_dense_input,
    aten.batch_norm.default: _batch_norm,
    **dict.fromkeys(RECURRENT, whole),
}
"""These choose their kernels by the device, before a dispatch mode would see them."""

ON_CUDA: dict[Any, Callable[[Arguments, Record], Any]] = {
    **COMPOSITES,
    aten.convolution.default: _convolution,
    aten.roll.default: _roll,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten._pack_padded_sequence.default: _packed_sequences,
    **dict.fromkeys((aten.mm.default, aten.addmm.default, aten.bmm.default), _product),
    aten._safe_softmax.default: _safe_softmax,
    **{packet.default: _on_dense_input for packet in _ROW_WISE},
    **{packet.default: _in_own_layout for packet in _POOLS},
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **{func: partial(_embedding_bag, func) for func in _BAGS},
    **{func: partial(_as_parts, func) for func in _OF_PARTS},
}
