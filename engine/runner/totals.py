"""This adds up the figures of several steps, for a layer or a whole variant."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from engine.result.figures import total
from engine.result.floors import floors_us
from engine.result.in_pass import waited_us
from engine.result.schema import Clocks, Roofline, Status, StepResult


def rates(flops: int, floor_us: float, time_us: float | None) -> dict[str, Any]:
    """The ceilings are rates that other kernels reached, so a step that beats one counts as at it."""
    if not time_us:
        return {"time_us": None, "tflops": None, "roofline_share": None}
    return {"time_us": time_us, "tflops": flops / time_us / 1e6, "roofline_share": min(1.0, floor_us / time_us)}


class Totals(NamedTuple):
    """Totals cover all calls. Several steps' share of the roofline is the sum of their floors over their time."""

    time_us: float | None
    in_pass_us: float | None
    spread_us: float | None
    floor_us: float
    kernels: int
    flops: int
    useful_flops: int
    bytes: int
    nan_count: int | None
    inf_count: int | None
    error: float | None
    clocks: Clocks | None
    status: Status

    @classmethod
    def of(cls, step: StepResult, roofline: Roofline) -> Self:
        """A step that beats its floor must not hide what the others waste."""
        count, time_us, spread_us = step.count, step.time_us, step.spread_us
        useful_flops, nbytes = step.useful_flops or 0, step.bytes or 0
        floor_us = min(max(floors_us(useful_flops, nbytes, step.dram_bytes, step.dtype, roofline)), time_us or 0)
        return cls(
            None if time_us is None else time_us * count,
            None if step.in_pass_us is None else step.in_pass_us * count,
            None if spread_us is None else spread_us * count,
            floor_us * count,
            (step.kernels or 0) * count,
            (step.flops or 0) * count,
            useful_flops * count,
            nbytes * count,
            step.nan_count,
            step.inf_count,
            step.error,
            step.clocks,
            step.status,
        )

    @classmethod
    def of_wait(cls, step: StepResult, has_in_pass: bool) -> Self:
        """A collective or a bubble adds only the time for which the rank waits."""
        time_us, kernels = (waited_us(step) or 0) * step.count, (step.kernels or 0) * step.count
        return cls(time_us, time_us if has_in_pass else None, 0.0, 0.0, kernels, 0, 0, 0, 0, 0, 0.0, None, "ok")

    @classmethod
    def sum(cls, parts: Sequence[Self]) -> Self:
        """Add up the parts. The sum has their worst error and status, and their lowest clocks."""
        if len(parts) == 1:
            return parts[0]
        *terms, errors, clocks, statuses = zip(*parts, strict=True)
        error = None if None in errors else max(errors)
        lowest = min(filter(None, clocks), key=lambda c: c.sm_mhz, default=None)
        status = "wrong" if "wrong" in statuses else "overflow" if "overflow" in statuses else "ok"
        return cls._make([*map(total, terms), error, lowest, status])

    def figures(self) -> dict[str, Any]:
        """Return the fields of `Figures`."""
        return {
            "in_pass_us": self.in_pass_us,
            "spread_us": self.spread_us,
            "clocks": self.clocks,
            "kernels": self.kernels,
            "flops": self.flops,
            "useful_flops": self.useful_flops,
            "bytes": self.bytes,
            "intensity": self.useful_flops / self.bytes if self.bytes else None,
            "error": self.error,
            "nan_count": self.nan_count,
            "inf_count": self.inf_count,
            "status": self.status,
            **rates(self.useful_flops, self.floor_us, self.time_us),
        }
