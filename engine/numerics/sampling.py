"""Shrinking a workload until its float64 reference fits the error pass's time and memory."""

import math
from dataclasses import dataclass

from engine.models import decompose
from engine.workload.schema import ConvNet, GemmList, GemmRow, Transformer, Workload

MIN_TOKENS = 128
_MIN_SIDE = 16


@dataclass(frozen=True)
class Budget:
    flops: float
    """What a sample aims to stay under."""
    largest_activation: int
    """In elements, likewise."""
    max_flops: float
    """Where the pass stops, if even the smallest sample is more."""
    max_parameters: float = 1.1e9
    max_tensor: int = 1 << 28
    head_weights: int = 1 << 26


CPU_BUDGET = Budget(flops=32e9, largest_activation=1 << 22, max_flops=400e9)
GPU_BUDGET = Budget(flops=2e12, largest_activation=1 << 27, max_flops=20e12, max_parameters=8e9)


def sample(workload: Workload, budget: Budget) -> Workload:
    """The workload with fewer sequences, tokens, images or rows. Every k stays, except attention's over the keys."""
    if isinstance(workload, GemmList):
        rows = tuple(_sample_row(row, budget, share=len(workload.gemms)) for row in workload.gemms)
        return workload.model_copy(update={"gemms": rows})

    least_batch = 1 if isinstance(workload, ConvNet) else MIN_TOKENS
    if isinstance(workload, Transformer):
        least_batch = math.ceil(MIN_TOKENS / workload.seq_len)
        if workload.task_head == "lm" and (workload.vocab or 0) * workload.hidden > budget.head_weights:
            workload = workload.model_copy(update={"vocab": max(1, budget.head_weights // workload.hidden)})
    while not _fits(workload, budget):
        if workload.batch > least_batch:
            workload = workload.model_copy(update={"batch": max(least_batch, workload.batch // 2)})
        elif isinstance(workload, Transformer) and workload.seq_len > MIN_TOKENS:
            workload = workload.model_copy(update={"seq_len": max(MIN_TOKENS, workload.seq_len // 2)})
        else:
            break
    return workload


def _fits(workload: Workload, budget: Budget) -> bool:
    graph = decompose(workload)
    return graph.flops <= budget.flops and max(op.output.size for op in graph.ops) <= budget.largest_activation


def _sample_row(row: GemmRow, budget: Budget, share: int) -> GemmRow:
    m, n, batch = row.m, row.n, row.batch
    elements = min(budget.largest_activation, 16 * budget.largest_activation // share)
    while 2 * m * n * row.k * batch > budget.flops / share or batch * max(m * n, max(m, n) * row.k) > elements:
        if batch > 1:
            batch //= 2
        elif max(m, n) <= _MIN_SIDE:
            break
        elif m >= n:
            m = max(_MIN_SIDE, m // 2)
        else:
            n = max(_MIN_SIDE, n // 2)
    return row.model_copy(update={"m": m, "n": n, "batch": batch})


def sampled_sizes(workload: Workload, sampled: Workload) -> dict[str, int]:
    """The fields that the sample cut, with their new values."""
    fields = ("batch", "seq_len", "vocab")
    return {f: getattr(sampled, f) for f in fields if getattr(sampled, f, None) != getattr(workload, f, None)}
