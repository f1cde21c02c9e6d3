"""A decoder's loss in well-tuned PyTorch, on the weights of our own graph of its training step."""

from collections.abc import Mapping

import torch
from torch.nn import functional

from engine.workload.transformer import Transformer

_ACTIVATIONS = {"silu": functional.silu, "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh")}


class TorchDecoder:
    """It has pre-norm blocks with packed projections, and a tied head. `tensors` has the graph's sources by name."""

    def __init__(self, model: Transformer, tensors: Mapping[str, torch.Tensor]) -> None:
        self._model, self._tensors = model, tensors
        self._rotates = model.rope is not None
        self._kv_heads, self._head_width = model.kv_heads or model.heads, model.head_width
        self._tokens = tensors["embed.tokens"].T.contiguous().long()
        self._labels = tensors["labels"].view(model.length, model.batch).T.flatten().long()

    def loss(self) -> torch.Tensor:
        table = self._tensors["head.lm.weight"]
        x = functional.embedding(self._tokens, table)
        x = x if self._rotates else x + self._tensors["embed.positions.weight"]
        for layer in (f"layer{index}" for index in range(self._model.layers)):
            x = x + self._attention(f"{layer}.attn", self._norm(f"{layer}.attn.norm", x))
            x = x + self._mlp(f"{layer}.mlp", self._norm(f"{layer}.mlp.norm", x))
        logits = functional.linear(self._norm("final.norm", x), table).flatten(0, 1)
        return functional.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), self._labels)

    def _linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self._tensors[f"{name}.weight"], self._tensors.get(f"{name}.bias.weight"))

    def _norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        gain, eps = self._tensors[f"{name}.gain"], self._model.norm_eps
        if self._model.norm == "rms":
            return functional.rms_norm(x, gain.shape, gain, eps)
        return functional.layer_norm(x, gain.shape, gain, self._tensors[f"{name}.shift"], eps)

    def _rotated(self, x: torch.Tensor) -> torch.Tensor:
        (cos, sin), (first, second) = self._tensors["rope"][:, None].chunk(2, -1), x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def _attention(self, name: str, x: torch.Tensor) -> torch.Tensor:
        model = self._model
        packed = self._linear(f"{name}.qkv", x).unflatten(-1, (self._kv_heads, -1, self._head_width))
        q, k, v = packed.split([packed.shape[3] - 2, 1, 1], dim=3)
        q, k, v = (each.flatten(2, 3) for each in (q, k, v))
        q, k = (self._rotated(q), self._rotated(k)) if self._rotates else (q, k)
        heads, is_grouped = [each.transpose(1, 2) for each in (q, k, v)], self._kv_heads < model.heads
        context = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=is_grouped)
        return self._linear(f"{name}.out", context.transpose(1, 2).flatten(2))

    def _mlp(self, name: str, x: torch.Tensor) -> torch.Tensor:
        up, function = self._linear(f"{name}.up", x), _ACTIVATIONS[self._model.activation]
        gate, scaled = up.chunk(2, -1)
        return self._linear(f"{name}.down", function(gate) * scaled if self._model.gated else function(up))
