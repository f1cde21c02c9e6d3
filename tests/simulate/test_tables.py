"""Profiles that are fitted to vLLM's times use them for the steps that they describe, and say so."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import gemmscope
from benchmarks import table_experts, table_noise, tables
from engine.simulate.catalogue import load_profile, read_profile, shipped
from engine.simulate.simulator import Simulator
from engine.simulate.work import plain_gemm
from engine.tools.calibration.accuracy import TABLE, digest


def predicted(name, device, **fields):
    model = gemmscope.load(name, layers=1, **fields)
    return gemmscope.profile(model, device=device, backend="cublaslt", fusion="framework", error=False).variants[0]


@pytest.mark.parametrize(
    ("name", "device", "is_fitted"),
    [
        ("llama3-8b-prefill", "a100", True),
        ("llama3-8b-decode", "rtxpro6000", True),
        ("bert", "a100", False),
        ("llama3-8b-prefill", "rtx5090", False),
    ],
)
def test_only_causal_attention_on_a_fitted_gpu_has_vllms_times(name, device, is_fitted):
    variant = predicted(name, device, dtype="bf16")
    (attention,) = (step for step in variant.steps if step.kind == "attention")
    assert (attention.prediction.outside is None) == is_fitted == ("vLLM's times" in " ".join(variant.notes))
    assert "makes a new one" not in " ".join(variant.notes)


def test_narrower_gemms_are_faster_on_a_b200():
    times = [predicted("llama3-8b-prefill", "b200", dtype=each).time_us for each in ("bf16", "fp8", "nvfp4")]
    assert times == sorted(times, reverse=True)


def test_a_card_is_found_however_its_name_is_spaced():
    assert load_profile("RTX_PRO-6000") is shipped("rtxpro6000") and load_profile("rtx 6000 ada").name == "rtx6000-ada"


def test_a_gemm_and_its_quantising_add_up_to_the_tables_time(tmp_path):
    rows = [("b300", dtype, 4096, 2048, 512, 40.0) for dtype in ("bf16", "fp8", "nvfp4", "fp8_block")]
    table = pd.DataFrame(
        [*rows, ("b200", "fp8", 8, 32, 32, 5.0)], columns=["device", "dtype", "m", "n", "k", "time_us"]
    )
    table.to_csv(tmp_path / "gemm_low_precision.csv.gz")
    described = tables.ROOT / "calibration" / "b300.yaml"
    plain, *narrow = (row.own for row in tables.gemm_rows(tmp_path, read_profile(described)))
    assert plain.time_us == 40 and [each.work.dtype for each in narrow] == ["fp8", "nvfp4"]
    for sample in narrow:
        listed = gemmscope.load("gemm", gemms=[{"m": 4096, "n": 2048, "k": 512}], dtype=sample.work.dtype)
        quantising, _ = gemmscope.profile(listed, device="b300", backend="cublaslt", error=False).variants[0].steps
        assert sample.time_us + quantising.time_us == pytest.approx(40, abs=0.5)


def test_attention_that_is_no_step_of_ours_is_left_out_and_batches_share_a_fold(tmp_path):
    rows = product(["a100"], [8], [2], [128, 512], [0, 128], ["bf16", "fp8"], [1, 4], [1024], [30.0])
    columns = ["device", "heads", "kv_heads", "head_dim", "window", "kv_dtype", "batch", "seq_len", "time_us"]
    table = pd.DataFrame(rows, columns=columns)
    for mode in ("prefill", "decode"):
        table.to_csv(tmp_path / f"attention_{mode}.csv.gz")
    works = [row.own.work for row in tables.attention_rows(tmp_path, shipped("a100"))]
    assert [(work.m, work.batch) for work in works] == [(1024, 8), (1024, 32)] * 2 + [(1, 8), (1, 32)]
    assert len({digest(work, TABLE) for work in works[:4]}) == 1


@pytest.mark.parametrize("gpu", tables.DEVICES)
def test_decoding_takes_longer_as_the_cache_grows(gpu):
    layer = pd.Series({"heads": 32, "kv_heads": 8, "head_dim": 128, "batch": 8, "window": 0})
    lengths = (pd.concat([layer, pd.Series({"seq_len": 4**power})]) for power in range(4, 9))
    works = [tables.attention_work(row, "decode", shipped(gpu).specs.capability) for row in lengths]
    growth = np.diff(np.log(Simulator(shipped(gpu)).estimates(works).time_us))
    assert (growth > 0).all() and np.exp(growth[-1]) == pytest.approx(4, rel=0.15)


@pytest.mark.parametrize(
    ("device", "dtype", "routing", "is_fitted"),
    [
        ("b200", "bf16", "balanced", True),
        ("a100", "bf16", 1.2, True),
        ("l40s", "fp8", "balanced", True),
        ("b300", "fp8_block", "balanced", True),
        ("rtxpro6000", "nvfp4", "balanced", True),
        ("a100", "bf16", "balanced", False),
        ("h100", "bf16", 1.2, False),
    ],
)
def test_experts_have_vllms_times_only_where_a_table_has_them(device, dtype, routing, is_fitted):
    variant = predicted("mixtral-8x7b", device, dtype=dtype, experts={"count": 8, "top_k": 2, "routing": routing})
    assert ("vLLM's fused layer" in " ".join(variant.notes)) == is_fitted
    assert not is_fitted or not any(step.kind == "dequantise" for step in variant.steps)


def test_block_fp8_is_multiplied_only_where_it_was_timed():
    def steps(device, m):
        listed = gemmscope.load("gemm", gemms=[{"m": m, "n": 16384, "k": 12288}], dtype="fp8_block")
        return gemmscope.profile(listed, device=device, backend="cublaslt", error=False).variants[0].steps

    assert [steps(device, 8)[0].kind for device in ("b200", "rtxpro6000", "a100")] == ["quantise", *["dequantise"] * 2]
    small, large = (steps("l40s", m)[1].prediction for m in (1, 4096))
    assert small.outside and small.high_us >= 2 * small.time_us
    assert not large.outside and large.high_us < 1.3 * large.time_us


def test_block_fp8_experts_have_nearly_the_error_of_dense_layers_in_it():
    model = gemmscope.load("mixtral-8x7b", layers=1, hidden=256, heads=2, kv_heads=2, ffn=256, dtype="fp8_block")
    steps = gemmscope.profile(model, device="b200", backend="cublaslt", fusion="framework").variants[0].steps
    errors = {step.name: step.error for step in steps}
    assert errors["layer0.moe.up"] == pytest.approx(errors["layer0.attn.qkv"], rel=0.15)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 8, 2), (2, 8, 2), (3, 128, 8), (700, 16, 1), (64, 256, 8)]
)
def test_the_tables_law_gives_each_token_its_experts(tokens, experts, top_k):
    sizes = table_experts.table_sizes(tokens, experts, top_k, 1.2)
    assert (len(sizes), sum(sizes)) == (experts, tokens * top_k) and 0 <= min(sizes) <= max(sizes) <= tokens


def test_a_layers_steps_add_up_to_a_table_whose_times_follow_a_known_rule():
    """Each time is 40 us, the weights at 3 TB/s and the FLOPs at 600 TFLOP/s. The last row's shape is not fitted."""
    shapes = product((2048, 3072, 4096, 6144), (1024, 1536, 2048, 4096), (64, 256, 1024, 4096))
    rows = pd.DataFrame([*shapes, (5120, 3072, 512)], columns=["hidden", "ffn", "tokens"]).assign(
        experts=32, top_k=2, tensor_parallel=1, expert_parallel=1, dtype="bf16", routing="balanced"
    )
    rows["time_us"] = 40 + 6 * rows["hidden"] * rows["ffn"] * (32 / 3e6 + 2 * rows["tokens"] / 6e8)
    others = rows.assign(expert_parallel=2, time_us=1.0)
    profile = table_experts.with_experts(
        shipped("a100").model_copy(update={"specs": shipped("b200").specs}), pd.concat([rows[:-1], others])
    )
    (last,) = rows[-1:].itertuples()
    assert Simulator(profile).estimates(table_experts.layer_works(last, profile)).time_us.sum() == pytest.approx(
        last.time_us, rel=0.1
    )
    assert profile.accuracy[-1].count == 64 and profile.accuracy[-1].mean < 0.1


@pytest.mark.parametrize("gpu", tables.DEVICES)
def test_a_jump_between_neighbouring_depths_has_a_cause(gpu):
    profile = shipped(gpu)
    for m, n in ((6, 1024), (19, 7680), (300, 3200), (2500, 5504)):
        found = Simulator(profile).estimates([plain_gemm("bf16", m, n, k) for k in range(1024, 16384, 32)], 6)
        is_jump = np.abs(np.diff(np.log(found.time_us))) > 0.12
        assert set(found.bound[1:][is_jump]) <= {"L2 capacity"}


def test_the_scatter_of_a_table_is_that_of_its_equal_rows():
    rows = pd.DataFrame({"m": [1, 2, 3, 4, 5, 64], "n": 8, "k": 8, "time_us": [99, 10, 10, 10, 20, 99]})
    assert table_noise.scatter(rows) == pytest.approx(0.5 / 4)


@pytest.mark.parametrize("dtype", ["int8", "mxfp4"])
def test_experts_whose_weights_are_expanded_take_as_long_as_16_bit_ones(dtype):
    plain, expanded = (
        next(s for s in predicted("mixtral-8x7b", "b200", dtype=each, seq_len=4096).steps if s.name == "layer0.moe.up")
        for each in ("bf16", dtype)
    )
    assert expanded.time_us == pytest.approx(plain.time_us, rel=0.01)


def test_experts_are_within_the_calibration_on_either_of_the_vendors_libraries():
    model = gemmscope.load("mixtral-8x7b", layers=1)
    steps = gemmscope.profile(model, device="b200", backend="cublas", error=False).variants[0].steps
    assert next(step for step in steps if step.name == "layer0.moe.up").prediction.outside is None


def test_a_training_steps_experts_take_about_as_long_forward_as_backward():
    variant = predicted("mixtral-8x7b", "b200", mode="train", seq_len=4096)
    times_us = [step.time_us for step in variant.steps if step.gemm and "moe.up" in step.name]
    assert len(times_us) == 3 and max(times_us) < 1.25 * min(times_us)
    assert "fused layer" not in " ".join(variant.notes)


@pytest.mark.parametrize("gpu", ["b200", "b300"])
def test_fp8_on_one_row_is_no_slower_than_on_two(gpu):
    one, two = Simulator(shipped(gpu)).rows([plain_gemm("fp8", m, 4096, 4096) for m in (1, 2)])
    assert one.time_us < 1.1 * two.time_us


def test_fast_accumulation_says_that_it_has_another_source():
    assert "not what fast accumulation saves" in " ".join(
        predicted("bert", "l40s", dtype="fp8", accumulate="fast").notes
    )
