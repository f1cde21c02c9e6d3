"""Set `best/full` on transformers' recorded module beside the same on our own description of the model.

    python -m benchmarks.recorded CONFIG BATCH SEQ_LEN

It needs a GPU, and PyTorch for CUDA. Both passes are CUDA graphs, which take turns. The recorded pass's output is also
compared with that of PyTorch's eager pass, on the same weights and input.
"""

import json
import sys
from contextlib import closing
from typing import Any

import numpy as np

import gemmscope
from engine.backends.torch.bridge import as_array, on_current_stream
from engine.base.progress import silent
from engine.gpu.eager_timer import eager_pass
from engine.gpu.forward import ForwardPass
from engine.gpu.timer import WHOLE_MODEL, CapturedGraph, time_bursts
from engine.passes.precision import decompose
from engine.plan.steps import Plan
from engine.runner.devices import open_gpu


def figures(config: str, batch: int, seq_len: int) -> dict[str, Any]:
    sizes = {"batch": batch, "seq_len": seq_len, "dtype": "bf16"}
    graphs = [decompose(gemmscope.load(config, implementation=name, **sizes)) for name in ("native", "transformers")]
    with closing(open_gpu(0)) as gpu, gpu.context.active():

        def sources(plan: Plan) -> dict[str, Any]:
            return {name: gpu.executor.upload_source(plan.graph, tensor) for name, tensor in plan.graph.sources.items()}

        plans = [gpu.plan(graph, "best", "full") for graph in graphs]
        for plan in plans:
            if failures := [timing.failure for timing in gpu.time(plan, silent).steps.values() if timing.failure]:
                raise SystemExit(f"a kernel's output is wrong: {failures[0]}")
        passes = [ForwardPass(plan, gpu.executor, sources(plan)) for plan in plans]
        captured = [CapturedGraph(gpu.context, forward.enqueue) for forward in passes]
        native, recorded = time_bursts(captured, WHOLE_MODEL)

        eager = gpu.plan(graphs[1], "torch", "eager")
        output, held = eager.graph.outputs[0], sources(eager)
        with on_current_stream(output.dtype):
            theirs = as_array(eager_pass(eager, held).run()[output.name], output.base)
        ours, theirs = (each.get().astype(np.float64).ravel() for each in (passes[1].outputs()[0], theirs))
        return {
            "gpu": gpu.context.name,
            "native_us": round(native.median_us, 1),
            "recorded_us": round(recorded.median_us, 1),
            "ratio": round(recorded.median_us / native.median_us, 4),
            "kernels": [len(graph.contents()[0]) for graph in captured],
            "distance_from_eager": float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)),
        }


if __name__ == "__main__":
    print(json.dumps(figures(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))))
