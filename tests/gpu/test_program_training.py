"""Recorded training steps on a GPU, against the steps that PyTorch really runs."""

from collections import Counter

import pytest
import torch
from torch import nn

import gemmscope
from engine.base.progress import silent
from engine.ops.aten.invoke import view_of
from engine.passes.precision import decompose
from engine.runner.assemble import assemble
from engine.workload.programs.graph import program_graph
from tests.workload.programs.steps import Decoder, built, in_float64, loss_of, source_values

pytestmark = pytest.mark.gpu

_NAMES = ("mlp", "decoder", "convolutions", "channels last", "trained mask")


@pytest.fixture(autouse=True)
def _has_cuda():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")


def on_gpu(name, dtype):
    module, keywords = built(name)
    moved = {key: each.to("cuda", dtype if each.is_floating_point() else None) for key, each in keywords.items()}
    return module.to("cuda", dtype), moved


def eager_pass(graph, module, keywords):
    from engine.backends.torch.eager import EagerPass
    from engine.ops.aten.invoke import torch_dtype

    module, keywords = in_float64(module, {key: each.cpu() for key, each in keywords.items()})
    values = source_values(graph, module.cpu(), keywords)
    sources = {
        name: torch.from_numpy(values[name]).to("cuda", torch_dtype(each.dtype)).flatten()
        for name, each in graph.sources.items()
    }
    return EagerPass(graph.ops, sources, "cuda")


def real_step(module, keywords):
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)

    def step():
        loss_of(module(**keywords)).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", _NAMES)
def test_a_replay_gives_autograds_gradients_in_the_recorded_layouts(name, dtype):
    module, keywords = on_gpu(name, dtype)
    graph = program_graph(gemmscope.from_module(module, kwargs=keywords, mode="train", optimizer="none"))
    replay = eager_pass(graph, module, keywords)
    with torch.no_grad():
        storages = replay.run()
    loss_of(module(**keywords)).backward()
    found = torch.cat([view_of(storages[each.name], each).flatten() for each in graph.training.gradients.values()])
    wanted = torch.cat([module.get_parameter(key).grad.flatten() for key in graph.training.gradients])
    assert (found - wanted).norm() <= 4 * torch.finfo(dtype).eps * wanted.norm()
    assert replay.relaid == []


@pytest.mark.parametrize("name", _NAMES)
def test_a_replay_launches_the_real_steps_kernels(name):
    from engine.backends.torch.activity import activities

    module, keywords = on_gpu(name, torch.bfloat16)
    graph = program_graph(gemmscope.from_module(module, kwargs=keywords, mode="train", master_weights=False))
    replay, step = eager_pass(graph, module, keywords), real_step(module, keywords)
    with torch.no_grad():
        replay.run()
        found = Counter(each.name for call in replay.profiled() for each in call)
    real = Counter(each.name for each in activities(lambda mark: (step(), mark()))[0])
    assert (found - real, real - found) == (Counter(), Counter())


def test_the_peak_memory_is_the_allocators():
    torch._C._cuda_clearCublasWorkspaces()
    before = torch.cuda.memory_allocated()
    module, keywords = (
        Decoder(512, 8192).to("cuda", torch.bfloat16),
        {"x": torch.randint(8192, (16, 512), device="cuda")},
    )
    step = real_step(module, keywords)
    torch.cuda.reset_peak_memory_stats()
    step()
    program = gemmscope.from_module(module, kwargs=keywords, mode="train", master_weights=False)
    (variant,) = gemmscope.profile(program, device="h100", backend="torch", error=False).variants
    assert variant.memory_bytes == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.03)


@pytest.mark.alone
@pytest.mark.parametrize("fields", [{}, {"micro_batches": 2, "recompute": "full", "optimizer": "sgd"}], ids=str)
@pytest.mark.parametrize(("backend", "fusion"), [("torch", "eager"), ("cublas", "none"), ("cublaslt", "full")])
def test_a_step_is_measured(measurer, backend, fusion, fields):
    module = Decoder(256, 1000)
    module.blocks.append(nn.Sequential(nn.Dropout(0.1), nn.BatchNorm1d(128)))
    program = gemmscope.from_module(module, torch.randint(1000, (4, 128)), mode="train", dtype="bf16", **fields)
    plan = measurer.plan(decompose(program), backend, fusion)
    variant = assemble(plan, measurer.time(plan, silent), None)
    assert (variant.source, variant.status) == ("measured", "ok")
    assert {step.phase for step in variant.steps if step.time_us} == {"forward", "backward", "optimizer"}
    assert variant.time_us == pytest.approx(sum(step.count * step.time_us for step in variant.steps), rel=0.3)
