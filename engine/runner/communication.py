"""This adds what passes between ranks to the figures of one rank's own work, whether those are measured or not."""

import math
from collections.abc import Mapping
from dataclasses import replace

from engine.ops.collective import Bubble
from engine.plan.steps import Plan, Step
from engine.plan.timing import OtherStage, PlanTiming, Timing
from engine.result.schema import AllReduce, Exchange, Parallel, PassPrediction, Prediction, StepResult
from engine.runner.waits import Phases, Timeline, TimeOf


class Communication:
    def __init__(self, plan: Plan, timing: PlanTiming) -> None:
        self._plan, self._timing = plan, timing
        self._collectives = [step for step in plan.listed_steps if step.collective]
        self._others = [phases for each in timing.other_stages for phases in [_phases_us(each)] * each.count]
        own_us = timing.whole.time_us if timing.whole else None
        self.waits_us = self._waits_us(own_us, self._own_us, "time_us") if self._collectives else {}
        self.total_us = self._summed_us(self.waits_us)
        self._kernels = sum(self._count(step) for step in self._collectives if step in timing.transfers)

    def after(self, own: Timing | None) -> Timing | None:
        """Return the timing of a whole pass with the waits."""
        if own is None or not self._collectives:
            return own
        return replace(own, time_us=own.time_us and own.time_us + self.total_us, kernels=own.kernels + self._kernels)

    def step(self, step: Step) -> StepResult:
        op, wait_us, found = step.collective, self.waits_us[step.name], self._timing.transfers.get(step)
        assert op
        fields = {"name": step.name, "layer": step.layer, "kind": step.kind, "phase": op.phase, "source": "predicted"}
        figures = {"count": self._count(step), "flops": 0, "useful_flops": 0}
        lists = {"ops": [op.label], "covers": [op.name], "notes": []}
        if found is None:
            idle = {"time_us": wait_us, "kernels": 0, "prediction": self._bubble(wait_us)}
            return StepResult.computed(fields, figures, lists, idle)
        return StepResult.computed(fields, figures, lists, {
            "collective": Exchange(among=op.among, ranks=op.transfer.ranks, bytes=op.transfer.nbytes),
            "time_us": found.time_us, "overlap_us": max(0.0, found.time_us - wait_us),
            "kernels": found.kernels, "bound": found.bound, "prediction": found,
        })  # fmt: skip

    def all_reduce(self) -> AllReduce | None:
        ops = ((step.collective, self._count(step)) for step in self._collectives if step.collective)
        sums = [(op.transfer.nbytes, count) for op, count in ops if (op.among, op.label) == ("tensor", "all_reduce")]
        count, nbytes = sum(count for _, count in sums), sum(nbytes * count for nbytes, count in sums)
        return AllReduce(count=count, bytes=nbytes, timed=True) if sums else None

    def parallel(self) -> Parallel | None:
        if not (split := self._plan.graph.split):
            return None
        ranks, transfers, whole = split.ranks, self._timing.transfers, self._timing.whole
        sent = [step for step in self._collectives if step in transfers]
        return Parallel(
            gpus=ranks.gpus,
            tensor_parallel=ranks.tensor,
            expert_parallel=ranks.expert,
            pipeline_parallel=ranks.pipeline,
            data_parallel=ranks.data,
            stage=split.stage + 1,
            compute_us=whole.time_us if whole else None,
            communication_us=sum(transfers[step].time_us * self._count(step) for step in sent),
            exposed_us=sum(self.waits_us[step.name] * self._count(step) for step in sent),
            bubble_us=sum(self.waits_us[step.name] for step in self._collectives if isinstance(step.anchor, Bubble)),
        )

    def prediction(self) -> PassPrediction | None:
        """The links' error is independent of the kernels', and all of a pass's collectives share it."""
        own, steps = self._timing.prediction, self._timing.predictions
        if own is None or not self._collectives:
            return own

        def total_us(own_us: float, end: str) -> float:
            return own_us + self._summed_us(self._waits_us(own_us, lambda step: steps[step].time_us, end))

        time_us = total_us(own.time_us, "time_us")
        below_us, above_us = (
            math.hypot(total_us(getattr(own, end), "time_us") - time_us, total_us(own.time_us, end) - time_us)
            for end in ("low_us", "high_us")
        )
        times = {"time_us": time_us, "low_us": max(own.low_us, time_us - below_us), "high_us": time_us + above_us}
        outside_us = own.outside_share * own.time_us + self._outside_us(self._timing.transfers)
        others = {"kernels": own.kernels + self._kernels, "outside_share": min(1.0, outside_us / time_us)}
        return own.model_copy(update=times | others)

    def _outside_us(self, transfers: Mapping[Step, Prediction]) -> float:
        outside = (step for step in self._collectives if step in transfers and transfers[step].outside)
        return sum(self.waits_us[step.name] * self._count(step) for step in outside)

    def _bubble(self, time_us: float) -> Prediction | None:
        """A bubble is other stages' work, so it is as uncertain as this one's."""
        if not (own := self._timing.prediction):
            return None
        low_us, high_us = (time_us * end_us / own.time_us for end_us in (own.low_us, own.high_us))
        return Prediction(time_us=time_us, low_us=low_us, high_us=high_us, kernels=0, bound="other stages")

    def _count(self, step: Step) -> int:
        return self._plan.graph.counts.get(step.layer, 1)

    def _own_us(self, step: Step) -> float:
        return self._timing.in_pass_us.get(step.name) or self._timing.steps[step].time_us or 0.0

    def _waits_us(self, own_us: float | None, step_us: TimeOf, end: str) -> dict[str, float]:
        """The other stages are taken to miss their predictions as this one does. The transfers take one `end`."""
        predicted, transfers = self._timing.prediction, self._timing.transfers
        pace = own_us / predicted.time_us if own_us and predicted else 1.0
        others = [{phase: pace * time_us for phase, time_us in each.items()} for each in self._others]
        return Timeline(self._plan, own_us, step_us, lambda step: getattr(transfers[step], end)).waits_us(others)

    def _summed_us(self, waits_us: Mapping[str, float]) -> float:
        return sum(waits_us[step.name] * self._count(step) for step in self._collectives)


def _phases_us(stage: OtherStage) -> Phases:
    def time_us(step: Step) -> float:
        return stage.predictions[step].time_us

    return Timeline(stage.plan, stage.pass_us, time_us, time_us).phases_us()
