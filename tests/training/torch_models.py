"""Our workloads written out in PyTorch from their fields, so that autograd can differentiate them."""

import torch
from torch.nn import functional

from engine.workload.schema import Bottleneck, Convolution, MaxPool

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": functional.relu,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


class TorchModel:
    """`tensors` has the graph's sources by name."""

    def __init__(self, model, tensors):
        self.model, self.tensors = model, tensors

    def loss(self):
        output = getattr(self, self.model.kind)()
        if "labels" in self.tensors:
            return functional.cross_entropy(output.flatten(0, -2), self.tensors["labels"].flatten().long())
        return functional.mse_loss(output.flatten(), self.tensors["targets"].flatten())

    def weight(self, name, batch=1):
        """Return the weight with any adapter merged into it."""
        weight = self.tensors[f"{name}.weight"]
        if f"{name}.lora_a.weight" not in self.tensors:
            return weight
        a, b = (self.tensors[f"{name}.lora_{part}.weight"].unflatten(0, (batch, -1)) for part in "ab")
        return weight + (b @ a).view(weight.shape)

    def linear(self, name, x):
        return functional.linear(x, self.weight(name), self.tensors.get(f"{name}.bias.weight"))

    def mlp(self):
        x = self.tensors["input"]
        for index in range(len(self.model.widths) - 1):
            x = self.linear(f"layer{index}.linear", ACTIVATIONS[self.model.activation](x) if index else x)
        return x

    def convolution(self, name, x, kernel, groups=1, **options):
        weight = self.weight(name, groups).unflatten(1, (*kernel, -1)).permute(0, 3, 1, 2)
        return functional.conv2d(x, weight, self.tensors.get(f"{name}.bias.weight"), groups=groups, **options)

    def conv(self):
        x = self.tensors["input"].permute(0, 3, 1, 2)
        for index, layer in enumerate(self.model.layers):
            if isinstance(layer, MaxPool):
                x = functional.max_pool2d(x, layer.kernel, layer.stride, layer.padding)
            elif isinstance(layer, Convolution):
                window = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
                x = ACTIVATIONS[layer.activation](self.convolution(f"layer{index}.conv", x, layer.kernel, **window))
            else:
                for block in range(layer.repeat):
                    x = self.residual_block(f"layer{index}.block{block}", x, layer, 1 if block else layer.stride)
        return self.linear("head.classifier", x.mean((2, 3))) if self.model.classes else x.permute(0, 2, 3, 1)

    def residual_block(self, name, x, layer, stride):
        assert isinstance(layer, Bottleneck)
        y = self.convolution(f"{name}.reduce", x, (1, 1)).relu()
        y = self.convolution(f"{name}.conv", y, (3, 3), layer.groups, stride=stride, padding=1).relu()
        if f"{name}.shortcut.weight" in self.tensors:
            x = self.convolution(f"{name}.shortcut", x, (1, 1), stride=stride)
        return (self.convolution(f"{name}.expand", y, (1, 1)) + x).relu()

    def norm(self, name, x):
        gain, shift, eps = self.tensors[f"{name}.gain"], self.tensors.get(f"{name}.shift"), self.model.norm_eps
        if shift is None:
            return functional.rms_norm(x, gain.shape, gain, eps)
        return functional.layer_norm(x, gain.shape, gain, shift, eps)

    def transformer(self):
        """Activations are [position, sequence, hidden]."""
        model, encoded = self.model, None
        if model.encoder:
            fields = model.encoder.model_dump(exclude={"mel_bins"}, exclude_none=True)
            encoder = TorchModel(model.model_copy(update=fields | {"causal": False, "window": None}), self.tensors)
            encoded = encoder.stack("encoder.", encoder.embedded("encoder."), None)
        x = self.stack("", self.embedded(""), encoded)
        x = self.linear("final.project_out", x) if model.embedding_width else x
        if model.task_head == "none":
            return x
        x = x if model.task_head == "lm" else x[-1 if model.causal else 0]
        if model.head_activation:
            x = ACTIVATIONS[model.head_activation](self.linear("head.dense", x))
            x = self.norm("head.norm", x) if model.task_head == "lm" else x
        return self.linear(f"head.{model.task_head}", x)

    def embedded(self, prefix):
        model, tensors, name = self.model, self.tensors, f"{prefix}embed"
        positions = tensors.get(f"{name}.positions.weight", torch.zeros(1, 1))[:, None]
        if model.patches:
            size = model.patches.size
            x = self.convolution("embed.patches", tensors["input"].permute(0, 3, 1, 2), size, stride=size)
            x = x.flatten(2).permute(2, 0, 1)
            return torch.cat([tensors["embed.class_token"].expand(1, *x.shape[1:]), x]) + positions
        if f"{name}.conv1.weight" in tensors:
            x = tensors["encoder.input"].permute(0, 3, 1, 2)
            for stride in (1, 2):
                x = self.convolution(f"{name}.conv{stride}", x, (1, 3), stride=(1, stride), padding=(0, 1))
                x = functional.gelu(x)
            return x.flatten(2).permute(2, 0, 1) + positions
        if not model.vocab:
            return tensors[f"{prefix}input"].unflatten(0, (-1, model.batch))
        table = tensors.get("embedding.weight", tensors.get("head.lm.weight"))
        x = functional.embedding(tensors[f"{name}.tokens"], table) + positions
        x = self.norm(f"{name}.norm", x) if model.norm_position == "post" else x
        return self.linear(f"{name}.project_in", x) if model.embedding_width else x

    def stack(self, prefix, x, encoded):
        model = self.model
        for index in range(model.layers):
            layer = f"{prefix}layer{index}"
            window = model.window if model.window_pattern[index % len(model.window_pattern)] else None
            bodies = {
                "attn": lambda y, layer=layer, window=window: self.self_attention(prefix, f"{layer}.attn", y, window),
                "cross": lambda y, layer=layer: self.cross_attention(f"{layer}.cross", y, encoded),
                "mlp": lambda y, layer=layer: self.feed_forward(layer, y),
            }
            if model.parallel != "none":
                norm = "mlp" if model.parallel == "own_norms" else "attn"
                attended = bodies["attn"](self.norm(f"{layer}.attn.norm", x))
                x = x + attended + bodies["mlp"](self.norm(f"{layer}.{norm}.norm", x))
                continue
            for name in ("attn", "mlp") if encoded is None else bodies:
                if model.norm_position == "post":
                    x = self.norm(f"{layer}.{name}.norm", x + bodies[name](x))
                else:
                    y = bodies[name](self.norm(f"{layer}.{name}.norm", x))
                    x = x + (self.norm(f"{layer}.{name}.out_norm", y) if model.norm_position == "both" else y)
        return x if model.norm_position == "post" else self.norm(f"{prefix}final.norm", x)

    def rotated(self, prefix, x):
        cos, sin = self.tensors[f"{prefix}rope"][:, None, None].chunk(2, -1)
        first, second, rest = x.split([cos.shape[-1], cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def latent_heads(self, prefix, name, x):
        model, dims = self.model, self.model.rope.dims
        q, vector, key = self.linear(f"{name}.down", x).split([model.latent.q_rank, model.latent.kv_rank, dims], -1)
        q, kv = (
            self.linear(f"{name}.{part}_up", self.norm(f"{name}.{part}_norm", each)).unflatten(-1, (model.heads, -1))
            for part, each in (("q", q), ("kv", vector))
        )
        k, v = kv.split([model.head_width - dims, model.latent.value_dim], -1)
        key = self.rotated(prefix, key[:, :, None]).expand(-1, -1, model.heads, -1)
        return torch.cat([q[..., :-dims], self.rotated(prefix, q[..., -dims:])], -1), torch.cat([k, key], -1), v

    def packed_heads(self, prefix, name, x):
        model = self.model
        packed = self.linear(f"{name}.qkv", x).unflatten(-1, (model.kv_heads or model.heads, -1, model.head_width))
        q, k, v = packed[..., :-2, :].flatten(2, 3), packed[..., -2, :], packed[..., -1, :]
        if model.qk_norm:
            q, k = self.norm(f"{name}.q.norm", q), self.norm(f"{name}.k.norm", k)
        return (self.rotated(prefix, q), self.rotated(prefix, k), v) if model.rope else (q, k, v)

    def self_attention(self, prefix, name, x, window):
        model, places = self.model, torch.arange(len(x))
        q, k, v = (self.latent_heads if model.latent else self.packed_heads)(prefix, name, x)
        scores = self.scores(q, k)
        scores = model.softcap * (scores / model.softcap).tanh() if model.softcap else scores
        scores = scores + self.tensors.get(f"{prefix}position_bias", 0)
        if model.causal:
            distances = places[:, None] - places
            scores = scores.masked_fill((distances < 0) | (distances >= (window or len(x))), -torch.inf)
        if model.sinks:
            scores = torch.cat([scores, self.tensors[f"{name}.sinks"][:, None, None].expand(*scores.shape[:3], 1)], -1)
        return self.mixed(name, scores.softmax(-1)[..., : len(x)], v)

    def cross_attention(self, name, x, encoded):
        q = self.linear(f"{name}.q", x).unflatten(-1, (self.model.heads, -1))
        k, v = self.linear(f"{name}.kv", encoded).unflatten(-1, (self.model.heads, 2, -1)).unbind(-2)
        return self.mixed(name, self.scores(q, k).softmax(-1), v)

    def scores(self, q, k):
        k = k.repeat_interleave(q.shape[2] // k.shape[2], dim=2)
        return torch.einsum("qbhw,kbhw->bhqk", q, k) * (self.model.attention_scale or q.shape[-1] ** -0.5)

    def mixed(self, name, weights, v):
        v = v.repeat_interleave(weights.shape[1] // v.shape[2], dim=2)
        return self.linear(f"{name}.out", torch.einsum("bhqk,kbhw->qbhw", weights, v).flatten(2))

    def activated(self, x):
        if not self.model.gated:
            return ACTIVATIONS[self.model.activation](x)
        gate, up = x.chunk(2, -1)
        if self.model.activation != "silu_clamped":
            return ACTIVATIONS[self.model.activation](gate) * up
        return gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7)) * (up.clamp(-7, 7) + 1)

    def dense(self, name, x):
        return self.linear(f"{name}.down", self.activated(self.linear(f"{name}.up", x)))

    def feed_forward(self, layer, x):
        if f"{layer}.mlp.up.weight" in self.tensors:
            return self.dense(f"{layer}.mlp", x)
        experts, name, rows = self.model.experts, f"{layer}.moe", x.flatten(0, 1)
        logits = self.linear(f"{name}.router", rows)
        chosen = torch.arange(len(rows) * experts.top_k).view(len(rows), -1) % experts.count
        weights = (logits.sigmoid() if experts.scoring == "sigmoid" else logits.softmax(-1)).gather(1, chosen)
        weights = experts.scale * (weights / weights.sum(-1, keepdim=True) if experts.normalise else weights)
        y = rows[:, None].expand(-1, experts.top_k, -1)
        y = self.by_expert(name, "down", self.activated(self.by_expert(name, "up", y, chosen)), chosen)
        y = (weights[..., None] * y).sum(1)
        if experts.shared_ffn:
            gate = self.linear(f"{name}.shared.router", rows).sigmoid() if experts.shared_gate else 1
            y = y + gate * self.dense(f"{name}.shared", rows)
        return y.view(x.shape)

    def by_expert(self, name, role, x, chosen):
        groups = [each for each in (f"{name}.{role}", f"{name}.rest.{role}") if f"{each}.weight" in self.tensors]
        weights = torch.cat([self.weight(each, len(self.tensors[f"{each}.weight"])) for each in groups])
        y = torch.einsum("tck,tcnk->tcn", x, weights[chosen])
        return y + torch.cat([self.tensors[f"{each}.bias.weight"] for each in groups])[chosen] if self.model.bias else y
