"""A kind of kernel has a test for its steps, and the physics that predicts them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from engine.result.profile import Interval
from engine.result.specs import Specs
from engine.simulate.physics import Constants, Parts
from engine.simulate.work import Table

Mask: TypeAlias = NDArray[np.bool_]


@dataclass(frozen=True)
class Kind:
    title: str
    selects: Callable[[Table], Mask]
    """The test for its steps. A step that passes the tests of several kinds is of the last of them."""
    parts: Callable[[Table, Specs, Constants], Parts]
    start: Constants
    """Every constant that the kind has, at the value that a fit starts from and is drawn back to. A profile that
    lacks a constant takes this value, so a new constant should start where it has no effect."""
    nears_peak: bool = False
    """This says whether its main loop keeps the tensor cores busy on every GPU."""
    dtype: str = "fp16"
    """The dtype whose peak rate it has."""
    split_from: str | None = None
    """The older kind that it takes its steps from. They stay of that kind for a profile that lacks this one."""
    feeds_older: bool = False
    """The older kind is fitted to its steps too, which it needs to find its constants."""
    replaces_on: int | None = None
    """Only GPUs of this compute capability have the kind. It takes its steps once all other kinds have theirs."""
    is_measured: bool = True
    """A calibration has cases of the kind. Without any, only a table of others' times can fit it."""
    is_rough: bool = False
    """The library picks among kernels that its physics cannot tell apart, so much is left to its trees."""
    is_detailed: bool = False
    """Its physics misses a few regions by much, so its trees follow single steps as closely as those of PyTorch's."""
    is_judged_by_length: bool = False
    """Its long steps miss by less than its brief ones in every regime, so its intervals go by that."""
    least_outside: Interval | None = None
    """A step outside the fit's sizes has at least this interval, if those sizes are far from the usual ones."""
    as_timed: Callable[[Table], Table] = lambda work: work
    """This describes its steps as they were when they were timed, in the ways that make no difference to them."""
    caveat: str | None = None
    """Only a kind that is fitted to others' kernels has this note. No profile borrows such a kind."""


def of_kernel(*names: str) -> Callable[[Table], Mask]:
    return lambda work: np.isin(work.kernel, names)
