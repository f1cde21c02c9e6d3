"""Small training steps of every family."""

from tests.helpers import small

FAMILIES = {
    "encoder": ("encoder", {}),
    "masked": ("encoder", {"task_head": "lm", "vocab": 40, "head_activation": "gelu", "tied_head": False}),
    "headless": ("encoder", {"task_head": "none", "activation": "relu", "ffn": 128}),
    "decoder": ("decoder", {}),
    "ragged": ("last_token", {"vocab": 9}),
    "grouped": ("grouped", {}),
    "llama": ("grouped", {"qk_norm": False, "vocab": 104, "tied_head": False}),
    "parallel": ("parallel", {}),
    "sandwich": ("sandwich", {}),
    "experts": ("experts", {}),
    "latent": ("latent", {}),
    "one expert": ("latent", {"experts.top_k": 1, "experts.scoring": "softmax", "experts.count": 2}),
    "translator": ("translator", {}),
    "listener": ("listener", {}),
    "vision": ("vision", {}),
    "mlp": ("mlp", {}),
    "relu mlp": ("mlp", {"activation": "relu", "widths": [24, 256, 128, 8], "batch": 40}),
    "conv": ("conv", {}),
}


def training(name, **overrides):
    base, fields = FAMILIES[name]
    return small(base, **{"mode": "train", "dtype": "bf16"} | fields | overrides)


_ATTENTION = "gemm+softmax+gemm+gemm+softmax_grad+gemm+gemm"
_SPLIT = _ATTENTION.replace("softmax+", "softmax+scatter+")
_PACKED = f"{_ATTENTION}+scatter"
_LAYER = {"layers": 1, "batch": 2, "seq_len": 320, "dtype": "bf16"}
LARGER = {
    "gpt2": ("gpt2", _LAYER, {_PACKED, "gemm+bias+gelu_tanh", "gemm+gelu_tanh_grad+bias_grad", "gemm+bias_grad"}),
    "llama": ("llama3-8b-prefill", _LAYER | {"vocab": 9000, "micro_batches": 2}, {_SPLIT, "gemm+accumulate"}),
    "relu": ("bert", _LAYER | {"activation": "relu"}, {"gemm+bias+relu", "gemm+relu_grad+bias_grad"}),
}
"""Each has its workload, its fields, and some steps that cuBLASLt and cuDNN must fuse."""
