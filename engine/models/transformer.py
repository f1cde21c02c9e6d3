"""Encoder and decoder stacks.

Activations are [position, sequence, hidden], flattened to rows, and the packed projection writes each head's Q, K
and V side by side. Every (sequence, head) pair then lies one fixed stride from the next, which is all that a
strided-batched GEMM can address, so attention needs no layout copy.
"""

import math
from collections.abc import Callable

from engine.dtypes import DTYPES
from engine.graph.graph import SMALL_PARAMETER_STD, Builder, Graph
from engine.graph.ops import Gemm, LayerNorm, Layout, Softmax, Tensor
from engine.workload.transformer import Transformer

WEIGHT_STD = 0.02  # BERT's and GPT-2's initialisation


def transformer_graph(model: Transformer) -> Graph:
    build = Builder(DTYPES[model.dtype])
    pre_norm = model.norm_position == "pre"
    # A post-norm stack is fed normalised embeddings, a pre-norm one the sum of a token's and a position's.
    input_std = WEIGHT_STD * math.sqrt(2) if pre_norm else 1.0
    x = build.input("input", (model.seq_len * model.batch, model.hidden), input_std * model.input_scale)
    for index in range(model.layers):
        build.layer = f"layer{index}"
        x = _sublayer(build, model, "attn", x, _attention)
        x = _sublayer(build, model, "mlp", x, _feed_forward)
    if pre_norm:
        build.layer = "final"
        x = _norm(build, model, "norm", x)
    build.layer = "head"
    _task_head(build, model, x)
    return Graph(tuple(build.ops), model.seed, notes=("The embedding lookup is left out: the input is hidden states.",))


def _sublayer(
    build: Builder, model: Transformer, name: str, x: Tensor, body: Callable[[Builder, Transformer, Tensor], Tensor]
) -> Tensor:
    if model.norm_position == "pre":
        return build.residual(f"{name}.residual", body(build, model, _norm(build, model, f"{name}.norm", x)), x)
    return _norm(build, model, f"{name}.norm", build.residual(f"{name}.residual", body(build, model, x), x))


def _norm(build: Builder, model: Transformer, name: str, x: Tensor) -> Tensor:
    gain = build.weight(f"{name}.gain", (model.hidden,), SMALL_PARAMETER_STD, mean=1.0)
    shift = build.weight(f"{name}.shift", (model.hidden,), SMALL_PARAMETER_STD)
    return build.add(LayerNorm, name, (x, gain, shift), x.shape, eps=model.norm_eps)


def _closing_std(model: Transformer) -> float:
    """GPT-2 shrinks the projections that feed a pre-norm residual stream, so that it does not grow with depth."""
    return WEIGHT_STD / math.sqrt(2 * model.layers) if model.norm_position == "pre" else WEIGHT_STD


def _attention(build: Builder, model: Transformer, x: Tensor) -> Tensor:
    length, head_dim, pairs = model.seq_len, model.hidden // model.heads, model.batch * model.heads
    qkv = build.linear("attn.qkv", x, 3 * model.hidden, WEIGHT_STD, bias=model.bias)
    q, k, v = (Layout(pairs * 3 * head_dim, 3 * head_dim, offset=part * head_dim) for part in range(3))
    square, merged = Layout(length, length * length), Layout(pairs * head_dim, head_dim)
    scores = build.add(
        Gemm, "attn.scores", (qkv, qkv), (pairs, length, length),
        m=length, n=length, k=head_dim, batch=pairs, alpha=head_dim**-0.5, x=q, w=k, y=square,
    )  # fmt: skip
    weights = build.add(Softmax, "attn.softmax", (scores,), scores.shape, causal=model.causal)
    context = build.add(
        Gemm, "attn.context", (weights, qkv), x.shape,
        m=length, n=head_dim, k=length, batch=pairs, trans_w=True, x=square, w=v, y=merged,
    )  # fmt: skip
    return build.linear("attn.out", context, model.hidden, _closing_std(model), bias=model.bias)


def _feed_forward(build: Builder, model: Transformer, x: Tensor) -> Tensor:
    up = build.linear("mlp.up", x, model.ffn or 4 * model.hidden, WEIGHT_STD, bias=model.bias)
    activated = build.activation("mlp.act", up, model.activation)
    return build.linear("mlp.down", activated, model.hidden, _closing_std(model), bias=model.bias)


def _task_head(build: Builder, model: Transformer, x: Tensor) -> None:
    tokens = x.shape[0]
    first_tokens, last_tokens = range(model.batch), range(tokens - model.batch, tokens)
    if model.task_head == "lm" and model.vocab:
        build.linear("lm", x, model.vocab, WEIGHT_STD, bias=False, rows=last_tokens if model.logits == "last" else None)
    if model.task_head == "classifier" and model.classes:
        rows = last_tokens if model.causal else first_tokens
        build.linear("classifier", x, model.classes, WEIGHT_STD, bias=model.bias, rows=rows)
