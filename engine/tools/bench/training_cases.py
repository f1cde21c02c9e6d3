"""These are the bundled benchmark's GEMMs of training, from real models at 8,192 tokens a step."""

from collections.abc import Iterator, Sequence

from engine.ops.gemm import gemm_of
from engine.plan.steps import Step
from engine.tools.bench.cases import Case
from engine.tools.bench.training_steps import training_step

_TOKENS = 8192

# Each layer has its outputs and its inputs. The vocabulary is not padded.
_LAYERS = {
    "bert.mlp.up": (3072, 768),
    "gpt2-medium.attn.out": (1024, 1024),
    "gpt2-medium.mlp.up": (4096, 1024),
    "llama3.2-1b.attn.qkv": (3072, 2048),
    "llama3.2-1b.mlp.down": (2048, 8192),
    "gpt2-medium.head": (50257, 1024),
}
# Each adapter has its layer's width and its rank.
_ADAPTERS = {"gpt2-medium.r8": (1024, 8), "llama3.2-1b.r16": (2048, 16), "llama3-8b.r64": (4096, 64)}


def training_cases(dtypes: Sequence[str], seed: int) -> list[Case]:
    groups = {"gradient": _gradients, "lora": _adapters, "backward_fused": _fused}
    return [
        Case(group, step, gemm_of(step), seed)
        for dtype in dtypes
        for group, steps in groups.items()
        for step in steps(dtype)
    ]


def _forward(layer: str, dtype: str, outputs: int, inputs: int, epilogue: str = "") -> Step:
    return training_step(layer, dtype, _TOKENS, outputs, inputs, epilogue)


def _dgrad(layer: str, dtype: str, outputs: int, inputs: int, epilogue: str = "") -> Step:
    return training_step(f"{layer}.dgrad", dtype, _TOKENS, inputs, outputs, epilogue, trans_w=True)


def _wgrad(layer: str, dtype: str, outputs: int, inputs: int, epilogue: str = "") -> Step:
    return training_step(f"{layer}.wgrad", dtype, outputs, inputs, _TOKENS, epilogue, trans_x=True, trans_w=True)


def _gradients(dtype: str) -> Iterator[Step]:
    for layer, sizes in _LAYERS.items():
        yield from (product(layer, dtype, *sizes) for product in (_dgrad, _wgrad))


def _adapters(dtype: str) -> Iterator[Step]:
    for adapter, (width, rank) in _ADAPTERS.items():
        for matrix, sizes in {"a": (rank, width), "b": (width, rank)}.items():
            yield from (product(f"{adapter}.{matrix}", dtype, *sizes) for product in (_forward, _dgrad, _wgrad))


def _fused(dtype: str) -> Iterator[Step]:
    yield _forward("gpt2-medium.mlp.up", dtype, 4096, 1024, "bias+gelu_tanh_aux")
    yield _dgrad("gpt2-medium.mlp.down", dtype, 1024, 4096, "gelu_tanh_grad")
    yield _dgrad("gpt2-medium.mlp.down", dtype, 1024, 4096, "gelu_tanh_grad+bias_grad")
    yield _wgrad("gpt2-medium.mlp.up", dtype, 4096, 1024, "accumulate_fp32")
    yield _wgrad("gpt2-medium.attn.qkv", dtype, 3072, 1024, "bias_grad")
    yield _forward("bert.mlp.up", dtype, 3072, 768, "bias+gelu_aux")
    yield _dgrad("bert.mlp.down", dtype, 768, 3072, "gelu_grad+bias_grad")
    yield _forward("llama3.2-1b.mlp.up", dtype, 16384, 2048, "swiglu_aux")
    yield _dgrad("llama3.2-1b.mlp.down", dtype, 2048, 8192, "swiglu_grad")
    yield _forward("t5-base.mlp.up", dtype, 3072, 768, "relu_mask")
    yield _dgrad("t5-base.mlp.down", dtype, 768, 3072, "mask_grad")
