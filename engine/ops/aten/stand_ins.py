"""For some calls of a training step PyTorch picks an operator by the device and the dtype. These functions do that.

On CUDA they call what autograd calls. Elsewhere, and in float64, they compute the same from plain ops.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from engine.base.pytorch import import_torch
from engine.ops.aten.attention import statistics_length

torch = import_torch("running PyTorch's own ops")
aten = torch.ops.aten

_MASK_ALIGNMENT = 8  # elements, which the memory-efficient kernel needs of a mask's rows
_ATTENTION_OPTIONS = "Tensor? attn_mask, float dropout_p, bool is_causal, float? scale, bool efficient"


class StandIn:
    """A stand-in has as much of an ATen operator's interface as recording and replaying use."""

    tags = ()

    def __init__(self, schema: Any, function: Callable[..., Any]) -> None:
        self._schema, self._function = torch._C.parse_schema(str(schema)), function
        self._overloadname = self._schema.overload_name or "default"
        self.target = f"{self._schema.name.partition('::')[2]}.{self._overloadname}"

    def __call__(self, **arguments: Any) -> Any:
        return self._function(*(arguments[each.name] for each in self._schema.arguments))


def _has_kernels(x: Any) -> bool:
    return bool(x.is_cuda and x.itemsize <= 4)


def _attention(
    query: Any, key: Any, value: Any, mask: Any, dropout: float, is_causal: bool, scale: float | None, efficient: bool
) -> tuple[Any, Any]:
    length = statistics_length(query.shape[2], efficient)
    if not _has_kernels(query):
        scores = _scores(query, key, mask, is_causal, scale)
        weights = aten._safe_softmax(scores, -1) * _kept(scores, dropout)
        return weights @ _for_each_head(value, query), _resized(scores.logsumexp(-1), length)
    if efficient or query.itemsize == 4:
        key, value, mask = _for_each_head(key, query), _for_each_head(value, query), _aligned(mask, query, key)
        function = aten._scaled_dot_product_efficient_attention.default
        out, statistics, *_ = function(query, key, value, mask, True, dropout, is_causal, scale=scale)
    else:
        function = aten._scaled_dot_product_cudnn_attention.default
        out, statistics, *_ = function(query, key, value, mask, True, dropout, is_causal, False, scale=scale)
    return out, _resized(statistics.flatten(2), length)


def _attention_backward(
    grad: Any, query: Any, key: Any, value: Any, out: Any, statistics: Any, mask: Any, dropout: float, is_causal: bool,
    scale: float | None, efficient: bool, mask_gradient: bool,
) -> tuple[Any, ...]:  # fmt: skip
    """The random state is not the forward call's, which changes the values on a GPU but not the time."""
    queries, keys = query.shape[2], key.shape[2]
    if _has_kernels(query) and not efficient and query.itemsize == 2:
        seed, statistics = _zero(query.device), statistics.unsqueeze(-1)
        return tuple(
            aten._scaled_dot_product_cudnn_attention_backward.default(
                grad, query, key, value, out, statistics, seed, seed, mask, None, None, queries, keys, dropout,
                is_causal, scale=scale,
            )
        )  # fmt: skip
    all_keys, all_values = _for_each_head(key, query), _for_each_head(value, query)
    if _has_kernels(query):
        seed = _zero(query.device)
        seed = seed if torch.cuda.is_current_stream_capturing() else _zero("cpu")
        of_query, of_key, of_value, of_scores = aten._scaled_dot_product_efficient_attention_backward.default(
            grad, query, all_keys, all_values, _aligned(mask, query, key), out,
            _resized(statistics, statistics_length(queries, is_efficient=True)), seed, seed, dropout,
            [True, True, True, mask_gradient], is_causal, scale=scale,
        )  # fmt: skip
    else:
        weights = aten._safe_softmax(_scores(query, key, mask, is_causal, scale), -1)
        kept, factor = _kept(weights, dropout), _scale(query, scale)
        of_scores = weights * (grad @ all_values.mT * kept - (grad * out).sum(-1, keepdim=True))
        of_query, of_key = factor * of_scores @ all_keys, factor * of_scores.mT @ query
        of_value = (weights * kept).mT @ grad
    if key.shape[1] != query.shape[1]:
        of_key, of_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (of_key, of_value))
    return (of_query, of_key, of_value, of_scores)[: 3 + mask_gradient]


def _scale(query: Any, scale: float | None) -> float:
    return float(query.shape[3] ** -0.5 if scale is None else scale)


def _scores(query: Any, key: Any, mask: Any, is_causal: bool, scale: float | None) -> Any:
    scores = _scale(query, scale) * query @ _for_each_head(key, query).mT
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores if mask is None else scores + mask


def _kept(scores: Any, dropout: float) -> Any:
    """Return dropout's factors. They follow from the shape alone, so that the backward call has the same ones."""
    if not dropout:
        return 1.0
    drawn = torch.rand(scores.shape, generator=torch.Generator().manual_seed(0), dtype=scores.dtype)
    return (drawn >= dropout).to(scores) / (1 - dropout)


def _for_each_head(heads: Any, query: Any) -> Any:
    group = query.shape[1] // heads.shape[1]
    return heads.repeat_interleave(group, 1) if group > 1 else heads


def _resized(statistics: Any, length: int) -> Any:
    lacking = length - statistics.shape[2]
    return torch.nn.functional.pad(statistics, (0, lacking)) if lacking else statistics


def with_aligned_rows(mask: Any) -> Any:
    if not any(stride % _MASK_ALIGNMENT for stride in mask.stride()[:-1]):
        return mask
    return torch.nn.functional.pad(mask, (0, -mask.shape[-1] % _MASK_ALIGNMENT))[..., : mask.shape[-1]]


def _aligned(mask: Any, query: Any, key: Any) -> Any:
    return None if mask is None else with_aligned_rows(mask).expand(*query.shape[:3], key.shape[2])


@cache
def _zero(device: Any) -> Any:
    return torch.zeros((), dtype=torch.int64, device=device)


def _rms_norm(x: Any, row: Any, weight: Any, eps: float) -> tuple[Any, Any]:
    if _has_kernels(x):
        return tuple(aten._fused_rms_norm.default(x, row, weight, eps))
    rstd = (x.square().mean(list(range(-len(row), 0)), keepdim=True) + eps).rsqrt()
    return x * rstd * (1 if weight is None else weight), rstd


def _rms_norm_backward(grad: Any, x: Any, row: Any, rstd: Any, weight: Any, wanted: Any) -> tuple[Any, Any]:
    if _has_kernels(x):
        return tuple(aten._fused_rms_norm_backward.default(grad, x, row, rstd, weight, wanted))
    normed, scaled = x * rstd, grad * (1 if weight is None else weight)
    along = (scaled * normed).mean(list(range(-len(row), 0)), keepdim=True)
    return rstd * (scaled - normed * along), (grad * normed).sum_to_size(row)


def _takes_cudnn(x: Any, weight: Any, is_training: bool) -> bool:
    """PyTorch keeps a batch norm whose weights have 16 bits for its own kernels."""
    is_wide = weight is not None and weight.itemsize == 4 and x.dtype != torch.bfloat16
    return bool(is_training and is_wide and _has_kernels(x) and x.dim() > 2)


def _dense_like(image: Any, tensor: Any) -> Any:
    return tensor.contiguous(memory_format=torch._prims_common.suggest_memory_format(image))


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, is_training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    function = aten.native_batch_norm
    if _takes_cudnn(x, weight, is_training):
        function, x = aten.cudnn_batch_norm, _dense_like(x, x)
    out, *statistics = function.default(x, weight, bias, mean, variance, is_training, momentum, eps)[:3]
    return (out, *statistics) if statistics[0].numel() else (out, mean.clone(), (variance + eps).rsqrt())


def _batch_norm_backward(
    grad: Any, x: Any, weight: Any, mean: Any, variance: Any, batch_mean: Any, rstd: Any, is_training: bool, eps: float,
    wanted: Any,
) -> Any:  # fmt: skip
    statistics = (mean, variance, batch_mean, rstd)
    if _takes_cudnn(x, weight, is_training):
        reserve = x.new_empty(0, dtype=torch.uint8)
        return aten.cudnn_batch_norm_backward.default(
            _dense_like(x, x), _dense_like(x, grad), weight, *statistics, eps, reserve
        )
    return aten.native_batch_norm_backward.default(grad, x, weight, *statistics, is_training, eps, wanted)


ATTENTION = StandIn(
    f"aten::scaled_dot_product_attention.train(Tensor query, Tensor key, Tensor value, {_ATTENTION_OPTIONS})"
    " -> (Tensor, Tensor)",
    _attention,
)
ATTENTION_BACKWARD = StandIn(
    "aten::scaled_dot_product_attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, "
    f"Tensor logsumexp, {_ATTENTION_OPTIONS}, bool mask_gradient) -> Tensor[]",
    _attention_backward,
)
RMS_NORM = StandIn(
    "aten::rms_norm.train(Tensor input, int[] normalized_shape, Tensor? weight, float eps) -> (Tensor, Tensor)",
    _rms_norm,
)
RMS_NORM_BACKWARD = StandIn(
    "aten::rms_norm_backward(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor rstd, Tensor? weight, "
    "bool[2] output_mask) -> (Tensor, Tensor)",
    _rms_norm_backward,
)
STAND_INS = {
    each.target: each
    for each in (
        *(ATTENTION, ATTENTION_BACKWARD, RMS_NORM, RMS_NORM_BACKWARD),
        StandIn(aten.native_batch_norm.default._schema, _batch_norm),
        StandIn(aten.native_batch_norm_backward.default._schema, _batch_norm_backward),
    )
}
