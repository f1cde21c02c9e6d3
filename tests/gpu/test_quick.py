"""Every op and backend once, and a sample of random graphs. `make test-gpu-quick` runs these."""

import pytest
import torch

from engine.backends.registry import cannot_run
from engine.base.arrays import NUMPY
from engine.base.progress import silent
from engine.graph.check import check
from engine.plan.planner import make_plan
from tests.helpers import distance, float64_values
from tests.ops.examples import quick_plans
from tests.plan.random_graphs import GPU_SAMPLE, GPU_TOLERANCE, random_graph

pytestmark = [pytest.mark.gpu, pytest.mark.quick]


@pytest.fixture(autouse=True)
def only_the_likeliest_tile(monkeypatch):
    """Nothing is raced here, so the other tiles need not be compiled."""
    from engine.backends.hgemm.library import Hgemm

    shortlist = Hgemm.shortlist
    monkeypatch.setattr(Hgemm, "shortlist", lambda *arguments: shortlist(*arguments)[:1])


def checked_outputs(measurer, plan):
    """Check each step against float64 in buffers of its own, and then get the same bits in the planned memory."""
    from engine.cuda.context import CUPY
    from engine.gpu.forward import ForwardPass

    executor, graph = measurer.executor, plan.graph
    executor.compile(plan.steps, silent)
    sources = {name: executor.upload_source(graph, tensor) for name, tensor in graph.sources.items()}
    values, arrivals = dict(sources), ForwardPass(plan, executor, sources).arrivals
    for step in plan.listed_steps:
        inputs = [values[tensor.name] for tensor in step.inputs]
        outputs = executor.run(step, inputs)
        widened = [list(map(executor.widened, each)) for each in (inputs, outputs)]
        assert not step.anchor.is_checked or check(CUPY, step, *widened) is None, step.name
        values.update(zip((tensor.name for tensor in step.outputs), outputs, strict=True))
        values |= {tensor.name: arrivals[tensor.name] for tensor in step.outputs if tensor.name in arrivals}
    forward = ForwardPass(plan, executor, sources)  # only now has FP8 its calibrated scales
    forward.enqueue()
    outputs = [array.get() for array in forward.outputs()]
    for tensor, output in zip(graph.outputs, outputs, strict=True):
        assert output.tobytes() == tensor.select(CUPY, values[tensor.name]).get().tobytes(), tensor.name
    return outputs


@pytest.mark.parametrize("name", quick_plans())
def test_every_op_and_backend(measurer, executor, name):
    if measurer.capability != 90:
        pytest.skip("these plans are for Hopper")
    if quick_plans()[name].graph.recording and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    checked_outputs(measurer, quick_plans()[name])


@pytest.mark.parametrize(("seed", "backend", "fusion"), GPU_SAMPLE)
def test_random_graphs(measurer, executor, seed, backend, fusion):
    graph = random_graph(seed)
    if reason := cannot_run(backend, graph, measurer.capability):
        pytest.skip(reason)
    expected = float64_values(graph)
    outputs = checked_outputs(measurer, make_plan(graph, backend, fusion, measurer.target))
    for tensor, output in zip(graph.outputs, outputs, strict=True):
        assert distance(output, tensor.select(NUMPY, expected[tensor.name])) < GPU_TOLERANCE, tensor.name
