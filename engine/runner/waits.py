"""This works out how long a rank waits: for its collectives, and for the pipeline's other stages.

Collectives between data-parallel ranks run on a second stream, one at a time, and do not slow the rank's kernels. It
waits for one only when a step needs the result, or the pass ends. Every other collective is waited for at once.
"""

from collections.abc import Callable, Mapping

from engine.graph.graph import OPTIMIZER_LAYER
from engine.ops.collective import Bubble
from engine.passes.recompute import is_in_block
from engine.plan.steps import Plan, Step

TimeOf = Callable[[Step], float]


def waits_us(plan: Plan, pass_us: float | None, step_us: TimeOf, transfer_us: TimeOf) -> dict[str, float]:
    """Return the wait in one call of each collective and bubble, by its name.

    `pass_us` is the time of all the rank's own work. The steps share what it has beyond their sum.
    """
    steps_us = sum(step_us(step) * plan.graph.counts.get(step.layer, 1) for step in plan.steps)

    def own_us(step: Step) -> float:
        return step_us(step) * (pass_us / steps_us if pass_us and steps_us else 1)

    waits = _exposed_us(plan, own_us, transfer_us)
    bubbles = (step for step in plan.listed_steps if isinstance(step.anchor, Bubble))
    return waits | {step.name: _bubble_us(plan, step.anchor.phase, own_us, waits) for step in bubbles}


def summed_us(plan: Plan, waits: Mapping[str, float]) -> float:
    return sum(waits[step.name] * plan.graph.counts.get(step.layer, 1) for step in plan.listed_steps if step.collective)


def _exposed_us(plan: Plan, own_us: TimeOf, transfer_us: TimeOf) -> dict[str, float]:
    exposed: dict[str, float] = {}
    running: list[tuple[Step, float]] = []
    """The second stream has these collectives in order, each with the time at which it ends."""
    now = 0.0

    def finish(count: int) -> None:
        nonlocal now
        for step, end in running[:count]:
            exposed[step.name], now = max(0.0, end - now), max(now, end)
        del running[:count]

    for step in (step for step in plan.listed_steps if not isinstance(step.anchor, Bubble)):
        if step.collective and step.collective.among == "data":
            running.append((step, max([now, *(end for _, end in running[-1:])]) + transfer_us(step)))
            continue
        if running:
            read = {tensor.name for tensor in step.inputs}
            needed = (place for place, (each, _) in enumerate(running, 1) if any(t.name in read for t in each.outputs))
            finish(len(running) if step.layer == OPTIMIZER_LAYER else max(needed, default=0))
        if step.collective:
            exposed[step.name] = transfer_us(step)
        now += transfer_us(step) if step.collective else own_us(step)
    finish(len(running))
    return exposed


def _bubble_us(plan: Plan, phase: str, own_us: TimeOf, exposed: Mapping[str, float]) -> float:
    """The stage idles while one micro-batch passes through the others, whose blocks are taken to be like its own."""
    assert plan.graph.split
    stages, blocks_us, send_us = plan.graph.split.ranks.pipeline, 0.0, 0.0
    for step in (step for step in plan.listed_steps if step.anchor.phase == phase):
        if step.anchor.label == "send":
            send_us += exposed[step.name]
        elif is_in_block(step.ops[0]):
            blocks_us += exposed[step.name] if step.collective else own_us(step)
    return (stages - 1) * blocks_us + (stages - 2) * send_us
