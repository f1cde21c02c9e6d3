"""The op that turns images into the rows of a convolution's GEMM."""

import math
from collections.abc import Mapping, Sequence
from ctypes import c_longlong
from dataclasses import dataclass
from typing import Any

from engine.base.arrays import Array, ArrayLibrary
from engine.cuda.launch import Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.gradients import Gradients
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, streaming_work
from engine.ops import KERNELS
from engine.ops.sliding import Sliding
from engine.ops.unsliding import Col2im

_THREADS = 256
_STAGED_PATCH_BYTES = 24 << 10  # several blocks fit an SM, so some store while others stage


@dataclass(frozen=True, kw_only=True)
class Im2col(Sliding):
    """It writes one row for each output pixel, ordered by group, kernel row, kernel column and channel of the group."""

    kind = "im2col"
    groups: int

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        *pixels, channels = super().shape(inputs, fields)
        return *pixels, fields["window"].taps * channels

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return self._columns(lib, arrays[0]).reshape(-1, *self.output.shape[1:])

    def _columns(self, lib: ArrayLibrary, x: Array) -> Array:
        patches = self._patches(lib, x, 0.0)
        grouped = patches.reshape(*patches.shape[:5], self.groups, -1).transpose(0, 1, 2, 5, 3, 4, 6)
        return lib.xp.ascontiguousarray(grouped)

    def grad(self, back: Gradients, gradient: Tensor) -> None:
        (x,) = self.inputs
        back.give(x, back.add(Col2im, "grad", (gradient,), x.shape, window=self.window, groups=self.groups))

    def work(self, group: FusionGroup) -> Work:
        return streaming_work(group, "im2col", self.output.shape[-1], self.inputs[0].shape[3] // self.groups)

    def launch(self, group: FusionGroup) -> Launch:
        return self._staged_launch(group) or self._gather_launch(group)

    def _gather_launch(self, group: FusionGroup) -> Launch:
        run, per_thread = group.run_length(self.inputs[0].shape[3] // self.groups), 4
        runs = self.output.size // run
        return group.launch(
            KERNELS, "im2col_gather", math.ceil(runs / (_THREADS * per_thread)), _THREADS,
            (Operand(0), Operand(1), c_longlong(runs)),
            RUN=run, PER_THREAD=per_thread, GROUPS=self.groups, **self.geometry,
        )  # fmt: skip

    def _staged_launch(self, group: FusionGroup) -> Launch | None:
        """Return None where whole vectors can be gathered, or a vector's worth of pixels is too large to stage."""
        channels, (images, height, width, columns), window = self.inputs[0].shape[3], self.output.shape, self.window
        patch_width = _STAGED_PATCH_BYTES // (window.kernel[0] * channels * group.dtype.itemsize)
        most_pixels = (patch_width - window.span[1]) // window.stride[1] + 1
        if group.run_length(channels // self.groups) > 1 or most_pixels < group.dtype.per_vector:
            return None
        segments = math.ceil(width / most_pixels)
        ways = max(1, 160 // columns)
        return group.launch(
            KERNELS, "im2col_staged", images * height * segments, min(_THREADS, 32 * math.ceil(ways * columns / 32)),
            (Operand(0), Operand(1)),
            SEGMENT=math.ceil(width / segments), WAYS=ways, GROUPS=self.groups, **self.geometry,
        )  # fmt: skip
