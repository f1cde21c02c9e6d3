"""These passes take a graph with one tensor-parallel and expert-parallel rank's shapes to the busiest rank's own."""

from collections.abc import Iterator
from dataclasses import replace

from engine.base.training_fields import TrainableFields
from engine.graph.graph import Graph, Split
from engine.graph.ranks import Ranks
from engine.passes.sharding.gradient_sync import with_gradient_sync
from engine.passes.sharding.pipeline import stage_graph, stage_loads, with_bubbles
from engine.workload.schema import Workload
from engine.workload.splits import ranks_of


def sharded(graph: Graph, workload: Workload) -> Graph:
    """Return the stage with the most work. Any other that may need more memory is among its split's `others`."""
    ranks = ranks_of(workload)
    assert isinstance(workload, TrainableFields)
    loads, places = stage_loads(graph, ranks.pipeline), range(ranks.pipeline)
    busiest = max(places, key=lambda place: loads[place].flops)
    rivals = {0, max(places, key=lambda place: loads[place].weight_bytes)} - {busiest}
    own, *others = (rank_graph(graph, workload, place) for place in (busiest, *sorted(rivals)))
    assert own.split
    split = replace(own.split, others=tuple(others))
    return replace(own, split=split, notes=(*own.notes, *_notes(workload, ranks, busiest)))


def rank_graph(graph: Graph, workload: TrainableFields, stage: int) -> Graph:
    ranks = ranks_of(workload)
    own = with_bubbles(with_gradient_sync(stage_graph(graph, ranks, stage), workload))
    if graph.recording and (eager := graph.recording.eager) and own.recording:
        own = replace(own, recording=replace(own.recording, eager=rank_graph(eager, workload, stage)))
    return replace(own, split=Split(ranks, graph, stage))


def _notes(workload: TrainableFields, ranks: Ranks, stage: int) -> Iterator[str]:
    where = f", in stage {stage + 1} of {ranks.pipeline}" if ranks.pipeline > 1 else ""
    batches = f" Each of the {ranks.data} data-parallel copies has a batch of its own." if ranks.data > 1 else ""
    what = "steps" if ranks.pipeline > 1 else "steps and the memory"  # another stage may need more memory
    yield f"The {what} are those of the busiest of {ranks.gpus:,} ranks{where}.{batches}"
    if ranks.pipeline > 1 and not workload.trains:
        yield "One batch goes through the stages in turn. A server fills the bubble with other batches."
    if ranks.tensor > 1 and workload.trains:
        yield "There is no sequence parallelism, and any logits are gathered before the loss."
