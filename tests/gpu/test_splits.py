"""One rank's own work runs and is measured on a GPU, and what passes between ranks stays predicted."""

import pytest
import torch

import engine
import gemmscope
from engine.passes.precision import decompose
from engine.plan.planner import make_plan
from tests.gpu.test_quick import checked_outputs
from tests.sharding.splits import SPLITS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", [name for name in SPLITS if name != "train full"])
def test_every_step_of_a_rank_is_right_where_it_lies(measurer, executor, name):
    checked_outputs(measurer, make_plan(decompose(SPLITS[name]()), "cublaslt", "full", measurer.target))


def assert_waits_are_predicted(variant):
    waits = [step for step in variant.steps if step.kind in ("communication", "bubble")]
    assert variant.source == "measured" and variant.status == "ok"
    assert waits and all(step.source == "predicted" and step.in_pass_us is None for step in waits)
    assert all(step.source == "measured" for step in variant.steps if step not in waits)
    parts = variant.parallel
    assert variant.time_us == pytest.approx(parts.compute_us + parts.exposed_us + parts.bubble_us)
    assert parts.exposed_us > 0 and variant.kernels == sum(step.kernels * step.count for step in variant.steps)


@pytest.mark.parametrize("name", ["both", "skewed subset", "stages", "train first stage", "train full"])
def test_a_rank_is_measured_with_predicted_waits(name):
    (variant,) = engine.profile(SPLITS[name](), device="cuda", backend="cublaslt", fusion="full").variants
    assert_waits_are_predicted(variant)
    assert 0 < variant.error < 0.05 and variant.sustained_time_us > variant.parallel.exposed_us


def test_a_recorded_training_step_is_measured_with_its_all_reduces():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    net = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 64)).bfloat16()
    program = gemmscope.from_module(net, torch.randn(128, 256).bfloat16(), mode="train", data_parallel=4)
    result = engine.profile(program, device="cuda")
    assert len(result.variants) == 3
    for variant in result.variants:
        assert_waits_are_predicted(variant)
