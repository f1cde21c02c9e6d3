"""PyTorch's kernels that move elements about: concatenation, indexing, pools and resampling."""

import math
from typing import ClassVar

from engine.graph.fusion_group import FusionGroup
from engine.graph.work import Work
from engine.ops.aten.call import TorchCall, alignment, distinct_elements, is_channels_last, memory_order


class Concatenate(TorchCall):
    names = ("cat",)
    family = "copy"

    @property
    def is_dense(self) -> bool:
        """Tell whether all the inputs lie as the result does. One that does not puts them all on a slower kernel."""
        order = memory_order(self.result)
        return all(_is_dense_in(order, each.shape, each.strides) for each in self.inputs)

    def work(self, group: FusionGroup) -> Work:
        """A row is what one input gives without a break."""
        result, order = self.result, memory_order(self.result)
        axis = (self["dim"] or 0) % len(result.shape)
        run = max(1, result.strides[axis] * result.shape[axis] // len(self.inputs)) if axis in order else result.size
        return self.described(
            group, "cat", result.size // run, run, operands=len(self["tensors"]), axes=len(result.shape),
            strided=int(not self.is_dense), align_x=alignment(*self.inputs),
            casts=int(any(each.dtype != result.dtype for each in self.inputs)),
        )  # fmt: skip


def _is_dense_in(order: list[int], shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    axes = [axis for axis in order if shape[axis] > 1]
    return all(strides[axis] == math.prod(shape[a] for a in axes[place + 1 :]) for place, axis in enumerate(axes))


class Gather(TorchCall):
    """Such an op fetches each element of its result from a place that it works out, or reads from an index."""

    names: ClassVar[tuple[str, ...]] = ("flip", "gather", "index", "index_select", "roll", "tril", "triu")
    family = "copy"

    @property
    def is_by_rows(self) -> bool:
        """Tell whether it copies whole rows of a table, which has a kernel that loads vectors."""
        indices = self["indices"] if self.operator == "index" else (self["index"],)
        is_first_axis = len(indices) == 1 and not self["dim"] and self.operator in ("index", "index_select")
        return is_first_axis and not self.inputs[0].is_strided and len(self.inputs[0].shape) > 1

    def elements_read(self) -> tuple[int, ...]:
        source, *indices = super().elements_read()
        return min(source, self.result.size), *indices

    def work(self, group: FusionGroup) -> Work:
        result, source = self.result, self.inputs[0]
        row = math.prod(source.shape[1:] if self.is_by_rows else result.shape[-1:])
        return self.described(
            group, "gather", result.size // row, row, operands=len(self.inputs), axes=len(result.shape),
            strided=int(not self.is_by_rows or row * result.dtype.itemsize % 16 > 0),
            function="divide" if self.operator == "roll" else "",
        )  # fmt: skip


class TorchEmbedding(Gather):
    names = ("embedding",)
    family = "embedding"

    @property
    def is_by_rows(self) -> bool:
        return True


class Scatter(TorchCall):
    """Such an op writes its last operand to places that it reads from an index."""

    names = ("index_add", "index_copy", "index_put", "scatter", "scatter_add")
    family = "copy"

    @property
    def elements_written(self) -> int:
        is_partial = self.overwritten is not None
        return max(1, *map(distinct_elements, self.inputs[1:])) if is_partial else self.result.size

    def elements_read(self) -> tuple[int, ...]:
        target, *others = super().elements_read()
        return target if self.overwritten is None else 0, *others

    def work(self, group: FusionGroup) -> Work:
        row = min(self.elements_written, math.prod(self.result.shape[-1:]))
        fields = {"operands": len(self.inputs), "axes": len(self.result.shape), "strided": 2}
        return self.described(group, "gather", self.elements_written // row, row, **fields)


class Resample(TorchCall):
    """Each pixel of the result comes from a window of the input."""

    names: ClassVar[tuple[str, ...]] = (
        *("_adaptive_avg_pool2d", "avg_pool2d", "max_pool2d_with_indices"),
        *("upsample_bicubic2d", "upsample_bilinear2d", "upsample_nearest2d", "_upsample_nearest_exact2d"),
    )
    family = "pool"

    @property
    def label(self) -> str:
        return self.operator.lstrip("_").removesuffix("_with_indices")

    @property
    def taps(self) -> int:
        if sides := self["kernel_size"]:
            return int(sides[0] * sides[-1])
        if "pool" in self.operator:
            return -(-self.inputs[0].size // self.result.size)
        return 16 if "bicubic" in self.operator else 4 if "bilinear" in self.operator else 1

    def work(self, group: FusionGroup) -> Work:
        pixels = math.prod(self.result.shape[-2:])
        return self.described(
            group, "resample", self.result.size // pixels, pixels, taps=self.taps,
            channels_last=int(is_channels_last(self.inputs[0])), trans_w=int("upsample" in self.operator),
            function="compare" if "max" in self.operator else "divide" if "adaptive" in self.operator else "",
            images=self.result.size // math.prod(self.result.shape[-3:]),
        )  # fmt: skip
