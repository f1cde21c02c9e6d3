"""The ops of the backward passes of im2col and of the pools. Each pixel gathers from the windows that cover it."""

import math
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_longlong
from dataclasses import dataclass
from itertools import product
from typing import Any

from engine.base.arrays import Array, ArrayLibrary
from engine.cuda.launch import Define, Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, streaming_work
from engine.ops import KERNELS
from engine.ops.sliding import Sliding

_THREADS = 256


class _Unsliding(Sliding):
    """The first input has a pixel for each position of the window, and the output is the image's gradient."""

    row_inputs = 2

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[1].shape

    @property
    def image_and_positions(self) -> tuple[Tensor, Tensor]:
        return self.output, self.inputs[0]

    def elements_read(self) -> tuple[int, ...]:
        return tuple(tensor.size for tensor in self.inputs)

    def _summed(self, lib: ArrayLibrary, dy: Array, of_tap: Callable[[int, int], Array]) -> Array:
        (_, height, width, channels), (top, left) = self.output.shape, self.window.padding
        padded = lib.xp.zeros((len(dy), height + 2 * top, width + 2 * left, channels), dy.dtype)
        windows = self._windows(lib, padded)
        for y, x in product(*map(range, self.window.kernel)):
            windows[:, :, :, y, x] += of_tap(y, x)
        return lib.xp.ascontiguousarray(padded[:, top : top + height, left : left + width])

    def _launch(self, group: FusionGroup, run: int, **defines: Define) -> Launch:
        runs, image = self.output.size // run, Operand(1) if len(self.inputs) > 1 else None
        arguments = (Operand(0), image, Operand(len(self.inputs)), c_longlong(runs))
        return group.launch(
            KERNELS, "unsliding", math.ceil(runs / _THREADS), _THREADS, arguments, RUN=run, **defines, **self.geometry
        )


@dataclass(frozen=True, kw_only=True)
class Col2im(_Unsliding):
    kind = "im2col"
    groups: int

    @property
    def label(self) -> str:
        return "col2im"

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        (dy,), pixels = arrays, arrays[0].shape[:3]
        taps = dy.reshape(*pixels, self.groups, *self.window.kernel, -1)
        return self._summed(lib, dy, lambda y, x: taps[:, :, :, :, y, x].reshape(*pixels, -1))

    def work(self, group: FusionGroup) -> Work:
        return streaming_work(group, "unsliding", self.output.shape[-1], self.output.shape[3] // self.groups)

    def launch(self, group: FusionGroup) -> Launch:
        return self._launch(
            group, group.run_length(self.output.shape[3] // self.groups), GROUPS=self.groups, OF="columns"
        )


class PoolGrad(_Unsliding):
    """A max pool's second input is its image. A window's gradient goes to the first of its largest pixels."""

    kind = "pool"

    @property
    def mode(self) -> str:
        return "max" if len(self.inputs) > 1 else "avg"

    @property
    def label(self) -> str:
        return f"{self.mode}_pool_grad"

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        dy, across = arrays[0], self.window.kernel[1]
        if self.mode == "avg":
            return self._summed(lib, dy, lambda y, x: dy / self.window.taps)
        chosen = self._patches(lib, arrays[1], -math.inf).reshape(*dy.shape[:3], self.window.taps, -1).argmax(axis=3)
        return self._summed(lib, dy, lambda y, x: dy * (chosen == y * across + x))

    def work(self, group: FusionGroup) -> Work:
        return streaming_work(group, "unsliding", self.output.shape[-1], function=self.mode)

    def launch(self, group: FusionGroup) -> Launch:
        return self._launch(group, group.run_length(self.output.shape[3]), GROUPS=1, OF=self.mode)
