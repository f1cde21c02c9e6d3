"""PyTorch's fused attention. It runs cuDNN's kernel where that suits, and else its own memory-efficient one."""

import math
from typing import ClassVar

from engine.graph.fusion_group import FusionGroup
from engine.graph.work import Work, group_work
from engine.ops.aten.call import TorchCall

WIDEST_HEAD = 256
_STATISTICS_ALIGNMENT = 32


def suits_cudnn(itemsize: int, width: int, value_width: int) -> bool:
    return itemsize == 2 and max(width, value_width) <= WIDEST_HEAD and not (width % 8 or value_width % 8)


def statistics_length(queries: int, is_efficient: bool) -> int:
    """Return how many logarithms of the softmax's sums each head keeps for the backward pass."""
    return queries + -queries % _STATISTICS_ALIGNMENT if is_efficient else queries


class TorchAttention(TorchCall):
    names: ClassVar[tuple[str, ...]] = ("scaled_dot_product_attention",)
    family = "attention"

    @property
    def label(self) -> str:
        return "attention"

    @property
    def flops(self) -> int:
        query, value = self["query"], self["value"]
        return int(2 * query.size // query.shape[-1] * value.shape[-2] * (query.shape[-1] + value.shape[-1]))

    @property
    def depth(self) -> int:
        return int(self["key"].shape[-2])

    @property
    def visible_share(self) -> float:
        """A causal mask has its diagonal at the first key."""
        queries, keys = self["query"].shape[-2], self.depth
        growing = min(queries, keys)
        seen = growing * (growing + 1) // 2 + (queries - growing) * keys
        return round(float(seen / (queries * keys)), 4) if self["is_causal"] else 1.0

    @property
    def takes_cudnn(self) -> bool:
        return (
            suits_cudnn(self.dtype.itemsize, self["query"].shape[3], self["value"].shape[3]) and not self["efficient"]
        )

    def useful_flops(self, group: FusionGroup) -> int:
        return round(self.flops * self.visible_share)

    def work(self, group: FusionGroup) -> Work:
        (sequences, heads, queries, width), (_, kv_heads, keys, value_width) = self["query"].shape, self["value"].shape
        mask = self["attn_mask"]
        fields = {"k": (width + value_width) // 2, "batch": sequences * heads, "group": heads // kv_heads}
        fields |= {"bias": int(mask is not None), "visible": self.visible_share}
        fields |= {"align_w": math.gcd(16, keys * self.dtype.itemsize)} if mask else {}
        fields |= {"training": self.training, "function": "dropout" if self.training and self["dropout_p"] else ""}
        if self.takes_cudnn:
            return group_work(group, "attention", queries, keys, **fields)._replace(backend="cudnn", eager=1)
        return self.described(group, "attention", queries, keys, **fields)


class TorchAttentionBackward(TorchAttention):
    names = ("scaled_dot_product_attention_backward",)

    @property
    def label(self) -> str:
        return "attention_backward"

    @property
    def flops(self) -> int:
        """The kernel also finds the scores again, which is not counted."""
        return 2 * super().flops

    @property
    def workspace_bytes(self) -> int:
        """The queries' gradient is summed in fp32, and each head has its own gradients of shared keys and values."""
        query, key, value = (self[name] for name in ("query", "key", "value"))
        group = query.shape[1] // key.shape[1]
        return int(4 * query.size + (group * (key.nbytes + value.nbytes) if group > 1 else 0))

    def work(self, group: FusionGroup) -> Work:
        kernel = "torch_cudnn_backward" if self.takes_cudnn else "torch_attention_backward"
        return super().work(group)._replace(kernel=kernel, residual=int(bool(self["mask_gradient"])))
