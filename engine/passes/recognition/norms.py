"""Layer norms and RMS norms become our norm, whether they are one call or spelled out as several."""

import math
from typing import Any, NamedTuple

from engine.graph.tensor import Tensor
from engine.ops.aten.call import TorchCall
from engine.ops.aten.pointwise import Pointwise
from engine.ops.aten.rows import RowNorm
from engine.ops.norm import Norm
from engine.passes.recognition.dataflow import Dataflow, either_order, is_plain_sum, number, stored
from engine.passes.recognition.products import as_vector
from engine.passes.recognition.views import as_rows, axes_of, broadcast, is_same, permuted, reshaped, storage_order

_LONGEST_ROW_BYTES = 64 << 10  # the kernel holds a row in one block's registers
_FP32_EPS = 2.0**-23  # PyTorch's default for an RMS norm


class _Found(NamedTuple):
    last: TorchCall
    x: Tensor
    eps: float
    is_centred: bool
    gain: Tensor | None = None
    shift: Tensor | None = None


def recognise_norms(flow: Dataflow) -> None:
    for call in flow.each(RowNorm):
        x, statistics = call["input"], call.results[1:]
        if not any(flow.readers(each) or flow.is_output(each) for each in statistics):
            eps, width = number(call["eps"]), math.prod(call["normalized_shape"])
            if eps is None and flow.dtype.bits < 32:  # whose default differs between PyTorch's versions
                continue
            found = _Found(call, x, _FP32_EPS if eps is None else eps, call.operator != "rms_norm")
            found = found._replace(x=flow.uncast(x, flow.dtype), gain=call["weight"], shift=call["bias"])
            _replace(flow, _with_affine(flow, found) if width == x.shape[-1] else found, width)
    for division in flow.each(Pointwise):
        if spelled := _spelled_out(flow, division):
            _replace(flow, _with_affine(flow, spelled), spelled.x.shape[-1])


def _spelled_out(flow: Dataflow, call: TorchCall) -> _Found | None:
    """Match a tensor, or its distance from its mean, over the root of its mean square and a constant."""
    if call.operator not in ("mul", "div") or len(call.inputs) != 2 or call["rounding_mode"]:
        return None
    for top, scale in either_order(call)[: 2 if call.operator == "mul" else 1]:
        under_root = _under_root(flow, scale, 0.5 if call.operator == "div" else -0.5)
        total = flow.call(flow.uncast(under_root), "add")
        if not (total and is_plain_sum(total) and top.shape == call.result.shape):
            continue
        eps, moment, x = number(total["other"]), flow.uncast(total["self"]), _uncentred(flow, top)
        squared, variance = _base_of_square(flow, _reduced(flow, moment, "mean")), flow.call(moment, "var")
        is_biased = variance and (variance["correction"] == 0 or variance["unbiased"] is False)
        if squared and x and not _is_equal(flow, squared, top):  # the difference may have been taken twice
            is_norm = _is_equal(flow, _uncentred(flow, squared), x)
        else:
            is_norm = _is_equal(flow, squared, top) or bool(
                is_biased and _is_equal(flow, _reduced(flow, moment, "var"), x)
            )
        if is_norm and eps is not None:
            return _Found(call, flow.uncast(x or top, flow.dtype), eps, x is not None)
    return None


def _is_equal(flow: Dataflow, first: Tensor | None, second: Tensor | None) -> bool:
    return bool(first and second and is_same(flow.uncast(first), flow.uncast(second)))


def _under_root(flow: Dataflow, tensor: Any, exponent: float) -> Any:
    """Return what the tensor is this power of."""
    call = flow.call(flow.uncast(tensor), "rsqrt", "sqrt", "pow", "reciprocal")
    if not call:
        return None
    if call.operator == "reciprocal":
        return _under_root(flow, call["self"], -exponent)
    power = {"rsqrt": -0.5, "sqrt": 0.5}.get(call.operator) or number(call["exponent"])
    return call["self"] if power == exponent else None


def _reduced(flow: Dataflow, tensor: Any, operator: str) -> Tensor | None:
    """Return the tensor whose last axis this one is a reduction of."""
    call = flow.call(flow.uncast(tensor), operator)
    if not (call and call["keepdim"] and call.inputs[0].shape and call.result.dtype.bits >= flow.dtype.bits):
        return None
    return call.inputs[0] if call["dim"] in ((-1,), (len(call.inputs[0].shape) - 1,)) else None


def _base_of_square(flow: Dataflow, tensor: Tensor | None) -> Tensor | None:
    call = flow.call(flow.uncast(tensor), "pow", "mul")
    if not call:
        return None
    is_square = number(call["exponent"]) == 2 or (
        call.operator == "mul" and len(call.inputs) == 2 and is_same(*call.inputs)
    )
    return call.inputs[0] if is_square else None


def _uncentred(flow: Dataflow, tensor: Tensor) -> Tensor | None:
    """Return what the tensor was before the mean of its last axis was taken from it."""
    call = flow.call(flow.uncast(tensor), "sub")
    if call and call["alpha"] in (1, None) and _is_equal(flow, _reduced(flow, call["other"], "mean"), call["self"]):
        return call.inputs[0]
    return None


def _with_affine(flow: Dataflow, found: _Found) -> _Found:
    """Take in the casts, the gain and the shift that follow, up to the last result in the program's dtype."""
    best, shape = found, found.last.result.shape
    while isinstance(call := flow.sole_reader(found.last.result), Pointwise) and flow.is_plain(call):
        own = [each for each in call.inputs if is_same(each, found.last.result)]
        others = [each for each in call.inputs if each.name != found.last.result.name]
        if len(own) != 1 or call.result.shape != shape or len(call.inputs) != 1 + len(others):
            break
        vector = as_vector(broadcast(others[0], shape), shape[-1]) if len(others) == 1 else None
        if vector and vector.dtype.is_index:
            break
        if call.operator == "mul" and vector and not (found.gain or found.shift):
            found = found._replace(gain=vector)
        elif is_plain_sum(call) and vector and found.is_centred and not found.shift:
            found = found._replace(shift=vector)
        elif not (call.operator == "_to_copy" and flow.is_exact_cast(call)):
            break
        found = found._replace(last=call)
        best = found if call.result.dtype == flow.dtype else best
    return best


def _replace(flow: Dataflow, found: _Found, width: int) -> None:
    last, x = found.last, found.x
    given = [flow.uncast(each, flow.dtype) for each in (found.gain, found.shift)]
    if not x.dtype == last.result.dtype == flow.dtype or not 1 < width <= _LONGEST_ROW_BYTES // flow.dtype.itemsize:
        return
    if any(each and each.is_strided for each in given) or axes_of(last.result)[-1].stride != 1:
        return
    x = permuted(x, storage_order(last.result))
    if x.is_strided and x.shape[-1] != width:
        return
    x = x if x.is_strided else as_rows(x, width)
    vectors = [
        reshaped(flow.in_own_dtype(each, last), width) if each else flow.constant(default, width)
        for each, default in zip(given[: 1 + found.is_centred], (1, 0), strict=False)
    ]
    norm = Norm(
        name=last.name, layer=last.layer, inputs=(x, *vectors), output=stored(last.result, *x.shape), eps=found.eps
    )
    flow.replace([last], [norm])
    flow.name_after_module(norm)
