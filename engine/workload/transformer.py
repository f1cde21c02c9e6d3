"""A transformer's fields, and the rules between them. docs/workloads.md describes each."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from engine.base.dtypes import DTYPES, FP8, DType
from engine.base.fields import FieldError, Fields
from engine.base.spellings import DTYPE_ALIASES, keyword
from engine.base.training_fields import TRAIN
from engine.base.values import (
    Depth,
    Flag,
    Index,
    Large,
    Ordered,
    Positive,
    Size,
    SizePair,
    activation_choice,
    choice,
    parse_positive,
    shown,
)
from engine.ops.choose import MOST_CHOICES, MOST_EXPERTS
from engine.workload.model_fields import ModelFields
from engine.workload.quantisation import Quantisation
from engine.workload.splits import dividing, nesting, ranks_of, require_split

LM_HEAD = "head.lm"
"""The name of the GEMM that gives the logits over the vocabulary."""
TOKEN_TABLE = "embedding.weight"
"""The name of the token embedding, unless it is the LM head's weight."""

BALANCED, REAL = "balanced", "real"
_STEEPEST = 16


class Rope(Fields):
    """A rotary embedding. `scaling` changes the angles, and never the work."""

    theta: Large = 10000.0
    dims: Size | None = None
    """The number of a head's dimensions that turn. By default all do."""
    scaling: Annotated[str, BeforeValidator(choice("none", "linear", "llama3", "yarn"))] = "none"
    factor: Positive = 1.0
    trained_length: Size = 8192
    slow_turns: Positive = 1.0
    fast_turns: Positive = 4.0
    """`slow_turns` and `fast_turns` count turns over the trained length. A pair that makes fewer than the first is
    slowed by `factor`, one that makes more than the second is left alone, and those between are blended."""
    whole_pairs: Flag = True
    """This says whether yarn rounds the blend's ends outward."""
    amplitude: Positive = 1.0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.fast_turns <= self.slow_turns:
            raise FieldError(f"({self.fast_turns:g}) must be more than slow_turns ({self.slow_turns:g})", "fast_turns")
        if self.theta <= 1:
            raise FieldError(f"({self.theta:g}) must be more than 1; it is usually 10000 or more", "theta")
        return self


class RelativeBias(Fields):
    """T5's learned bias for each head and each bucket of distances."""

    buckets: Size = 32
    max_distance: Size = 128

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not 4 <= self.buckets <= min(1 << 16, self.max_distance):
            raise FieldError(f"({self.buckets}) must be from 4 to max_distance, and at most 65,536", "buckets")
        return self


class Latent(Fields):
    """DeepSeek's attention, whose keys and values come from one cached vector of `kv_rank`."""

    q_rank: Size | None = None
    kv_rank: Size
    value_dim: Size


_kv_dtype = choice("auto", "fp8", "fp16", "bf16", "fp32", aliases=DTYPE_ALIASES)


def _routing(value: Any) -> str | float:
    if (word := keyword(value)) in (BALANCED, REAL):
        return str(word)
    with suppress(ValueError):
        if (exponent := 0.0 if re.fullmatch(r"0([.,]0*)?", str(value).strip()) else parse_positive(value)) <= _STEEPEST:
            return exponent
    raise ValueError(f"({shown(value)}) must be {BALANCED}, {REAL}, or a power law's exponent from 0 to {_STEEPEST}")


class Experts(Fields):
    count: Size
    top_k: Size
    ffn: Size | None = None
    shared_ffn: Size | None = None
    shared_gate: Flag = False
    scoring: Annotated[str, BeforeValidator(choice("softmax", "sigmoid"))] = "softmax"
    normalise: Flag = True
    scale: Positive = 1.0
    router_bias: Flag = False
    dense_layers: tuple[Index, ...] = ()
    routing: Annotated[str | float, BeforeValidator(_routing)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_k > self.count:
            raise FieldError(f"({self.top_k}) must be at most count ({self.count})", "top_k")
        if self.shared_gate and not self.shared_ffn:
            raise FieldError("is missing, and shared_gate needs it", "shared_ffn")
        return self


class Encoder(Fields):
    """The stack that a decoder's cross-attention reads. What it leaves out is as in the decoder."""

    layers: Depth
    seq_len: Size | None = None
    heads: Size | None = None
    ffn: Size | None = None
    mel_bins: Size | None = None
    """The width of Whisper's input, which has two frames for each position and goes through two convolutions."""


class Patches(Fields):
    """A vision transformer's input. Its tokens are a class token and the patches."""

    image: SizePair
    size: SizePair
    channels: Size = 3

    @property
    def count(self) -> int:
        return (self.image[0] // self.size[0]) * (self.image[1] // self.size[1])

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.count:
            raise FieldError(f"({list(self.size)}) is larger than the image ({list(self.image)})", "size")
        return self


class Transformer(ModelFields):
    kind: Literal["transformer"]
    mode: Annotated[str, BeforeValidator(choice("forward", "prefill", "decode", TRAIN))] = "forward"
    batch: Size = 1
    seq_len: Size | None = None
    """The tokens of a sequence, or under `decode` those already in the cache. Only a model with `patches` has none."""
    tensor_parallel: Size = 1
    expert_parallel: Size = 1
    pipeline_parallel: Size = 1
    quantisation: Quantisation | None = None
    kv_dtype: Annotated[str, BeforeValidator(_kv_dtype)] | None = None

    layers: Depth
    hidden: Size
    norm: Annotated[str, BeforeValidator(choice("layer", "rms"))] = "layer"
    norm_position: Annotated[str, BeforeValidator(choice("post", "pre", "both"))] = "post"
    norm_eps: Positive = 1e-5
    parallel: Annotated[str, BeforeValidator(choice("none", "shared_norm", "own_norms"))] = "none"
    bias: Flag = True

    heads: Size
    kv_heads: Size | None = None
    head_dim: Size | None = None
    qkv_bias: Flag | None = None
    out_bias: Flag | None = None
    causal: Flag = False
    window: Size | None = None
    window_pattern: Annotated[tuple[Flag, ...], Field(min_length=1), Ordered] = (True,)
    attention_scale: Positive | None = None
    softcap: Positive | None = None
    sinks: Flag = False
    qk_norm: Flag = False
    rope: Rope | None = None
    window_rope: Rope | None = None
    alibi: Flag = False
    relative_bias: RelativeBias | None = None
    latent: Latent | None = None

    ffn: Size | None = None
    activation: Annotated[str, BeforeValidator(activation_choice("none", "silu_clamped"))] = "gelu"
    gated: Flag = False
    experts: Experts | None = None

    encoder: Encoder | None = None
    patches: Patches | None = None
    embedding_width: Size | None = None

    task_head: Annotated[str, BeforeValidator(choice("none", "lm", "classifier"))] = "none"
    vocab: Size | None = None
    logits: Annotated[str, BeforeValidator(choice("last", "all"))] = "last"
    classes: Size | None = None
    tied_head: Flag = True
    head_bias: Flag | None = None
    head_activation: Annotated[str, BeforeValidator(activation_choice("tanh"))] | None = None
    """The activation of a dense layer before the head. Giving it adds that layer, and for `lm` a norm too."""

    _loaded_positions: int = 0

    @property
    def own_quantisation(self) -> Quantisation | None:
        """The checkpoint's quantisation, unless the model is in another dtype. FP8 GEMMs cannot stand among fp16's."""
        if not self.quantisation or self.quantisation.dtype != self.dtype:
            return None
        has_fp16 = any(dtype == "fp16" for _, dtype in self.step_dtypes or ())
        return self.quantisation.model_copy(update={"weights_only": True}) if has_fp16 else self.quantisation

    @property
    def activation_dtype(self) -> DType:
        """GEMMs that multiply in FP8 have bf16 around them, whatever the checkpoint has."""
        own = self.own_quantisation
        if own and (self.trains or own.weights_only or own.dtype not in DTYPES):
            return DTYPES[own.activations]
        return super().activation_dtype

    @property
    def routing(self) -> str | float:
        """Only real weights give a router's scores a meaning, so without those it is balanced by default."""
        if not self.experts:
            return BALANCED
        return (REAL if self.weights else BALANCED) if self.experts.routing is None else self.experts.routing

    @property
    def ties_head(self) -> bool:
        return self.task_head == "lm" and self.tied_head

    @property
    def keeps_cache(self) -> bool:
        return self.mode in ("prefill", "decode")

    @property
    def has_fp8_cache(self) -> bool:
        return self.keeps_cache and self.kv_dtype == FP8.name

    @property
    def length(self) -> int:
        """The tokens of one sequence: under `decode`, those before the new one."""
        return self.patches.count + 1 if self.patches else self.seq_len or 0

    @property
    def positions(self) -> int:
        """The positions of one sequence, with a decoding step's new token."""
        return self.length + 1 if self.mode == "decode" else self.length

    @property
    def first_position(self) -> int:
        """The first of the positions that the pass takes in."""
        return self.length if self.mode == "decode" else 0

    @property
    def loaded_positions(self) -> int:
        """The length of the sequences that text is dealt into. A shortened copy sees the start of the same ones."""
        return max(self.positions, self._loaded_positions)

    @property
    def head_width(self) -> int:
        """The width of a query and a key."""
        return self.head_dim or self.hidden // self.heads

    @property
    def ffn_width(self) -> int:
        return self.ffn or 4 * self.hidden

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.patches and self.seq_len:
            raise FieldError("follows from the patches; remove it, or set patches.image", "seq_len")
        if not self.length:
            raise FieldError("is missing; add it", "seq_len")
        self._check_attention()
        self._check_needs()
        self._check_routing()
        self._check_shards()
        self._check_head(self.task_head, {"lm": "vocab", "classifier": "classes"})
        self._check_input(takes_text=not self.patches)
        if self.weights:
            self._loaded_positions = self.positions
        return self

    def _check_attention(self) -> None:
        for heads in (self.heads, self.encoder and self.encoder.heads):
            if heads and self.hidden % heads and not self.head_dim:
                nearest = max(1, round(self.hidden / heads)) * heads
                raise FieldError(f"({self.hidden}) must be a multiple of heads ({heads}); try {nearest}", "hidden")
        if self.heads % (self.kv_heads or 1):
            raise FieldError(f"({self.kv_heads}) must divide heads ({self.heads})", "kv_heads")
        for name, rope in (("rope", self.rope), ("window_rope", self.window_rope)):
            dims = (rope.dims or self.head_width) if rope else 0
            if dims % 2 or dims > self.head_width - bool(self.latent):
                most = "under" if self.latent else "at most"
                raise FieldError(f"({dims}) must be even, and {most} a head's {self.head_width}", name, "dims")

    def _check_needs(self) -> None:
        """Refuse a field that would silently have no effect, or two that no builder combines."""
        is_grouped = self.kv_heads not in (None, self.heads)
        deals_experts, has_own_queries = self.expert_parallel > 1, not self.latent or self.latent.q_rank
        needs = (
            ("mode", self.keeps_cache, self.causal, "causal: true, as only a decoder keeps a cache"),
            ("expert_parallel", deals_experts, self.experts, "a model with experts"),
            ("expert_parallel", deals_experts, self.routing != REAL, "experts.routing: balanced, or a skew"),
            (
                "expert_parallel",
                deals_experts and self.trains,
                self.tensor_parallel == 1,
                "tensor_parallel: 1 to train",
            ),
            ("tensor_parallel", self.tensor_parallel > 1 and self.trains, has_own_queries, "latent.q_rank to train"),
            ("pipeline_parallel", self.pipeline_parallel > 1, not self.encoder, "one stack, without an encoder"),
            ("window", self.window, self.causal, "causal: true"),
            ("alibi", self.alibi, self.causal and not self.relative_bias, "causal: true, and no relative_bias"),
            ("window_rope", self.window_rope, self.window, "a window"),
            ("parallel", self.parallel != "none", self.norm_position == "pre", "norm_position: pre"),
            ("activation", self.activation == "silu_clamped", self.gated, "gated: true"),
            ("gated", self.gated, self.activation != "none", "an activation"),
            ("encoder", self.encoder, self.causal, "causal: true, as the other fields describe the decoder"),
            ("encoder", self.encoder, not (is_grouped or self.latent), "neither grouped nor latent attention"),
            ("encoder", self.encoder, self.parallel == "none" and not self.patches, "no parallel blocks or patches"),
            ("latent", self.latent, self.rope, "rope, with its dims"),
            ("latent", self.latent, not (is_grouped or self.qk_norm), "no kv_heads and no qk_norm"),
            ("patches", self.patches, not (self.causal or self.embedding_width), "no causal or embedding_width"),
            ("weights", self.weights, self.tensor_parallel == 1, "tensor_parallel: 1, as a rank is not the model"),
            ("weights", self.weights, not deals_experts, "expert_parallel: 1, as a rank is not the model"),
            ("weights", self.weights, not self.experts or self.routing != BALANCED, "experts.routing: real, or a skew"),
            ("weights", self.weights, not self.encoder, "a model of one stack, without an encoder"),
        )
        for field, is_used, is_met, need in needs:
            if is_used and not is_met:
                raise FieldError(f"needs {need}", field)

    def _check_routing(self) -> None:
        if not self.experts or self.routing == BALANCED:
            return
        if self.trains and self.weights:
            raise FieldError("cannot be used to train experts, as real routing has no backward pass", "weights")
        if self.trains:
            raise FieldError(f"must be {BALANCED} for training, as no other has a backward pass", "experts", "routing")
        if self.experts.count > MOST_EXPERTS or self.experts.top_k > MOST_CHOICES:
            limits = f"over {MOST_EXPERTS:,} experts, or a top_k over {MOST_CHOICES}"
            raise FieldError(f"must be {BALANCED} with {limits}", "experts", "routing")

    def _check_shards(self) -> None:
        experts, encoder, ranks = self.experts, self.encoder, ranks_of(self)
        sizes: dict[str, int | None] = {"heads": self.heads, "ffn": self.ffn_width}
        if experts:
            sizes |= {"experts.ffn": experts.ffn, "experts.shared_ffn": experts.shared_ffn}
        if encoder:
            sizes |= {"encoder.heads": encoder.heads, "encoder.ffn": encoder.ffn}
        if self.trains:  # a KV head on several ranks would need an all-reduce over a part of its weight's gradient
            sizes["kv_heads"] = self.kv_heads
        require_split("tensor_parallel", ranks.tensor, dividing(sizes) | nesting("kv_heads", self.kv_heads or 1))
        require_split("pipeline_parallel", ranks.pipeline, dividing({"layers": self.layers}))
        rules = dividing({"experts.count": experts.count if experts else None}) | nesting(
            "tensor_parallel", ranks.tensor
        )
        if self.data_parallel > 1:
            rules |= dividing({"tensor_parallel times data_parallel": ranks.tensor * self.data_parallel})
        require_split("expert_parallel", ranks.expert, rules)
