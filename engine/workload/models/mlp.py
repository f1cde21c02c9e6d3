"""An MLP is fully connected layers with an activation between them."""

import math

from engine.graph.graph import Graph
from engine.ops.builder import Builder
from engine.workload.schema import Mlp


def he_std(fan_in: int, activation: str) -> float:
    """Return the deviation of He initialisation, which keeps the activations' scale from layer to layer."""
    return math.sqrt((1 if activation == "none" else 2) / fan_in)


def mlp_graph(model: Mlp) -> Graph:
    build = Builder(model.activation_dtype)
    x = build.input("input", (model.batch, model.widths[0]), model.input_scale)
    for index, width in enumerate(model.widths[1:]):
        build.layer = f"layer{index}"
        activation = "none" if index == len(model.widths) - 2 else model.activation
        x = build.linear("linear", x, width, he_std(x.shape[-1], activation), bias=model.bias)
        x = build.activation("act", x, activation)
    return build.graph(model.seed)
