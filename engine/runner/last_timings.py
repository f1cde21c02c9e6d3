"""A run ends by timing each variant's steps within its pass, and the variant under continuous load."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from engine.base.errors import MachineError, first_line
from engine.runner.devices import Device
from engine.runner.runs import Run


def with_in_pass(run: Run, device: Device) -> Run:
    """A list of GEMMs has no pass, and `torch/eager` was timed within its own."""
    if not run.plan.graph.is_model or run.plan.is_eager or _has_failed(run):
        return run
    try:
        return replace(run, timing=replace(run.timing, in_pass_us=device.in_pass(run.plan, run.timing)))
    except (MachineError, MemoryError) as error:
        return _noted(run, f"Its steps were timed only alone, and not in the pass: {first_line(error)}.")


def load_order(runs: Sequence[Run]) -> Iterator[tuple[int, bool]]:
    """Yield the place of each run that can be loaded, and whether its energy is wanted.

    An energy takes two seconds, so only each dtype's fastest pass has one. That goes first, to heat the GPU, and the
    dtype's others follow it, since they share its weights.
    """
    by_dtype: dict[str, list[int]] = {}
    for place, run in sorted(enumerate(runs), key=lambda pair: _pass_us(pair[1])):
        if not (run.timing.summed_blocks or run.plan.is_eager or _has_failed(run)):
            by_dtype.setdefault(run.plan.graph.dtype_label, []).append(place)
    for places in by_dtype.values():
        yield from ((place, place == places[0] and runs[place].plan.graph.is_model) for place in places)


def with_sustained(run: Run, device: Device, with_energy: bool) -> Run:
    try:
        sustained = device.sustain(run.plan, with_energy)
    except (MachineError, MemoryError) as error:
        return _noted(run, f"No sustained time: {first_line(error)}.")
    run = replace(run, timing=replace(run.timing, sustained=sustained))
    if with_energy and run.timing.source == "measured" and sustained and sustained.energy_j is None:
        return _noted(run, "No energy: NVML does not count it on this GPU.")
    return run


def _pass_us(run: Run) -> float:
    return (run.timing.whole and run.timing.whole.time_us) or math.inf


def _has_failed(run: Run) -> bool:
    return any(run.timing.steps[step].failure for step in run.plan.steps)


def _noted(run: Run, note: str) -> Run:
    return replace(run, timing=replace(run.timing, notes=(*run.timing.notes, note)))
