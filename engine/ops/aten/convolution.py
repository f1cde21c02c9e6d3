"""PyTorch's convolutions. cuDNN runs them, but for depthwise ones with the channels first."""

import math
from typing import ClassVar

from engine.base.dtypes import FP32, TF32
from engine.graph.fusion_group import FusionGroup
from engine.graph.tensor import Tensor
from engine.graph.work import Work
from engine.ops.aten.call import TorchCall, is_channels_last

_MOST_SUMS = (1.0, 5.5)  # for each element of the two images, with an even and an odd number of pixels


class TorchConvolution(TorchCall):
    names: ClassVar[tuple[str, ...]] = ("convolution",)
    family = "convolution"

    @property
    def convolved(self) -> Tensor:
        """Return a tensor with the shape of the forward call's result."""
        return self.result

    @property
    def groups(self) -> int:
        return int(self["groups"])

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self["input"].shape[1] and not self["transposed"]

    @property
    def is_channels_last(self) -> bool:
        return is_channels_last(self["input"]) or is_channels_last(self["weight"])

    @property
    def is_planar(self) -> bool:
        """Tell whether it is a plain GEMM on each image's planes."""
        return not self.is_channels_last and math.prod((*self["weight"].shape[2:], *self["stride"])) == 1

    @property
    def depth(self) -> int:
        return int(self["weight"].size // self["weight"].shape[0])

    @property
    def flops(self) -> int:
        return int(2 * (self["input"] if self["transposed"] else self.convolved).size * self.depth)

    @property
    def workspace_bytes(self) -> int:
        """The tensor cores take the channels last, so cuDNN transposes all three tensors through its workspace.

        It pads the channels of each group to a power of two there too.
        """
        width = self["weight"].shape[1]
        if self.is_channels_last and self.groups > 1 and width.bit_count() > 1:
            return int((self["input"].nbytes + self.convolved.nbytes) * (1 << width.bit_length()) // width)
        return 0 if self.is_channels_last or self.is_depthwise or self.is_planar else self.transposed_bytes

    @property
    def transposed_bytes(self) -> int:
        return int(self["input"].nbytes + self["weight"].nbytes + self.convolved.nbytes)

    def elements_read(self) -> tuple[int, ...]:
        """A stride that is longer than the window skips pixels."""
        x, under_windows = self["input"], self.convolved.size // self.convolved.shape[1] * self.depth * self.groups
        counts = zip(self.inputs, super().elements_read(), strict=True)
        return tuple(
            min(count, under_windows) if each is x and not self["transposed"] else count for each, count in counts
        )

    def work(self, group: FusionGroup) -> Work:
        """Describe the implicit GEMM of each group, with the pixels as its rows."""
        x, weight, size = self["input"], self["weight"], self.dtype.itemsize
        walked = x if self["transposed"] else self.convolved
        work = self.described(
            group, "depthwise" if self.is_depthwise else "convolution",
            walked.size // walked.shape[1], weight.shape[0] // self.groups, k=self.depth, batch=self.groups,
            images=x.shape[0], axes=len(x.shape) - 2, taps=math.prod(weight.shape[2:]),
            stride=math.prod(self["stride"]),
            channels_last=int(self.is_channels_last), trans_w=int(self["transposed"]), bias=int(bool(self["bias"])),
            align_x=math.gcd(16, size * weight.shape[1]), align_y=math.gcd(16, size * weight.shape[0] // self.groups),
            align_w=math.gcd(16, size * math.prod(self.convolved.shape[2:])),
        )  # fmt: skip
        return work._replace(dtype=TF32.name) if self.dtype == FP32 else work  # as cuDNN is allowed by default


class ConvolutionBackward(TorchConvolution):
    """Each call gives one gradient, the input's or the weight's, and has the sizes and FLOPs of the forward call."""

    names = ("convolution_backward",)

    @property
    def convolved(self) -> Tensor:
        gradient: Tensor = self["grad_output"]
        return gradient

    @property
    def is_of_input(self) -> bool:
        return bool(self["output_mask"][0])

    @property
    def label(self) -> str:
        return "convolution_dgrad" if self.is_of_input else "convolution_wgrad"

    @property
    def partial_bytes(self) -> int:
        """Return the size of the fp32 sums of a weight's gradient, where cuDNN finds it with a GEMM for each image.

        It does that for 1x1 convolutions with the channels first, unless transposing them would be much less work.
        """
        x, weight = self["input"], self["weight"]
        pixels, sums = math.prod(x.shape[2:]), x.shape[0] * weight.size
        limit = _MOST_SUMS[pixels % 2] * (x.size + self.convolved.size)
        is_chosen = self.is_planar and self.groups == 1 < pixels and sums <= limit
        return int(4 * sums) if is_chosen and not self.is_of_input else 0

    @property
    def workspace_bytes(self) -> int:
        if self.is_of_input or not self.is_planar or self.convolved.size == math.prod(self.convolved.shape[:2]):
            return super().workspace_bytes
        return self.partial_bytes or self.transposed_bytes

    def elements_read(self) -> tuple[int, ...]:
        unread = self["input" if self.is_of_input else "weight"]
        counts = zip(self.inputs, super().elements_read(), strict=True)
        return tuple(0 if each is unread else count for each, count in counts)

    def work(self, group: FusionGroup) -> Work:
        function = "dgrad" if self.is_of_input else "wgrad"
        return super().work(group)._replace(function=function, residual=int(self.partial_bytes > 0))
