"""This calls cuBLAS, which is column-major, for our row-major GEMMs."""

from ctypes import addressof, c_float, c_uint16
from dataclasses import dataclass
from functools import cache
from typing import Self

import cupy as cp
import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublas

from engine.backends.backend import Library
from engine.base.arrays import Array
from engine.base.dtypes import FULL_SUMS, TF32, DType
from engine.cuda.context import WORKSPACE_BYTES, GpuContext, current_stream
from engine.cuda.launch import Kernel, Pointers, address
from engine.graph.fusion_group import FusionGroup
from engine.ops.gemm import Gemm, PointerArrayGemm, gemm_of, gemm_operands

_DATA_TYPES = {
    "float32": "CUDA_R_32F", "float16": "CUDA_R_16F", "bfloat16": "CUDA_R_16BF", "float8_e4m3fn": "CUDA_R_8F_E4M3",
}  # fmt: skip


def data_type(dtype: DType) -> int:
    return int(CudaDataType[_DATA_TYPES[dtype.stored_as]])


@dataclass(frozen=True)
class ColumnMajor:
    """A row-major matrix read column-major is its transpose, so Y = X W^T is asked for as Y^T = W X^T.

    W is then the library's A and X its B, and its m is our n. Nothing is copied.
    """

    op_w: int
    op_x: int
    compute_type: int
    sums_in_fp16: bool

    @classmethod
    def of(cls, gemm: Gemm) -> Self:
        plain, transposed, compute = cublas.Operation.N, cublas.Operation.T, cublas.ComputeType
        full = compute.COMPUTE_32F_FAST_TF32 if gemm.dtype == TF32 else compute.COMPUTE_32F
        return cls(
            op_w=plain if gemm.trans_w else transposed,
            op_x=transposed if gemm.trans_x else plain,
            compute_type=compute.COMPUTE_16F if gemm.accumulate == "fp16" else full,
            sums_in_fp16=gemm.accumulate == "fp16",
        )

    def scalar(self, value: float) -> c_float | c_uint16:
        """Alpha and beta are in the type of the sums."""
        return c_uint16(int(np.float16(value).view(np.uint16))) if self.sums_in_fp16 else c_float(value)


class Cublas(Library):
    def __init__(self, context: GpuContext) -> None:
        self._context, self._handle = context, cublas.create()
        self._stream_and_workspace: tuple[int, int] | None = None
        self._math_mode: int | None = None

    def candidates(self, group: FusionGroup) -> list[Kernel]:
        gemm = gemm_of(group)
        call, operands = ColumnMajor.of(gemm), gemm_operands(group, gemm)
        alpha, beta, element = call.scalar(gemm.alpha), call.scalar(0), data_type(gemm.dtype)
        is_strict = gemm.accumulate == FULL_SUMS
        math_mode = cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION if is_strict else cublas.Math.DEFAULT_MATH
        by_pointers = isinstance(gemm, PointerArrayGemm)
        is_strided, layouts = gemm.batch > 1 and not by_pointers, (gemm.x, gemm.w, gemm.y)
        name, function = (
            ("GemmStridedBatchedEx", cublas.gemm_strided_batched_ex) if is_strided else ("GemmEx", cublas.gemm_ex)
        )
        if by_pointers:
            name, function = "GemmBatchedEx", cublas.gemm_batched_ex

        @cache
        def pointer_array(first: int, stride: int) -> Array:
            return cp.asarray(first + np.arange(gemm.batch) * stride * gemm.dtype.itemsize)

        def matrices(pointers: Pointers) -> list[int]:
            """Return the addresses of X, W and Y, or of the arrays that list theirs."""
            firsts = [address(pointers, operand) for operand in operands]
            strides = (layout.batch_stride for layout in layouts)
            return [array.data.ptr for array in map(pointer_array, firsts, strides)] if by_pointers else firsts

        def launch(pointers: Pointers) -> None:
            self._follow_stream()
            if self._math_mode != math_mode:
                cublas.set_math_mode(self._handle, math_mode)
                self._math_mode = math_mode
            x, w, y = (
                (start, element, layout.ld, *([layout.batch_stride] if is_strided else []))
                for start, layout in zip(matrices(pointers), layouts, strict=True)
            )
            function(
                self._handle, call.op_w, call.op_x, gemm.n, gemm.m, gemm.k,
                addressof(alpha), *w, *x, addressof(beta), *y,
                *([gemm.batch] if is_strided or by_pointers else []), call.compute_type, cublas.GemmAlgo.DEFAULT,
            )  # fmt: skip

        return [Kernel(name, launch, prepare=matrices)]

    def _follow_stream(self) -> None:
        stream, workspace = current_stream(), self._context.workspace()
        if self._stream_and_workspace != (stream, workspace):
            cublas.set_stream(self._handle, stream)  # first, as it resets the workspace
            cublas.set_workspace(self._handle, workspace, WORKSPACE_BYTES)
            self._stream_and_workspace = stream, workspace

    def close(self) -> None:
        cublas.destroy(self._handle)
