"""A result has the oldest format whose reader understands it, so that an older gemmscope opens it or refuses it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from engine.base.weight_formats import FP8_BLOCK, NVFP4

if TYPE_CHECKING:
    from engine.result.schema import Result, Variant

_BLOCK_DTYPES = (FP8_BLOCK.name, NVFP4.name)
_LATER_FIELDS = frozenset({
    "data_parallel", "expert_parallel", "extra_parameters", "group_size", "kv_dtype", "lora", "master_weights",
    "micro_batches", "optimizer", "pipeline_parallel", "quantisation", "recompute", "sharding",
})  # fmt: skip


def least_format(result: "Result") -> int:
    """Return 2 for a workload that format 1 lacks, quantised weights, several GPUs or a budget on the logits, or 1.

    A reader of format 1 would leave the gradients and the optimizer out of the memory, advise as if collectives took no
    time, take any budget for one of relative error, and know neither a program's baseline nor the weights' formats.
    """
    is_later_workload = _is_later_workload(result.workload)
    is_later_budget = result.error_budget is not None and result.error_budget.measure != "error"
    return 2 if is_later_workload or is_later_budget or any(map(_is_split_or_quantised, result.variants)) else 1


def _is_later_workload(fields: Mapping[str, Any]) -> bool:
    """A workload stores a later field only where it is set. The fields may be anything, as they come from a file."""
    experts, rows = fields.get("experts"), fields.get("gemms")
    return (
        fields.get("kind") == "program"
        or fields.get("mode") == "train"
        or ("mode" in fields and fields.get("kind") != "transformer")
        or not _LATER_FIELDS.isdisjoint(fields)
        or (isinstance(experts, dict) and "routing" in experts)
        or (isinstance(rows, list) and any(isinstance(row, dict) and "pointer_array" in row for row in rows))
    )


def _is_split_or_quantised(variant: "Variant") -> bool:
    return bool(variant.parallel) or any(step.weight_format or step.dtype in _BLOCK_DTYPES for step in variant.steps)
