"""In decoding, latent attention is one step that reads its cache once."""

import pytest

import engine
import gemmscope
from engine.ops.latent_decode import LatentDecode
from engine.passes.precision import decompose
from engine.plan.planner import Target, make_plan
from tests.helpers import latent_model, latent_step


def predicted(device, **fields):
    model = latent_model("bf16", 64, 128, 4096, **fields)
    return engine.profile(model, device=device, backend="best", error=False).variants[0]


def attention_us(variant):
    return sum(step.time_us for step in variant.steps if step.name.split(".")[-1] in ("scores", "softmax", "context"))


def test_the_cache_is_counted_once():
    step = latent_step("bf16", 8, 128, 4095)
    assert step.traffic == (8 * 4096 * 576 * 2, 8 * 128 * 576 * 2, 8 * 128 * 512 * 2)


def test_fusing_halves_the_time_of_deepseeks_attention():
    fused = predicted("h100")
    unfused = engine.profile(latent_model("bf16", 64, 128, 4096), device="h100", backend="cublaslt", error=False)
    assert attention_us(fused) < attention_us(unfused.variants[0]) / 2


def test_another_gpu_is_predicted_with_a_fused_kernel_and_a_warning_but_measured_without():
    model = latent_model("bf16", 64, 128, 4096)
    result = engine.profile(model, device="b200", backend="best", error=False)
    (step,) = (step for step in result.variants[0].steps if step.kind == "attention")
    assert step.prediction.outside
    for warnings in (result.warnings, gemmscope.advise(model, device="b200", error=False).warnings):
        assert any("a measured run on this GPU would use two GEMMs" in each for each in warnings)
    assert not engine.profile(model, device="h100", backend="best", error=False).warnings
    graph = decompose(model)
    assert not any(step.kind == "attention" for step in make_plan(graph, "best", "full", Target(100)).distinct_steps)


def test_on_another_gpu_a_larger_batch_is_never_faster():
    models = (latent_model("bf16", batch, 128, 4096) for batch in (60, 64, 66, 67, 72))
    times = [attention_us(engine.profile(m, device="a100", backend="best", error=False).variants[0]) for m in models]
    assert times == sorted(times)


def test_the_parts_take_little_scratch_memory():
    step = latent_step("bf16", 67, 128, 32768)
    assert 0 < step.anchor.recipe(step).scratch_bytes < 130e6


@pytest.mark.parametrize("fields", [{"kv_dtype": "fp8"}, {"rank": 640}, {"rank": 448}, {"softcap": 30}], ids=str)
def test_what_the_kernel_lacks_stays_unfused(fields):
    assert not any(step.kind == "attention" for step in predicted("h100", **fields).steps)


@pytest.mark.parametrize(
    ("batch", "heads", "cached", "parts"), [(1, 128, 32767, 64), (8, 128, 4095, 8), (66, 128, 4095, 1), (1, 16, 63, 1)]
)
def test_a_cache_is_split_only_to_fill_the_sms(batch, heads, cached, parts):
    assert LatentDecode.of(latent_step("bf16", batch, heads, cached)).parts == parts
