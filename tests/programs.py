"""A small decoder with the usual faults of PyTorch code, for the tests of everything that reads a program's result."""

from functools import cache

import pytest

import gemmscope

torch = pytest.importorskip("torch")
nn = torch.nn

BLOCKS, WIDTH, VOCAB = 3, 512, 50257


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 4 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = Norm(), Mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Decoder(nn.Module):
    def __init__(self, vocab):
        super().__init__()
        self.layers, self.lm_head = nn.ModuleList(Block() for _ in range(BLOCKS)), nn.Linear(WIDTH, vocab, bias=False)

    def forward(self, x):
        x = torch.special.i0e(x)  # which gemmscope does not know
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(x)


@cache
def decoder(tokens=8192, vocab=1024, dtype=torch.bfloat16):
    with torch.device("meta"):
        return gemmscope.from_module(Decoder(vocab).to(dtype), torch.empty(tokens, WIDTH, dtype=dtype))


@cache
def predicted(tokens=8192, vocab=1024, error=False):
    return gemmscope.profile(decoder(tokens, vocab), device="h100", error=error)
