"""A partition's output has an error before and after each fusion rule."""

import re

import pytest
import torch

import engine
from engine.passes.precision import decompose
from tests.helpers import SMALL, distance, float64_values, gemm_list, small


def savings_of(workload, **options):
    (variant,) = engine.profile(workload, device="h100", **options).variants
    return [saving for saving in variant.savings if saving.baseline == "none"]


def test_each_rule_takes_away_one_rounding_as_in_pytorch():
    workload = gemm_list({"name": "g", "m": 64, "n": 96, "k": 32, "bias": True, "activation": "silu"}, dtype="bf16")
    graph = decompose(workload)
    values, (gemm, bias, _) = float64_values(graph), graph.ops
    x, w, b = (torch.from_numpy(values[t.name]).bfloat16().float() for t in (*gemm.inputs, bias.inputs[1]))

    def stored(tensor):
        return tensor.bfloat16().float()

    silu = torch.nn.functional.silu
    outputs = (silu(stored(stored(x @ w.mT) + b)), silu(stored(x @ w.mT + b)), silu(x @ w.mT + b))
    expected = [distance(stored(output).double().numpy(), values[graph.ops[-1].output.name]) for output in outputs]
    first, second = savings_of(workload, backend="hgemm")
    assert [first.before.error, first.after.error, second.after.error] == pytest.approx(expected, rel=0.005)
    assert second.before.error == first.after.error


def test_a_substituted_activation_shows_as_a_loss():
    workload = gemm_list({"m": 64, "n": 64, "k": 64, "activation": "gelu"}, dtype="fp32")
    (saving,) = savings_of(workload, backend="cublaslt")
    assert saving.before.error < 1e-6 < 5e-5 < saving.after.error


@pytest.mark.parametrize("name", SMALL)
def test_every_rule_of_a_first_partition_has_an_error_near_rounding(name):
    savings = savings_of(small(name, dtype="fp16"), backend="best")
    firsts = [saving for saving in savings if not re.search(r"[1-9]\.", saving.site)]  # later layers repeat them
    assert {saving.rule for saving in savings if saving.after.error} >= {saving.rule for saving in firsts} != set()
    assert max(side.error or 0 for saving in savings for side in (saving.before, saving.after)) < 3e-3


def test_equal_partitions_are_compared_once_and_none_without_the_error_pass():
    workload = engine.load("bert", layers=3, batch=2, seq_len=16, hidden=64, heads=2, ffn=128)
    known = {saving.site for saving in savings_of(workload, backend="hgemm") if saving.after.error}
    assert [site for site in known if site.endswith("mlp.up")] == ["layer0.mlp.up"]
    assert not any(saving.after.error for saving in savings_of(workload, backend="hgemm", error=False))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "backend", "dtype"), [("encoder", "hgemm", "fp16"), ("grouped", "cublaslt", "fp8")])
def test_a_gpus_partition_errors_are_the_emulated_ones(name, backend, dtype):
    workload = small(name, batch=8, seq_len=32, hidden=128, ffn=256, dtype=dtype)
    measured, emulated = (
        {
            (saving.site, saving.rule, side): getattr(saving, side).error
            for saving in engine.profile(workload, device=device, backend=backend, fusion="full").variants[0].savings
            for side in ("before", "after")
            if saving.layer == "layer0"
        }
        for device in ("cuda", "h100")
    )
    common = measured.keys() & emulated.keys()
    assert len(common) > 10
    assert {key: measured[key] for key in common} == pytest.approx({key: emulated[key] for key in common}, rel=0.15)
