"""PyTorch's kernels for the gradients of norms, softmax, pools and embeddings, and those of a loss and of dropout."""

import math

from engine.graph.fusion_group import FusionGroup
from engine.graph.work import Work
from engine.ops.aten.call import TorchCall, alignment, is_channels_last
from engine.ops.aten.moves import Resample
from engine.ops.aten.rows import AlongAxes

_UNSORTED_INDICES = 3072  # PyTorch sorts any more than these, and then sums each run of equal ones


class RowNormBackward(TorchCall):
    """One kernel finds the input's gradient, and another reads both tensors again for those of the gain and bias."""

    names = ("native_layer_norm_backward", "rms_norm_backward")
    family = "norm"

    @property
    def label(self) -> str:
        return self.operator.removeprefix("native_")

    def work(self, group: FusionGroup) -> Work:
        x, row = self["input"], math.prod(self["normalized_shape"])
        return self.described(
            group, "norm_backward", x.size // row, row, function=self.label.removesuffix("_backward"),
            align_x=alignment(x), bias=int(any(self["output_mask"][1:])),
        )  # fmt: skip


class GroupNormBackward(TorchCall):
    names = ("native_group_norm_backward",)
    family = "norm"

    @property
    def label(self) -> str:
        return "group_norm_backward"

    def work(self, group: FusionGroup) -> Work:
        return self.described(group, "group_norm_backward", self["N"] * self["C"], self["HxW"], k=self["group"], bias=1)


class TrainingBatchNorm(TorchCall):
    """The forward call reads its input for the batch's statistics and again to apply them, and so does the backward."""

    names = ("native_batch_norm", "native_batch_norm_backward")
    family = "norm"
    updates_several = True

    @property
    def label(self) -> str:
        return self.operator.removeprefix("native_")

    def work(self, group: FusionGroup) -> Work:
        x, is_backward = self["input"], self.operator.endswith("backward")
        pixels, uses_batch = math.prod(x.shape[2:]), self["train" if is_backward else "training"]
        return self.described(
            group, "batch_norm_backward" if is_backward else "batch_norm_train" if uses_batch else "batch_norm",
            x.size // pixels, pixels, k=x.shape[1], images=x.shape[0],
            channels_last=int(is_channels_last(x) or pixels == 1),
        )  # fmt: skip


class SoftmaxBackward(AlongAxes):
    """For a softmax, but not for its logarithm, a kernel first multiplies the gradient by the output."""

    names = ("_log_softmax_backward_data", "_softmax_backward_data")
    family, kernel = "softmax", "softmax_backward"

    @property
    def label(self) -> str:
        return self.operator.lstrip("_").removesuffix("_data")

    @property
    def workspace_bytes(self) -> int:
        return 0 if "log" in self.operator else self.inputs[0].nbytes

    def work(self, group: FusionGroup) -> Work:
        return super().work(group)._replace(bias=int("log" not in self.operator))


class NllLoss(TorchCall):
    """One block picks an element from each row. For the gradient, another kernel first fills all of it with zeros."""

    names = ("nll_loss_forward", "nll_loss_backward")
    family = "reduction"

    def elements_read(self) -> tuple[int, ...]:
        picked = self["target"].size if self.operator == "nll_loss_forward" else 0
        return picked, *super().elements_read()[1:]

    def work(self, group: FusionGroup) -> Work:
        fills = int(self.operator == "nll_loss_backward")
        return self.described(group, "loss", self["target"].size, self["self"].shape[-1], bias=fills)


class EmbeddingBackward(TorchCall):
    names = ("embedding_dense_backward",)
    family = "embedding"

    @property
    def label(self) -> str:
        return "embedding_backward"

    @property
    def sorts(self) -> bool:
        return bool(self["indices"].size > _UNSORTED_INDICES or self["scale_grad_by_freq"])

    @property
    def workspace_bytes(self) -> int:
        """The partial sums are in fp32. There is one for each distinct index, and one more for every ten indices."""
        count, (rows, width) = self["indices"].size, self.result.shape
        return int(4 * width * (min(count, rows) + count // 10)) if self.sorts else 0

    def work(self, group: FusionGroup) -> Work:
        rows, width = self.result.shape
        return self.described(group, "embedding_backward", self["indices"].size, width, k=rows, bias=int(self.sorts))


class Dropout(TorchCall):
    names = ("native_dropout",)
    family = "pointwise"

    @property
    def label(self) -> str:
        return "dropout"

    def work(self, group: FusionGroup) -> Work:
        x = self["input"]
        return self.described(group, "dropout", 1, x.size, align_x=math.gcd(16, x.nbytes))


class ResampleBackward(Resample):
    names = (
        *("_adaptive_avg_pool2d_backward", "avg_pool2d_backward", "max_pool2d_with_indices_backward"),
        *("upsample_bicubic2d_backward", "upsample_bilinear2d_backward", "upsample_nearest2d_backward"),
    )

    @property
    def label(self) -> str:
        return self.operator.lstrip("_").replace("_with_indices", "")

    def elements_read(self) -> tuple[int, ...]:
        """The forward call's input is given for its shape alone."""
        counts = super().elements_read()
        return (0, *counts[1:]) if self["self"] else counts

    def work(self, group: FusionGroup) -> Work:
        return super().work(group)._replace(kernel="torch_resample_backward", stride=math.prod(self["stride"] or ()))
