"""The table that gives each ATen operator its class."""

from engine.ops.aten.attention import TorchAttention, TorchAttentionBackward
from engine.ops.aten.backward import (
    Dropout,
    EmbeddingBackward,
    GroupNormBackward,
    NllLoss,
    ResampleBackward,
    RowNormBackward,
    SoftmaxBackward,
    TrainingBatchNorm,
)
from engine.ops.aten.call import TorchCall, operator_of
from engine.ops.aten.convolution import ConvolutionBackward, TorchConvolution
from engine.ops.aten.matmul import Matmul
from engine.ops.aten.moves import Concatenate, Gather, Resample, Scatter, TorchEmbedding
from engine.ops.aten.optimizers import MultiTensor
from engine.ops.aten.pointwise import Fill, Pointwise, TorchCopy
from engine.ops.aten.recurrent import Recurrent
from engine.ops.aten.rows import BatchNorm, GroupNorm, Reduction, RowNorm, Scan, TorchSoftmax

_CLASSES = (
    *(Pointwise, TorchCopy, Fill, Matmul, TorchAttention, TorchConvolution),
    *(Reduction, Scan, TorchSoftmax, RowNorm, GroupNorm, BatchNorm),
    *(Concatenate, Gather, TorchEmbedding, Scatter, Resample, Recurrent),
    *(TorchAttentionBackward, ConvolutionBackward, RowNormBackward, GroupNormBackward, SoftmaxBackward),
    *(TrainingBatchNorm, EmbeddingBackward, ResampleBackward, NllLoss, Dropout, MultiTensor),
)
_BY_OPERATOR = {name: each for each in _CLASSES for name in each.names}


def class_of(target: str) -> type[TorchCall]:
    """An overload that writes to `out` has one tensor more than its class expects, so it counts as unknown."""
    return TorchCall if target.endswith("out") else _BY_OPERATOR.get(operator_of(target), TorchCall)
