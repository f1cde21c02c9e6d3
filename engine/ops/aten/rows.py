"""PyTorch's kernels that combine many elements: reductions, scans, softmax and the norms."""

import math

from engine.graph.fusion_group import FusionGroup
from engine.graph.work import Work
from engine.ops.aten.call import TorchCall, alignment, is_channels_last, memory_order

_TWO_MOMENTS = ("std", "std_mean", "var", "var_mean")
_WITH_INDICES = ("argmax", "argmin", "max", "min")


class AlongAxes(TorchCall):
    """Such an op works along the axes in its argument `dim`, or along all."""

    kernel = ""

    @property
    def axes(self) -> list[int]:
        count, given = len(self.inputs[0].shape), self["dim"]
        listed = [given] if isinstance(given, int) else list(given or range(count))
        return [axis % count for axis in listed if count]

    @property
    def function(self) -> str:
        return ""

    @property
    def depth(self) -> int:
        return math.prod(self.inputs[0].shape[axis] for axis in self.axes)

    def work(self, group: FusionGroup) -> Work:
        x = self.inputs[0]
        is_across = any(axis not in self.axes for axis in memory_order(x)[-1:])
        return self.described(
            group, self.kernel, x.size // max(1, self.depth), self.depth, trans_x=int(is_across), align_x=alignment(x),
            function=self.function, casts=int(x.dtype != self.result.dtype),
        )  # fmt: skip


class Reduction(AlongAxes):
    names = ("all", "amax", "amin", "any", "linalg_vector_norm", "mean", "prod", "sum", *_TWO_MOMENTS, *_WITH_INDICES)
    family, kernel = "reduction", "reduction"

    @property
    def function(self) -> str:
        return "divide" if self.operator in _TWO_MOMENTS else "compare" if self.operator in _WITH_INDICES else ""


class Scan(AlongAxes):
    names = ("cumprod", "cumsum", "histc", "sort", "topk")
    family, kernel = "reduction", "scan"

    @property
    def function(self) -> str:
        return {"sort": "slow", "topk": "compare"}.get(self.operator, "")


class TorchSoftmax(AlongAxes):
    names = ("_log_softmax", "_softmax")
    family, kernel = "softmax", "softmax"

    @property
    def label(self) -> str:
        return self.operator.lstrip("_")


class RowNorm(TorchCall):
    names = ("native_layer_norm", "rms_norm")
    family = "norm"

    @property
    def label(self) -> str:
        return self.operator.removeprefix("native_")

    def work(self, group: FusionGroup) -> Work:
        x, row = self.inputs[0], math.prod(self["normalized_shape"])
        return self.described(group, "norm", x.size // row, row, function=self.label, align_x=alignment(x))


class GroupNorm(TorchCall):
    """One kernel finds each group's moments, one folds them into the weights, and a third applies those."""

    names = ("native_group_norm",)
    family = "norm"

    @property
    def label(self) -> str:
        return "group_norm"

    def work(self, group: FusionGroup) -> Work:
        rows = self["N"] * self["group"]
        return self.described(group, "group_norm", rows, self.result.size // rows, k=self["HxW"])


class BatchNorm(TorchCall):
    names = ("batch_norm",)
    family = "norm"

    def work(self, group: FusionGroup) -> Work:
        x = self["input"]
        pixels = math.prod(x.shape[2:])
        return self.described(
            group, "batch_norm", x.size // pixels, pixels, k=x.shape[1], images=x.shape[0],
            channels_last=int(is_channels_last(x) or pixels == 1), function="divide" if self["training"] else "",
        )  # fmt: skip
