"""Recorded programs on a GPU: PyTorch's own pass, and its calls among our kernels."""

import pytest
import torch
from torch import nn

import gemmscope
from engine.base.progress import silent
from engine.passes.precision import decompose
from engine.result.measurements import Measurements
from engine.runner.assemble import assemble
from engine.simulate.catalogue import shipped
from engine.simulate.simulator import Simulator
from tests.helpers import ROOT, distance, float64_values

pytestmark = pytest.mark.gpu


class Mixed(nn.Module):
    """It has calls that stay PyTorch's, in place and with several results too, between ones that become ours."""

    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(50, 64), nn.Conv2d(64, 64, 3, padding=1)
        self.norm, self.up, self.down = nn.GroupNorm(4, 64), nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, tokens):
        image = self.table(tokens).permute(0, 3, 1, 2)
        rows = nn.functional.max_pool2d(self.norm(self.conv(image)).relu_(), 2).flatten(2).transpose(1, 2).contiguous()
        return (rows + self.down(nn.functional.gelu(self.up(rows)))).cumsum(1)


@pytest.fixture(scope="module")
def module():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return Mixed().half().cuda(), torch.randint(50, (4, 16, 16), device="cuda")


@pytest.fixture(scope="module")
def graph(module):
    return decompose(gemmscope.from_module(*module))


def test_an_eager_pass_launches_what_the_module_does(measurer, module, graph):
    from engine.backends.torch.activity import activities

    plan = measurer.plan(graph, "torch", "eager")
    variant = assemble(plan, measurer.time(plan, silent), None)
    net, tokens = module
    with torch.no_grad():
        net(tokens)
        (real,) = activities(lambda mark: (net(tokens), mark()))
    assert [name for step in variant.steps for name in step.kernel_names] == [each.name for each in real]
    assert variant.source == "measured" and variant.kernels == len(real) and variant.status == "ok"
    assert 0 < variant.time_us < variant.host_time_us


def test_an_eager_pass_computes_the_program(measurer, executor, graph):
    from engine.backends.torch.bridge import as_array, on_current_stream
    from engine.gpu.eager_timer import eager_pass

    plan = measurer.plan(graph, "torch", "eager")
    (output,) = plan.graph.outputs
    with on_current_stream(output.dtype):
        storages = eager_pass(plan, measurer.sources(plan.graph)).run()
    assert distance(as_array(storages[output.name], output).get(), float64_values(plan.graph)[output.name]) < 3e-3


@pytest.mark.parametrize(("backend", "fusion"), [("cublas", "none"), ("cublaslt", "full")])
def test_a_captured_pass_with_pytorchs_calls_among_ours(measurer, executor, graph, backend, fusion):
    from engine.gpu.timer import CapturedGraph

    plan = measurer.plan(graph, backend, fusion)
    variant = assemble(plan, measurer.time(plan, silent), None)
    assert {"torch", backend} <= {step.backend for step in variant.steps} and variant.status == "ok"
    assert variant.kernels == sum(step.kernels for step in variant.steps)
    forward = measurer.forward_pass(plan)
    captured = CapturedGraph(measurer.context, forward.enqueue)
    for _ in range(2):
        captured.replay()
    (output,), (tensor,) = forward.outputs(), graph.outputs
    assert distance(output.get().ravel(), float64_values(graph)[tensor.name].ravel()) < 3e-3


def test_a_calibration_gains_pytorchs_kernels(measurer, executor, module):
    from engine.tools.calibration.torch_calibrator import with_torch_calls

    before = Measurements.load(ROOT / "calibration" / "h100-5.measurements.json")
    run = with_torch_calls(before, seconds=0, seed=0, progress=silent)
    added = run.steps[len(before.steps) :]
    assert len(added) > 30 and all(step.work.eager and step.kernels for step in added) and run.notes == before.notes
    assert 1 < run.host.call_us["torch_convolution"] < 1000 and run.environment["torch"] in torch.__version__


@pytest.mark.alone
def test_a_calibration_predicts_the_hosts_time_that_a_run_measures(measurer, module):
    from engine.tools.calibration.torch_calibrator import with_torch_calls

    plan = measurer.plan(decompose(gemmscope.load(f"{ROOT}/examples/model.py:build")), "torch", "eager")
    measured_us = measurer.time(plan, silent).host_time_us
    before = Measurements.load(ROOT / "calibration" / "h100-5.measurements.json")
    with measurer.context.active():
        host = with_torch_calls(before, seconds=8, seed=0, progress=silent).host
    simulator = Simulator(shipped("h100").model_copy(update={"host": host}), has_one_stream=True)
    assert simulator.host_us(plan) == pytest.approx(measured_us, rel=0.3)


def test_a_whole_run_has_every_variant_with_its_error(module):
    result = gemmscope.profile(gemmscope.from_module(*module), device="cuda")
    assert result.variants[0].id == "torch/eager/fp16" and len(result.variants) > 1 and not result.skipped
    for variant in result.variants:
        assert variant.source == "measured" and variant.status == "ok" and 0 < variant.error < 3e-3
        assert variant.time_us > 0 and variant.prediction.time_us > 0


class MaskedBags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.out = nn.EmbeddingBag(500, 64), nn.Linear(64, 64)

    def forward(self, ids, offsets):
        rows, places = self.bags(ids, offsets), torch.arange(len(offsets), device=ids.device)
        scores = (rows @ rows.T).masked_fill(places[:, None] < places, -torch.inf)
        return self.out((scores - scores.amax(-1, keepdim=True)).exp() @ rows)


def test_offsets_are_valid_and_a_masks_infinities_are_no_overflow(module):
    program = gemmscope.from_module(MaskedBags().half(), torch.randint(500, (640,)), torch.arange(0, 640, 10))
    result = gemmscope.profile(program, device="cuda")
    assert len(result.variants) > 1 and not result.skipped
    assert all(variant.status == "ok" and 0 < variant.error < 3e-3 for variant in result.variants)
