"""These passes turn a recorded program's calls into our ops, wherever those are sure to compute the same thing."""

from engine.graph.graph import Graph
from engine.passes.recognition.attention import recognise_attention
from engine.passes.recognition.chains import recognise_chains
from engine.passes.recognition.dataflow import Dataflow
from engine.passes.recognition.epilogues import recognise_epilogues, recognise_gates
from engine.passes.recognition.finish import finished_graph
from engine.passes.recognition.norms import recognise_norms
from engine.passes.recognition.packing import pack_siblings
from engine.passes.recognition.products import recognise_linear_layers, recognise_products
from engine.passes.recognition.repeats import drop_repeats
from engine.passes.recognition.rotary import recognise_rotary

_PASSES = (
    drop_repeats,
    recognise_linear_layers,
    pack_siblings,  # while the projections' readers are still PyTorch's calls, which take any strides
    recognise_gates,
    recognise_norms,
    recognise_rotary,
    recognise_attention,
    recognise_products,
    recognise_epilogues,
    recognise_chains,
)
_FOR_INFERENCE = (pack_siblings, recognise_attention)
"""A packed weight is a copy, which an optimizer would not update. Our attention keeps nothing for a backward pass."""


def recognised(graph: Graph) -> Graph:
    """Return a program's graph with our ops in it. Any other graph, or one that has them, comes back as it is."""
    if graph.eager is not graph:
        return graph
    flow = Dataflow(graph)
    for rewrite in _PASSES:
        if not (graph.training and rewrite in _FOR_INFERENCE):
            rewrite(flow)
    return finished_graph(flow)
