"""DeepSeek's latent attention caches one compressed vector and one rotated key for each token.

A prompt's vectors are expanded into every head's keys and values. In decoding, the expansion is applied to the one
query and to its context instead, so all heads attend to the cache as it lies. Serving stacks do the same.
"""

from engine.base.arrays import Layout
from engine.graph.tensor import Tensor
from engine.ops.gemm import Gemm
from engine.ops.heads import Columns, Heads
from engine.workload.models.attention import Matrices, attend_to_self, by_head, in_rows, split_heads
from engine.workload.models.stack import WEIGHT_STD, Stack


def latent_attention(stack: Stack, x: Tensor, window: int | None) -> Tensor:
    build, model = stack.build, stack.model
    latent, rope = model.latent, (window and model.window_rope) or model.rope
    assert latent and rope and rope.dims
    heads, width, rank = stack.share(model.heads), model.head_width, latent.kv_rank
    nope_dims = width - rope.dims

    # One GEMM gives the queries or their compressed vector, then the KV vector, then the key that RoPE rotates.
    q_width = latent.q_rank or heads * width
    packed = q = stack.linear("attn.down", x, q_width + rank + rope.dims, model.qkv_bias)
    vector, rope_key = (packed, Columns(rank, q_width)), (packed, Columns(rope.dims, q_width + rank))
    kv_norm = build.norm_weights("attn.kv_norm", rank, model.norm)
    if latent.q_rank:
        q_norm = build.norm_weights("attn.q_norm", q_width, model.norm)
        q = _normalised(stack, "attn.q_norm", packed, Columns(q_width), q_norm)
    if model.mode != "decode":
        normalised = _normalised(stack, "attn.kv_norm", *vector, kv_norm)
    if model.keeps_cache:
        kept = stack.cache(window, rank + rope.dims)
        cache = split_heads(
            stack, "attn.latent", 1, vector, rope_key, norm=kv_norm, rope=rope, cache=kept, window=window
        )
    if latent.q_rank:
        q = stack.linear("attn.q_up", q, heads * width, bias=False)
    rope_query, stride = (q, Columns(rope.dims, nope_dims, width)), nope_dims + latent.value_dim

    if model.mode != "decode":
        kv = stack.linear("attn.kv_up", normalised, heads * stride, bias=False)
        queries = split_heads(stack, "attn.q", heads, (q, Columns(nope_dims, 0, width)), rope_query, rope=rope)
        keys = split_heads(stack, "attn.k", heads, (kv, Columns(nope_dims, 0, stride)), rope_key, rope=rope)
        values = in_rows(stack, kv, heads, Columns(latent.value_dim, nope_dims, stride))
        context = attend_to_self(stack, (by_head(queries), by_head(keys), values), heads, window)
        return stack.out_projection("attn.out", context, model.out_bias)

    expansion = build.weight("attn.kv_up.weight", (heads * stride, rank), WEIGHT_STD)
    absorbed = build.add(
        Gemm, "attn.k_up", (q, expansion), (model.batch, heads * rank),
        m=model.batch, n=rank, k=nope_dims, batch=heads, trans_w=True,
        x=Layout(q.shape[-1], width), w=Layout(rank, stride * rank), y=Layout(heads * rank, rank),
    )  # fmt: skip
    queries = split_heads(stack, "attn.q", heads, (absorbed, Columns(rank, 0, rank)), rope_query, rope=rope)
    qkv = (by_head(queries, heads), by_head(cache), Matrices(cache, by_head(cache).layout, rank))
    context = build.add(
        Gemm, "attn.v_up", (attend_to_self(stack, qkv, 1, window), expansion), (model.batch, heads * latent.value_dim),
        m=model.batch, n=latent.value_dim, k=rank, batch=heads, x=Layout(heads * rank, rank),
        w=Layout(rank, stride * rank, nope_dims * rank), y=Layout(heads * latent.value_dim, latent.value_dim),
    )  # fmt: skip
    return stack.out_projection("attn.out", context, model.out_bias)


def _normalised(stack: Stack, name: str, packed: Tensor, columns: Columns, weights: tuple[Tensor, ...]) -> Tensor:
    """Normalise some of each row's columns, and keep the rows in their order."""
    return stack.build.add(
        Heads, name, (packed, *weights), (stack.tokens, columns.width),
        sequences=stack.tokens, heads=1, length=1, body=columns, norm=stack.model.norm, eps=stack.model.norm_eps,
    )  # fmt: skip
