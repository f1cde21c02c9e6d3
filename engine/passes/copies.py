"""This pass copies what an op cannot use where it lies."""

from collections.abc import Iterator
from dataclasses import replace
from operator import is_not

from engine.graph.graph import Graph
from engine.graph.op import Op
from engine.graph.tensor import Tensor
from engine.ops.copy import Copy


def with_copies(graph: Graph) -> Graph:
    """Copy each strided input that its op cannot read, and each input that would be overwritten while it is needed."""
    if not any(op.overwritten is not None or any(tensor.view for tensor in op.inputs) for op in graph.ops):
        return graph
    ops = tuple(_with_copies(graph))
    return graph if ops == graph.ops else replace(graph, ops=ops)


def _with_copies(graph: Graph) -> Iterator[Op]:
    last_reads = graph.last_reads()

    def is_needed(tensor: Tensor, index: int) -> bool:
        is_state = tensor.cache == "past" or tensor.role == "gradient" or graph.ops[index].phase == "optimizer"
        is_state = is_state or bool(graph.training and tensor.is_weight)  # such as a batch norm's count of batches
        outlives_pass = tensor.cache == "new" or (tensor.name in graph.sources and not is_state)
        return outlives_pass or last_reads[tensor.name] > index

    for index, given in enumerate(graph.ops):
        op = given.with_views_absorbed()
        inputs = list(op.inputs)
        for place, tensor in enumerate(op.inputs):
            if (tensor.is_strided and not op.reads_strided) or (place == op.overwritten and is_needed(tensor, index)):
                copied = tensor.base if op.reads_strided else tensor  # an update of a view keeps the rest of its base
                copy = Tensor(f"{op.name}.copy{place}", copied.shape, tensor.dtype)
                inputs[place] = replace(copy, shape=tensor.shape, view=tensor.view) if op.reads_strided else copy
                yield Copy(name=copy.name, layer=op.layer, phase=op.phase, inputs=(copied,), output=copy)
        yield replace(op, inputs=tuple(inputs)) if any(map(is_not, inputs, op.inputs)) else op
