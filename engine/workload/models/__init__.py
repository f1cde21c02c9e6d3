"""Each kind of workload has a builder here that turns it into a graph."""

from dataclasses import replace

from engine.graph.graph import Graph
from engine.workload.model_fields import ModelFields
from engine.workload.models.conv import conv_graph
from engine.workload.models.gemm_list import gemm_list_graph
from engine.workload.models.mlp import mlp_graph
from engine.workload.models.parameters import parameters
from engine.workload.models.transformer import transformer_graph
from engine.workload.programs.graph import program_graph
from engine.workload.programs.schema import Program
from engine.workload.schema import ConvNet, GemmList, Mlp, Workload
from engine.workload.transformer import Transformer


def plain_graph(workload: Workload) -> Graph:
    """Return the workload's graph with every GEMM in the dtype of its activations."""
    graph = _graph(workload)
    if isinstance(workload, ModelFields):
        graph.deployment.parameters = parameters(workload, graph)
    if isinstance(workload, ModelFields) and (workload.weights or workload.input):
        from engine.workload.checkpoints.real_values import with_real_values

        graph = with_real_values(workload, graph)
    return replace(graph, notes=(*workload.notes, *graph.notes))


def _graph(workload: Workload) -> Graph:
    match workload:
        case Transformer():
            return transformer_graph(workload)
        case Mlp():
            return mlp_graph(workload)
        case ConvNet():
            return conv_graph(workload)
        case GemmList():
            return gemm_list_graph(workload)
        case Program():
            return program_graph(workload)
