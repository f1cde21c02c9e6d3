"""A forward pass runs a whole model at fixed addresses, so it can be captured or run under NVTX ranges."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import groupby, zip_longest

import cupy as cp
import nvtx

from engine.base.arrays import Array
from engine.cuda.context import CUPY
from engine.cuda.launch import Kernel
from engine.gpu.executor import GpuExecutor
from engine.graph.tensor import Tensor
from engine.ops.collective import as_arriving
from engine.plan.memory import lay_out
from engine.plan.ranges import layer_range, step_range, variant_range
from engine.plan.steps import Plan, Step


def _arrivals(plan: Plan, executor: GpuExecutor) -> dict[str, Array]:
    """Draw what the collectives would deliver, which nothing writes here. Equal tensors share their values."""
    delivering = (op for step in plan.listed_steps if (op := step.collective) and not op.is_in_place)
    tensors = (as_arriving(tensor, op.phase) for op in delivering for tensor in op.outputs)
    draw = cache(lambda tensor, _std: executor.upload_quickly(tensor, plan.graph.seed))
    return {tensor.name: draw(tensor, tensor.std) for tensor in tensors}


class ForwardPass:
    def __init__(self, plan: Plan, executor: GpuExecutor, sources: Mapping[str, Array]) -> None:
        self._plan, self._sources = plan, sources
        self._arena = lay_out(plan)
        self._memory = cp.empty(self._arena.nbytes, cp.uint8)
        addresses = {name: array.data.ptr for name, array in sources.items()}
        addresses |= {name: self._memory.data.ptr + offset for name, offset in self._arena.offsets.items()}
        self.arrivals = _arrivals(plan, executor)
        addresses |= {name: array.data.ptr for name, array in self.arrivals.items()}
        for name, source in self._arena.updated.items():
            addresses[name] = addresses[source]
        scaled = {tensor.name: tensor for step in plan.steps for tensor in step.scaled_tensors}
        self._scales = {
            name: sources[name].scales if name in sources else executor.scales_of(tensor)
            for name, tensor in scaled.items()
        }
        self._moved: dict[str, Array] = {}
        """These tensors lie where a library allocated them, and not in the arena."""
        self._released = {id(each.steps[-1]): each.last_uses for each in plan.partitions}
        self._calls = [
            (
                step,
                executor.kernel(step),
                [addresses[tensor.name] for tensor in (*step.inputs, *step.outputs)]
                + [self._scales[tensor.name].data.ptr for tensor in step.scaled_tensors],
            )
            for step in plan.steps
        ]

    def enqueue(self, after_each: Callable[[], None] = lambda: None) -> None:
        self._moved.clear()
        for call in self._calls:
            self._launch(*call)
            after_each()

    def _launch(self, step: Step, kernel: Kernel, pointers: list[int]) -> None:
        moved = self._moved
        if not (moved or kernel.launch_anywhere):
            return kernel.launch(pointers)
        for place, source in step.overwrites.items():
            if step.inputs[source].name in moved:
                moved[step.outputs[place].name] = moved[step.inputs[source].name]
        names = [tensor.name for tensor in (*step.inputs, *step.outputs)]
        pointers = [moved[name].data.ptr if name in moved else at for name, at in zip_longest(names, pointers)]
        if kernel.launch_anywhere:
            outputs = zip(step.outputs, kernel.launch_anywhere(pointers), strict=True)
            moved.update({tensor.name: array for tensor, array in outputs})
        else:
            kernel.launch(pointers)
        for name in self._released.get(id(step), ()):
            moved.pop(name, None)

    def run_annotated(self) -> None:
        """Run without a graph, because ranges pushed during a capture do not recur when it is replayed."""
        between = cp.cuda.Event()
        self._moved.clear()
        with nvtx.annotate(variant_range(self._plan)):
            for layer, calls in groupby(self._calls, key=lambda call: call[0].layer):
                with nvtx.annotate(layer_range(layer)):
                    for step, kernel, pointers in calls:
                        with nvtx.annotate(step_range(step)):
                            self._launch(step, kernel, pointers)
                        between.record()  # under PDL the next kernel would be traced with its wait for this one
            cp.cuda.get_current_stream().synchronize()

    def outputs(self) -> list[Array]:
        """Return the graph's outputs as the last pass left them."""
        return [tensor.select(CUPY, self._stored(tensor.base)) for tensor in self._plan.graph.outputs]

    def _stored(self, tensor: Tensor) -> Array:
        if tensor.name in self.arrivals:
            return self.arrivals[tensor.name]
        if tensor.name in self._moved:
            return self._moved[tensor.name].reshape(tensor.shape)
        if (start := self._arena.offsets.get(tensor.name)) is None:
            return self._sources[self._arena.updated.get(tensor.name, tensor.name)]
        return self._memory[start : start + tensor.nbytes].view(tensor.dtype.storage).reshape(tensor.shape)
