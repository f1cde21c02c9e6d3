"""Models of different kinds, with random weights, as people run them. Each builder needs the library that it names."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

Built = tuple[Any, dict[str, Any]]
"""This is a module and the keyword arguments of a pass."""

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Model(NamedTuple):
    kind: str
    description: str
    build: Callable[[], Built]


def _transformers(class_name: str, dtype: Any, **fields: Any) -> Any:
    import transformers

    model_class = getattr(transformers, class_name)
    return model_class._from_config(model_class.config_class(**fields), dtype=dtype)


def _tokens(batch: int, length: int) -> Any:
    return torch.randint(1000, 20_000, (batch, length))


def decoder(class_name: str, dtype: Any, batch: int, length: int, **fields: Any) -> Built:
    arguments = {"input_ids": _tokens(batch, length), "use_cache": False, "logits_to_keep": 1}
    return _transformers(class_name, dtype, **fields), arguments


def encoder(class_name: str, dtype: Any, batch: int, length: int, **fields: Any) -> Built:
    return _transformers(class_name, dtype, **fields), {"input_ids": _tokens(batch, length)}


def t5(batch: int, length: int, **fields: Any) -> Built:
    arguments = {"input_ids": _tokens(batch, length), "decoder_input_ids": _tokens(batch, 128), "use_cache": False}
    return _transformers("T5ForConditionalGeneration", BF16, **fields), arguments


def whisper(batch: int, width: int, layers: int) -> Built:
    sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    fields = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    arguments = {"input_features": torch.randn(batch, 80, 3000, dtype=FP16), "decoder_input_ids": _tokens(batch, 64)}
    module = _transformers("WhisperForConditionalGeneration", FP16, d_model=width, **fields)
    return module, arguments | {"use_cache": False}


def image_model(name: str, dtype: Any, batch: int, side: int = 224, is_channels_last: bool = False) -> Built:
    import timm

    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    images = torch.randn(batch, 3, side, side, dtype=dtype).contiguous(memory_format=layout)
    return timm.create_model(name).to(dtype=dtype, memory_format=layout), {"x": images}


def unet(batch: int, side: int, **fields: Any) -> Built:
    from diffusers import UNet2DConditionModel

    module = UNet2DConditionModel(sample_size=side, cross_attention_dim=768, **fields).to(FP16)
    return module, {
        "sample": torch.randn(batch, 4, side, side, dtype=FP16),
        "timestep": torch.full((batch,), 500),
        "encoder_hidden_states": torch.randn(batch, 77, 768, dtype=FP16),
    }


def with_labels(build: Callable[[], Built]) -> Built:
    """Make a language model of transformers' return its loss, over all its logits."""
    module, arguments = build()
    arguments.pop("logits_to_keep", None)
    return module, arguments | {"labels": arguments.get("decoder_input_ids", arguments.get("input_ids"))}


class _Classifier(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any, labels: Any) -> dict[str, Any]:
        return {"loss": torch.nn.functional.cross_entropy(self.model(x), labels)}


def with_classes(build: Callable[[], Built]) -> Built:
    module, arguments = build()
    return _Classifier(module), arguments | {"labels": torch.randint(1000, (len(arguments["x"]),))}


def _timm(name: str, dtype: Any, batch: int, side: int = 224, is_channels_last: bool = False) -> Model:
    dtype_name = {BF16: "bf16", FP16: "fp16", FP32: "fp32"}[dtype]
    description = f"{batch} images, {dtype_name}{', channels last' if is_channels_last else ''}"
    return Model("image", description, partial(image_model, name, dtype, batch, side, is_channels_last))


def _widths(hidden: int, layers: int, heads: int, ffn: int, **others: Any) -> dict[str, Any]:
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    return dict(zip(names, (hidden, layers, heads, ffn), strict=True)) | others


_QWEN = _widths(1536, 28, 12, 8960, num_key_value_heads=2, tie_word_embeddings=True)
_MIXTRAL = _widths(2048, 8, 16, 5632, num_key_value_heads=4, experts_implementation="grouped_mm")
_T5 = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}

MODELS = {
    "qwen2.5-1.5b": Model(
        "transformer", "2 x 1024, bf16", partial(decoder, "Qwen2ForCausalLM", BF16, 2, 1024, **_QWEN)
    ),
    "gemma-2-2b": Model("transformer", "1 x 2048, bf16", partial(decoder, "Gemma2ForCausalLM", BF16, 1, 2048)),
    "gpt2": Model("transformer", "16 x 512, fp16", partial(decoder, "GPT2LMHeadModel", FP16, 16, 512)),
    "small-mixtral": Model(
        "transformer", "4 x 1024, bf16", partial(decoder, "MixtralForCausalLM", BF16, 4, 1024, **_MIXTRAL)
    ),
    "olmo2": Model(
        "transformer",
        "3 x 768, bf16",
        partial(decoder, "Olmo2ForCausalLM", BF16, 3, 768, **_widths(2048, 12, 16, 8192)),
    ),
    "phi-1.5": Model("transformer", "2 x 1536, fp16", partial(decoder, "PhiForCausalLM", FP16, 2, 1536)),
    "distilbert": Model("transformer", "24 x 320, bf16", partial(encoder, "DistilBertModel", BF16, 24, 320)),
    "roberta-base": Model("transformer", "64 x 128, fp16", partial(encoder, "RobertaModel", FP16, 64, 128)),
    "t5-base": Model("transformer", "8 x 512 and 128, bf16", partial(t5, 8, 512, **_T5)),
    "whisper-small": Model("transformer", "4 x 30 s and 64, fp16", partial(whisper, 4, 768, 12)),
    "vit-large": Model("transformer", "32 images, bf16", partial(image_model, "vit_large_patch16_224", BF16, 32)),
    "convnext-base": _timm("convnext_base", BF16, 32),
    "efficientnet-b1": _timm("efficientnet_b1", FP16, 128, 240),
    "efficientnet-b2": _timm("efficientnet_b2", BF16, 48, 288),
    "efficientnet-b3": _timm("efficientnet_b3", BF16, 8, 288),
    "efficientnet-b4": _timm("efficientnet_b4", FP16, 16, 320),
    "efficientnetv2-s": _timm("efficientnetv2_rw_s", BF16, 32, 288),
    "ghostnet": _timm("ghostnet_100", FP16, 96),
    "inception-v3": _timm("inception_v3", FP16, 64, 299),
    "maxvit-tiny": _timm("maxvit_tiny_rw_224", BF16, 32),
    "mobilenet-v3": _timm("mobilenetv3_large_100", FP16, 128, 224, True),
    "mobilevit-s": _timm("mobilevit_s", BF16, 32, 256),
    "regnetx-12gf": _timm("regnetx_120", FP16, 32, 224, True),
    "regnety-16gf": _timm("regnety_160", FP16, 24),
    "regnety-8gf": _timm("regnety_080", BF16, 64),
    "resnet101": _timm("resnet101", FP16, 64),
    "resnet18": _timm("resnet18", FP32, 64),
    "resnext101": _timm("resnext101_32x8d", FP16, 16),
    "seresnext50": _timm("seresnext50_32x4d", BF16, 48),
    "swin-base": _timm("swin_base_patch4_window7_224", BF16, 32),
    "vgg16": _timm("vgg16", BF16, 32),
    "sd-1.5-unet": Model("image", "2 latents of 64 x 64, fp16", partial(unet, 2, 64)),
}


def _language(description: str, build: Callable[..., Built], *args: Any, **fields: Any) -> Model:
    return Model("transformer", description, partial(with_labels, partial(build, *args, **fields)))


def _images(name: str, batch: int, is_channels_last: bool = False) -> Model:
    model = _timm(name, BF16, batch, is_channels_last=is_channels_last)
    return model._replace(build=partial(with_classes, model.build))


_SMALL_QWEN = _widths(896, 24, 14, 4864, num_key_value_heads=2, tie_word_embeddings=True)
_TINY_MIXTRAL = _widths(1024, 6, 8, 2816, num_key_value_heads=2, experts_implementation="grouped_mm")
_SMOL = _widths(960, 32, 15, 2560, num_key_value_heads=5, vocab_size=49152, tie_word_embeddings=True)
_QWEN3 = _widths(1024, 28, 16, 3072, num_key_value_heads=8, tie_word_embeddings=True)

TRAINED = {
    "qwen2.5-0.5b": _language("2 x 1024, bf16", decoder, "Qwen2ForCausalLM", BF16, 2, 1024, **_SMALL_QWEN),
    "gpt2": _language("8 x 512, bf16, dropout", decoder, "GPT2LMHeadModel", BF16, 8, 512),
    "pythia-410m": _language(
        "2 x 2048, bf16", decoder, "GPTNeoXForCausalLM", BF16, 2, 2048, **_widths(1024, 24, 16, 4096)
    ),
    "tiny-mixtral": _language("4 x 1024, bf16", decoder, "MixtralForCausalLM", BF16, 4, 1024, **_TINY_MIXTRAL),
    "roberta-base": _language("32 x 256, bf16, dropout", encoder, "RobertaForMaskedLM", BF16, 32, 256),
    "t5-base": _language("8 x 512 and 128, bf16, dropout", t5, 8, 512, **_T5),
    "vit-base": _images("vit_base_patch16_224", 64)._replace(kind="transformer"),
    "resnet50": _images("resnet50", 64, is_channels_last=True),
    "convnext-tiny": _images("convnext_tiny", 64),
    "efficientnet-b0": _images("efficientnet_b0", 64),
    "smollm2-360m": _language("3 x 1536, bf16", decoder, "LlamaForCausalLM", BF16, 3, 1536, **_SMOL),
    "opt-125m": _language("6 x 1024, bf16, dropout", decoder, "OPTForCausalLM", BF16, 6, 1024),
    "qwen3-0.6b": _language("2 x 768, bf16", decoder, "Qwen3ForCausalLM", BF16, 2, 768, **_QWEN3),
    "distilbert": _language("24 x 384, bf16, dropout", encoder, "DistilBertForMaskedLM", BF16, 24, 384),
    "t5-small": _language("24 x 384 and 128, bf16, dropout", t5, 24, 384),
    "deit-small": _images("deit_small_patch16_224", 96)._replace(kind="transformer"),
    "swin-tiny": _images("swin_tiny_patch4_window7_224", 32)._replace(kind="transformer"),
    "resnet34": _images("resnet34", 128),
    "regnety-3.2gf": _images("regnety_032", 48, is_channels_last=True),
    "mobilenet-v2": _images("mobilenetv2_100", 96, is_channels_last=True),
    "efficientnetv2-t": _images("efficientnetv2_rw_t", 48),
    "densenet121": _images("densenet121", 32),
}
"""Each of these returns a mapping with its `loss`."""
