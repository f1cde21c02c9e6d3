"""The names that each family of decoders gives the linear modules behind our GEMMs."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from engine.workload.configs.family import Fields


class ModuleNames(NamedTuple):
    stacks: tuple[str, ...]
    """The list of blocks has one of these names."""
    modules: Mapping[str, str]
    """Spaces separate the modules that a GEMM packs, and bars the names that one of them may have."""
    heads: tuple[str, ...] = ("lm_head", "language_model.lm_head")

    def of_parts(self, layer: int, role: str) -> Iterator[list[str]]:
        for part in self.modules[role].split():
            yield [f"{stack}.{layer}.{name}" for stack in self.stacks for name in part.split("|")]


def _block(qkv: str, out: str, up: str, down: str) -> dict[str, str]:
    return {"attn.qkv": qkv, "attn.out": out, "mlp.up": up, "mlp.down": down}


_LAYERS = ("model.layers", "model.language_model.layers", "language_model.model.layers")
_H = ("transformer.h",)
_QKV, _DENSE = "self_attn.q_proj self_attn.k_proj self_attn.v_proj", ("mlp.dense_h_to_4h", "mlp.dense_4h_to_h")
_LLAMA = ModuleNames(_LAYERS, _block(_QKV, "self_attn.o_proj", "mlp.gate_proj mlp.up_proj", "mlp.down_proj"))
_FAMILIES = {
    "gpt2": ModuleNames(_H, _block("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")),
    "gpt_neox": ModuleNames(
        ("gpt_neox.layers",), _block("attention.query_key_value", "attention.dense", *_DENSE), ("embed_out", "lm_head")
    ),
    **dict.fromkeys(
        ("bloom", "falcon"), ModuleNames(_H, _block("self_attention.query_key_value", "self_attention.dense", *_DENSE))
    ),
    "opt": ModuleNames(("model.decoder.layers",), _block(_QKV, "self_attn.out_proj", "fc1", "fc2")),
    "phi": ModuleNames(_LAYERS, _block(_QKV, "self_attn.dense", "mlp.fc1", "mlp.fc2")),
    "phi3": ModuleNames(_LAYERS, _block("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")),
}
_LATENT = {
    "attn.down": "self_attn.q_a_proj|self_attn.q_proj self_attn.kv_a_proj_with_mqa",
    "attn.q_up": "self_attn.q_b_proj",
    "attn.kv_up": "self_attn.kv_b_proj",
}
# The first expert stands for all. Some checkpoints hold a layer's experts as one tensor.
_EXPERTS = {
    "moe.up": "mlp.experts.0.up_proj|mlp.experts.gate_up_proj|block_sparse_moe.experts.0.w1",
    "moe.down": "mlp.experts.0.down_proj|mlp.experts.down_proj|block_sparse_moe.experts.0.w2",
    "moe.shared.up": "mlp.shared_experts.up_proj|mlp.shared_expert.up_proj",
    "moe.shared.down": "mlp.shared_experts.down_proj|mlp.shared_expert.down_proj",
}


def module_names(family: str, model: Fields) -> ModuleNames | None:
    """Return the names in a model that has these fields, or None if they are not known."""
    if family in _FAMILIES:
        return _FAMILIES[family]
    if not (model.get("causal") and model.get("gated")) or model.get("encoder"):
        return None
    more = (_LATENT if model.get("latent") else {}) | (_EXPERTS if model.get("experts") else {})
    has_mlp = not model.get("experts") or model["experts"].get("dense_layers")
    usual = {role: names for role, names in _LLAMA.modules.items() if has_mlp or not role.startswith("mlp.")}
    return _LLAMA._replace(modules=usual | more)
