"""One step alone: time its candidates, check the winner, and time that."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import cupy as cp
from nvmath.bindings import cublasLt

from engine.errors import MachineError
from engine.gpu.card import CUPY, Card
from engine.gpu.driver import Kernel
from engine.gpu.executor import new_outputs, pointers, poison
from engine.gpu.timer import ONE_STEP, SAMPLE_US, TUNING, Captured, time_bursts
from engine.graph.arrays import Array
from engine.numerics.check import check
from engine.plan.memory import aligned
from engine.plan.steps import Step
from engine.result.schema import Candidate, Tuning
from engine.result.timing import Timing

_MAX_CALLS = 512
_MAX_GRAPH_US = 4000.0


def time_step(
    card: Card, step: Step, candidates: Sequence[Kernel], inputs: Sequence[Array], rotate_bytes: int
) -> tuple[Kernel, Timing]:
    """The fastest candidate whose output is right, and its timing.

    Successive calls read different copies of the weights, `rotate_bytes` in all, so that they come from memory as
    they do in a model. Activations stay where they are, in L2 if they fit, as they would after their producer.
    """
    bench = _Bench(card, step, inputs)
    failures = {index: refusal for index, kernel in enumerate(candidates) if (refusal := bench.warm_up(kernel))}
    usable = [index for index in range(len(candidates)) if index not in failures]
    if not usable:
        raise MachineError(f"{step.backend} has no kernel for {step.name}")
    bench.rotate_weights(candidates[usable[0]], rotate_bytes)
    graphs = {index: bench.repeated(candidates[index]) for index in usable}

    times: dict[int, float] = {}
    if len(candidates) > 1:
        raced = time_bursts(list(graphs.values()), TUNING)
        times = {index: sampled.median_us for index, sampled in zip(graphs, raced, strict=True)}

    @cache
    def failure(index: int) -> str | None:
        if found := check(CUPY, step, inputs, bench.fresh_outputs(candidates[index])):
            failures[index] = found
            times.pop(index, None)
        return found

    ranked = sorted(usable, key=lambda index: times.get(index, 0.0))
    failure(usable[0])  # the first candidate's time is reported too
    chosen = next((index for index in ranked if not failure(index)), ranked[0])
    if step.backend == "hgemm" and failures:
        chosen = min(failures)  # a fault in our own kernel is not one to work around

    names, other_nodes = bench.once(candidates[chosen]).contents()
    timing = Timing(None, len(names), kernel_names=names, other_nodes=other_nodes, failure=failure(chosen))
    if timing.failure is None:
        # Timed afresh: the least of several noisy times is itself too low.
        (final,) = time_bursts([graphs[chosen]], ONE_STEP)
        timing = replace(timing, time_us=final.median_us, spread_us=final.spread_us, clocks=final.clocks)
        times.setdefault(chosen, final.median_us)  # a lone candidate ran no race
    if step.backend in ("cublaslt", "hgemm"):
        listed = [
            Candidate(name=kernel.name, time_us=times.get(index), failure=failures.get(index))
            for index, kernel in enumerate(candidates)
        ]
        timing = replace(timing, tuning=Tuning(candidates=listed, chosen=chosen, first_time_us=times.get(0)))
    return candidates[chosen], timing


class _Bench:
    """The buffers that a step's candidates all run on."""

    def __init__(self, card: Card, step: Step, inputs: Sequence[Array]) -> None:
        self._card, self._step, self._inputs = card, step, inputs
        self._outputs = new_outputs(step)
        self._pointers = pointers(inputs, self._outputs)
        if step.in_place:
            self._pointers[0] = self._outputs[0].data.ptr
        self._calls: list[list[int]] = []
        self._copies: list[Array] = []

    def fresh_outputs(self, kernel: Kernel) -> list[Array]:
        """The result of one call into NaN, or in place over a copy of the input."""
        for array in self._outputs:
            poison(array)
        if self._step.in_place:
            cp.copyto(self._outputs[0], self._inputs[0])
        kernel.launch(self._pointers)
        return self._outputs

    def warm_up(self, kernel: Kernel) -> str | None:
        """Loads the kernel, which a capture must not. Returns the reason if the library refuses its own candidate."""
        try:
            self.fresh_outputs(kernel)
        except cublasLt.cuBLASLtError as error:
            if "NOT_SUPPORTED" not in str(error):
                raise
            return "cuBLASLt refused to launch it"
        return None

    def once(self, kernel: Kernel) -> Captured:
        return Captured(self._card, lambda: kernel.launch(self._pointers))

    def rotate_weights(self, kernel: Kernel, rotate_bytes: int) -> None:
        probe = self.once(kernel)
        probe.replay()
        call_us = min(probe.burst(samples=2, replays=1, lead_in=True)[0])
        weights = {place: array for place, array in enumerate(self._inputs) if self._step.inputs[place].is_weight}
        weight_bytes = sum(aligned(array.nbytes) for array in weights.values())
        wanted = math.ceil(rotate_bytes / weight_bytes) if weights else 1
        # Weights too small to outgrow L2 within these limits are also too small for their bandwidth to matter.
        copies = min(wanted, _MAX_CALLS, math.ceil(_MAX_GRAPH_US / call_us))
        calls = copies * math.ceil(SAMPLE_US / call_us / copies)
        self._calls = [list(self._pointers) for _ in range(calls)]
        for place, array in weights.items() if copies > 1 else ():
            stack = cp.empty((copies, aligned(array.nbytes)), cp.uint8)
            stack[:, : array.nbytes] = array.reshape(-1).view(cp.uint8)
            self._copies.append(stack)
            for index, call in enumerate(self._calls):
                call[place] = stack.data.ptr + index % copies * stack.shape[1]

    def repeated(self, kernel: Kernel) -> Captured:
        def enqueue() -> None:
            for call in self._calls:
                kernel.launch(call)

        return Captured(self._card, enqueue, len(self._calls))
