"""A device supplies a run's figures. It is a GPU that measures them, or a profile that predicts them."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from engine.base.dtypes import DType
from engine.base.errors import MachineError
from engine.base.progress import Progress
from engine.cuda import require_cuda
from engine.cuda.libraries import timed_versions
from engine.graph.graph import Graph
from engine.numerics.findings import PlanErrors
from engine.plan.steps import Plan
from engine.plan.timing import PlanTiming, Timing
from engine.result.profile import Profile
from engine.runner.predictor import Predictor
from engine.simulate.catalogue import is_shipped, load_profile
from engine.simulate.caveats import changed_versions
from engine.workload.schema import Workload

if TYPE_CHECKING:
    from engine.runner.gpu_device import GpuDevice

DEFAULT_PROFILE = "h100"


class Device(Protocol):
    """A method raises `MachineError` for what this device cannot do."""

    capability: int
    block_formats: frozenset[DType]
    """Its GEMMs can be timed in these formats of `BLOCK_INPUTS`, if a backend has them for its capability."""

    def environment(self) -> dict[str, Any]: ...

    def warnings(self) -> list[str]:
        """Return what has disturbed the device's times so far."""

    def prepare(self, graph: Graph, backend: str, fusion: str) -> None:
        """Begin whatever a later variant needs that can be done while others are timed."""

    def plan(self, graph: Graph, backend: str, fusion: str, progress: Progress) -> Plan:
        """Plan the graph. For `best`, that takes the times of every backend's steps."""

    def time(self, plan: Plan, progress: Progress) -> PlanTiming:
        """Time the plan in short bursts."""

    def in_pass(self, plan: Plan, timing: PlanTiming) -> dict[str, float]:
        """Return the time of each of a model's steps within its pass, by name, if the device measures."""

    def sustain(self, plan: Plan, with_energy: bool = False) -> Timing:
        """Time a model's pass, or a list's rows, under continuous load. Only a measured pass has an energy."""

    def errors(
        self, runs: Sequence[tuple[Workload, Plan]], progress: Progress, has_steps: bool = True
    ) -> list[PlanErrors]:
        """Run the error pass. Without `has_steps` it finds only the error of each model's output, which is quicker."""

    def close(self) -> None: ...


def cuda_index(name: str) -> int | None:
    """Return the index of the GPU that `cuda` or `cuda:N` names, or None for any other name."""
    cuda = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name.lower())
    return int(cuda[1] or 0) if cuda else None


def profile_notes(name: str, profile: Profile) -> list[str]:
    """Say how this machine's libraries differ from those that the user calibrated with."""
    is_users = profile.source == "calibrated" and not is_shipped(name)
    return list(changed_versions(profile, timed_versions())) if is_users else []


def open_gpu(index: int) -> "GpuDevice":
    require_cuda()
    from engine.runner.gpu_device import GpuDevice

    return GpuDevice(index)


def open_device(name: str) -> Device:
    """Open `auto`, `cuda`, `cuda:N`, or a profile by its name or file."""
    if (index := cuda_index(name)) is not None:
        try:
            return open_gpu(index)
        except MachineError as error:
            raise MachineError(f"cannot measure on {name}: {error}; --device {DEFAULT_PROFILE} predicts") from None
    if name.lower() != "auto":
        profile = load_profile(name)
        return Predictor(profile, profile_notes(name, profile))
    try:
        return open_gpu(0)
    except MachineError as error:
        return Predictor(load_profile(DEFAULT_PROFILE), [f"Predicted for {DEFAULT_PROFILE}, not measured: {error}."])
