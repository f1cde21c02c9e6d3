"""This gives a split model's timing what one GPU cannot measure: its collectives, and a pipeline's other stages."""

from dataclasses import replace
from functools import partial

from engine.graph.graph import Graph
from engine.ops.collective import Bubble, Collective
from engine.plan.planner import Target, make_plan
from engine.plan.steps import Plan, Step
from engine.plan.timing import OtherStage, PlanTiming
from engine.result.profile import Profile
from engine.result.schema import Prediction
from engine.simulate.collectives import predict_transfer, transfer_notes
from engine.simulate.simulator import Simulator


def with_other_ranks(timing: PlanTiming, plan: Plan, simulator: Simulator, target: Target) -> PlanTiming:
    if not (split := plan.graph.split):
        return timing
    profile = simulator.profile

    def other(graph: Graph, count: int) -> OtherStage:
        own = make_plan(graph, plan.backend, plan.fusion, target, partial(simulator.times_us, graph=graph))
        steps, whole = simulator.plan(own)
        return OtherStage(own, count, whole.time_us, steps | _transfers(own, profile))

    sent = (op.transfer for op in plan.graph.ops if isinstance(op, Collective) and not isinstance(op, Bubble))
    return replace(
        timing,
        transfers=_transfers(plan, profile),
        other_stages=tuple(other(graph, count) for graph, count in split.others),
        notes=(*timing.notes, *transfer_notes(profile, sent)),
    )


def _transfers(plan: Plan, profile: Profile) -> dict[Step, Prediction]:
    sent = ((step, op) for step in plan.listed_steps if (op := step.collective) and not isinstance(op, Bubble))
    return {step: predict_transfer(profile, op.transfer) for step, op in sent}
