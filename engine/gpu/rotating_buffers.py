"""All candidates for a step run on the same buffers, in CUDA graphs that repeat the call."""

import math
from collections.abc import Sequence

import cupy as cp
import numpy as np

from engine.base.arrays import Array
from engine.base.units import aligned
from engine.cuda.context import GpuContext
from engine.cuda.launch import Kernel
from engine.gpu.executor import new_outputs, pointers, poison
from engine.gpu.scaled import copy_into, raw_bytes
from engine.gpu.timer import SAMPLE_US, CapturedGraph
from engine.ops.grouped_gemm import FIRST_ROWS, GroupedGemm
from engine.plan.steps import Step

ROTATE_L2S = 3  # L2 does not evict strictly by age, so weights must cycle through well over its size
# With few rows our kernels load with L2's evict-first policy. Those lines may then replace only each other, and
# leave older copies in place, so such steps cycle through more, whoever runs them.
_STREAMING_INTENSITY, _STREAMING_FACTOR = 256, 4
_MAX_CALLS = 512
_MAX_GRAPH_US = 4000.0


def rotated_weights(step: Step) -> list[int]:
    """Return the places of the inputs that must come from memory and not from L2."""
    cold = (place for place, tensor in enumerate(step.inputs) if tensor.is_cold)
    return [place for place in cold if place not in step.overwrites.values()]


def rotation(step: Step, call_us: float, rotate_bytes: int, l2_bytes: int) -> tuple[int, int]:
    """Return how many copies of the weights a graph reads in turn, and how many calls it makes."""
    weight_bytes = sum(aligned(step.inputs[place].nbytes) for place in rotated_weights(step))
    if rotate_bytes > l2_bytes and step.flops <= _STREAMING_INTENSITY * weight_bytes:
        rotate_bytes *= _STREAMING_FACTOR
    wanted = math.ceil(rotate_bytes / weight_bytes) if weight_bytes else 1
    # Weights too small to outgrow L2 within these limits are also too small for their bandwidth to matter.
    copies = min(wanted, _MAX_CALLS, math.ceil(_MAX_GRAPH_US / call_us))
    return copies, copies * math.ceil(SAMPLE_US / call_us / copies)


def shift_groups(step: Step, first_rows: Array, calls: list[list[int]], copies: int, rotate_bytes: int) -> Array:
    """Give each call of a grouped GEMM other experts, if the few that have rows would otherwise stay in L2.

    Return the tables that the calls now point to, which must outlive them.
    """
    if copies * step.traffic.cold_bytes >= rotate_bytes:
        return None
    sizes, random = np.diff(first_rows.get()), np.random.default_rng(0)
    tables = cp.asarray(np.array([np.cumsum((0, *random.permutation(sizes))) for _ in calls], np.int32))
    for call, table in zip(calls, tables, strict=True):
        call[FIRST_ROWS] = table.data.ptr
    return tables


class RotatingBuffers:
    """Successive calls read different copies of the weights and the KV cache, `rotate_bytes` in all, so that they come
    from memory as in a model. Activations stay where they are, in L2 if they fit, as after their producer."""

    def __init__(
        self,
        context: GpuContext,
        step: Step,
        inputs: Sequence[Array],
        rotate_bytes: int,
        outputs: list[Array] | None = None,
    ) -> None:
        self.context, self.step, self.inputs, self._rotate_bytes = context, step, inputs, rotate_bytes
        self._outputs = outputs or new_outputs(step)
        self._pointers = pointers(inputs, self._outputs)
        for place, source in step.overwrites.items():
            self._pointers[source] = self._outputs[place].data.ptr
        self._calls: list[list[int]] = []
        self._copies: list[Array] = []

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.inputs, *self._outputs, *self._copies) if array is not None)

    def fresh_outputs(self, kernel: Kernel) -> list[Array]:
        """Return the outputs of one call. They start as NaN, or as a copy of the input that they overwrite."""
        for array in self._outputs:
            poison(array)
        for place, source in self.step.overwrites.items():
            copy_into(self._outputs[place], self.inputs[source])
        kernel.launch(self._pointers)
        return self._outputs

    def once(self, kernel: Kernel) -> CapturedGraph:
        return CapturedGraph(self.context, lambda: kernel.launch_to_time(self._pointers))

    def _rotate_weights(self, kernel: Kernel) -> None:
        probe = self.once(kernel)
        probe.replay()
        call_us = min(probe.burst(samples=2, replays=1, lead_in=True)[0])
        weights = {place: self.inputs[place] for place in rotated_weights(self.step)}
        copies, calls = rotation(self.step, call_us, self._rotate_bytes, self.context.l2_bytes)
        self._calls = [list(self._pointers) for _ in range(calls)]
        for place, array in weights.items() if copies > 1 else ():
            stack = cp.empty((copies, aligned(array.nbytes)), cp.uint8)
            stack[:, : array.nbytes] = raw_bytes(array)
            self._copies.append(stack)
            for index, call in enumerate(self._calls):
                call[place] = stack.data.ptr + index % copies * stack.shape[1]
        if isinstance(self.step.gemm, GroupedGemm):
            self._copies.append(
                shift_groups(self.step, self.inputs[FIRST_ROWS], self._calls, copies, self._rotate_bytes)
            )

    def repeated(self, kernel: Kernel) -> CapturedGraph:
        """The first kernel's speed sets the number of calls, and all later ones make the same calls."""
        if not self._calls:
            self._rotate_weights(kernel)
        for call in self._calls:
            kernel.prepare(call)

        def enqueue() -> None:
            for call in self._calls:
                kernel.launch_to_time(call)

        return CapturedGraph(self.context, enqueue, len(self._calls))
