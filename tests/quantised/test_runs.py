"""Any workload runs in each weight format, with that format's size and error."""

import pytest

import gemmscope
from engine.analysis.breakdown import shown_step_table
from engine.analysis.layers import layer_table
from engine.base.errors import InputError, MachineError
from engine.base.weight_formats import WEIGHT_FORMATS
from engine.plan.memory import footprint
from tests.helpers import SMALL, case, gemm_list, plan_of, small

ROW = {"m": 64, "n": 256, "k": 1024}
BITS = {"int4": 4 + 16 / 128, "int8": 8 + 16 / 1024, "mxfp4": 4.25, "nvfp4": 4.5, "fp8_block": 8 + 32 / 128**2}
# For integers this is a step over the root of 12, where a step follows from the usual peak of 128 or 1024 values.
ERRORS = {"int4": 2 * 2.8 / 15 / 12**0.5, "int8": 2 * 3.45 / 255 / 12**0.5, "fp8_block": 0.425 * 2**-4}


def predicted(workload, **options):
    return gemmscope.profile(workload, **{"device": "h100", "backend": "cublaslt"} | options)


@pytest.mark.parametrize("dtype", WEIGHT_FORMATS)
def test_a_gemm_has_its_formats_size_and_error(dtype):
    (variant,) = predicted(gemm_list(ROW), dtype=dtype, backend="cublas").variants
    expanding, gemm = variant.steps
    assert (variant.dtype, expanding.kind, gemm.dtype) == (dtype, "dequantise", "bf16")
    assert variant.memory.weights_bytes == 256 * 1024 * BITS[dtype] / 8
    assert expanding.error == pytest.approx(expanding.expected_error, rel=0.05)
    assert gemm.accumulated_error == pytest.approx(expanding.error, rel=0.1) and gemm.error < 0.004
    if dtype in ERRORS:
        assert expanding.error == pytest.approx(ERRORS[dtype], rel=0.1)


def test_smaller_groups_take_more_room_and_err_less():
    variants = [predicted(gemm_list(ROW, dtype="int4", group_size=size)).variants[0] for size in (32, 128, "row")]
    sizes, errors = [each.memory.weights_bytes for each in variants], [each.error for each in variants]
    assert sizes == [256 * (512 + 2 * groups) for groups in (32, 8, 1)] and errors == sorted(set(errors))
    fixed = predicted(gemm_list(ROW, dtype="mxfp4", group_size=64), error=False).variants[0]
    assert any("mxfp4 keeps its own" in note for note in fixed.notes)
    with pytest.raises(InputError, match=r"group_size \(12\) must be a multiple of 8"):
        gemmscope.load("mlp", group_size=12)


FAMILIES = sorted(SMALL.keys() - {"last_token"})  # none of its k is a multiple of 8


@pytest.mark.parametrize("name", [case(name, slow=name not in ("experts", "latent_decode")) for name in FAMILIES])
def test_every_family_errs_more_in_4_bits_than_in_8(name):
    plain, wide, narrow = predicted(small(name), backend="best", dtype="bf16,int8,int4").variants
    assert plain.memory.weights_bytes > wide.memory.weights_bytes > narrow.memory.weights_bytes
    assert narrow.error > wide.error and wide.error < max(0.05, 2 * plain.error)


@pytest.mark.parametrize(("row", "reason"), [({"k": 100}, "multiple of 8"), ({"trans_w": True}, "is transposed")])
def test_a_weight_that_cannot_have_the_format_says_why(row, reason):
    (step,) = predicted(gemm_list(ROW | row, dtype="int4"), error=False).variants[0].steps
    assert reason in " ".join(step.notes)


def test_step_dtypes_mix_formats():
    model = small("decoder", step_dtypes={"*.mlp.*": "int4", "head.lm": "int8"})
    (variant,) = predicted(model).variants
    errors = {step.name: step.error for step in variant.steps if step.kind == "dequantise"}
    assert variant.dtype == "mixed" and len(errors) == 5
    assert errors["layer0.mlp.up.dequantise"] > 10 * errors["head.lm.dequantise"]


def test_a_recorded_module_is_quantised_except_under_pytorch():
    torch = pytest.importorskip("torch")
    program = gemmscope.from_module(torch.nn.Linear(256, 64).bfloat16(), torch.randn(8, 256).bfloat16())
    result = predicted(program, backend=None, dtype="int4")
    assert [each.id for each in result.skipped] == ["torch/eager/int4"]
    assert all(0.05 < variant.error < 0.15 for variant in result.variants)


def test_training_is_skipped_with_the_reason():
    with pytest.raises(MachineError, match="int4 has no backward pass"):
        predicted(small("decoder", mode="train", dtype="int4"))


def test_an_error_budget_takes_the_formats_that_it_is_given():
    result = predicted(small("decoder"), backend="best", dtype="bf16,int8,int4", error_budget=0.02)
    assert [each.dtype for each in result.variants] == ["bf16", "int8", "int4", "mixed"]
    assert result.error_budget.chosen == "best/full/mixed" and result.variants[-1].error <= 0.02


def test_a_result_is_saved_and_advised_on(tmp_path, cli):
    assert cli("run", "gpt2", "--set", "layers=1", "--dtype", "int4", "--device", "h100", "--out", "r.json")[0] == 0
    status, out, _ = cli("advise", "r.json")
    assert status == 0 and "cublaslt/framework/int4" in out


def test_the_bundled_gpt_oss_has_its_checkpoints_size():
    (variant,) = predicted("gpt-oss-20b", error=False).variants
    assert variant.memory.weights_bytes == 13_761_264_768


def test_a_list_has_a_screen_and_advice(cli):
    status, out, _ = cli("run", "gemm", "--dtype", "int8", "--device", "h100", "--no-error")
    assert status == 0 and "(lm_head.dequantise and 1 more), to save" in " ".join(out.split())
    status, out, _ = cli("advise", "gemm", "--dtype", "int8", "--device", "h100")
    assert status == 0 and "pad n from 50257" in out and "run this misaligned GEMM on hgemm" in out  # a near tie


@pytest.mark.parametrize("arguments", [("--dtype", "int4"), ("llama3-8b-int4",)])
def test_the_benchmark_refuses_a_format_that_hgemm_does_not_read(cli, arguments):
    status, _, err = cli("bench", *arguments)
    assert status == 2 and "int4" in err


def test_measuring_counts_the_scales_as_the_gpu_holds_them():
    plans = [plan_of(small("mlp", widths=[1024, 256], bias=False, dtype=dtype)) for dtype in ("nvfp4", "int8")]
    assert footprint(plans[0]) - footprint(plans[1]) == 256 * (1024 // 2 + 1024 // 16 * 4) - 256 * (1024 + 8 * 2)


@pytest.mark.parametrize(("device", "outcome"), [("h100", "faster"), ("a100", "not_fused")])
def test_fusing_the_expansion_is_a_saving_like_any_other(device, outcome):
    workload = gemm_list({"m": 4, "n": 8192, "k": 4096, "bias": True}, dtype="int4")
    (variant,) = predicted(workload, device=device, backend="hgemm").variants
    saving = next(each for each in variant.savings if each.rule == "dequantise")
    assert saving.outcome == outcome and variant.steps[0].weight_format == "int4"
    assert variant.steps[-1].ops == ["dequantise"] * (device == "h100") + ["gemm", "bias"]
    assert variant.layers[0].accumulated_error == pytest.approx(ERRORS["int4"], rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "nvfp4"}, r"dtype \(nvfp4\)"),
        ({"group_size": 48}, "groups of 32, 64"),
        ({"dtype": "mxfp4", "group_size": 64}, "always has 32"),
        ({}, "no CuPy array"),
    ],
)
def test_quantise_explains_a_wrong_argument(arguments, message):
    with pytest.raises(InputError, match=message):
        gemmscope.quantise([[1.0]], **arguments)


@pytest.mark.parametrize(("backend", "shown"), [("hgemm", "int4"), ("cublas", "int4+bf16")])
def test_a_layers_dtype_names_its_weights_format(backend, shown):
    result = predicted(gemm_list(ROW), dtype="int4", backend=backend, fusion="full", error=False)
    assert list(layer_table(shown_step_table(result.variants), 10).table["dtype"]) == [shown]


def test_a_variant_that_expands_says_so():
    model = gemmscope.load("gpt-oss-20b", layers=1, mode="decode", kv_dtype="fp8", **{"experts.routing": 1})
    apart, fused = (
        " ".join(predicted(model, device=device, backend="best", error=False).variants[0].notes)
        for device in ("a100", "h100")
    )
    assert all(words in apart for words in ("expands mxfp4 weights", "every expert's", "expands the FP8 cache"))
    assert "expand" not in fused


def test_advice_offers_int4_where_hgemm_reads_it_and_16_bits_where_nothing_does():
    def options(device, **fields):
        model = gemmscope.load("llama3-8b-int4", layers=4, vocab=1024, **fields)
        advice = gemmscope.advise(model, device=device, backend="best", fusion="full", error=False)
        return [" ".join(item.options) for item in advice.items]

    assert "--dtype int4 --backend best --fusion full" in options("h100", dtype="bf16")
    assert "--dtype bf16" not in options("h100") and "--dtype bf16" in options("a100")
    assert "--set kv_dtype=auto" in options("a100", dtype="bf16", kv_dtype="fp8", batch=16)


def test_a_top1_agreement_on_a_few_tokens_says_so(cli):
    sizes = (f"--set={each}" for each in ("layers=1", "mode=decode", "hidden=64", "heads=2", "ffn=96", "vocab=104"))
    status, out, _ = cli("run", "gpt2", *sizes, "--dtype=bf16", "--error-budget=top1=100.0%", "--device=h100")
    assert status == 0 and "too few predictions (4)" in " ".join(out.split())


def test_nf4_is_pointed_to_its_field():
    with pytest.raises(InputError, match="levels: nf4"):
        predicted("gpt2", dtype="nf4")
