"""Set `best/full` on transformers' recorded module beside the same on our own description of the model.

    python -m benchmarks.recorded CONFIG BATCH SEQ_LEN

It needs a GPU, and PyTorch for CUDA. Both passes are CUDA graphs in bf16, which take turns. The recorded pass's output
and that of PyTorch's eager pass are each compared with the eager pass in fp32, on the same weights and input.
"""

import json
import sys
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

import gemmscope
from engine.backends.torch.bridge import as_array, on_current_stream
from engine.base.arrays import Array
from engine.base.progress import silent
from engine.gpu.eager_timer import eager_pass
from engine.gpu.forward import ForwardPass
from engine.gpu.measurer import Measurer
from engine.gpu.timer import WHOLE_MODEL, CapturedGraph, time_bursts
from engine.graph.graph import Graph
from engine.passes.precision import decompose
from engine.plan.steps import Plan
from engine.runner.devices import open_gpu


def figures(config: str, batch: int, seq_len: int) -> dict[str, Any]:
    def graph_of(implementation: str, dtype: str) -> Graph:
        sizes = {"batch": batch, "seq_len": seq_len}
        return decompose(gemmscope.load(config, implementation=implementation, dtype=dtype, **sizes))

    native, recorded = graph_of("native", "bf16"), graph_of("transformers", "bf16")
    with closing(open_gpu(0)) as gpu, gpu.context.active():
        passes = [_best_pass(gpu, graph) for graph in (native, recorded)]
        captured = [CapturedGraph(gpu.context, forward.enqueue) for forward in passes]
        native_us, recorded_us = (each.median_us for each in time_bursts(captured, WHOLE_MODEL))

        eager, wide = (gpu.plan(graph, "torch", "eager") for graph in (recorded, graph_of("transformers", "fp32")))
        held = _sources(gpu, eager.graph)
        widened = {name: held[name].astype(tensor.dtype.storage) for name, tensor in wide.graph.sources.items()}
        exact = _eager_output(wide, widened)
        outputs = {"recorded": _on_host(passes[1].outputs()[0]), "eager": _eager_output(eager, held)}
        return {
            "gpu": gpu.context.name,
            "native_us": round(native_us, 1),
            "recorded_us": round(recorded_us, 1),
            "ratio": round(recorded_us / native_us, 4),
            "kernels": [len(graph.contents()[0]) for graph in captured],
            **{f"{name}_error": np.linalg.norm(each - exact) / np.linalg.norm(exact) for name, each in outputs.items()},
        }


def _sources(gpu: Measurer, graph: Graph) -> dict[str, Array]:
    return {name: gpu.executor.upload_source(graph, tensor) for name, tensor in graph.sources.items()}


def _best_pass(gpu: Measurer, graph: Graph) -> ForwardPass:
    plan = gpu.plan(graph, "best", "full")
    if failures := [timing.failure for timing in gpu.time(plan, silent).steps.values() if timing.failure]:
        raise SystemExit(f"a kernel's output is wrong: {failures[0]}")
    return ForwardPass(plan, gpu.executor, _sources(gpu, plan.graph))


def _eager_output(plan: Plan, sources: Mapping[str, Array]) -> Array:
    output = plan.graph.outputs[0]
    with on_current_stream(output.dtype):
        return _on_host(as_array(eager_pass(plan, sources).run()[output.name], output.base))


def _on_host(array: Array) -> Array:
    return array.get().astype(np.float64).ravel()


if __name__ == "__main__":
    print(json.dumps(figures(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))))
