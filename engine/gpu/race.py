"""A race autotunes one step: it times the candidate kernels, and finds the fastest whose output is right."""

from collections.abc import Sequence

import cupy as cp

from engine.base.errors import MachineError
from engine.cuda.context import CUPY
from engine.cuda.launch import Kernel, LaunchRefusedError
from engine.gpu.rotating_buffers import RotatingBuffers
from engine.gpu.scaled import raw_bytes, widened
from engine.gpu.timer import TUNING, CapturedGraph, time_bursts
from engine.graph.check import check


class Race:
    """Candidates are known by their index."""

    def __init__(self, buffers: RotatingBuffers, candidates: Sequence[Kernel]) -> None:
        self._buffers, self.candidates = buffers, candidates
        self.failures: dict[int, str] = {}
        self.times: dict[int, float] = {}
        self.graphs: dict[int, CapturedGraph] = {}
        self._checked: set[int] = set()
        for index, kernel in enumerate(candidates):
            try:
                buffers.fresh_outputs(kernel)  # loads it, which a capture must not
            except LaunchRefusedError as error:
                self.failures[index] = str(error)
        self.launched = [index for index in range(len(candidates)) if index not in self.failures]
        if not self.launched:
            raise MachineError(f"{buffers.step.backend} has no kernel for {buffers.step.name}")

    def check_all(self) -> None:
        """Most candidates agree to the last bit, and one that equals a right output needs no float64 product."""
        right = None
        for index in self.launched:
            bits = [raw_bytes(each) for each in self._buffers.fresh_outputs(self.candidates[index])]
            if right is not None and all(map(cp.array_equal, bits, right)):
                self._checked.add(index)
            elif not self.failure(index):
                right = [each.copy() for each in bits]

    def run(self) -> None:
        """Capture and time the candidates. A lone candidate is captured, but not timed."""
        running = [index for index in self.launched if index not in self.failures]
        self.graphs = {index: self._buffers.repeated(self.candidates[index]) for index in running}
        if len(self.candidates) > 1:
            raced = time_bursts(list(self.graphs.values()), TUNING)
            self.times = {index: sampled.median_us for index, sampled in zip(running, raced, strict=True)}

    def failure(self, index: int) -> str | None:
        """Say how the candidate's output is wrong, if it is."""
        if self._buffers.step.anchor.is_checked and index not in self._checked and index not in self.failures:
            self._checked.add(index)
            buffers = self._buffers
            outputs = buffers.fresh_outputs(self.candidates[index])
            if found := check(CUPY, buffers.step, list(map(widened, buffers.inputs)), list(map(widened, outputs))):
                self.failures[index] = found
                self.times.pop(index, None)
        return self.failures.get(index)

    def winner(self, is_ours: bool) -> int:
        """Return the fastest candidate that is right, or a wrong one if none is.

        A fault in our own kernels must not be worked around, so among those any that was found wrong is returned.
        """
        ranked = sorted(self.launched, key=lambda index: self.times.get(index, 0.0))
        chosen = next((index for index in ranked if not self.failure(index)), ranked[0])
        return min(self.failures) if is_ours and self.failures else chosen
