"""A program's file can be edited. Without PyTorch to ask, these rules tell whether a call still suits its operator."""

import numpy as np

from engine.graph.fusion_group import FusionGroup
from engine.graph.tensor import Tensor
from engine.ops.aten.attention import TorchAttention, TorchAttentionBackward
from engine.ops.aten.call import TorchCall
from engine.ops.aten.convolution import ConvolutionBackward, TorchConvolution
from engine.ops.aten.matmul import Matmul
from engine.ops.aten.moves import TorchEmbedding
from engine.ops.aten.pointwise import Fill, Pointwise
from engine.ops.aten.rows import BatchNorm, GroupNorm, RowNorm, TorchSoftmax

_TENSORS = ("input", "query", "key", "attn_mask", "bias", "running_mean", "running_var", "condition", "index", "mask")
_NUMBERS = ("alpha", "beta", "eps", "scale", "dropout_p", "groups")


def makes_sense(op: TorchCall) -> bool:
    try:
        work = op.work(FusionGroup((op,)))
        has_sizes = min(work.m, work.n, work.k, work.batch, work.group, work.taps, work.stride) >= 1
        has_work = has_sizes and work.written_bytes > 0 and min(op.flops, op.workspace_bytes) >= 0
        return has_work and (type(op) is TorchCall or (_has_types(op) and _has_shapes(op)))
    except (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError):
        return False


def _has_types(op: TorchCall) -> bool:
    are_numbers = all(isinstance(op[name], int | float | None) or op[name] in ("inf", "-inf") for name in _NUMBERS)
    return are_numbers and all(isinstance(op[name], Tensor | None) for name in _TENSORS)


def _has_shapes(op: TorchCall) -> bool:
    shape = op.result.shape
    match op:
        case Fill():
            return True
        case Pointwise():
            return bool(op.operands) and np.broadcast_shapes(shape, *(each.shape for each in op.operands)) == shape
        case Matmul() if op.operator != "_grouped_mm":
            left, right = (each.shape for each in op.factors)
            rows, columns = (right[0], ()) if len(right) == 1 else (right[-2], right[-1:])
            fits = np.broadcast_shapes(shape, op.addend.shape) == shape if op.addend else True
            return fits and left[-1] == rows and shape == (*left[:-1], *columns) and left[:-2] == right[:-2]
        case TorchAttentionBackward():
            return bool(shape == op["query"].shape and op["grad_out"].shape == op["out"].shape)
        case ConvolutionBackward():
            return bool(shape == op["input" if op.is_of_input else "weight"].shape)
        case TorchAttention():
            query, key, value = (op[name].shape for name in ("query", "key", "value"))
            scores = (*query[:3], key[2])
            fits = np.broadcast_shapes(scores, op["attn_mask"].shape) == scores if op["attn_mask"] else True
            return fits and bool(shape == (*query[:3], value[3]) and key[2:] == (value[2], query[3]))
        case TorchConvolution():
            axes = len(op["input"].shape)
            return len(shape) == len(op["weight"].shape) == axes and shape[0] == op["input"].shape[0]
        case TorchEmbedding():
            return bool(op["indices"].dtype.is_index and shape == (*op["indices"].shape, *op["weight"].shape[1:]))
        case RowNorm():
            row = op["normalized_shape"]
            are_rows = all(op[name] is None or op[name].shape == row for name in ("weight", "bias"))
            return are_rows and bool(op["input"].shape == shape and shape[-len(row) :] == row)
        case GroupNorm() | BatchNorm():
            return bool(op["input"].shape == shape)
        case TorchSoftmax():
            return bool(op["self"].shape == shape) and isinstance(op["dim"], int)
    return True
