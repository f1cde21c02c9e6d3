"""Convolution nets are built in NHWC, from im2col and GEMMs. Batch norm is folded into the weights and a bias."""

import math

from engine.graph.graph import Graph
from engine.graph.tensor import Tensor
from engine.ops.builder import Builder
from engine.ops.pool import Pool
from engine.ops.window import Pair, Window
from engine.workload.models.mlp import he_std
from engine.workload.schema import Bottleneck, ConvNet, Convolution, MaxPool, Stage

_RELU_GAIN = math.sqrt(2)


def conv_graph(model: ConvNet) -> Graph:
    build = Builder(model.activation_dtype)
    x = build.input("input", (model.batch, *model.image, model.channels), model.input_scale)
    for index, layer in enumerate(model.layers):
        build.layer = f"layer{index}"
        match layer:
            case Convolution():
                gain = he_std(1, layer.activation)
                x = build.convolution("conv", x, layer.out_channels, layer.window, gain, layer.groups, layer.bias)
                x = build.activation("act", x, layer.activation)
            case MaxPool():
                x = _pool(build, x, layer.window, "max")
            case Stage():
                for block in range(layer.repeat):
                    build.layer = f"layer{index}.block{block}"
                    x = _block(build, x, layer, layer.stride if block == 0 else (1, 1), model.residual_blocks)
    if model.task_head == "classifier" and model.classes:
        build.layer = "head"
        x = _pool(build, x, Window((x.shape[1], x.shape[2])), "avg")
        build.linear("classifier", x, model.classes, he_std(x.shape[-1], "none"), bias=True)
    frozen = ", so no statistics are taken or trained" if model.trains else ""
    return build.graph(model.seed, f"Batch norm is folded into each convolution's weights and bias{frozen}.")


def _block(build: Builder, x: Tensor, stage: Stage, stride: Pair, blocks: int) -> Tensor:
    shortcut = x
    if stride != (1, 1) or x.shape[-1] != stage.out_channels:
        shortcut = build.convolution("shortcut", x, stage.out_channels, Window((1, 1), stride), 1.0)
    # Batch norm keeps the sum of the branches from doubling its variance in each block; this gain stands for it.
    out_gain = blocks**-0.5
    if isinstance(stage, Bottleneck):
        first, second = (stride, (1, 1)) if stage.stride_first else ((1, 1), stride)
        y = _conv_relu(build, "reduce", x, stage.width, Window((1, 1), first))
        y = _conv_relu(build, "conv", y, stage.width, Window((3, 3), second, (1, 1)), stage.groups)
        y = build.convolution("expand", y, stage.out_channels, Window((1, 1)), out_gain)
    else:
        y = _conv_relu(build, "conv1", x, stage.out_channels, Window((3, 3), stride, (1, 1)))
        y = build.convolution("conv2", y, stage.out_channels, Window((3, 3), (1, 1), (1, 1)), out_gain)
    return build.activation("act", build.residual("residual", y, shortcut), "relu")


def _conv_relu(build: Builder, name: str, x: Tensor, channels: int, window: Window, groups: int = 1) -> Tensor:
    return build.activation(f"{name}.act", build.convolution(name, x, channels, window, _RELU_GAIN, groups), "relu")


def _pool(build: Builder, x: Tensor, window: Window, mode: str) -> Tensor:
    return build.add(Pool, "pool", (x,), window=window, mode=mode)
