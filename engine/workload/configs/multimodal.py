"""The text model inside a multimodal config, with the head that the whole model has."""

from dataclasses import dataclass, replace
from typing import Literal

from engine.base.values import shown
from engine.workload.configs.keys import Config
from engine.workload.configs.task_heads import architecture_head
from engine.workload.quantisation import SECTIONS

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_TIE = "tie_word_embeddings"
_SHARED_KEYS = ("dtype", "torch_dtype", _TIE, *SECTIONS, "auto_map")
"""The outer config gives these to a text section that lacks them."""
_HEAD_KEYS = ("architectures", "id2label", "num_labels")


@dataclass(frozen=True)
class Wrapper:
    """One of transformers' multimodal models. It owns the LM head, so it decides whether that is tied."""

    text_family: str
    """The family of a text section that does not name its own `model_type`."""
    ties: Literal["if asked", "unless refused", "if either asks", "never"]
    """The rule for tying. The first two read the outer `tie_word_embeddings`, and the third the section's too."""


WRAPPERS = {
    "audioflamingo3": Wrapper("qwen2", "never"),
    "cosmos3_omni": Wrapper("qwen3_vl_text", "if asked"),
    "deepseek_vl": Wrapper("llama", "unless refused"),
    "deepseek_vl_hybrid": Wrapper("llama", "unless refused"),
    "florence2": Wrapper("bart", "unless refused"),
    "fun_asr_nano": Wrapper("qwen3", "unless refused"),
    "gemma3": Wrapper("gemma3_text", "unless refused"),
    "glmasr": Wrapper("llama", "unless refused"),
    "got_ocr2": Wrapper("qwen2", "unless refused"),
    "idefics2": Wrapper("mistral", "if asked"),
    "idefics3": Wrapper("llama", "if asked"),
    "internvl": Wrapper("qwen2", "unless refused"),
    "janus": Wrapper("llama", "unless refused"),
    "kimi_k25": Wrapper("deepseek_v3", "unless refused"),
    "lighton_ocr": Wrapper("qwen3", "unless refused"),
    "llava": Wrapper("llama", "if either asks"),
    "llava_next": Wrapper("llama", "if asked"),
    "llava_next_video": Wrapper("llama", "if either asks"),
    "llava_onevision": Wrapper("qwen2", "if either asks"),
    "llava_onevision1_5": Wrapper("qwen3", "if asked"),
    "mistral3": Wrapper("mistral", "unless refused"),
    "moss_transcribe_diarize": Wrapper("qwen3", "unless refused"),
    "musicflamingo": Wrapper("qwen2", "never"),
    "omniasr": Wrapper("llama", "never"),
    "ovis2": Wrapper("qwen2", "unless refused"),
    "ovis2_5": Wrapper("qwen3", "if asked"),
    "paligemma": Wrapper("gemma", "unless refused"),
    "qianfan_ocr": Wrapper("qwen3", "if asked"),
    "qwen2_5_vl": Wrapper("qwen2_5_vl_text", "if either asks"),
    "qwen2_audio": Wrapper("qwen2", "never"),
    "qwen2_vl": Wrapper("qwen2_vl_text", "if either asks"),
    "qwen3_asr": Wrapper("qwen3", "unless refused"),
    "qwen3_vl": Wrapper("qwen3_vl_text", "if asked"),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", "if asked"),
    "smolvlm": Wrapper("llama", "if asked"),
    "vibevoice_asr": Wrapper("qwen2", "never"),
    "video_llama_3": Wrapper("qwen2", "if either asks"),
    "video_llava": Wrapper("llama", "if asked"),
    "vipllava": Wrapper("llama", "if asked"),
    "voxtral": Wrapper("llama", "never"),
}


def text_model(config: Config) -> Config:
    """Return the config's text section as a config of its own, or the config itself if it has no such section."""
    key = next((key for key in _TEXT_SECTIONS if config.has(key)), None)
    if key is None:
        return config
    section = config.section(key)
    if not (config.has("vision_config") or config.has("audio_config")):
        config.note(f"Only the text model in {key} is run.")
    # A repository's own class may share a model_type with one of transformers', whose section is always text_config.
    wrapper = WRAPPERS.get(config.text("model_type")) if key == "text_config" and config.has("model_type") else None
    values = {name: config.get(name) for name in _SHARED_KEYS if config.has(name)}
    if wrapper:
        values["model_type"] = wrapper.text_family
    values |= {name: value for name, value in section.values.items() if value is not None or name not in values}
    if _names_the_head(config, section, key, wrapper):
        values |= {name: config.get(name) for name in _HEAD_KEYS if config.has(name)}
    if wrapper:
        values.pop(_TIE, None)
        if (is_tied := _is_tied(config, section, wrapper)) is not None:
            values[_TIE] = is_tied
    return replace(section, values=values)


def _names_the_head(outer: Config, section: Config, key: str, wrapper: Wrapper | None) -> bool:
    """Return whether the outer config's `architectures` decides the head, and not the text section's.

    transformers' class names say which head they have. A repository's own class, such as InternVLChatModel, has any
    name, and holds the whole text model that its section names.
    """
    if not outer.texts("architectures"):
        return False
    if architecture_head(outer) in ("lm", "classifier"):
        return True
    if wrapper and architecture_head(outer) == "none":
        return True
    name = shown(outer.get("architectures")[0])
    if section.texts("architectures") and architecture_head(section) in ("lm", "classifier"):
        outer.note(f"{name} is taken to have the head that {key}.architectures names.")
        return False
    if architecture_head(outer) == "none":
        outer.note(f"Neither {name} nor {key} names a head, so there is none; set task_head to lm for one.")
    return True


def _is_tied(outer: Config, section: Config, wrapper: Wrapper) -> bool | None:
    """Return whether the LM head is tied, or None to leave that to the text family's default."""
    if wrapper.ties == "never":
        return False
    if wrapper.ties == "if either asks" and not outer.flag(_TIE):
        return section.flag(_TIE) if section.has(_TIE) else None
    if wrapper.ties == "unless refused" and not outer.has(_TIE):
        if not section.flag(_TIE) and not wrapper.text_family.startswith("gemma"):
            outer.note(
                f"The outer config lacks {_TIE}, so the LM head is tied, as transformers' default has it. "
                "If the checkpoint has an lm_head of its own, set tied_head to false."
            )
        return True
    return outer.flag(_TIE)
