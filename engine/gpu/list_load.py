"""This times a list of GEMMs under continuous load. Its rows take turns, each for its share of the list's time."""

from collections import Counter
from collections.abc import Iterator, Mapping

from engine.cuda.context import GpuContext
from engine.gpu.executor import GpuExecutor
from engine.gpu.rotating_buffers import ROTATE_L2S, RotatingBuffers
from engine.gpu.sustained import ContinuousLoad
from engine.gpu.timer import CapturedGraph
from engine.plan.steps import Plan, Step
from engine.plan.timing import Timing


def sustain_list(
    context: GpuContext, executor: GpuExecutor, load: ContinuousLoad, plan: Plan, alone: Mapping[Step, Timing]
) -> Timing:
    """Rows that do not fit the GPU's memory together are loaded in several groups, one after another."""
    calls = Counter[Step]()
    for step in plan.steps:
        calls[step] += plan.graph.counts.get(step.layer, 1)
    timed: list[tuple[Timing, int]] = []
    group: list[RotatingBuffers] = []
    graphs: list[CapturedGraph] = []

    def time_group() -> None:
        weights = [calls[each.step] * (alone[each.step].time_us or 0) for each in group]
        whole = sum(weights)
        found = load.time([(graph, weight / whole) for graph, weight in zip(graphs, weights, strict=True)])
        for buffers, stats in zip(group, found.times, strict=True):
            timing = Timing(stats.median_us, alone[buffers.step].kernels, stats.spread_us, stats.clocks)
            timed.append((timing, calls[buffers.step]))
        graphs.clear()
        group.clear()

    room = context.free_bytes() // 4
    for buffers in _distinct_buffers(context, executor, plan):
        group.append(buffers)
        graphs.append(buffers.repeated(executor.kernel(buffers.step)))
        del buffers
        if sum(each.nbytes for each in group) > room:
            time_group()
    if group:
        time_group()
    return Timing.sum(timed)


def _distinct_buffers(context: GpuContext, executor: GpuExecutor, plan: Plan) -> Iterator[RotatingBuffers]:
    """Run the list, and yield buffers for each distinct step, with the data that reaches it."""
    graph, seen, values = plan.graph, set[Step](), {}
    for partition in plan.partitions:
        for step in partition.steps:
            for tensor in step.inputs:
                if tensor.name not in values:
                    values[tensor.name] = executor.upload_quickly(tensor.base, graph.seed)
            inputs = [values[tensor.name] for tensor in step.inputs]
            if step not in seen:
                seen.add(step)
                yield RotatingBuffers(
                    context, step, inputs, ROTATE_L2S * context.l2_bytes, executor.outputs_for(step, inputs)
                )
            values.update(zip((tensor.name for tensor in step.outputs), executor.run(step, inputs), strict=True))
        for name in partition.last_uses:
            values.pop(name, None)
