"""This makes example inputs for a model of transformers', from the parameters of its `forward` and its config."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from engine.workload.configs.translate import DECODER_TOKENS, ENCODER_TOKENS
from engine.workload.modules.transformers_config import sections, text_section

_IMAGE = 224
_SAMPLES, _FRAMES = 160_000, 1000
"""Ten seconds of speech have so many samples, and so many frames of features."""
_FEATURES = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim", "feature_size")
CACHES = ("cache", "past_key_values", "cache_params")
"""transformers has had these names for the cache that a model takes and returns."""
_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "input_values")


@dataclass(frozen=True)
class Sizes:
    batch: int
    seq_len: int | None
    encoder_seq_len: int | None
    image: tuple[int, int] | None


class Example:
    def __init__(self, model: Any, sizes: Sizes) -> None:
        self._model, self._sizes, self._config = model, sizes, model.config
        self.takes = inspect.signature(model.forward).parameters
        self._text = text_section(model.config)
        self.has_encoder = "decoder_input_ids" in self.takes
        self.keeps_cache = (self.has_encoder or self._is_causal()) and not self._is_dual()
        self.media = self._media()
        """The pass takes this input beside or instead of tokens."""
        self.has_tokens = self.has_encoder or ("input_ids" in self.takes and (not self.media or self._is_dual()))

    def _is_causal(self) -> bool:
        if (
            hasattr(self._text, "is_decoder")
            and hasattr(self._text, "add_cross_attention")
            and not self._is_causal_lm()
        ):
            return bool(self._text.is_decoder)  # BERT and its kin take a cache that only a decoder fills
        return any(name in self.takes for name in CACHES) or self._is_causal_lm()

    def _is_causal_lm(self) -> bool:
        return bool(self._model.can_generate())

    def _is_dual(self) -> bool:
        """Tell whether the model needs tokens and another input at once, as CLIP does."""
        has_both = "input_ids" in self.takes and any(name in self.takes for name in _MEDIA)
        if has_both and any(
            self.takes[name].default is inspect.Parameter.empty for name in _MEDIA if name in self.takes
        ):
            return True
        return has_both and not self.has_encoder and not self._is_causal() and len(sections(self._config)) > 1

    def _media(self) -> str | None:
        main = self._model.main_input_name
        offered = [name for name in _MEDIA if name in self.takes]
        is_text = "input_ids" in self.takes and main not in offered and not self._is_dual()
        if is_text or (self.keeps_cache and not self.has_encoder and "input_ids" in self.takes):
            return None
        return main if main in offered else next(iter(offered), None)

    @property
    def skips_towers(self) -> bool:
        return not self.media and len(sections(self._config)) > 1 and any(name in self.takes for name in _MEDIA)

    @property
    def positions(self) -> int | None:
        found = (getattr(self._text, key, None) for key in ("max_target_positions", "max_position_embeddings"))
        return next((each for each in found if isinstance(each, int) and each > 0), None)

    @property
    def length(self) -> int:
        usual = DECODER_TOKENS if self.keeps_cache and not self.has_encoder else ENCODER_TOKENS
        return self._sizes.seq_len or min(usual, self.positions or usual)

    def candidates(self) -> Iterator[dict[str, Any]]:
        """Yield the keywords of the pass. Where a config does not tell an input's layout, there is one for each."""
        inputs: dict[str, Any] = {}
        if self.has_encoder:
            inputs["decoder_input_ids"] = self.tokens(self.length)
        if self.has_tokens and "input_ids" in self.takes and (self._is_dual() or not self.media):
            inputs["input_ids"] = self.tokens((self.has_encoder and self._sizes.encoder_seq_len) or self.length)
        if getattr(self._text, "add_cross_attention", False) and not self.has_encoder:
            length = self._sizes.encoder_seq_len or self.length
            inputs["encoder_hidden_states"] = self._floats((length, self._text.hidden_size))
        if not self.media:
            yield from [inputs] if inputs else []
            return
        for shape in self._shapes():
            yield inputs | {self.media: self._floats(shape)}

    def tokens(self, length: int) -> Any:
        """Return ordinary tokens, with the one that ends a sequence last, since some classifiers look for it."""
        vocab = self._setting("vocab_size", default=2, first=self._text)
        tokens = torch.arange(self._sizes.batch * length).view(-1, length) * 7919 % max(1, vocab // 4) + vocab // 2
        if self.has_encoder and isinstance(end := getattr(self._text, "eos_token_id", None), int) and end < vocab:
            tokens[:, -1] = end
        return tokens

    def labels(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords that make a language model or a classifier compute its own loss."""
        name, batch = type(self._model).__name__, self._sizes.batch
        tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        if "labels" not in self.takes:
            return {}
        if tokens is not None and (self._is_causal_lm() or name.endswith(("MaskedLM", "LMHeadModel"))):
            return {"labels": tokens}
        if not name.endswith("Classification") or "Frame" in name:
            return {}
        classes, problem = self._config.num_labels, getattr(self._config, "problem_type", None)
        if tokens is not None and name.endswith("TokenClassification"):
            return {"labels": tokens % classes}
        if classes == 1 or problem in ("regression", "multi_label_classification"):
            return {"labels": torch.zeros(batch, classes, dtype=self._model.dtype)}
        return {"labels": torch.arange(batch) % classes}

    def _floats(self, shape: tuple[int, ...]) -> Any:
        return torch.empty(self._sizes.batch, *shape, device="meta")

    def _shapes(self) -> list[tuple[int, ...]]:
        if self.media == "input_values":
            if bins := self._setting("num_mel_bins"):  # a spectrogram
                return [(self._sizes.seq_len or self._setting("max_length", default=_FRAMES), bins)]
            samples = self._sizes.encoder_seq_len or (not self.has_tokens and self._sizes.seq_len) or _SAMPLES
            return [(samples,), (self._setting("audio_channels", default=1), samples)]
        if self.media == "input_features":
            bins, positions = self._setting(*_FEATURES, default=80), self._setting("max_source_positions")
            frames = self._sizes.encoder_seq_len or (not self.has_tokens and self._sizes.seq_len) or _FRAMES
            whisper = [(bins, 2 * positions)] if positions and self._setting("num_mel_bins") else []
            return [*whisper, (frames, bins), (bins, frames), (1, frames, bins)]
        vision = getattr(self._config, "vision_config", None)
        side = self._sizes.image or self._setting("image_size", "crop_size", default=_IMAGE, first=vision)
        image = (self._setting("num_channels", "in_chans", default=3, first=vision), *_pair(side))
        frames = self._setting("num_frames", "frames_per_clip", first=vision)
        return [(frames, *image), image] if frames else [image]

    def _setting(self, *keys: str, default: Any = None, first: Any = None) -> Any:
        found = (getattr(section, key, None) for section in (first, *sections(self._config)) for key in keys)
        return next((each for each in found if each and isinstance(each, int | list | tuple)), default)


def _pair(side: Any) -> tuple[int, ...]:
    return (side, side) if isinstance(side, int) else tuple(side)
