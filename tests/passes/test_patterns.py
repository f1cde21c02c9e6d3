"""Each pattern in the ways that people write it, and the near misses that must be left to other kernels."""

import math

import pytest
import torch
from torch.nn.functional import gelu, layer_norm, linear, relu, rms_norm, scaled_dot_product_attention, silu, softmax

from tests.passes.kernel_cases import KERNEL_CASES, case_program, rotated
from tests.passes.programs import checked, function_program, kernels

X, HEADS, ANGLES = (2, 6, 16), (2, 4, 6, 16), (6, 16)
WEIGHTS = {"a": (16, 16), "b": (16, 16), "wide": (32, 16), "g": (16,), "h": (16,), "both": (32,)}
ROOT = math.sqrt(2 / math.pi)


def on(function, result):
    return function(result)


def rms(x, axis=-1, power=2):
    return x * torch.rsqrt(x.pow(power).mean(axis, keepdim=True) + 1e-6)


def centred(x, **options):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, **options) + 1e-5).sqrt()


def gated(both, order=1):
    gate, up = both.chunk(2, -1)[::order]
    return gelu(gate) * up


def scores(q, k):
    return q @ k.transpose(-1, -2)


def updated_between(m, x):
    x = x + 1
    first = linear(x, m.a)
    x[:, :2].mul_(2)
    return first * linear(x, m.b)


def updated_after_the_product(m, x, y):
    """The GEMM moves down to its residual, past an update of its input."""
    x = x.cumsum(1)
    product = linear(x, m.a)
    x[:, 1:].fill_(0)
    return product + y.cumsum(1), x


def updates_a_view_of_its_input(m, x):
    x[:, 1:3].add_(1)
    return linear(x, m.a)


RECOGNISED = {
    "a bias that is added apart": (lambda m, x: relu(x @ m.a + m.g), [X], "gemm+bias+relu"),
    "a residual before the activation": (lambda m, x: (linear(x, m.a) + x).relu_(), [X], "gemm+residual+relu"),
    "a matrix that addmm adds": (lambda m, x: torch.addmm(x, x, m.a).tanh(), [(6, 16)], "gemm+residual+tanh"),
    "a slice of a weight": (lambda m, x: linear(x[:, -1], m.wide[8:24]), [X], "gemm"),
    "a batch of products": (lambda m, x, y: x.transpose(1, 2) @ y, [X, X], "gemm"),
    "gelu by erf": (lambda m, x: on(lambda y: y * 0.5 * (1 + (y / math.sqrt(2)).erf()), x @ m.a), [X], "gemm+gelu"),
    "gelu by tanh, factored": (
        lambda m, x: on(lambda y: 0.5 * y * (1 + (ROOT * y * (1 + 0.044715 * y * y)).tanh()), x @ m.a),
        [X], "gemm+gelu_tanh",
    ),
    "silu in fp32": (lambda m, x: on(lambda y: y * y.sigmoid(), (x @ m.a).float()).bfloat16(), [X], "gemm+silu"),
    "a gate of two layers, up first": (lambda m, x: (x @ m.a) * silu(linear(x, m.b, m.g)), [X], "gemm+bias+silu+gate"),
    "a gate of two halves": (lambda m, x: gated(linear(x, m.wide)) + x, [X], "gemm+gelu+gate+residual"),
    "a gate in the second half": (lambda m, x: gated(linear(x, m.wide, m.both), -1), [X], "gemm+bias+gelu+gate"),
    "siblings": (lambda m, x: linear(x, m.a).sin() - linear(x, m.b), [X], "gemm chain"),
    "an RMS norm without a gain": (lambda m, x: rms(x), [X], "rms_norm"),
    "an RMS norm of a sum": (lambda m, x, y: rms_norm(x + y, (16,), m.g, 1e-3), [X, X], "residual+rms_norm"),
    "a layer norm by its variance": (lambda m, x: centred(x, correction=0) * m.g + m.h, [X], "layer_norm"),
    "a layer norm by its squares": (lambda m, x: m.g * rms(x - x.mean(-1, keepdim=True)), [X], "layer_norm"),
    "a layer norm in fp32": (
        lambda m, x: layer_norm(x.float(), (16,), m.g.float(), m.h.float()).bfloat16(), [X], "layer_norm",
    ),
    "a layer norm of two axes": (lambda m, x: layer_norm(x, (6, 16)), [X], "layer_norm"),
    "a norm of transposed heads": (lambda m, x: rms(x.transpose(1, 2)) * m.g, [HEADS], "rms_norm"),
    "rotary embedding": (lambda m, x, cos, sin: rotated(x, cos, sin), [HEADS, ANGLES, ANGLES], "rotary"),
    "rotary embedding with positions before heads": (
        lambda m, x, cos, sin: rotated(x, cos[:, None], sin[:, None]) + 1, [(2, 6, 4, 16), ANGLES, ANGLES],
        "rotary add",
    ),
    "rotary embedding in fp32": (
        lambda m, x, angles: rotated(x.float(), angles.float().cos(), angles.float().sin()).bfloat16(),
        [HEADS, ANGLES], "copy copy cos sin rotary",
    ),
    "attention of three axes": (lambda m, q, k, v: softmax(scores(q, k) / 4, -1) @ v, [X] * 3, "attention"),
    "attention with a scaled query and a filled mask": (
        lambda m, q, k, hidden: softmax(scores(q * 0.3, k).masked_fill(hidden, -math.inf), -1) @ k,
        [HEADS, HEADS, torch.eye(6, dtype=torch.bool)], "where attention",
    ),
    "attention with positions before sequences": (
        lambda m, x: scaled_dot_product_attention(*[x.permute(1, 2, 0, 3)] * 3), [HEADS], "attention",
    ),
    "PyTorch's unfused attention, with a query that sees no key": (
        lambda m, q, k, seen: scaled_dot_product_attention(q[0], k[0], k[1], seen),
        [HEADS, HEADS, torch.ones(6, 6, dtype=torch.bool).tril(-1)], "where attention",
    ),
    "a chain through views": (lambda m, x, y: (x * m.g).view(12, 16).exp() - y.T[:, :1], [X, (3, 12)], "chain"),
}  # fmt: skip

NEAR_MISSES = {
    "a scaled addmm": (lambda m, x: torch.addmm(m.g, x, m.a, alpha=2), [(6, 16)], "torch.addmm"),
    "a bias of each row": (lambda m, x: x @ m.a + m.g[:, None], [(16, 16)], "gemm add"),
    "a transposed residual": (lambda m, x: x @ m.a + x.T, [(16, 16)], "gemm torch.add"),
    "a scaled residual": (lambda m, x: torch.add(x @ m.a, x, alpha=2), [X], "gemm chain"),
    "a product that is returned too": (lambda m, x: on(lambda y: (y, relu(y)), x @ m.a), [X], "gemm relu"),
    "a product in another dtype": (lambda m, x: x.float() @ m.a.float(), [X], "copy copy torch.mm"),
    "gelu with another constant": (
        lambda m, x: on(lambda y: y * 0.5 * (1 + (y * 0.7071).erf()), x @ m.a), [X], "gemm chain",
    ),
    "a sigmoid of something else": (lambda m, x: on(lambda y: y * (1.702 * y).sigmoid(), x @ m.a), [X], "gemm chain"),
    "a gate of alternate columns": (
        lambda m, x: on(lambda y: silu(y[..., ::2]) * y[..., 1::2], linear(x, m.wide)), [X], "gemm chain",
    ),
    "siblings that are returned": (lambda m, x: (x @ m.a, x @ m.b), [X], "gemm gemm"),
    "siblings with their own epilogues": (
        lambda m, x: relu(x @ m.a).maximum(gelu(x @ m.b)), [X], "gemm+relu gemm+gelu maximum",
    ),
    "an input that changes between siblings": (updated_between, [X], "add gemm torch.mul_ gemm multiply"),
    "an input that changes after its GEMM": (
        updated_after_the_product, [X, X], "torch.cumsum copy torch.fill_ torch.cumsum gemm+residual",
    ),
    "an update of a part of an input": (updates_a_view_of_its_input, [X], "copy torch.add_ gemm"),
    "a norm of another axis": (lambda m, x: rms(x, 1), [X], "multiply torch.mean chain"),
    "a norm of fourth powers": (lambda m, x: rms(x, power=4), [X], "power torch.mean chain"),
    "an unbiased variance": (lambda m, x: centred(x), [X], "torch.mean torch.var chain"),
    "another tensor's root mean square": (
        lambda m, x, y: y * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(), [X, X], "multiply torch.mean chain",
    ),
    "statistics that are returned": (
        lambda m, x: torch.native_layer_norm(x, (16,), m.g, m.h, 1e-5)[:2], [X], "torch.layer_norm",
    ),
    "a rotation the other way": (
        lambda m, x, cos, sin: x * cos + torch.cat((x[..., 8:], -x[..., :8]), -1) * sin,
        [HEADS, ANGLES, ANGLES], "negative torch.cat chain",
    ),
    "angles for each head": (lambda m, x, cos: rotated(x, cos, cos), [HEADS, (4, 6, 16)], "negative torch.cat chain"),
    "a causal mask over more keys than queries": (
        lambda m, x: scaled_dot_product_attention(x[:, :, :3], x, x, is_causal=True), [HEADS], "torch.attention",
    ),
    "attention in fp32 that stays so": (
        lambda m, x: softmax(scores(x.float(), x.float()), -1) @ x.float(), [HEADS],
        "copy copy torch.bmm torch.softmax copy torch.bmm",
    ),
    "weights that are returned": (
        lambda m, x: on(lambda weights: (weights @ x, weights), softmax(scores(x, x), -1)),
        [X], "gemm torch.softmax gemm",
    ),
    "a softmax over the queries": (lambda m, x: softmax(scores(x, x), 1) @ x, [X], "gemm torch.softmax gemm"),
    "a scale after the mask": (
        lambda m, x, mask: softmax((scores(x, x) + mask) * 0.1, -1) @ x, [X, (6, 6)], "gemm chain torch.softmax gemm",
    ),
    "a value that two chains read": (lambda m, x: on(lambda y: (y + 1, y * 2), x.exp()), [X], "exp add multiply"),
    "a cast that is there to round": (lambda m, x: (x.float() * 3).half().float() + 1, [X], "multiply add"),
    "floats that become integers": (lambda m, x: (x / 3).long(), [X], "torch.div torch._to_copy"),
}  # fmt: skip


@pytest.mark.parametrize("name", RECOGNISED | NEAR_MISSES)
def test_a_function_keeps_its_values_in_these_kernels(name):
    function, inputs, expected = (RECOGNISED | NEAR_MISSES)[name]
    assert " ".join(kernels(checked(function_program(function, *inputs, **WEIGHTS)))) == expected


@pytest.mark.parametrize("name", KERNEL_CASES)
def test_the_gpu_tests_programs_are_all_ours(name):
    assert not [each for each in kernels(checked(case_program(name))) if each.startswith("torch.")]
