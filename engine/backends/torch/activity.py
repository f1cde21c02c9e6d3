"""PyTorch's profiler tells what the GPU did for each of a run of calls."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

from engine.base.errors import MachineError
from engine.ops.aten.invoke import torch

_MARKER = "spin_kernel"

Mark = Callable[[], None]


class Activity(NamedTuple):
    """An activity is a kernel, a memset or a copy."""

    name: str
    time_us: float


def activities(work: Callable[[Mark], None]) -> list[list[Activity]]:
    """Do the work, and return the GPU's activities before each mark that it makes, back to the mark before."""
    marks = 0

    def mark() -> None:
        nonlocal marks
        marks += 1
        torch.cuda._sleep(1)  # an empty kernel on the stream, so that the GPU's own order tells the groups apart

    torch.cuda.synchronize()
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with warnings.catch_warnings(action="ignore"), profile:  # it warns about schedules, which are not used
        work(mark)
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()  # the profile's own list is slow to make
    on_gpu = [each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA]
    groups: list[list[Activity]] = [[]]
    for event in sorted(on_gpu, key=lambda each: each.start_ns()):
        if _MARKER in (name := event.name()):
            groups.append([])
        else:
            groups[-1].append(Activity(name, event.duration_ns() / 1e3))
    if len(groups) != marks + 1:
        raise MachineError(
            f"PyTorch's profiler saw {len(groups) - 1:,} of {marks:,} calls; it needs CUPTI, and no other profiler"
        )
    return groups[:-1]
