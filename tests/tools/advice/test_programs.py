"""Advice on a recorded program names its modules, and its savings are those of the changed module."""

from dataclasses import replace

import pytest

import gemmscope
from engine.numerics.sampling import CPU_BUDGET
from tests.programs import VOCAB, decoder, predicted, torch


def by_cause(advice):
    return {item.cause: item for item in reversed(advice.items)}


def test_padding_saves_what_the_padded_module_does():
    advice = gemmscope.advise(decoder(vocab=VOCAB), device="h100")
    item = by_cause(advice)["alignment"]
    odd, padded = (predicted(vocab=vocab).variants[0].steps_time_us for vocab in (VOCAB, 50304))
    assert advice.variant == "torch/eager/bf16"
    assert item.change.startswith("`lm_head`: pad 50257 to 50304")
    assert item.saved_us == pytest.approx(odd - padded, rel=0.05)


def test_fusion_and_packing_name_their_modules():
    items = by_cause(gemmscope.advise(predicted()))
    assert items.keys() <= {"fusion", "packing", "backend", "launch"}  # nothing that needs a batch or a width
    assert items["packing"].change.startswith("`layers.*.mlp`: pack `gate` and `up` into one linear layer")
    assert items["fusion"].change.startswith("`layers.*.norm`: fuse the calls of")


def test_a_host_bound_pass_is_advised_a_graph():
    eager, advice = predicted(8).variants[0], gemmscope.advise(predicted(8))
    top = advice.items[0]
    assert (top.cause, top.before_us, top.after_us) == ("launch", eager.host_time_us, eager.time_us)
    assert advice.time_us == eager.host_time_us


def test_fp32_is_advised_tf32_and_bf16_with_their_errors(monkeypatch):
    monkeypatch.setattr("engine.runner.predictor.CPU_BUDGET", replace(CPU_BUDGET, flops=1))
    advice = gemmscope.advise(decoder(dtype=torch.float32), device="h100")
    bf16, tf32 = (item for item in advice.items if item.cause == "precision")
    assert (bf16.options[1], tf32.options[1]) == ("bf16", "tf32")
    assert tf32.error_before < 1e-5 < tf32.error_after < 2e-3 < bf16.error_after


def test_one_of_our_variants_is_advised_without_sizes():
    advice = gemmscope.advise(decoder(vocab=VOCAB), device="h100", backend="cublaslt", error=False)
    assert by_cause(advice)["alignment"].steps == ["lm_head"]
    assert not [item for item in advice.items if "--set" in item.options]
