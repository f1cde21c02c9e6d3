"""This builds encoder and decoder stacks, with their inputs and heads. Activations are rows of [position, sequence]."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from engine.base.dtypes import DTYPES
from engine.base.units import size_text
from engine.graph.graph import Graph
from engine.graph.tensor import Tensor
from engine.ops.builder import SMALL_PARAMETER_STD, Builder
from engine.ops.collective import GatherColumns
from engine.ops.embed import Embed
from engine.ops.lookup import Lookup
from engine.ops.window import Window
from engine.workload.models.attention import cross_attention, self_attention
from engine.workload.models.feed_forward import dense, mixture, routing_note
from engine.workload.models.latent_attention import latent_attention
from engine.workload.models.stack import WEIGHT_STD, Stack
from engine.workload.transformer import LM_HEAD, TOKEN_TABLE, Encoder, Patches, Transformer

Sublayer = Callable[[Tensor], Tensor]


def transformer_graph(model: Transformer, rank: int | None = None) -> Graph:
    """Return all the layers of the rank that has this place in a stage, or else of the busiest."""
    build = Builder(model.activation_dtype)
    stack, cross = Stack(build, model, rank=rank), None
    if model.encoder:
        encoded = _encode(build, model, model.encoder)
        cross = partial(cross_attention, stack, encoded=encoded, keys=model.encoder.seq_len or model.length)
    x = _blocks(stack, _patches(stack, model.patches) if model.patches else _hidden_states(stack), cross)
    if model.embedding_width:
        build.layer = "final"
        x = stack.linear("project_out", x, model.embedding_width, bias=False)
    _task_head(stack, x)
    build.deployment.tokens = None if model.patches else stack.tokens
    build.deployment.embedding = _token_table(stack)
    own_logits = build.ops[-1].inputs if isinstance(build.ops[-1], GatherColumns) else ()
    return build.graph(model.seed, *_notes(stack), outputs=own_logits)


def _token_table(stack: Stack) -> Tensor | None:
    model = stack.model
    if not model.vocab:
        return None
    name = f"{LM_HEAD}.weight" if model.ties_head and model.pipeline_parallel == 1 else TOKEN_TABLE
    shape = (stack.share(model.vocab), model.embedding_width or model.hidden)
    return Tensor(name, shape, stack.build.dtype, is_weight=True, std=WEIGHT_STD)


def _notes(stack: Stack) -> Iterator[str]:
    model, own = stack.model, stack.model.activation_dtype
    if not model.patches and not (model.trains and model.vocab):
        why = ", as there is no vocab" if model.trains else ""
        yield f"The embedding lookup is left out{why}: the input is hidden states."
    if model.quantisation and not model.own_quantisation:
        yield "The checkpoint is quantised; here its weights have the workload's dtype."
    if model.kv_dtype == "fp8" and not model.keeps_cache:
        yield f"kv_dtype has no effect, since only prefill and decode keep a cache, and the mode is {model.mode}."
    elif model.has_fp8_cache and model.mode == "prefill":
        yield "The cache is written in FP8, but the prompt attends to its keys unrounded; mode: decode has the error."
    elif (asked := DTYPES.get(model.kv_dtype or "")) and not asked.scales and asked.stored_as != own.stored_as:
        yield f"kv_dtype is {asked.name}, but the cache is in {own.name}: unless it is fp8, it follows the activations."
    if model.trains and model.relative_bias:
        yield "The relative position bias is not trained."
    if model.encoder and model.mode == "decode":
        yield "The encoder does not run in a decoding step: its keys and values are in the cache."
    if model.experts and set(range(model.layers)) - set(model.experts.dense_layers):
        yield routing_note(stack, model.experts)
    if model.alibi:
        elements = stack.share(model.heads) * stack.queries * stack.keys(None)
        yield (
            f"ALiBi is read from a table of {size_text(elements * stack.build.dtype.itemsize)}, which counts among "
            "the activations and in attention's traffic. A kernel that computes it needs neither."
        )


def _encode(build: Builder, model: Transformer, encoder: Encoder) -> Tensor | None:
    sizes = encoder.model_dump(exclude={"mel_bins"}, exclude_none=True)
    unlike_decoder = {
        "mode": model.mode if model.trains else "forward",
        "causal": False,
        "window": None,
        "alibi": False,
    }
    has_run = model.mode == "decode"
    stack = Stack(build.idle() if has_run else build, model.model_copy(update=sizes | unlike_decoder), "encoder.")
    encoded = _blocks(stack, _audio(stack, encoder.mel_bins) if encoder.mel_bins else _hidden_states(stack), None)
    return None if has_run else stack.replicated("output", encoded)


def _hidden_states(stack: Stack) -> Tensor:
    """A post-norm stack is fed normalised embeddings, a pre-norm one the sum of a token's and a position's."""
    build, model = stack.build, stack.model
    std = WEIGHT_STD * math.sqrt(2) if model.norm_position == "pre" else 1.0
    build.layer, width = "", model.embedding_width or model.hidden
    x = build.input(f"{stack.prefix}input", (stack.tokens, width), std * model.input_scale)
    build.layer = f"{stack.prefix}embed"
    if model.trains and (table := _token_table(stack)):
        x = _looked_up(stack, table)
    return stack.linear("project_in", x, model.hidden, bias=False) if model.embedding_width else x


def _looked_up(stack: Stack, table: Tensor) -> Tensor:
    """A model that has no other way to tell positions learns a vector for each."""
    build, model, (vocab, width) = stack.build, stack.model, table.shape
    inputs = [table, build.indices("tokens", (model.length, model.batch), vocab)]
    if not (model.rope or model.alibi or model.relative_bias):
        inputs.append(build.weight("positions.weight", (model.length, width), WEIGHT_STD))
    x = stack.summed("lookup", build.add(Lookup, "lookup", tuple(inputs)))
    return stack.norm("norm", x) if model.norm_position == "post" else x


def _patches(stack: Stack, patches: Patches) -> Tensor:
    build, model = stack.build, stack.model
    images = build.input("input", (model.batch, *patches.image, patches.channels), model.input_scale)
    build.layer = "embed"
    features = build.convolution("patches", images, model.hidden, Window(patches.size, patches.size), gain=1.0)
    return _positioned(stack, features, build.weight("class_token", (model.hidden,), SMALL_PARAMETER_STD))


def _audio(stack: Stack, mel_bins: int) -> Tensor:
    build, model = stack.build, stack.model
    x = build.input("encoder.input", (model.batch, 1, 2 * model.length, mel_bins), model.input_scale)
    build.layer = "encoder.embed"
    for stride in (1, 2):
        x = build.convolution(f"conv{stride}", x, model.hidden, Window((1, 3), (1, stride), (0, 1)), math.sqrt(2))
        x = build.activation(f"conv{stride}.act", x, "gelu")
    return _positioned(stack, x)


def _positioned(stack: Stack, features: Tensor, *class_token: Tensor) -> Tensor:
    model = stack.model
    positions = stack.build.weight("positions.weight", (model.length, model.hidden), SMALL_PARAMETER_STD)
    return stack.build.add(Embed, "positions", (features, positions, *class_token))


def _blocks(stack: Stack, x: Tensor, cross: Sublayer | None) -> Tensor:
    build, model = stack.build, stack.model
    for index in range(model.layers):
        build.layer = f"{stack.prefix}layer{index}"
        window = model.window if model.window_pattern[index % len(model.window_pattern)] else None
        attention: Sublayer = partial(latent_attention if model.latent else self_attention, stack, window=window)
        mlp: Sublayer = partial(dense, stack)
        if model.experts and index not in model.experts.dense_layers:
            mlp = partial(mixture, stack, experts=model.experts)
        if model.parallel != "none":
            x = _parallel_block(stack, x, attention, mlp)
            continue
        for name, body in (("attn", attention), ("cross", cross), ("mlp", mlp)):
            x = _sublayer(stack, name, x, body) if body else x
    build.layer = f"{stack.prefix}final"
    return x if model.norm_position == "post" else stack.norm("norm", x)


def _sublayer(stack: Stack, name: str, x: Tensor, body: Sublayer) -> Tensor:
    position = stack.model.norm_position
    normalised = x if position == "post" else stack.norm(f"{name}.norm", x)
    y = stack.summed(name, body(stack.replicated(f"{name}.input", normalised)))
    y = stack.build.residual(f"{name}.residual", stack.norm(f"{name}.out_norm", y) if position == "both" else y, x)
    return stack.norm(f"{name}.norm", y) if position == "post" else y


def _parallel_block(stack: Stack, x: Tensor, attention: Sublayer, mlp: Sublayer) -> Tensor:
    normalised = mlp_input = stack.replicated("attn.input", stack.norm("attn.norm", x))
    if stack.model.parallel == "own_norms":
        mlp_input = stack.replicated("mlp.input", stack.norm("mlp.norm", x))
    attended = stack.build.residual("attn.residual", attention(normalised), x)
    # One all-reduce serves both halves. Only one rank's sums then need to hold x.
    return stack.summed("mlp", stack.build.residual("mlp.residual", mlp(mlp_input), attended))


def _task_head(stack: Stack, x: Tensor) -> None:
    build, model = stack.build, stack.model
    build.layer, is_lm = "head", model.task_head == "lm"
    outputs = stack.share(model.vocab or 0) if is_lm else model.classes
    if model.task_head == "none" or not outputs:
        return
    rows: range | None = (
        range(stack.tokens - model.batch, stack.tokens) if is_lm or model.causal else range(model.batch)
    )
    if is_lm and (model.logits == "all" or model.trains):
        rows = None
    if model.head_activation:
        x = build.linear("dense", x, x.shape[-1], WEIGHT_STD, bias=model.bias, rows=rows)
        x, rows = build.activation("act", x, model.head_activation), None
        x = stack.norm("norm", x) if is_lm else x
    has_bias = model.bias and not is_lm if model.head_bias is None else model.head_bias
    x = stack.replicated("input", x) if is_lm else x
    logits = build.linear(model.task_head, x, outputs, WEIGHT_STD, bias=has_bias, rows=rows)
    if is_lm and (ranks := model.tensor_parallel) > 1:
        fields = stack.among_tensor_ranks("all_gather", ranks * logits.nbytes)
        build.add(GatherColumns, "all_gather", (logits,), rank=(stack.rank or 0) % ranks, **fields)
