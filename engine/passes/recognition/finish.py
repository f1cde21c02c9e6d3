"""The rewritten ops become a graph, in an order and with shapes that let the fusion rules link them."""

from collections.abc import Mapping
from dataclasses import replace
from operator import is_

from engine.graph.graph import Graph
from engine.graph.op import Op
from engine.graph.tensor import Tensor, View, contiguous_strides
from engine.ops.epilogue import EpilogueOp
from engine.ops.gemm import Gemm
from engine.ops.norm import Norm
from engine.ops.residual import Residual
from engine.passes.recognition.dataflow import Dataflow
from engine.passes.recognition.epilogues import leading_ops
from engine.workload.programs.training_graph import with_saved_inputs


def finished_graph(flow: Dataflow) -> Graph:
    eager = flow.eager
    assert eager.recording
    _bring_together(flow)
    ops = flow.ops
    bases = _weight_matrices(ops) | {tensor.name: tensor for op in ops for tensor in op.outputs}
    places = {op.name: place for place, op in enumerate(eager.ops)}
    covers = {op.name: tuple(sorted(flow.covers[op.name], key=places.__getitem__)) for op in ops}
    moved = {name: (own, _rebased(view, bases)) for name, (own, view) in flow.moved.items() if view.name in bases}
    graph = replace(
        eager,
        ops=tuple(_with_bases(op, bases) for op in ops),
        outputs=tuple(_rebased(tensor, bases) for tensor in eager.outputs),
        recording=replace(eager.recording, eager=eager, covers=covers, moved=moved),
    )
    if training := eager.training:
        gradients = {name: _rebased(tensor, bases) for name, tensor in training.gradients.items()}
        graph = replace(graph, ops=tuple(with_saved_inputs(graph.ops)), training=replace(training, gradients=gradients))
    return _with_idle_weights(eager, graph)


def _bring_together(flow: Dataflow) -> None:
    """Move each GEMM down to its epilogue, and each residual down to its norm."""
    for op in flow.each(EpilogueOp):
        flow.sink(leading_ops(flow, op)[:-1], op)
    for norm in flow.each(Norm):
        if isinstance(residual := flow.producer(norm.inputs[0]), Residual):
            flow.sink(leading_ops(flow, residual), norm)


def _weight_matrices(ops: list[Op]) -> dict[str, Tensor]:
    """A program's weights are flat. One that a GEMM reads whole gets its rows, which FP8 scales one by one."""
    weights = (op.inputs[1] for op in ops if isinstance(op, Gemm))
    return {each.name: replace(each, view=None) for each in weights if each.is_weight and not each.is_strided}


def _rebased(tensor: Tensor, bases: Mapping[str, Tensor]) -> Tensor:
    """Return the same view, of the base as it is now shaped."""
    base = bases.get(tensor.name)
    if base is None or base is tensor or base.dtype != tensor.dtype:
        return tensor
    if tensor.shape == base.shape and not tensor.offset and tensor.strides == contiguous_strides(base.shape):
        return base
    if tensor.view and tensor.view.base_shape == base.shape and tensor.is_rectified == base.is_rectified:
        return tensor
    return replace(base, shape=tensor.shape, view=View(base.shape, tensor.strides, tensor.offset))


def _with_bases(op: Op, bases: Mapping[str, Tensor]) -> Op:
    inputs = tuple(_rebased(tensor, bases) for tensor in op.inputs)
    return op if all(map(is_, inputs, op.inputs)) else replace(op, inputs=inputs)


def _with_idle_weights(eager: Graph, graph: Graph) -> Graph:
    """Count the weights that nothing reads any more as idle."""
    packed = {name: tensor for name, tensor in graph.sources.items() if tensor.parts}
    read = {*graph.sources, *(part.name for tensor in packed.values() for part in tensor.parts)}
    unread = sum(tensor.nbytes for name, tensor in eager.sources.items() if tensor.is_weight and name not in read)
    deployment = replace(eager.deployment, idle_bytes=eager.deployment.idle_bytes + unread)
    return replace(graph, deployment=deployment)
