"""A fused optimizer step updates hundreds of weights. This module lists its ops in a few words."""

from collections import Counter

from engine.result.schema import StepResult

OPTIMIZER = "optimizer"
"""This is the name of a training step's last phase, and of its layer."""


def shown_ops(step: StepResult) -> list[str]:
    """Return the step's ops, with an optimizer's repeated ones counted, as `adamw x148`."""
    if step.phase != OPTIMIZER:
        return step.ops
    return [f"{op} x{count}" if count > 1 else op for op, count in Counter(step.ops).items()]


def ops_text(step: StepResult) -> str:
    return "+".join(shown_ops(step))
