"""The prediction that a measured run shows beside its times."""

from collections.abc import Mapping
from dataclasses import replace

from engine.plan.planner import Target
from engine.plan.steps import Plan
from engine.plan.timing import PlanTiming
from engine.result.profile import Profile
from engine.result.specs import doubtful_peaks
from engine.simulate.borrowing import stand_in_notes, table_notes
from engine.simulate.catalogue import profile_of
from engine.simulate.caveats import changed_versions
from engine.simulate.other_ranks import with_other_ranks
from engine.simulate.simulator import Simulator


class PredictionOverlay:
    """An overlay uses the user's newest calibration of the GPU, else the profile that ships, else `described`."""

    def __init__(self, described: Profile, installed: Mapping[str, str | None]) -> None:
        profile, self._notes = profile_of(described.gpu)
        profile = profile or described
        self._notes += changed_versions(profile, installed)
        self._simulator = Simulator(profile, has_one_stream=True)

    def with_other_ranks(self, timing: PlanTiming, plan: Plan) -> PlanTiming:
        return with_other_ranks(timing, plan, self._simulator, Target(plan.capability))

    def added_to(self, timing: PlanTiming, plan: Plan) -> PlanTiming:
        self._simulator.require_dtypes(plan.graph)
        steps, whole = self._simulator.plan(plan)
        notes, profile = [*timing.notes, *self._notes], self._simulator.profile
        notes += [*stand_in_notes(profile, plan), *table_notes(profile, plan)]
        if profile.source == "specifications":
            notes += doubtful_peaks(profile.specs, timing.roofline.peak_tflops)
        peaks = profile.specs.quoted_tflops
        return replace(timing, predictions=steps, prediction=whole, notes=tuple(notes), quoted_tflops=peaks)
