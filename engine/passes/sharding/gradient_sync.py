"""This pass makes the ranks that have the same weight agree on its gradient, and divides what `sharding` says."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from engine.base.names import UniqueNames
from engine.base.training_fields import TrainableFields
from engine.graph.graph import OPTIMIZER_LAYER, SYNC_LAYER, Graph
from engine.graph.op import Op
from engine.graph.transfer import CollectiveName
from engine.ops.collective import Collective, Parallelism
from engine.ops.update import Update
from engine.passes.sharding.buckets import Replicas, by_replicas, with_buckets
from engine.passes.sharding.shards import FullSharding, collective, part_of
from engine.passes.sharding.shared_weights import shared_by_tensor_ranks, shared_with_other_end
from engine.passes.training import optimizer_ops
from engine.workload.splits import ranks_of


def with_gradient_sync(graph: Graph, model: TrainableFields) -> Graph:
    if not graph.training:
        return graph
    return _recorded(graph, model) if graph.recording else _Sync(graph, model).graph()


class _Sync:
    """This rebuilds a training step from its two passes. `_gradients` always has what the optimizer would read."""

    def __init__(self, graph: Graph, model: TrainableFields) -> None:
        assert graph.training
        self._model, self._ranks, self._names, self._training = model, ranks_of(model), UniqueNames(), graph.training
        self._passes = replace(graph, ops=tuple(op for op in graph.ops if op.layer != OPTIMIZER_LAYER))
        self._gradients = dict(graph.training.gradients)
        self._weights = {name: self._passes.sources[name] for name in self._gradients}
        self._kept = [tensor for tensor in graph.outputs if tensor.role != "gradient" and not tensor.is_weight]

    def graph(self) -> Graph:
        passes, model, ranks = self._passes, self._model, self._ranks
        if model.sharding == "full":
            full = FullSharding(passes, model)
            passes, ops, self._weights, self._gradients = full.holding(passes), full.ops, full.weights, full.gradients
        else:
            ops = list(with_buckets(passes, self._training.gradients, ranks, self._reduced))
        ends = Replicas(2, ranks.pipeline_span)
        ops += self._completed(shared_by_tensor_ranks(model), Replicas(ranks.tensor, 1), "tensor")
        ops += self._completed(shared_with_other_end(model), ends, "pipeline")
        updates, gathers = self._optimizer()
        return replace(
            passes,
            ops=(*ops, *updates, *gathers),
            outputs=(*self._kept, *([op.output for op in updates] or self._gradients.values())),
            training=replace(self._training, gradients=self._gradients),
        )

    def _reduced(self, replicas: Replicas, weights: Sequence[str]) -> Collective:
        if self._model.sharding == "none":
            return self._summed("all_reduce", weights, replicas, "data")
        self._kept += [self._gradients[name] for name in weights]  # the shards lie in them
        return self._summed("reduce_scatter", weights, replicas, "data")

    def _completed(self, shared: Container[str], replicas: Replicas, among: Parallelism) -> list[Collective]:
        weights = [name for name in self._gradients if name in shared]
        return [self._summed("all_reduce", weights, replicas, among)] if weights else []

    def _summed(self, op: CollectiveName, weights: Sequence[str], replicas: Replicas, among: Parallelism) -> Collective:
        terms, is_whole = [self._gradients[name] for name in weights], op == "all_reduce"
        sums = [replace(t, name=f"{t.name}.{among}") if is_whole else part_of(t, replicas.ranks, "part") for t in terms]
        self._gradients.update(zip(weights, sums, strict=True))
        summing = collective(self._names.of(f"{SYNC_LAYER}.{op}"), terms, sums, replicas.transfer(op, terms), among)
        return replace(summing, layer=SYNC_LAYER, is_in_place=is_whole)

    def _optimizer(self) -> tuple[list[Update], list[Collective]]:
        """Under `sharding: optimizer` each rank updates its part of a weight, and then gathers the others' parts."""
        divided = by_replicas(self._weights, self._ranks) if self._model.sharding == "optimizer" else {}
        parts = {name: part_of(self._weights[name], each.ranks, "part") for each in divided for name in divided[each]}
        updates, gathers = optimizer_ops(self._weights | parts, self._gradients, self._model), []
        updated = {weight: op.output for weight, op in zip(self._gradients, updates, strict=False)}
        for replicas, weights in divided.items() if updates else ():
            name, whole = self._names.of(f"{OPTIMIZER_LAYER}.all_gather"), [self._weights[each] for each in weights]
            gather = collective(name, [updated[each] for each in weights], (), replicas.transfer("all_gather", whole))
            gathers.append(replace(gather, layer=OPTIMIZER_LAYER, phase="optimizer"))
        return updates, gathers


def _recorded(graph: Graph, model: TrainableFields) -> Graph:
    """PyTorch's calls name their storages, so a recorded optimizer goes on to read the gradients by their old names."""
    assert graph.training and graph.recording
    gradients, unique = graph.training.gradients, UniqueNames()

    def reduced(replicas: Replicas, names: Sequence[str]) -> Collective:
        inputs = [gradients[name] for name in names]
        name, transfer = unique.of(f"{SYNC_LAYER}.all_reduce"), replicas.transfer("all_reduce", inputs)
        op = collective(name, [each.base for each in inputs], (), transfer)
        return replace(op, layer=SYNC_LAYER)

    end = next((place for place, op in enumerate(graph.ops) if op.phase == "optimizer"), len(graph.ops))
    passes = replace(graph, ops=graph.ops[:end], outputs=(*graph.outputs, *gradients.values()))
    ops = (*with_buckets(passes, gradients, ranks_of(model), reduced), *graph.ops[end:])
    if graph.eager is graph:
        live = graph.recording.live
        graph = replace(graph, recording=replace(graph.recording, live=tuple(live[place] for place in _calls_of(ops))))
    return replace(graph, ops=ops)


def _calls_of(ops: Iterable[Op]) -> Iterator[int]:
    """Yield each op's place among the calls, or for a collective that of the call before it."""
    place = -1
    for op in ops:
        place += not isinstance(op, Collective)
        yield place
