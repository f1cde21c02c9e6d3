"""This module resolves each device that a sweep names to a profile, or to the workers of a GPU."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from engine.base.errors import MachineError
from engine.result.profile import Profile
from engine.result.sweep import SweptDevice
from engine.runner.devices import DEFAULT_PROFILE, cuda_index, profile_notes
from engine.simulate.catalogue import is_shipped, load_profile
from engine.tools.sweep.runner import described
from engine.tools.sweep.worker_pool import WorkerPool
from engine.tools.sweep.workers import WorkerHost


@dataclass
class Targets:
    """The devices of a sweep, by the names that points carry, in which `auto` is already `cuda` or a profile's."""

    devices: dict[str, SweptDevice] = field(default_factory=dict)
    profiles: dict[str, Profile] = field(default_factory=dict)
    gpus: dict[str, WorkerPool] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def add_profile(self, name: str) -> None:
        profile = load_profile(name)
        self.notices += profile_notes(name, profile)
        if is_shipped(name):
            name = name.lower()
        self.profiles[name], self.devices[name] = profile, described(profile)

    def add_gpu(self, index: int, host: WorkerHost, stack: ExitStack) -> None:
        name = f"cuda:{index}" if index else "cuda"
        if name not in self.gpus:
            host.gpu_workers(name)
            pool = WorkerPool(host, {name: index})
            stack.callback(pool.close)
            try:
                self.devices[name] = pool.devices()[name]
            except MachineError:
                pool.close()
                raise
            self.gpus[name] = pool


def check_names(names: Sequence[str]) -> None:
    """Refuse an unknown profile before a cluster or a GPU is started for another device."""
    for name in names:
        if name.lower() != "auto" and cuda_index(name) is None:
            load_profile(name)


def open_targets(names: Sequence[str], host: WorkerHost, stack: ExitStack) -> Targets:
    targets = Targets()
    for name in names:
        index, is_auto = cuda_index(name), name.lower() == "auto"
        if index is None and not is_auto:
            targets.add_profile(name)
            continue
        try:
            targets.add_gpu(index or 0, host, stack)
        except MachineError as error:
            if not is_auto:
                raise MachineError(f"cannot measure on {name}: {error}; --device {DEFAULT_PROFILE} predicts") from None
            targets.add_profile(DEFAULT_PROFILE)
            targets.notices.append(f"Predicted for {DEFAULT_PROFILE}, not measured: {error}.")
    return targets
