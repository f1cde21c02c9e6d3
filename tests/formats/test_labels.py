"""A file says format 2 exactly where the first release, which refuses that by name, would fail on it or misread it."""

import json

import pytest

import engine
from engine.result.links import Links
from tests.formats.kinds import FORMAT_1, FORMAT_2, RESULTS, opened

DECODER = FORMAT_1 / "workloads" / "decoder.yaml"
ONE_GPU = {"tensor_parallel": 1}
CASES = {
    "plain": (DECODER, ONE_GPU, 1),
    "fp8": ("mlp", {"dtype": "fp8"}, 1),
    "split": (DECODER, {}, 2),
    "training": ("mlp", {"mode": "train"}, 2),
    "int4": ("mlp", {"dtype": "int4"}, 2),
    "fp8_block": ("mlp", {"dtype": "fp8_block"}, 2),
    "one quantised GEMM": ("mlp", {"step_dtypes": {"layer0.linear": "int8"}}, 2),
    "fp8 cache": (DECODER, ONE_GPU | {"kv_dtype": "fp8"}, 2),
    "balanced experts": ("mixtral-8x7b", {"layers": 1}, 1),
    "uneven routing": ("mixtral-8x7b", {"layers": 1, "experts.routing": 1.2}, 2),
    "a list": ("gemm", {}, 1),
    "pointer arrays": ("gemm", {"gemms": [{"m": 8, "n": 8, "k": 8, "batch": 2, "pointer_array": True}]}, 2),
    "program": (FORMAT_2 / "program.json", {}, 2),
}


def saved_format(record, path):
    record.save(path)
    return json.loads(path.read_text())["format"]


@pytest.mark.parametrize(("source", "fields", "expected"), CASES.values(), ids=CASES)
def test_a_result_has_the_oldest_format_that_holds_it(source, fields, expected, tmp_path):
    workload = engine.load(source, **fields)
    result = engine.profile(workload, device="h100", backend="cublaslt", fusion="none", error=False)
    assert saved_format(result, tmp_path / "r.json") == expected
    assert engine.Result.load(tmp_path / "r.json").format == result.format == expected


def test_a_quantised_variant_of_a_plain_workload_needs_format_2():
    assert engine.profile("mlp", device="h100", backend="cublas", dtype=["bf16", "int4"], error=False).format == 2


def test_a_budget_on_the_logits_needs_format_2_although_it_is_added_last():
    result = opened("result-budget")
    result.error_budget = result.error_budget.model_copy(update={"measure": "kl"})
    assert result.format == 2


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_of_the_first_release_is_saved_in_its_format(name, tmp_path):
    assert saved_format(opened(name), tmp_path / "r.json") == 1


def test_a_profile_of_the_first_release_needs_format_2_once_it_has_links(tmp_path):
    profile = opened("profile")
    assert saved_format(profile, tmp_path / "p.json") == 1
    assert saved_format(profile.with_links(Links(link_gbs=200), []), tmp_path / "p.json") == 2
