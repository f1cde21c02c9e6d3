"""`python -m benchmarks.training WORKLOAD` times a training step under `best/full` against `torch.compile`.

Both are CUDA graphs of the whole step, with the same weights, tokens and AdamW. Their gradients are compared first.
Our memory is all that the step allocates, with its workspaces, and PyTorch's is its `max_memory_allocated`.
The manual's table is built from `h100_compiled_training.json`, which is a list of what this prints.
"""

import json
import sys
from collections.abc import Mapping
from typing import Any

import torch

import gemmscope
from benchmarks.against_pytorch import TorchGraph
from benchmarks.torch_step import TorchDecoder
from engine.backends.torch.bridge import current_device, storage_at
from engine.base.arrays import Array
from engine.base.progress import silent
from engine.gpu.forward import ForwardPass
from engine.gpu.measurer import Measurer
from engine.gpu.sustained import time_sustained
from engine.gpu.timer import CapturedGraph, Schedule, time_bursts
from engine.graph.tensor import Tensor
from engine.ops.update import Update
from engine.passes.precision import decompose
from engine.plan.memory import footprint
from engine.plan.steps import Plan
from engine.workload.transformer import Transformer

_ROUNDS = Schedule(bursts=7, burst_us=30_000)
_MOST_APART = 0.1  # bf16's rounding through both passes; unrelated gradients are 1.4 apart


def _copied(array: Array, tensor: Tensor) -> torch.Tensor:
    shared: torch.Tensor = storage_at(array.data.ptr, tensor, current_device())
    return shared.view(tensor.shape).clone()


def _best_plan(measurer: Measurer, model: Transformer) -> Plan:
    plan = measurer.plan(decompose(model), "best", "full")
    timing = measurer.time(plan, silent)
    if timing.summed_blocks or not (timing.whole and timing.whole.time_us):
        raise SystemExit(f"{plan.id} of {model.name} does not fit this GPU, or one of its kernels is wrong")
    return plan


def _distance(measurer: Measurer, model: Transformer, sources: Mapping[str, Array], theirs: Mapping[str, Any]) -> float:
    """Return how far all our gradients are from PyTorch's, from a step that stops before the optimizer."""
    plan = _best_plan(measurer, model.model_copy(update={"optimizer": "none"}))
    assert plan.graph.training
    forward = ForwardPass(plan, measurer.executor, sources)
    forward.enqueue()
    missed = expected = 0.0
    for (name, tensor), array in zip(plan.graph.training.gradients.items(), forward.outputs()[1:], strict=True):
        wanted = theirs[name].grad.float()
        missed += float((_copied(array, tensor) - wanted).square().sum())
        expected += float(wanted.square().sum())
    return float((missed / expected) ** 0.5)


def figures(measurer: Measurer, model: Transformer) -> dict[str, Any]:
    plan = _best_plan(measurer, model)
    graph, sources = plan.graph, measurer.sources(plan.graph)
    tensors = {name: _copied(sources[name], each) for name, each in graph.sources.items() if each.role is None}
    weights = [tensor.requires_grad_() for name, tensor in tensors.items() if graph.sources[name].is_weight]
    learning_rate = next(op.learning_rate for op in graph.ops if isinstance(op, Update))
    optimizer = torch.optim.AdamW(weights, lr=learning_rate, fused=True, capturable=True)
    loss = torch.compile(TorchDecoder(model, tensors).loss, fullgraph=True)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        found: torch.Tensor = loss()
        found.backward()
        optimizer.step()
        return found.detach()

    loss().backward()
    if not (distance := _distance(measurer, model, sources, tensors)) < _MOST_APART:
        raise SystemExit(f"the gradients of {model.name} are {distance:.2g} from PyTorch's")
    measurer.context.release_cached_memory()
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    their_bytes = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    forward = ForwardPass(plan, measurer.executor, sources)
    with measurer.context.scratch.for_graphs():  # the usual set has grown for the plans that lost
        forward.enqueue()
        ours = CapturedGraph(measurer.context, forward.enqueue)
        our_bytes = footprint(plan) + measurer.context.scratch.nbytes
    graphs = {plan.id: ours, "torch.compile": TorchGraph(measurer.context, step)}
    bursts = time_bursts(list(graphs.values()), _ROUNDS)
    sustained = [time_sustained(measurer.context, each) for each in graphs.values()]
    rows = zip(graphs, bursts, sustained, (our_bytes, their_bytes), strict=True)
    return {
        "workload": model.name,
        "gpu": measurer.context.name,
        "distance": distance,
        **{
            name: {"burst_us": burst.median_us, "sustained_us": steady.median_us, "memory_bytes": nbytes}
            for name, burst, steady, nbytes in rows
        },
    }


if __name__ == "__main__":
    gpu, workload = Measurer(0), gemmscope.load(sys.argv[1], lora="none", master_weights=False)
    assert isinstance(workload, Transformer)
    with gpu.context.active(), torch.cuda.stream(torch.cuda.ExternalStream(gpu.context.stream.ptr)):
        print(json.dumps(figures(gpu, workload)))
