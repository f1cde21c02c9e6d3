"""This says which operands of PyTorch's calls a GPU rounds to TF32."""

from engine.base.dtypes import FP32, TF32
from engine.graph.op import Op
from engine.ops.aten.convolution import TorchConvolution
from engine.ops.aten.matmul import Matmul


def read_in_tf32(op: Op) -> set[str]:
    """PyTorch lets cuDNN's convolutions use TF32 even in fp32. A product with a vector uses no tensor core."""
    if isinstance(op, TorchConvolution) and op.dtype in (FP32, TF32) and not op.is_depthwise:
        return {op["input"].name, op["weight"].name}
    if isinstance(op, Matmul) and op.dtype == TF32 and min(op.gemm.m, op.gemm.n) > 1:
        return {each.name for each in op.factors}
    return set()
