"""Attention is built from projections, batched GEMMs and a softmax.

The packed projection writes, for each KV head, its queries, its key and its value side by side. Over rows of
[position, sequence], every (sequence, KV head) pair then lies one fixed stride from the next, which is all that a
strided-batched GEMM can address. So a part is copied only to be normalised, rotated or cached, or to stack a group's
queries into one matrix, which is how grouped attention reads each K and V once. Training also copies V beside a
rotated Q and K, so that the backward pass does not keep the whole projection for it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from engine.base.arrays import Layout
from engine.base.training_fields import TRAIN
from engine.graph.tensor import Tensor
from engine.ops.expand_cache import ExpandCache
from engine.ops.gemm import Gemm
from engine.ops.heads import Columns, Heads, MergeHeads
from engine.ops.softmax import Softmax
from engine.workload.models.stack import WEIGHT_STD, Stack
from engine.workload.models.tables import Alibi, Angles, BucketedBias
from engine.workload.transformer import Rope


@dataclass(frozen=True)
class Matrices:
    """The tensor holds a matrix of `width` columns for each pair of a sequence and a KV head."""

    tensor: Tensor
    layout: Layout
    width: int


def in_rows(stack: Stack, packed: Tensor, heads: int, columns: Columns) -> Matrices:
    """Return the heads' matrices where a projection left them."""
    layout = Layout(stack.model.batch * heads * columns.stride, columns.stride, columns.offset)
    return Matrices(packed, layout, columns.width)


def by_head(tensor: Tensor, group: int = 1) -> Matrices:
    """Return the matrices of a [sequence, head, position, width] tensor, with `group` heads stacked in each."""
    _, _, positions, width = tensor.shape
    return Matrices(tensor, Layout(width, group * positions * width), width)


def past(stack: Stack, name: str, heads: int, positions: int, width: int) -> Tensor:
    shape = (stack.model.batch, heads, positions, width)
    return stack.build.input(f"{name}.past", shape, WEIGHT_STD * math.sqrt(stack.model.hidden), cache="past")


def split_heads(
    stack: Stack,
    name: str,
    heads: int,
    *parts: tuple[Tensor, Columns],
    norm: tuple[Tensor, ...] = (),
    rope: Rope | None = None,
    cache: Literal["new", "past"] | None = None,
    window: int | None = None,
) -> Tensor:
    """Copy a body and any tail to [sequence, head, position, width]. RoPE rotates the tail, or else the body's
    start."""
    model, width = stack.model, sum(columns.width for _, columns in parts)
    inputs = [*(tensor for tensor, _ in parts), *norm]
    fields: dict[str, Any] = dict(zip(("body", "tail"), (columns for _, columns in parts), strict=False))
    if norm:
        fields |= {"norm": model.norm, "eps": model.norm_eps}
    if rope:
        dims = rope.dims or width
        table = "rope" if rope == model.rope else "window_rope"
        inputs.append(stack.table(table, (stack.queries, dims), Angles(rope, dims, model.first_position)))
        fields["rotated"] = range(width - dims, width) if len(parts) > 1 else range(dims)
    if cache == "past":
        inputs.append(replace(past(stack, name, heads, stack.keys(window), width), dtype=stack.cache_dtype))
    shape = (model.batch, heads, stack.keys(window) if cache == "past" else stack.queries, width)
    return stack.build.add(
        Heads, name, tuple(inputs), shape, cache, dtype=stack.cache_dtype if cache else None,
        sequences=model.batch, heads=heads, length=stack.queries, **fields,
    )  # fmt: skip


def _expanded(stack: Stack, qkv: tuple[Matrices, ...]) -> tuple[Matrices, ...]:
    """Return the matrices with any cache in FP8 expanded. Latent attention's K and V are one tensor."""
    build, caches = stack.build, {each.tensor.name: each.tensor for each in qkv if each.tensor.dtype.scales}
    wide = {
        name: build.add(
            ExpandCache, f"{name.removeprefix(build.layer)}.expand", (cache,), dtype=build.dtype,
            fused_name=f"{build.layer}.attn.scores",
        )
        for name, cache in caches.items()
    }  # fmt: skip
    return tuple(replace(each, tensor=wide.get(each.tensor.name, each.tensor)) for each in qkv)


def attend(
    stack: Stack, name: str, qkv: tuple[Matrices, ...], kv_heads: int, keys: int, *extras: Tensor, **masking: Any
) -> Tensor:
    """Return a row of all heads' contexts for each token. `extras` and `masking` go to the softmax."""
    build, model, (q, k, v) = stack.build, stack.model, qkv
    heads, queries, pairs = stack.share(model.heads), stack.queries, model.batch * kv_heads
    rows = heads // kv_heads * queries
    square = Layout(keys, rows * keys)
    scores = build.add(
        Gemm, f"{name}.scores", (q.tensor, k.tensor), (model.batch * heads, queries, keys),
        m=rows, n=keys, k=q.width, batch=pairs, alpha=model.attention_scale or model.head_width**-0.5,
        x=q.layout, w=k.layout, y=square,
    )  # fmt: skip
    weights = build.add(Softmax, f"{name}.softmax", (scores, *extras), heads=heads, **masking)
    merged = (stack.tokens, heads * v.width)
    needs_merge = heads > kv_heads and queries > 1  # a group's rows are not evenly spaced among the tokens' rows
    context = build.add(
        Gemm, f"{name}.context", (weights, v.tensor), (*scores.shape[:2], v.width) if needs_merge else merged,
        m=rows, n=v.width, k=keys, batch=pairs, trans_w=True, x=square, w=v.layout,
        y=Layout(v.width, rows * v.width) if heads > kv_heads else Layout(pairs * v.width, v.width),
    )  # fmt: skip
    if not needs_merge:
        return context
    return build.add(
        MergeHeads, f"{name}.merge", (context,), merged,
        sequences=queries, heads=1, length=model.batch * heads, body=Columns(v.width),
    )  # fmt: skip


def attend_to_self(stack: Stack, qkv: tuple[Matrices, ...], kv_heads: int, window: int | None) -> Tensor:
    model, keys, extras = stack.model, stack.keys(window), []
    heads = stack.share(model.heads)
    if model.relative_bias or model.alibi:
        shape = (heads, stack.queries, keys)
        table = BucketedBias(model.relative_bias, shape, model.causal) if model.relative_bias else Alibi(shape)
        extras.append(stack.table("position_bias" if keys == stack.keys(None) else "window_bias", shape, table))
    if model.sinks:
        extras.append(stack.build.weight("attn.sinks", (heads,), 1.0))
    return attend(
        stack, "attn", _expanded(stack, qkv), kv_heads, keys, *extras,
        causal=model.causal, window=window if window and window < keys else None, softcap=model.softcap,
        biased=bool(model.relative_bias or model.alibi), sinks=model.sinks,
    )  # fmt: skip


def self_attention(stack: Stack, x: Tensor, window: int | None) -> Tensor:
    model, width = stack.model, stack.model.head_width
    heads, kv_heads = stack.share(model.heads), stack.share(model.kv_heads or model.heads)
    group, rope = heads // kv_heads, (window and model.window_rope) or model.rope
    stride = (group + 2) * width
    packed = stack.linear("attn.qkv", x, kv_heads * stride, model.qkv_bias)
    cache = stack.cache(window, 2 * kv_heads * width)
    frees_packed = model.mode == TRAIN and rope and not model.qk_norm  # a norm's gradient reads it again

    is_cached_apart = model.has_fp8_cache and model.mode == "prefill"  # a prompt attends to its own K and V unrounded

    def columns_of(name: str) -> Columns:
        return Columns(width, {"q": 0, "k": group, "v": group + 1}[name] * width, stride, group if name == "q" else 1)

    def copied(name: str, suffix: str = "", cache: Literal["new", "past"] | None = None) -> Tensor:
        is_normed, columns = model.qk_norm and name != "v", columns_of(name)
        return split_heads(
            stack, f"attn.{name}{suffix}", kv_heads * columns.group, (packed, columns),
            norm=stack.build.norm_weights(f"attn.{name}.norm", width, model.norm) if is_normed else (),
            rope=None if name == "v" else rope, cache=cache, window=window,
        )  # fmt: skip

    def part(name: str) -> Matrices:
        is_changed, is_cached = name != "v" and (rope or model.qk_norm), name != "q" and not is_cached_apart
        if not (is_changed or frees_packed or (name == "q" and group > 1) or (is_cached and model.keeps_cache)):
            return in_rows(stack, packed, kv_heads, columns_of(name))
        return by_head(copied(name, cache=cache if is_cached else None), columns_of(name).group)

    qkv = tuple(map(part, "qkv"))
    for name in "kv" if is_cached_apart and cache else ():
        copied(name, "_cache", cache)
    context = attend_to_self(stack, qkv, kv_heads, window)
    return stack.out_projection("attn.out", context, model.out_bias)


def cross_attention(stack: Stack, x: Tensor, encoded: Tensor | None, keys: int) -> Tensor:
    """In decoding `encoded` is None, since its keys and values were cached with the prompt."""
    build, model = stack.build, stack.model
    heads, width = stack.share(model.heads), model.head_width
    q = in_rows(stack, stack.linear("cross.q", x, heads * width, model.qkv_bias), heads, Columns(width, 0, width))
    if encoded:
        packed = stack.linear("cross.kv", encoded, 2 * heads * width, model.qkv_bias)
        k, v = (in_rows(stack, packed, heads, Columns(width, offset, 2 * width)) for offset in (0, width))
    else:
        k, v = (by_head(past(stack, f"cross.{name}", heads, keys, width)) for name in "kv")
        stack.idle().linear("cross.kv", x, 2 * heads * width, model.qkv_bias)
    if model.keeps_cache:
        build.deployment.layer_cache_bytes[build.layer] += 2 * model.batch * heads * keys * width * build.dtype.itemsize
    return stack.out_projection(
        "cross.out", attend(stack, "cross", (q, k, v), heads, keys, causal=False), model.out_bias
    )
