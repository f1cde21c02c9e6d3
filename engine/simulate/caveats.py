"""The notes that a user must be given with a prediction."""

from collections.abc import Iterator, Mapping

from engine.base.capabilities import HOPPER
from engine.graph.work import LATENT
from engine.plan.steps import Plan, Step
from engine.result.profile import Profile
from engine.result.schema import PassPrediction, Prediction
from engine.simulate.borrowing import stand_in_notes, table_notes
from engine.simulate.work import work_of


def changed_versions(profile: Profile, installed: Mapping[str, str | None]) -> Iterator[str]:
    changes = [
        f"{library} {profile.environment[library]} (here {version})"
        for library, version in installed.items()
        if version and profile.environment.get(library) not in (None, version)
    ]
    if changes:
        yield (
            f"The profile {profile.name} was calibrated with {', '.join(changes)}, so its predictions may be off; "
            "`gemmscope calibrate` makes a new one."
        )


def lacking_kernels(plan: Plan, profile: Profile) -> Iterator[str]:
    """Warn of a step that is predicted although a measured run on this GPU would not have it."""
    attention = (work_of(step) for step in plan.calls if step.kind == "attention")
    if profile.specs.capability != HOPPER and any(work.function == LATENT for work in attention):
        yield (
            "best/full is predicted with fused latent attention, as serving stacks have it. Our kernel for that needs "
            "Hopper, so a measured run on this GPU would use two GEMMs and a softmax."
        )


def beyond_calibration(
    plan: Plan, steps: Mapping[Step, Prediction], whole: PassPrediction, profile: Profile
) -> Iterator[str]:
    if profile.operand_sets and not plan.graph.is_model:
        yield (
            f"As in the table behind {profile.name}, each GEMM takes turns on {profile.operand_sets} sets of operands, "
            "so small weights come from L2. In a model they come from memory."
        )
    if plan.graph.accumulate == "split_k":
        yield (
            "split_k is predicted with the time and the error of fp32 sums. It only allows narrower partial sums, "
            "which an H100's libraries seldom take up."
        )
    yield from stand_in_notes(profile, plan)
    yield from table_notes(profile, plan)
    if whole.profile_source == "specifications":
        yield f"{whole.profile} is predicted from its specifications alone, so its intervals are wide."
    elif whole.outside_share:
        longest = max((step for step in plan.steps if steps[step].outside), key=lambda step: steps[step].time_us)
        share = f"{whole.outside_share:.0%}" if whole.outside_share >= 0.01 else "Under 1%"
        yield (
            f"{share} of the predicted time is outside what {whole.profile} was calibrated on, so its intervals "
            f"are wider; for the step {longest.name}, {steps[longest].outside}."
        )
