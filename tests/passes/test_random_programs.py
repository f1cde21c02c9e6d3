"""Seeded mixtures of every pattern with views, updates in place and extra readers keep PyTorch's values."""

import random

import pytest
import torch
from torch.nn.functional import gelu, layer_norm, linear, scaled_dot_product_attention, silu

from tests.helpers import case
from tests.passes.kernel_cases import rotated
from tests.passes.programs import checked, function_program

WEIGHTS = {"a": (16, 16), "b": (16, 16), "wide": (32, 16), "g": (16,), "h": (16,), "cos": (4, 8), "sin": (4, 8)}


def heads(x):
    return x.unflatten(-1, (2, 8)).transpose(1, 2)


def tokens(x):
    return x.transpose(1, 2).flatten(2)


def spelled_attention(q, k, v, mask):
    return (q @ k.transpose(2, 3) * 0.3 + mask).softmax(-1) @ v


STEPS = (
    lambda m, x, y, z: linear(x, m.a, m.g),
    lambda m, x, y, z: x @ m.b,
    lambda m, x, y, z: x @ m.a + y,
    lambda m, x, y, z: silu(linear(x, m.a)) * linear(x, m.b, m.h),
    lambda m, x, y, z: linear(x, m.wide)[..., 16:],
    lambda m, x, y, z: (lambda both: gelu(both[..., 16:]) * both[..., :16])(linear(x, m.wide)),
    lambda m, x, y, z: x + y,
    lambda m, x, y, z: x + m.g,
    lambda m, x, y, z: x * m.h,
    lambda m, x, y, z: x * y.sigmoid(),
    lambda m, x, y, z: x - y[:, :1],
    lambda m, x, y, z: gelu(x),
    lambda m, x, y, z: x.relu_(),
    lambda m, x, y, z: x.add_(y.tanh()),
    lambda m, x, y, z: x.copy_(y * 0.5),
    lambda m, x, y, z: (x[:, 1:].mul_(0.5), x)[1],
    lambda m, x, y, z: x.transpose(0, 1),
    lambda m, x, y, z: x.contiguous(),
    lambda m, x, y, z: x.reshape(16, 16).T.unflatten(0, (4, 4)),
    lambda m, x, y, z: x.float().bfloat16(),
    lambda m, x, y, z: layer_norm(x, (16,), m.g, m.h),
    lambda m, x, y, z: x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt(),
    lambda m, x, y, z: tokens(rotated(heads(x), m.cos, m.sin)),
    lambda m, x, y, z: tokens(scaled_dot_product_attention(heads(x), heads(y), heads(z), is_causal=True)),
    lambda m, x, y, z: tokens(scaled_dot_product_attention(heads(x @ m.a), heads(x @ m.b), heads(y))),
    lambda m, x, y, z: tokens(spelled_attention(heads(x), heads(y), heads(z), y[:, None, :, :4])),
    lambda m, x, y, z: x @ y.transpose(1, 2) @ z / 16,
)


def random_program(seed):
    def function(module, *values):
        choices, values = random.Random(seed), list(values)
        for _ in range(10):
            operands = [values[-1] if choices.random() < 0.6 else choices.choice(values), *choices.choices(values, k=2)]
            values.append(choices.choice(STEPS)(module, *operands))
        return values[-1] * 1, *choices.choices(values[2:], k=2)

    return function_program(function, (4, 4, 16), (4, 4, 16), dtype=torch.bfloat16, **WEIGHTS)


@pytest.mark.parametrize("seed", [case(seed, slow=seed >= 24) for seed in range(200)])
def test_a_random_program_keeps_its_values(seed):
    checked(random_program(seed))
