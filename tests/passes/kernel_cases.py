"""Programs that between them have every kernel, and every form of one, that only a recorded program launches."""

import torch
from torch.nn import functional

from engine.passes.precision import decompose
from engine.plan.planner import Target, make_plan
from tests.passes.programs import function_program


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _heads(x, width=64):
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


def _attention(is_causal):
    def function(m, x):
        q, k, v = (_heads(functional.linear(x, w)) for w in (m.q, m.k, m.v))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal).transpose(1, 2).flatten(2)

    return function


def _cross_attention(m, x, memory):
    """The queries are contiguous, and the keys and values lie side by side in their tokens' rows."""
    return functional.scaled_dot_product_attention(x, *map(_heads, memory.chunk(2, -1)))


def _grouped_rotary(m, x, cos, sin):
    q, k, v = (_heads(functional.linear(x, w)) for w in (m.q, m.k, m.v))
    q = rotated(functional.rms_norm(q, (64,), m.gain, 1e-6), cos, sin)
    k, v = rotated(k, cos, sin).contiguous(), v.contiguous()
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), k, v


def _partial_rotary(m, x, cos, sin):
    x = _heads(x, 24)
    return torch.cat((rotated(x[..., :6], cos, sin), x[..., 6:]), -1).contiguous()


def _masked(m, x, mask):
    return functional.scaled_dot_product_attention(*map(_heads, x.chunk(3, -1)), attn_mask=mask)


def _functions(m, x, y, truths, counts):
    positive = x.abs() + 1
    first = (positive.log() + positive.sqrt() * positive.rsqrt() - (x / 4).exp() + positive.pow(1.5)) / m.row.sigmoid()
    second = torch.where(truths, functional.mish(y) + y.erf(), functional.hardswish(y) - functional.gelu(y) * counts)
    return first, second, (x.sin() + x.cos()).masked_fill(x > 0, -2).float() * y[:, :1].tanh()


def _strided(m, x, y):
    return functional.silu(x[:, 1:36] * y.T).clamp(-0.5, 1.5), x[:, 2:38].relu() + 1


_QKV = dict.fromkeys("qkv", (192, 32))
_GROUPED = {"q": (256, 32), "k": (128, 32), "v": (128, 32), "gain": (64,)}
_TRUTHS = torch.arange(3 * 72 * 72).reshape(3, 1, 72, 72) % 3 > 0
_CASES = {
    "packed attention": (_attention(False), [(3, 200, 32)], _QKV),
    "causal attention": (_attention(True), [(2, 333, 32)], _QKV),
    "cross attention": (_cross_attention, [(2, 3, 70, 64), (2, 150, 384)], {}),
    "rotary by position": (_grouped_rotary, [(2, 72, 32), (72, 64), (72, 64)], _GROUPED),
    "rotary by token": (_grouped_rotary, [(3, 40, 32), (3, 1, 40, 64), (3, 1, 40, 64)], _GROUPED),
    "partial rotary": (_partial_rotary, [(2, 9, 72), (9, 6), (9, 6)], {}),
    "mask by sequence": (_masked, [(3, 72, 384), _TRUTHS], {}),
    "queries that see no key": (
        lambda m, x, mask: _masked(m, x, mask.expand(-1, -1, -1, 72)),
        [(3, 72, 384), _TRUTHS[..., 1:2].clone() ^ (torch.arange(72)[:, None] < 9)],
        {},
    ),
    "bias by head": (_masked, [(3, 72, 384), (3, 2, 72, 72)], {}),
    "functions": (
        _functions,
        [(37, 40), (37, 40), torch.arange(40) % 2 > 0, torch.arange(37 * 40).reshape(37, 40) % 5],
        {"row": (40,)},
    ),
    "strides": (_strided, [(19, 40), (35, 19)], {}),
}
KERNEL_CASES = list(_CASES)


def case_program(name, dtype=torch.float16):
    function, inputs, weights = _CASES[name]
    return function_program(function, *inputs, dtype=dtype, **weights)


def case_plans(graph):
    """Return the plans with attention unfused, on cuDNN, and on our kernel where that suits. cuBLAS has the GEMMs."""

    def cost(steps):
        return [{None: 0, "cublas": 1}.get(step.backend, 9) for step in steps]

    strategies = (("cublas", "none"), ("cublas", "full"), ("best", "full"))
    return [make_plan(graph, backend, fusion, Target(90), cost) for backend, fusion in strategies]


def case_graph(name, dtype=torch.float16):
    return decompose(case_program(name, dtype))
