"""This module counts the training steps in a trace, from the order of its kernels' phases."""

from collections.abc import Sequence

import numpy as np

from engine.result.schema import StepResult
from engine.result.training import PHASES
from engine.traces.recording import Ints

_FORWARD, _BACKWARD, _OPTIMIZER = range(len(PHASES))


def training_steps(steps: Sequence[StepResult], step_of_kernel: Ints) -> int:
    """Count the optimizer's runs after a backward pass, or the backward passes if it never runs after one."""
    phases = np.array([PHASES.index(step.phase) if step.phase in PHASES else -1 for step in steps])[step_of_kernel]

    def turns(first: int, second: int) -> int:
        both = phases[(phases == first) | (phases == second)]
        return int(((both[:-1] == first) & (both[1:] == second)).sum())

    return turns(_BACKWARD, _OPTIMIZER) or turns(_FORWARD, _BACKWARD)
