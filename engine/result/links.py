"""A profile's links say how its GPUs are joined, and how long collectives took on them. See docs/calibration.md."""

import math
from bisect import bisect_right
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from engine.base.fields import Fields
from engine.base.values import Large, Note, Positive, whole
from engine.graph.transfer import CollectiveName
from engine.result.record import Size, StrictRecord
from engine.result.specs import within

Library = Literal["nccl", "vllm"]
Knots = tuple[tuple[Size, Annotated[float, Field(ge=0.01, le=1e12)]], ...]
"""Each knot is a size in bytes and its time in microseconds."""


def interpolated_us(knots: Knots, gbs: float, nbytes: float) -> float:
    """Return the time on a curve that is level before its knots, a power law between them, and at `gbs` past them."""
    place = bisect_right(knots, nbytes, key=lambda knot: knot[0])
    if place == 0:
        return knots[0][1]
    size, time_us = knots[place - 1]
    if place == len(knots):
        return time_us + (nbytes - size) / gbs / 1e3
    next_size, next_us = knots[place]
    return time_us * math.pow(next_us / time_us, math.log(nbytes / size) / math.log(next_size / size))


class Curve(StrictRecord):
    """A curve gives one collective's time by its size."""

    op: CollectiveName
    library: Library
    ranks: Annotated[int, Field(ge=2, le=2**20)]
    nodes: Annotated[int, Field(ge=1, le=2**20)] = 1
    gbs: Annotated[float, Field(ge=1e-6, le=1e9)]
    """Past the last knot, the size grows by so many GB for each second more."""
    knots: Annotated[Knots, Field(min_length=1)]

    def time_us(self, nbytes: float) -> float:
        return interpolated_us(self.knots, self.gbs, nbytes)

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if any(after[0] <= before[0] or after[1] < before[1] for before, after in pairwise(self.knots)):
            raise ValueError("must have knots whose sizes rise and whose times do not fall")
        return self


class Topology(Fields):
    """A description of a GPU may set these fields. Those that it leaves out follow from the GPU's name."""

    link_gbs: Annotated[Large, within(1, 20_000)] | None = None
    """The bandwidth to the other GPUs of the node is that of one direction."""
    gpus_per_node: Annotated[int, BeforeValidator(whole(1, 1024))] | None = None
    network_gbs: Annotated[Large, within(0.01, 2000)] = 50.0
    """Each GPU has this much bandwidth to other nodes, in one direction."""
    network_latency_us: Annotated[Positive, within(0.1, 100_000)] = 5.0


class LinkFit(StrictRecord):
    source: Literal["table", "nccl-tests"]
    credit: Note | None = None
    low: Annotated[float, Field(ge=0.01, le=1)]
    high: Annotated[float, Field(ge=1, le=100)]
    """`low` and `high` are the 5th and 95th percentiles of the measured time over the predicted one."""
    curves: Annotated[tuple[Curve, ...], Field(min_length=1)]


class Links(Topology):
    fit: LinkFit | None = None
