"""Tiny models to train, and the means to compare a recorded training step with a real one in float64."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional

import gemmscope
from engine.base.arrays import NUMPY
from engine.graph.data import draw
from engine.graph.op import evaluate
from tests.workload.configs.tiny import TINY
from tests.workload.programs.tiny import Lines


class Block(nn.Module):
    def __init__(self, width=32, heads=4, kv_heads=2):
        super().__init__()
        self.attn = SelfAttention(width, heads, kv_heads)
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        x = x + self.attn(x)
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class SelfAttention(nn.Module):
    def __init__(self, width, heads, kv_heads):
        super().__init__()
        self.norm, self.head = nn.RMSNorm(width, 1e-6), width // heads
        self.q, self.out = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.k, self.v = (nn.Linear(width, kv_heads * self.head, bias=False) for _ in range(2))

    def forward(self, x):
        x = self.norm(x)
        q, k, v = (each(x).unflatten(-1, (-1, self.head)).transpose(1, 2) for each in (self.q, self.k, self.v))
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(heads.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    """It returns its logits and its loss, and its head is tied to its embedding."""

    def __init__(self, width=32, vocab=40):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(vocab, width), nn.Sequential(Block(width), Block(width))

    def forward(self, x):
        logits = functional.linear(self.blocks(self.embedding(x)), self.embedding.weight)
        return logits, functional.cross_entropy(logits.flatten(0, 1), x.roll(1, 1).flatten())


def _mlp():
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8))


def _convolutions():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.Hardswish(), nn.Conv2d(8, 16, 1), nn.GroupNorm(4, 16), nn.SiLU()),
        *(nn.ConvTranspose2d(16, 8, 2, 2), nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 3, groups=2), nn.AvgPool2d(2)),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5)),
    )


def _trained_mask():
    def attend(module, x):
        heads = module.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(*heads, module.bias)

    return Lines(attend, qkv=nn.Linear(16, 48, bias=False), bias=nn.Parameter(torch.randn(1, 2, 5, 5)))


def _transformers(name):
    """These families never cast to fp32 but in the loss of a causal model, which gets no labels."""
    config = transformers.AutoConfig.for_model(**TINY[name])
    for key in (key for key, value in vars(config).items() if "drop" in key and isinstance(value, float)):
        setattr(config, key, 0.0)
    tokens = torch.randint(3, 37, (2, 9))
    more = {"labels": tokens.roll(1, 1)} if "bert" in name else {"use_cache": False}
    return getattr(transformers, config.architectures[0])._from_config(config), {"input_ids": tokens, **more}


_IMAGES = (4, 3, 16, 16)
MODELS = {
    "mlp": lambda: (_mlp(), {"input": torch.randn(24, 16)}),
    "decoder": lambda: (Decoder(), {"x": torch.randint(40, (2, 8))}),
    "convolutions": lambda: (_convolutions(), {"input": torch.randn(_IMAGES)}),
    "channels last": lambda: (
        _convolutions().to(memory_format=torch.channels_last),
        {"input": torch.randn(_IMAGES).to(memory_format=torch.channels_last)},
    ),
    "trained mask": lambda: (_trained_mask(), {"x": torch.randn(3, 5, 16)}),
    "bert": lambda: _transformers("bert-masked"),
    "gpt2": lambda: _transformers("gpt2"),
}


def built(name):
    torch.manual_seed(0)
    return MODELS[name]()


def recorded(name, dtype="bf16", **fields):
    module, keywords = built(name)
    return gemmscope.from_module(module, kwargs=keywords, mode="train", dtype=dtype, **fields)


def loss_of(returned):
    if isinstance(returned, tuple):
        return returned[1]
    if isinstance(returned, torch.Tensor):
        return returned.square().mean()
    return returned.logits.square().mean() if returned.loss is None else returned.loss


def in_float64(module, keywords):
    wide = {
        key: each.double() if torch.is_tensor(each) and each.is_floating_point() else each
        for key, each in keywords.items()
    }
    return copy.deepcopy(module).double().train(), wide


def source_values(graph, module, keywords):
    """Return the graph's sources, with the module's own values where it has any. A master starts as its weight."""
    named = dict([*module.named_parameters(), *module.named_buffers()])
    named |= {f"{name}.master": each for name, each in named.items()}
    named |= {f"input.{key}": value for key, value in keywords.items()}
    values = {}
    for name, source in graph.sources.items():
        own = named[name].detach().as_strided((source.size,), (1,), 0).clone() if name in named else None
        array = draw(source, graph.seed) if own is None else own.numpy().reshape(source.shape)
        values[name] = array.astype("float64") if array.dtype.kind == "f" else array
    return values


def replayed(graph, values):
    """Return each gradient by its parameter's name, and each source that the step updates, as it is afterwards."""
    values, origins = dict(values), {name: name for name in graph.sources}
    evaluate(NUMPY, graph.ops, values)
    for op in graph.ops:
        for output, source in op.overwrites.items():
            if op.inputs[source].name in origins:
                origins[op.outputs[output].name] = origins.pop(op.inputs[source].name)
    gradients = {name: each.select(NUMPY, values[each.name]) for name, each in graph.training.gradients.items()}
    return gradients, {origin: values[name] for name, origin in origins.items()}


def assert_close(found, wanted, name, scale=0.0):
    """A gradient that is zero but for rounding is judged against `scale`."""
    wanted = wanted.detach().double()
    miss = torch.linalg.norm(torch.as_tensor(found.copy()).reshape(wanted.shape) - wanted)
    assert miss <= 1e-9 * max(torch.linalg.norm(wanted), scale), name
