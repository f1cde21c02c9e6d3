"""The roofline's ceilings, measured on the card itself: a large copy, and a large cuBLAS GEMM in each dtype."""

from functools import cached_property

import cupy as cp

from engine.dtypes import DType
from engine.gpu.card import Card
from engine.gpu.executor import GpuExecutor, new_outputs, pointers
from engine.gpu.timer import ONE_STEP, Captured, time_bursts
from engine.graph.graph import Builder
from engine.plan.steps import Step
from engine.result.schema import Roofline

_COPY_BYTES = 512 << 20
_M, _N, _K = 8192, 8192, 4096


class Ceilings:
    def __init__(self, card: Card, executor: GpuExecutor) -> None:
        self._card, self._executor = card, executor
        self._peaks: dict[DType, float] = {}

    def roofline(self, dtypes: tuple[DType, ...]) -> Roofline:
        self._peaks |= {dtype: self._peak_tflops(dtype) for dtype in dtypes if dtype not in self._peaks}
        peaks = {dtype.name: self._peaks[dtype] for dtype in dtypes}
        return Roofline(peak_tflops=peaks, bandwidth_gbs=self.bandwidth_gbs, source="measured")

    @cached_property
    def bandwidth_gbs(self) -> float:
        """Of a kernel that copies 16-byte elements. A memcpy node would go to the copy engines, which are slower."""
        source = cp.arange(_COPY_BYTES // 4, dtype=cp.uint32).view(cp.complex128)
        target = cp.empty_like(source)
        copy = cp.ElementwiseKernel("T x", "T y", "y = x", "gemmscope_copy")
        copy(source, target)

        def enqueue() -> None:
            for _ in range(4):
                copy(source, target)

        (sampled,) = time_bursts([Captured(self._card, enqueue, calls=4)], ONE_STEP)
        return 2 * _COPY_BYTES / sampled.median_us / 1e3

    def _peak_tflops(self, dtype: DType) -> float:
        build = Builder(dtype)
        build.linear("peak", build.input("x", (_M, _K), std=1.0), _N, _K**-0.5, bias=False)
        step = Step(tuple(build.ops), "cublas")
        arrays = [self._executor.upload(tensor, seed=0) for tensor in step.inputs] + new_outputs(step)
        kernel = self._executor.kernel(step)
        kernel.launch(pointers(arrays))
        (sampled,) = time_bursts([Captured(self._card, lambda: kernel.launch(pointers(arrays)))], ONE_STEP)
        return step.flops / sampled.median_us / 1e6
