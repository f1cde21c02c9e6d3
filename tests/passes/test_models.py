"""Transformers' own models: what they become, that it is the same function, and that it is near our own description."""

import numpy as np
import pytest

import gemmscope
from engine.base.dtypes import FP16
from engine.graph.data import draw, draw_block
from engine.graph.tensor import Tensor
from engine.ops.gemm import linear_gemms
from engine.passes.precision import decompose
from engine.workload.schema import with_dtype
from tests.passes.programs import checked, function_program, kernels, model_program

_DECODER = "rms_norm gemm {} attention gemm+residual rms_norm gemm+silu+gate gemm+residual rms_norm gemm"
_PRE_NORM = "layer_norm gemm+bias attention gemm+bias+residual layer_norm gemm+bias+{} gemm+bias+residual layer_norm"
ENDINGS = {
    "llama": _DECODER.format("rotary+rotary"),
    "qwen3": _DECODER.format("rms_norm_rotary+rms_norm_rotary"),
    "phi3": _DECODER.format("rotary+rotary"),
    "gemma": "rms_norm gemm+gelu_tanh+gate add gemm+residual rms_norm gemm",
    "neox": "rotary+rotary attention layer_norm gemm+bias+gelu gemm+bias gemm+bias+residual residual+layer_norm gemm",
    "mixtral": "torch.sum add rms_norm gemm",
    "bert": _PRE_NORM.format("gelu") + " gemm+bias+gelu layer_norm gemm+bias",
    "gpt2": _PRE_NORM.format("gelu_tanh") + " gemm",
    "vit": _PRE_NORM.format("gelu") + " gemm+bias",
    "t5": "attention gemm+residual rms_norm gemm+gelu_tanh+gate gemm+residual rms_norm multiply gemm",
}


@pytest.mark.parametrize("name", ENDINGS)
def test_a_model_is_the_same_function_in_few_kernels(name):
    assert " ".join(kernels(checked(model_program(name)))).endswith(ENDINGS[name])


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("llama", {"attention": "eager", "caches": True}, _DECODER.format("rotary+copy+rotary")),
        ("llama", {"batch": 1}, ENDINGS["llama"]),
        ("llama", {"length": 1}, ENDINGS["llama"]),
        ("bert", {"attention": "eager"}, ENDINGS["bert"]),
        ("t5", {"attention": "eager"}, ENDINGS["t5"]),
    ],
)
def test_other_forms_of_a_model_give_the_same_kernels(name, options, expected):
    assert " ".join(kernels(checked(model_program(name, **options)))).endswith(expected)


def test_a_padding_mask_is_converted_once_for_all_layers():
    found = kernels(checked(model_program("llama", is_padded=True, num_hidden_layers=2)))
    assert (found.count("where"), found.count("attention")) == (1, 2)


def test_attention_in_fp32_stays_pytorchs_fused_kernel():
    graph = checked(model_program("bert", dtype="float32"), [("cublaslt", "framework")])
    assert "torch.attention" in kernels(graph, "cublaslt")


@pytest.mark.parametrize(
    ("name", "native"),
    [
        ("llama", {"kv_heads": 4, "rope": {}, "norm": "rms", "bias": False, "gated": True, "activation": "silu",
                   "mode": "prefill", "logits": "last", "vocab": 104}),
        ("bert", {}),
    ],
)  # fmt: skip
def test_a_layer_takes_as_long_as_in_our_own_description(name, native):
    def layer_us(workload):
        (variant,) = gemmscope.profile(workload, device="h100", backend="best", error=False).variants
        return variant.time_us

    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
    sizes |= {"num_key_value_heads": 4, "head_dim": 64} if name == "llama" else {}
    fields = {"batch": 8, "seq_len": 512, "hidden": 1024, "heads": 16, "ffn": 4096, "dtype": "bf16"} | native
    base = {"llama": "gpt2", "bert": "bert"}[name]
    recorded = [layer_us(model_program(name, batch=8, length=512, num_hidden_layers=n, **sizes)) for n in (1, 2)]
    described = [layer_us(gemmscope.load(base, layers=n, **fields)) for n in (1, 2)]
    assert recorded[1] - recorded[0] == pytest.approx(described[1] - described[0], rel=0.02)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_every_backend_fusion_set_and_dtype_is_predicted(name):
    result = gemmscope.profile(
        model_program(name), device="h100", backend="cublas,cublaslt,hgemm,best",
        fusion="none,framework,epilogues,full", dtype="fp32,tf32,fp16,bf16,fp8,fp8_row", error=False,
    )  # fmt: skip
    lacking = {("hgemm", dtype) for dtype in ("fp32", "tf32")}
    lacking |= {(backend, dtype) for backend in ("cublas", "hgemm") for dtype in ("fp8", "fp8_row")}
    assert {(each.backend, each.dtype) for each in result.skipped} == lacking
    assert all(variant.time_us > 0 for variant in result.variants)
    assert len({variant.flops for variant in result.variants}) == 1


def test_fp8_scales_the_rows_that_each_gemm_reads():
    graph = checked(with_dtype(model_program("llama"), "fp8_row"), [("cublaslt", "none")])
    gemms = linear_gemms(graph.ops)
    assert [op.dtype.name for op in gemms] == ["fp8_row"] * 5
    assert all((op.inputs[0].shape, op.inputs[1].shape) == ((op.m, op.k), (op.n, op.k)) for op in gemms)


def test_pytorch_runs_once_where_no_gemm_can_take_fp8():
    program = function_program(lambda m, x: x @ m.w, (4, 10), w=(10, 8))
    result = gemmscope.profile(program, device="h100", backend="torch", dtype="bf16,fp8", error=False)
    assert ([each.id for each in result.variants], len(result.skipped)) == (["torch/eager/bf16"], 1)


def test_step_dtypes_name_a_gemm_by_its_module_and_a_packed_one_by_any_part():
    program = model_program("llama").model_copy(update={"step_dtypes": (("*.k_proj", "fp8"), ("lm_head", "fp8"))})
    assert {op.name.removeprefix("model.layers.0."): op.dtype.name for op in linear_gemms(decompose(program).ops)} == {
        "self_attn.q_proj+k_proj+v_proj": "fp8",
        "self_attn.o_proj": "bf16",
        "mlp.gate_proj+up_proj": "bf16",
        "mlp.down_proj": "bf16",
        "lm_head": "fp8",
    }


def test_packing_changes_no_weights_bytes():
    graph = decompose(model_program("bert"))
    assert graph.weight_bytes == graph.eager.weight_bytes


def test_any_block_of_a_packed_weight_has_the_values_of_its_parts():
    parts = (Tensor("a", (600_000,), FP16), Tensor("b", (700, 1000), FP16, std=3).as_strided((1000, 700), (1, 1000), 0))
    parts += (Tensor("c", (1_200_000,), FP16, mean=1),)
    packed = Tensor("packed", (2_500_000,), FP16, parts=parts)
    wanted = np.concatenate([draw(parts[0], 7), draw(parts[1].base, 7).T.ravel(), draw(parts[2], 7)])
    for block in (slice(0, 2_500_000), slice(1 << 19, 1 << 20), slice(1 << 21, 2_500_000)):
        assert np.array_equal(draw_block(packed, 7, block), wanted[block])


def test_the_savings_against_pytorch_pair_each_step_with_the_calls_that_it_replaces():
    eager, *_, best = gemmscope.profile(model_program("llama"), device="h100", error=False).variants
    savings = {each.site.removeprefix("model.layers.0."): each for each in best.savings if each.baseline == "eager"}
    packed, norm = savings["self_attn.q_proj"], savings["input_layernorm.to_copy"]
    assert (packed.rule, packed.before.steps, packed.after.steps) == ("packing", [["mm"]] * 3, [["gemm"]])
    assert (len(norm.before.steps), norm.after.steps) == (8, [["rms_norm"]])
    saved_us = sum(each.before.time_us - each.after.time_us for each in savings.values())
    assert saved_us == pytest.approx(eager.steps_time_us - best.steps_time_us)
