"""PyTorch's fused attention. It runs cuDNN's kernel where that suits, and else its own memory-efficient one."""

import math

from engine.graph.fusion_group import FusionGroup
from engine.graph.work import Work, group_work
from engine.ops.aten.call import TorchCall

WIDEST_HEAD = 256


class TorchAttention(TorchCall):
    names = ("scaled_dot_product_attention",)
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

    def useful_flops(self, group: FusionGroup) -> int:
        return round(self.flops * self.visible_share)

    def work(self, group: FusionGroup) -> Work:
        (sequences, heads, queries, width), (_, kv_heads, keys, value_width) = self["query"].shape, self["value"].shape
        mask = self["attn_mask"]
        fields = {"k": (width + value_width) // 2, "batch": sequences * heads, "group": heads // kv_heads}
        fields |= {"bias": int(mask is not None), "visible": self.visible_share}
        fields |= {"align_w": math.gcd(16, keys * self.dtype.itemsize)} if mask else {}
        if self.dtype.bits == 16 and max(width, value_width) <= WIDEST_HEAD and not (width % 8 or value_width % 8):
            return group_work(group, "attention", queries, keys, **fields)._replace(backend="cudnn", eager=1)
        return self.described(group, "attention", queries, keys, **fields)
