"""The table of each variant's time, split into its own work and its launch overhead, without waits for other ranks."""

import pandas as pd

from engine.analysis.launches import HOST_US, eager_pass_us
from engine.analysis.origins import own_profile
from engine.graph.work import Work
from engine.result.parallel import own_steps
from engine.result.schema import Result, Variant
from engine.simulate.simulator import Simulator

_EMPTY_KERNEL = Work("pointwise", "own", "fp16", 0, 16, 16, 1, 8, in_place=1)
_FIGURES = ("kernels", "steps_time_us", "empty_kernel_us", "fixed_us", "idle_us")


def launch_table(result: Result) -> pd.DataFrame:
    rows = [
        (v.id, v.backend, v.source, v.kernels, v.steps_time_us, *_fixed_costs(result, v), *_idle(result, v))
        for v in result.variants
    ]
    table = pd.DataFrame(rows, columns=["variant", "backend", "source", *_FIGURES, "idle_source"])
    table = table.astype(dict.fromkeys(_FIGURES, "float64"))
    waits_us = [v.parallel.exposed_us + v.parallel.bubble_us if v.parallel else 0.0 for v in result.variants]
    work_us = table["steps_time_us"] - table["fixed_us"].fillna(0) - waits_us
    return table.assign(work_us=work_us, fixed_source="predicted")


def _fixed_costs(result: Result, variant: Variant) -> tuple[float | None, float | None]:
    """Return the predicted time of a nearly empty kernel in a CUDA graph, and its sum over the variant's kernels."""
    profile, _ = own_profile(result, variant)
    empty_us = Simulator(profile).rows([_EMPTY_KERNEL])[0].time_us if profile else None
    if empty_us is None or variant.steps_time_us is None:
        return empty_us, None
    return empty_us, sum(min(s.time_us or 0, empty_us * (s.kernels or 0)) * s.count for s in own_steps(variant))


def _idle(result: Result, variant: Variant) -> tuple[float | None, str]:
    """Return a trace's idle time between launches, or how long a pass would wait for Python, and its source."""
    if gaps := variant.gaps:
        return gaps.launch_us + gaps.graph_us if gaps.is_reliable else None, "traced"
    if variant.host_time_us is not None and variant.time_us is not None:
        return max(0.0, variant.host_time_us - variant.time_us), variant.source
    if variant.steps_time_us is None or variant.source == "traced" or result.workload.get("kind") == "gemm":
        return None, "predicted"
    return eager_pass_us(variant.steps, HOST_US) - variant.steps_time_us, "predicted"
