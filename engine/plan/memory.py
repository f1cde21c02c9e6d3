"""This works out where a plan's activations live and how much GPU memory it needs, before anything is allocated."""

from dataclasses import dataclass

from engine.base.units import aligned
from engine.base.weight_formats import WeightFormat
from engine.base.weight_layout import held_bytes
from engine.graph.fusion_group import lead_of
from engine.graph.tensor import Tensor
from engine.plan.allocators import BestFit, SameSizes
from engine.plan.steps import Plan, PlannedPartition, Stage
from engine.plan.training_memory import TrainingMemory, copied_bytes

_CONTEXT_BYTES = 640 << 20  # measured on an H100: the CUDA context, and the libraries' kernels and workspaces
_COMMUNICATION_BYTES = 1408 << 20  # NCCL's; with it a tensor-parallel vLLM process is reported to hold 1.5 to 2.1 GiB
_WHOLE_CHECK_BYTES = 48  # for each element of an op whose float64 check is not made in blocks


@dataclass(frozen=True)
class Arena:
    """The arena is one allocation that holds every activation of a forward pass."""

    offsets: dict[str, int]
    updated: dict[str, str]
    """Each result that is a source updated where it lies, as a cache is, maps to that source."""
    nbytes: int
    cache_bytes: int
    """This part of the arena holds the cache of a prompt."""


def lay_out(plan: Plan) -> Arena:
    """Place every activation, and reuse its buffer after its last reader."""
    offsets: dict[str, int] = {}
    updated: dict[str, str] = {}
    live: dict[str, int] = {}
    allocator, cache_bytes = BestFit() if plan.graph.recording or plan.graph.training else SameSizes(), 0
    for partition in plan.partitions:
        for step in partition.steps:
            overwrites = step.overwrites
            for place, tensor in enumerate(step.outputs):
                size = aligned(tensor.nbytes)
                source = step.inputs[overwrites[place]].name if place in overwrites else ""
                if source in live:
                    offsets[tensor.name] = offsets[source]
                    del live[source]
                elif source and not step.in_place:
                    updated[tensor.name] = updated.get(source, source)
                    continue
                else:
                    offsets[tensor.name] = allocator.fresh(size) if tensor.cache else allocator.take(size)
                if tensor.cache:
                    cache_bytes += size
                else:
                    live[tensor.name] = size
        for name in sorted(partition.last_uses & live.keys()):
            allocator.free(offsets[name], live.pop(name))
    return Arena(offsets, updated, allocator.end, cache_bytes)


@dataclass(frozen=True)
class MemoryUse:
    """These are the bytes that serving a model takes, or running the largest GEMM of a list."""

    weights: int
    cache: int
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.activations


def memory_use(plan: Plan) -> MemoryUse:
    graph = plan.graph
    if not graph.is_model:
        return max(map(_row_use, plan.partitions), key=lambda use: use.total)
    if plan.is_eager and graph.recording:
        return MemoryUse(weights=graph.weight_bytes, cache=0, activations=graph.recording.peak_bytes)
    arena, sources = lay_out(plan), graph.sources.values()
    return MemoryUse(
        weights=graph.weight_bytes,
        cache=graph.deployment.cache_bytes,
        activations=sum(tensor.nbytes for tensor in sources if not tensor.is_cold) + arena.nbytes - arena.cache_bytes,
    )


def reserved_bytes(plan: Plan) -> int:
    """Return what a process that runs the plan holds on the GPU beside its tensors."""
    return _CONTEXT_BYTES + (_COMMUNICATION_BYTES if any(step.collective for step in plan.listed_steps) else 0)


def peak_bytes(plan: Plan) -> int:
    return TrainingMemory.of(plan).peak if plan.graph.training else memory_use(plan).total


def footprint(plan: Plan) -> int:
    """Return what a forward pass allocates, which leaves out the weights that it does not read."""
    if not plan.graph.is_model:
        return memory_use(plan).total
    return sum(map(tensor_bytes, plan.graph.sources.values())) + lay_out(plan).nbytes


def tensor_bytes(tensor: Tensor) -> int:
    return held_bytes(tensor.dtype, tensor.shape) if isinstance(tensor.dtype, WeightFormat) else tensor.nbytes


def stage_bytes(stage: Stage) -> int:
    """While a stage is measured, each step's results are kept, beside one more being checked or timed."""
    sizes = [sum(tensor.nbytes for tensor in step.outputs) for step in stage]
    whole = (op.elements_written for step in stage for op in step.ops if op.is_checked_whole)
    widened = (sum(4 * t.size for t in (*step.inputs, *step.outputs) if t.dtype.scales) for step in stage)
    return sum(sizes) + max(sizes) + max(widened) + _WHOLE_CHECK_BYTES * max(whole, default=0)


def measuring_footprint(plan: Plan) -> int:
    """Return what measuring the planned steps takes. A stage that they are compared with is measured if it fits."""
    return (
        footprint(plan) + sum(copied_bytes(plan)) + max(stage_bytes(partition.steps) for partition in plan.partitions)
    )


def _row_use(partition: PlannedPartition) -> MemoryUse:
    """A weight that is expanded by a step of its own counts among the activations too."""
    expanded = sum(step.outputs[0].nbytes for step in partition.steps if step.anchor.is_prologue)
    weights, activations = 0, expanded + lead_of(partition.ops).output.nbytes
    computed: list[str] = []
    for op in partition.ops:
        for tensor in op.inputs:
            if tensor.is_weight:
                weights += tensor.nbytes
            elif tensor.name not in computed:
                activations += tensor.nbytes
        computed.append(op.output.name)
    return MemoryUse(weights, 0, activations)
