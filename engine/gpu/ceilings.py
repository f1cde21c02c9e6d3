"""The roofline's ceilings are measured on the GPU itself, with two copies and a large vendor GEMM in each dtype."""

from functools import cached_property

import cupy as cp

from engine.backends import BEST
from engine.backends.registry import members
from engine.base.arrays import Array
from engine.base.dtypes import DType
from engine.cuda.context import GpuContext
from engine.cuda.launch import Recipe
from engine.gpu.copy import L2_PASSES, L2_READS, copy_launch, l2_launch
from engine.gpu.executor import GpuExecutor, new_outputs, pointers
from engine.gpu.sustained import time_sustained
from engine.gpu.timer import ONE_STEP, TUNING, CapturedGraph, time_bursts
from engine.passes.precision import decompose
from engine.plan.steps import Step
from engine.result.schema import Roofline
from engine.workload.schema import GemmList

_COPY_BYTES = 512 << 20
_M, _N, _K = 8192, 8192, 4096


class Ceilings:
    def __init__(self, context: GpuContext, executor: GpuExecutor) -> None:
        self._context, self._executor = context, executor
        self._peaks: dict[DType, float] = {}

    def roofline(self, dtypes: tuple[DType, ...]) -> Roofline:
        self._peaks |= {dtype: self._peak_tflops(dtype) for dtype in dtypes if dtype not in self._peaks}
        peaks = {dtype.name: self._peaks[dtype] for dtype in dtypes}
        return Roofline(
            peak_tflops=peaks, bandwidth_gbs=self.bandwidth_gbs, source="measured",
            l2_bandwidth_gbs=self.l2_bandwidth_gbs, l2_bytes=self._context.l2_bytes,
        )  # fmt: skip

    @cached_property
    def bandwidth_gbs(self) -> float:
        """The rate of reads plus writes, for the faster of a copy kernel and CUDA's own memcpy."""
        source = cp.arange(_COPY_BYTES // 4, dtype=cp.uint32)
        target = cp.empty_like(source)
        kernel = self._context.loader.kernel("copy", Recipe((copy_launch(_COPY_BYTES // 16),)))
        copies = (
            lambda: kernel.launch(pointers([source, target])),
            lambda: target.data.copy_from_device_async(source.data, _COPY_BYTES, self._context.stream),
        )
        raced = time_bursts([CapturedGraph(self._context, copy) for copy in copies], ONE_STEP)
        return 2 * _COPY_BYTES / min(sampled.median_us for sampled in raced) / 1e3

    @cached_property
    def l2_bandwidth_gbs(self) -> float:
        """The rate of reads plus writes, for a kernel that goes over a part of L2 again and again."""
        launch = l2_launch(self._context.sms, self._context.l2_bytes)
        nbytes = launch.blocks * launch.threads * 16
        arrays = [cp.arange(L2_READS * nbytes // 4, dtype=cp.uint32), cp.empty(nbytes, cp.uint8)]
        kernel = self._context.loader.kernel("l2_traffic", Recipe((launch,)))
        (sampled,) = time_bursts([CapturedGraph(self._context, lambda: kernel.launch(pointers(arrays)))], TUNING)
        return L2_PASSES * (L2_READS + 1) * nbytes / sampled.median_us / 1e3

    def sustained_share(self, dtype: DType) -> float:
        """Return the share of a large GEMM's burst rate that remains at the power limit."""
        graph, _arrays = self._large_gemm(dtype)
        (burst,) = time_bursts([graph], ONE_STEP)
        return min(1.0, burst.median_us / time_sustained(self._context, graph).median_us)

    def _peak_tflops(self, dtype: DType) -> float:
        graph, _arrays = self._large_gemm(dtype)
        (sampled,) = time_bursts([graph], ONE_STEP)
        return 2 * _M * _N * _K / sampled.median_us / 1e6

    def _large_gemm(self, dtype: DType) -> tuple[CapturedGraph, list[Array]]:
        """Return a graph and its arrays. The caller must keep the arrays, since the graph holds only addresses."""
        workload = GemmList.model_validate(
            {"kind": "gemm", "dtype": dtype.name, "gemms": [{"m": _M, "n": _N, "k": _K}]}
        )
        step = Step(
            decompose(workload, frozenset([dtype])).ops[-1:], members(BEST, dtype, self._context.capability)[0].name
        )
        arrays = [self._executor.upload_quickly(tensor, seed=0) for tensor in step.inputs] + new_outputs(step)
        kernel = self._executor.kernel(step)
        kernel.launch(pointers(arrays))
        return CapturedGraph(self._context, lambda: kernel.launch(pointers(arrays))), arrays
