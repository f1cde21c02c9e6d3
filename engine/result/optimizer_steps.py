"""A fused optimizer step updates hundreds of weights. This module names it, and lists its ops, in a few words."""

from collections import Counter

from engine.base.names import told_apart
from engine.result.schema import StepResult, Variant

OPTIMIZER = "optimizer"
"""This is the name of a training step's last phase, and of its layer."""


def with_optimizer_named(variant: Variant) -> Variant:
    """Name each fused update after its optimizer, as `optimizer.adamw`. A plan names it after its first weight."""
    fused = [step for step in variant.steps if step.kind == OPTIMIZER and step.ops[1:]]
    if not fused:
        return variant
    names = dict(zip([s.name for s in fused], told_apart(f"{s.layer}.{s.ops[0]}" for s in fused), strict=True))
    for step in fused:
        step.name = names[step.name]
    for saving in variant.savings:
        saving.site = names.get(saving.site, saving.site)
    if (memory := variant.memory) and memory.peak_step:
        memory.peak_step = names.get(memory.peak_step, memory.peak_step)
    return variant


def shown_ops(step: StepResult) -> list[str]:
    """Return the step's ops, with an optimizer's repeated ones counted, as `adamw x148`."""
    if step.phase != OPTIMIZER:
        return step.ops
    return [f"{op} x{count}" if count > 1 else op for op, count in Counter(step.ops).items()]


def ops_text(step: StepResult) -> str:
    return "+".join(shown_ops(step))
