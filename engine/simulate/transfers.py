"""This gives a plan's timing the predictions of its collectives, which no GPU here can measure."""

from dataclasses import replace

from engine.ops.collective import Bubble
from engine.plan.steps import Plan
from engine.plan.timing import PlanTiming
from engine.result.profile import Profile
from engine.simulate.collectives import predict_transfer, transfer_notes


def with_transfers(timing: PlanTiming, plan: Plan, profile: Profile) -> PlanTiming:
    if not plan.graph.split:
        return timing
    sent = {step: op.transfer for step in plan.listed_steps if (op := step.collective) and not isinstance(op, Bubble)}
    return replace(
        timing,
        transfers={step: predict_transfer(profile, transfer) for step, transfer in sent.items()},
        notes=(*timing.notes, *transfer_notes(profile, sent.values())),
    )
