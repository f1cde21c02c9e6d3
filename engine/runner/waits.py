"""This works out how long a rank waits: for its collectives, and for the pipeline's other stages.

Collectives between data-parallel ranks run on a second stream, one at a time, and do not slow the rank's kernels. It
waits for one only when a step needs the result, or the pass ends. Every other collective is waited for at once.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from engine.graph.graph import OPTIMIZER_LAYER, SYNC_LAYER
from engine.ops.collective import Bubble
from engine.plan.steps import Plan, Step

TimeOf = Callable[[Step], float]
Phases = Mapping[str, float]
"""A micro-batch takes so long in each phase of one stage."""


class Timeline:
    """One rank's steps in order. `pass_us` is all its own work, and the steps share what that has beyond their sum."""

    def __init__(self, plan: Plan, pass_us: float | None, step_us: TimeOf, transfer_us: TimeOf) -> None:
        self._plan, self._step_us, self._transfer_us = plan, step_us, transfer_us
        self._steps = [step for step in plan.listed_steps if not isinstance(step.anchor, Bubble)]
        steps_us = sum(step_us(step) * plan.graph.counts.get(step.layer, 1) for step in plan.steps)
        self._stretch = pass_us / steps_us if pass_us and steps_us else 1.0
        self._exposed_us = self._exposed()

    def waits_us(self, others: Sequence[Phases]) -> dict[str, float]:
        """Return the wait in one call of each collective and bubble, by its name.

        A stage idles while one micro-batch passes through the others. Those that are not given are like this one.
        """
        graph, own = self._plan.graph, self.phases_us()
        bubbles = [op for op in graph.ops if isinstance(op, Bubble)]
        if not (bubbles and graph.split):
            return self._exposed_us
        stages = [*others, *[own] * (graph.split.ranks.pipeline - 1 - len(others))]
        waits = {op.name: sum(each.get(op.phase, 0) for each in stages) - self._send_us(op.phase) for op in bubbles}
        lag_us = max(sum(each.values()) for each in (own, *stages)) - sum(own.values())
        waits[bubbles[-1].name] += (graph.passes - 1) * lag_us  # the slowest stage sets the pace
        return self._exposed_us | {name: max(0.0, wait_us) for name, wait_us in waits.items()}

    def phases_us(self) -> Phases:
        times = defaultdict[str, float](float)
        for step in (step for step in self._steps if step.layer not in (SYNC_LAYER, OPTIMIZER_LAYER)):
            times[step.anchor.phase] += self._exposed_us[step.name] if step.collective else self._own_us(step)
        return times

    def _send_us(self, phase: str) -> float:
        """Every stage counts a send, and there is one fewer between them."""
        sends = (step for step in self._steps if (step.anchor.label, step.anchor.phase) == ("send", phase))
        return sum(self._exposed_us[step.name] for step in sends)

    def _own_us(self, step: Step) -> float:
        return self._stretch * self._step_us(step)

    def _exposed(self) -> dict[str, float]:
        exposed: dict[str, float] = {}
        running: list[tuple[Step, float]] = []
        """The second stream has these collectives in order, each with the time at which it ends."""
        now = 0.0

        def finish(count: int) -> None:
            nonlocal now
            for step, end in running[:count]:
                exposed[step.name], now = max(0.0, end - now), max(now, end)
            del running[:count]

        for step in self._steps:
            if step.collective and step.collective.among == "data":
                running.append((step, max([now, *(end for _, end in running[-1:])]) + self._transfer_us(step)))
                continue
            if running:
                read = {tensor.name for tensor in step.inputs}
                needed = (n for n, (each, _) in enumerate(running, 1) if any(t.name in read for t in each.outputs))
                finish(len(running) if step.layer == OPTIMIZER_LAYER else max(needed, default=0))
            if step.collective:
                exposed[step.name] = self._transfer_us(step)
            now += exposed[step.name] if step.collective else self._own_us(step)
        finish(len(running))
        return exposed
