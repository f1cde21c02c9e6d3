import json

import pytest

import engine
from engine.simulate.device import load_profile
from engine.simulate.model import step_time_us
from tests.helpers import ROOT, gemm_step, small

H100 = load_profile("h100")


@pytest.mark.parametrize("name", ["bert", "gpt2", "mlp", "resnet50", "gemm", "llama3-8b-decode"])
def test_predictions_are_near_the_recorded_runs(name):
    """Not an accuracy figure: the profile's constants come from these runs."""
    measured = engine.Result.load(ROOT / "traces" / f"{name}.json").variants
    predicted = engine.profile(name, device="h100", error=False).variants
    assert [variant.time_us for variant in predicted] == pytest.approx([v.time_us for v in measured], rel=0.2)


def test_a_misaligned_head_is_several_times_slower():
    odd, padded = (step_time_us(gemm_step("cublas", m=4096, n=n, k=768), H100) for n in (50257, 50304))
    assert 5 < odd / padded < 8  # 6.9 on an H100


def test_decode_is_bound_by_reading_the_weights():
    one, sixteen = (step_time_us(gemm_step("cublas", m=m, n=28672, k=4096), H100) for m in (1, 16))
    assert one == pytest.approx(sixteen, rel=0.02) and one == pytest.approx(82.7, rel=0.1)  # measured


def test_a_wave_tail_costs_more_than_its_flops():
    full, over = (step_time_us(gemm_step("cublas", m=m, n=3072, k=8192), H100) for m in (11 * 128, 11 * 128 + 8))
    assert over > 1.1 * full


def profile_file(tmp_path, **changes):
    (tmp_path / "gpu.json").write_text(json.dumps(H100.model_dump() | changes))
    return tmp_path / "gpu.json"


def test_on_sm_75_the_vendors_run_and_hgemm_is_skipped(tmp_path):
    result = engine.profile(small("mlp"), device=profile_file(tmp_path, name="turing", capability=75))
    assert {(variant.backend, variant.device) for variant in result.variants} == {
        (backend, "turing") for backend in ("cublas", "cublaslt", "best")
    }
    assert not any(step.backend == "hgemm" for step in result.variants[-1].steps)
    assert [(skipped.backend, "sm_80" in skipped.reason) for skipped in result.skipped] == [("hgemm", True)]


def test_a_dtype_that_the_profile_lacks_is_refused(tmp_path):
    with pytest.raises(engine.MachineError, match="has no fp16"):
        engine.profile(small("mlp"), device=profile_file(tmp_path, peak_tflops={"fp32": 10}))


def test_a_prediction_says_when_it_does_not_fit():
    (variant,) = engine.profile(
        engine.load("bert", batch=10_000), device="h100", backend="cublas", error=False
    ).variants
    assert any("does not fit" in note for note in variant.notes) and variant.memory_bytes > 2 * 10_000 * 12 * 512**2 * 2
