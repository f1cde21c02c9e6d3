"""transformers' model of a config has parameters that our description lacks, such as its table of positions.

These functions count them, so that a result has transformers' own total. Each returns None where it cannot be sure.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from engine.base.errors import InputError
from engine.workload.configs.keys import Config
from engine.workload.schema import Bottleneck, ConvNet, Convolution, Stage, Workload
from engine.workload.transformer import Transformer

_NORM = 2
"""A layer norm has two vectors."""
_SIGLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224, "patch_size": 16}


def _positions(config: Config) -> int:
    return config.size("max_position_embeddings")


def _bert(config: Config, model: Transformer) -> int | None:
    types = config.size("type_vocab_size") if config.has("type_vocab_size") else 2
    pooler = model.hidden + 1 if model.task_head == "none" else 0
    return model.hidden * (_positions(config) + types + _NORM + pooler) if _is_tied(model) else None


def _distilbert(config: Config, model: Transformer) -> int | None:
    return model.hidden * (_positions(config) + _NORM)


def _gpt2(config: Config, model: Transformer) -> int | None:
    return model.hidden * _positions(config)


def _opt(config: Config, model: Transformer) -> int | None:
    is_usual = config.flag("layer_norm_elementwise_affine") and not config.flag("_remove_final_layer_norm")
    return model.hidden * (_positions(config) + 2) if is_usual else None


def _vit(config: Config, model: Transformer) -> int | None:
    pooled = config.optional_size("pooler_output_size") or model.hidden
    return (model.hidden + 1) * pooled if model.task_head == "none" else 0


def _t5(config: Config, model: Transformer) -> int | None:
    """Whether an untied head is counted depends on whether transformers has loaded a checkpoint."""
    if not model.relative_bias or not _is_tied(model) or (model.task_head != "none" and not model.encoder):
        return None
    tables = (2 if model.encoder else 1) * model.relative_bias.buckets * model.heads
    return tables + (model.hidden if model.task_head == "classifier" else 0)


def _bart(config: Config, model: Transformer, more_rows: int) -> int | None:
    """Each stack has a table of positions and some more vectors. The LM head's bias is a buffer."""
    is_shared = config.get("share_encoder_decoder_embeddings") is not False and model.tied_head
    if not is_shared or _is_decoder_alone(config):
        return None
    bias = (model.vocab or 0) if model.task_head == "lm" else 0
    return 2 * model.hidden * (_positions(config) + more_rows) - bias


def _whisper(config: Config, model: Transformer) -> int | None:
    """Its keys have no bias."""
    if not model.encoder or model.task_head == "classifier" or _is_decoder_alone(config):
        return None
    return model.hidden * (_positions(config) - model.encoder.layers - 2 * model.layers)


def _is_tied(model: Transformer) -> bool:
    return model.tied_head or model.task_head != "lm"


def _is_decoder_alone(config: Config) -> bool:
    return any(name.endswith("forcausallm") for name in config.texts("architectures"))


_COUNTS: dict[str, Callable[[Config, Transformer], int | None]] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), _bert),
    **dict.fromkeys(("t5", "mt5"), _t5),
    **dict.fromkeys(("bart", "mbart"), partial(_bart, more_rows=2 + _NORM)),
    **dict.fromkeys(("marian", "pegasus"), partial(_bart, more_rows=0)),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), lambda config, model: None),  # the whole model, with its vision tower
    "distilbert": _distilbert,
    "gpt2": _gpt2,
    "opt": _opt,
    "bloom": lambda config, model: _NORM * model.hidden,
    "deepseek_v2": lambda config, model: None if model.bias else 0,
    "vit": _vit,
    "whisper": _whisper,
}
"""Our description of any other family has all of its parameters."""


def _batch_norm_gains(model: ConvNet) -> int:
    """Each convolution's bias stands for its batch norm's shift."""
    channels, total = model.channels, 0
    for layer in model.layers:
        if isinstance(layer, Stage):
            inner = 2 * layer.width if isinstance(layer, Bottleneck) else layer.out_channels
            has_shortcut = layer.stride != (1, 1) or channels != layer.out_channels
            total += layer.repeat * (inner + layer.out_channels) + (layer.out_channels if has_shortcut else 0)
        elif isinstance(layer, Convolution):
            total += layer.out_channels
        channels = getattr(layer, "out_channels", channels)
    return total


def _gemma3_tower(outer: Config, model: Transformer) -> int:
    """Count SigLIP's vision model, and the norm and the projection after it."""
    vision = replace(outer.section("vision_config"), defaults=_SIGLIP | {"num_channels": 3, "vision_use_head": True})
    hidden, ffn, patch = (vision.size(key) for key in ("hidden_size", "intermediate_size", "patch_size"))
    embedding = hidden * (vision.size("num_channels") * patch**2 + 1 + (vision.size("image_size") // patch) ** 2)
    block = 4 * hidden * (hidden + 1) + 2 * hidden * ffn + ffn + hidden + 2 * _NORM * hidden
    pooling = block - _NORM * hidden + hidden if vision.flag("vision_use_head") else 0
    return embedding + vision.layers * block + _NORM * hidden + pooling + hidden * (1 + model.hidden)


def extra_parameters(outer: Config, text: Config, model: Workload) -> int | None:
    """`text` is the section of the config that the model describes, with its family's defaults."""
    if isinstance(model, ConvNet):
        return _batch_norm_gains(model)
    if not isinstance(model, Transformer):
        return None
    try:
        count = _COUNTS.get(text.text("model_type"), lambda config, model: 0)(text, model)
        if not text.prefix or count is None:
            return count
        return count + _gemma3_tower(outer, model) if outer.get("model_type") == "gemma3" else None
    except InputError:  # a key that nothing else reads is no reason to refuse the config
        return None
