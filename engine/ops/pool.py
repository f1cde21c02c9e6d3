"""The op of max pooling and average pooling."""

import math
from ctypes import c_longlong
from dataclasses import dataclass
from typing import Literal

from engine.base.arrays import Array, ArrayLibrary
from engine.cuda.launch import Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.gradients import Gradients
from engine.graph.tensor import Tensor
from engine.graph.work import Work, streaming_work
from engine.ops import KERNELS
from engine.ops.sliding import Sliding
from engine.ops.unsliding import PoolGrad

_THREADS = 256


@dataclass(frozen=True, kw_only=True)
class Pool(Sliding):
    kind = "pool"
    mode: Literal["max", "avg"]

    @property
    def label(self) -> str:
        return f"{self.mode}_pool"

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        if self.mode == "max":
            pooled = self._patches(lib, arrays[0], -math.inf).max(axis=(3, 4))
        else:
            pooled = self._patches(lib, arrays[0], 0.0).sum(axis=3).sum(axis=3) / self.window.taps
        return lib.xp.ascontiguousarray(pooled)

    def grad(self, back: Gradients, gradient: Tensor) -> None:
        (x,) = self.inputs
        inputs = (gradient, x) if self.mode == "max" else (gradient,)
        back.give(x, back.add(PoolGrad, "grad", inputs, x.shape, window=self.window))

    def work(self, group: FusionGroup) -> Work:
        return streaming_work(group, "pool", self.output.shape[-1], function=self.mode)

    def launch(self, group: FusionGroup) -> Launch:
        run = group.run_length(self.output.shape[3])
        runs, ways = self.output.size // run, min(_THREADS // 2, 1 << (self.window.taps // 16).bit_length())
        return group.launch(
            KERNELS, "pool", math.ceil(runs * ways / _THREADS), _THREADS, (Operand(0), Operand(1), c_longlong(runs)),
            RUN=run, WAYS=ways, AVERAGE=self.mode == "avg", **self.geometry,
        )  # fmt: skip
