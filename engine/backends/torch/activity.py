"""PyTorch's profiler tells what the GPU did for each of a run of calls."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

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

    groups: list[list[Activity]] = [[]]
    for event in _gpu_events(lambda: work(mark)):
        if _MARKER in (name := event.name()):
            groups.append([])
        else:
            groups[-1].append(Activity(name, event.duration_ns() / 1e3))
    if len(groups) != marks + 1:
        raise MachineError(
            f"PyTorch's profiler saw {len(groups) - 1:,} of {marks:,} calls; it needs CUPTI, and no other profiler"
        )
    return groups[:-1]


def gpu_spans(work: Callable[[], None]) -> list[tuple[int, int]]:
    """Do the work, and return the start and the end of each of the GPU's activities, in nanoseconds."""
    if torch.autograd.profiler._is_profiler_enabled:
        raise MachineError("another profiler holds CUPTI: PyTorch's is running")
    return [(each.start_ns(), each.start_ns() + each.duration_ns()) for each in _gpu_events(work)]


def _gpu_events(work: Callable[[], None]) -> list[Any]:
    torch.cuda.synchronize()
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with warnings.catch_warnings(action="ignore"), profile:  # it warns about schedules, which are not used
        work()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()  # the profile's own list is slow to make
    on_gpu = (each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA)
    return sorted(on_gpu, key=lambda each: each.start_ns())
