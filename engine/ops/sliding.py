"""Some ops slide a window over NHWC images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.base.arrays import Array, ArrayLibrary
from engine.cuda.launch import Define
from engine.graph.tensor import Shape, Tensor
from engine.ops.rows import RowOp
from engine.ops.window import Window


@dataclass(frozen=True, kw_only=True)
class Sliding(RowOp):
    """Each image counts as a row."""

    window: Window

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        images, height, width, channels = inputs[0].shape
        return images, *fields["window"].positions(height, width), channels

    @property
    def row_axes(self) -> int:
        return 3

    @property
    def image_and_positions(self) -> tuple[Tensor, Tensor]:
        """Return the tensor that the window slides over, and one with a pixel for each of its positions."""
        return self.inputs[0], self.output

    @property
    def geometry(self) -> dict[str, Define]:
        """Return the macros of `window.cuh`."""
        image, positions = self.image_and_positions
        sizes = (*image.shape[1:], *positions.shape[1:3])
        defines: dict[str, Define] = dict(
            zip(("HEIGHT", "WIDTH", "CHANNELS", "OUT_HEIGHT", "OUT_WIDTH"), sizes, strict=True)
        )
        for name, (vertical, horizontal) in vars(self.window).items():
            defines |= {f"{name.upper()}_Y": vertical, f"{name.upper()}_X": horizontal}
        return defines

    def elements_read(self) -> tuple[int, ...]:
        images, height, width, channels = self.inputs[0].shape
        return (images * self.window.pixels_touched(height, width) * channels,)

    def _patches(self, lib: ArrayLibrary, x: Array, fill: float) -> Array:
        """Return a view as [images, out height, out width, kernel height, kernel width, channels]."""
        images, height, width, channels = x.shape
        top, left = self.window.padding
        padded = lib.xp.full((images, height + 2 * top, width + 2 * left, channels), fill, x.dtype)
        padded[:, top : top + height, left : left + width] = x
        return self._windows(lib, padded)

    def _windows(self, lib: ArrayLibrary, padded: Array) -> Array:
        images, _, _, channels = padded.shape
        row = padded.shape[2] * channels
        (stride_y, stride_x), (dilation_y, dilation_x) = self.window.stride, self.window.dilation
        shape = (images, *self.image_and_positions[1].shape[1:3], *self.window.kernel, channels)
        strides = (padded.shape[1] * row, stride_y * row, stride_x * channels, dilation_y * row, dilation_x * channels)
        return lib.strided(padded, 0, shape, (*strides, 1))
