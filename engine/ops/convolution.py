"""A whole convolution is one op that a backend runs, for comparison with im2col and a GEMM."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.base.arrays import Array, ArrayLibrary
from engine.graph.op import Op
from engine.graph.tensor import Shape, Tensor
from engine.ops.im2col import Im2col


class Convolution(Im2col):
    """The inputs are the images, and the weights as [out channels, taps x a group's channels]."""

    kind = "convolution"
    work, launch, grad = Op.work, Op.launch, Op.grad  # im2col's own would leave out the product

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return *super().shape(inputs, fields)[:3], inputs[1].shape[0]

    @property
    def working_elements(self) -> int:
        return max(super().working_elements, self.inputs[0].size * self.window.taps)

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.depth

    @property
    def depth(self) -> int:
        return self.inputs[1].shape[1]

    def elements_read(self) -> tuple[int, ...]:
        return *super().elements_read(), self.inputs[1].size

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        columns = self._columns(lib, arrays[0]).reshape(-1, self.groups, self.depth).swapaxes(0, 1)
        product = columns @ arrays[1].reshape(self.groups, -1, self.depth).swapaxes(1, 2)
        return product.swapaxes(0, 1).reshape(-1, *self.output.shape[1:])
