"""Under `sharding: full` a rank holds only a shard of each weight, and gathers a block's weights just before use."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Literal

from engine.base.names import UniqueNames
from engine.base.training_fields import TrainableFields
from engine.graph.graph import Graph
from engine.graph.op import Op
from engine.graph.tensor import Tensor
from engine.graph.transfer import Transfer
from engine.ops.accumulate import Accumulate
from engine.ops.collective import Collective, Parallelism
from engine.passes.partition import Partition, partitions
from engine.passes.recompute import is_in_block
from engine.passes.sharding.buckets import Replicas, by_replicas
from engine.passes.training import gradient_sum
from engine.workload.splits import ranks_of


def part_of(tensor: Tensor, ranks: int, role: Literal["gradient", "part"] | None) -> Tensor:
    """Return a rank's equal part of the flattened tensor. With the role `part` it lies in the tensor."""
    return replace(
        tensor, name=f"{tensor.name}.shard", shape=(math.ceil(tensor.size / ranks),), role=role,
        is_weight=tensor.is_weight and role != "part",
    )  # fmt: skip


def collective(
    name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], transfer: Transfer, among: Parallelism = "data"
) -> Collective:
    output, *sides = outputs or [Tensor(name, (1,), inputs[0].dtype.activation_dtype)]
    return Collective(
        name=name, layer="", phase="backward", inputs=tuple(inputs), output=output, side_outputs=tuple(sides),
        transfer=transfer, among=among,
    )  # fmt: skip


class FullSharding:
    """As in PyTorch's FSDP, a block's weights are fetched during the block before, in both passes."""

    def __init__(self, passes: Graph, model: TrainableFields) -> None:
        assert passes.training
        self._ranks, self._sources, self._names = ranks_of(model), passes.sources, UniqueNames()
        self.gradients = dict(passes.training.gradients)
        self.weights = {name: self._held(passes.sources[name]) for name in self.gradients}
        runs = [[op for each in group for op in each.ops] for _, group in groupby(partitions(passes), _block_of)]
        fetches = [list(self._gathers(run, before[0])) for before, run in zip([runs[0], *runs], runs, strict=False)]
        self.ops: list[Op] = list(fetches[0])
        for run, gathers, following in zip(runs, fetches, [*fetches[1:], []], strict=True):
            self.ops += (*following, *_reading(run, gathers), *self._scatters(run))
        if model.micro_batches > 1:
            self.ops += [self._accumulated(name, self.ops[-1].layer, model) for name in self.gradients]

    def holding(self, graph: Graph) -> Graph:
        """Return the graph with shards of the weights that no op reads, too."""
        deployment = graph.deployment
        idle = {each.name: each for op in deployment.idle_ops for each in op.inputs if each.is_weight}
        nbytes = sum(self._held(each).nbytes for each in idle.values())
        return replace(graph, deployment=replace(deployment, idle_ops=[], embedding=None, idle_bytes=nbytes))

    def _held(self, weight: Tensor) -> Tensor:
        ranks = Replicas.of(weight.name, self._ranks).ranks
        return part_of(weight, ranks, None) if ranks > 1 else weight

    def _gathers(self, run: Sequence[Op], beside: Op) -> Iterator[Collective]:
        read = dict.fromkeys(each.name for op in run for each in op.inputs if each.is_weight)
        for replicas, names in by_replicas(read, self._ranks).items():
            whole = [replace(self._sources[name], name=self._names.of(f"{name}.whole")) for name in names]
            shards = [self._held(self._sources[name]) for name in names]
            yield self._beside(beside, shards, whole, replicas.transfer("all_gather", whole))

    def _scatters(self, run: Sequence[Op]) -> Iterator[Collective]:
        written = {tensor.name for op in run for tensor in op.outputs}
        finished = [name for name, gradient in self.gradients.items() if gradient.name in written]
        for replicas, names in by_replicas(finished, self._ranks).items():
            whole = [self.gradients[name] for name in names]
            shards = [part_of(each, replicas.ranks, "gradient") for each in whole]
            self.gradients.update(zip(names, shards, strict=True))
            yield self._beside(run[-1], whole, shards, replicas.transfer("reduce_scatter", whole))

    def _beside(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], transfer: Transfer) -> Collective:
        name = self._names.of(f"{op.layer}.{op.phase}.{transfer.op}")
        return replace(collective(name, inputs, outputs, transfer), layer=op.layer, phase=op.phase)

    def _accumulated(self, weight: str, layer: str, model: TrainableFields) -> Op:
        inputs = self.gradients[weight], gradient_sum(self.weights[weight], model)
        total = self.gradients[weight] = replace(inputs[1], name=f"{weight}.accumulate")
        return Accumulate(name=total.name, layer=layer, phase="backward", inputs=inputs, output=total)


def _block_of(partition: Partition) -> object:
    """The head's two passes follow each other, so it keeps its weights between them."""
    op = partition.ops[0]
    return (op.layer, op.phase) if is_in_block(op) else None


def _reading(run: Sequence[Op], gathers: Sequence[Collective]) -> Iterator[Op]:
    pairs = (pair for op in gathers for pair in zip(op.inputs, op.outputs, strict=True))
    names = {shard.name.removesuffix(".shard"): whole.name for shard, whole in pairs}
    return (op.with_tensors(lambda t: replace(t, name=names[t.name]) if t.name in names else t) for op in run)
