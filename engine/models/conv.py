"""Convolution nets in NHWC, as im2col and a GEMM. Batch norm is folded into the weights and a bias."""

import math

from engine.dtypes import DTYPES
from engine.graph.graph import Builder, Graph
from engine.graph.ops import Gemm, Im2col, Layout, Pool, Tensor
from engine.graph.window import Pair, Window
from engine.models.mlp import he_std
from engine.workload.schema import Bottleneck, ConvNet, Convolution, MaxPool

_RELU_GAIN = math.sqrt(2)


def conv_graph(model: ConvNet) -> Graph:
    build = Builder(DTYPES[model.dtype])
    x = build.input("input", (model.batch, *model.image, model.channels), model.input_scale)
    for index, layer in enumerate(model.layers):
        build.layer = f"layer{index}"
        match layer:
            case Convolution():
                gain = he_std(1, layer.activation)
                x = _convolution(build, "conv", x, layer.out_channels, layer.window, gain, layer.groups, layer.bias)
                x = build.activation("act", x, layer.activation)
            case MaxPool():
                x = _pool(build, x, layer.window, "max")
            case Bottleneck():
                for block in range(layer.repeat):
                    build.layer = f"layer{index}.block{block}"
                    x = _bottleneck(build, x, layer, layer.stride if block == 0 else (1, 1), model.residual_blocks)
    if model.task_head == "classifier" and model.classes:
        build.layer = "head"
        x = _pool(build, x, Window((x.shape[1], x.shape[2])), "avg")
        build.linear("classifier", x, model.classes, he_std(x.shape[-1], "none"), bias=True)
    return Graph(
        tuple(build.ops), model.seed, notes=("Batch norm is folded into each convolution's weights and bias.",)
    )


def _bottleneck(build: Builder, x: Tensor, stage: Bottleneck, stride: Pair, blocks: int) -> Tensor:
    shortcut = x
    if stride != (1, 1) or x.shape[-1] != stage.out_channels:
        shortcut = _convolution(build, "shortcut", x, stage.out_channels, Window((1, 1), stride), 1.0)
    y = _convolution(build, "reduce", x, stage.width, Window((1, 1)), _RELU_GAIN)
    y = build.activation("reduce.act", y, "relu")
    y = _convolution(build, "conv", y, stage.width, Window((3, 3), stride, (1, 1)), _RELU_GAIN, stage.groups)
    y = build.activation("conv.act", y, "relu")
    # Batch norm keeps the sum of the branches from doubling its variance in each block; this gain stands for it.
    y = _convolution(build, "expand", y, stage.out_channels, Window((1, 1)), blocks**-0.5)
    return build.activation("act", build.residual("residual", y, shortcut), "relu")


def _convolution(
    build: Builder, name: str, x: Tensor, channels: int, window: Window, gain: float, groups: int = 1, bias: bool = True
) -> Tensor:
    """Each group is one GEMM of a batch, reading and writing its own columns."""
    pixels = (x.shape[0], *window.positions(x.shape[1], x.shape[2]))
    if not window.is_identity:
        x = build.add(Im2col, f"{name}.im2col", (x,), (*pixels, window.taps * x.shape[3]), window=window, groups=groups)
    n, k = channels // groups, x.shape[3] // groups
    w = build.weight(f"{name}.weight", (channels, k), gain / math.sqrt(k))
    batched = int(groups > 1)
    y = build.add(
        Gemm, name, (x, w), (*pixels, channels),
        m=math.prod(pixels), n=n, k=k, batch=groups,
        x=Layout(groups * k, batched * k), w=Layout(k, batched * n * k), y=Layout(channels, batched * n),
    )  # fmt: skip
    return build.bias(name, y) if bias else y


def _pool(build: Builder, x: Tensor, window: Window, mode: str) -> Tensor:
    shape = (x.shape[0], *window.positions(x.shape[1], x.shape[2]), x.shape[3])
    return build.add(Pool, "pool", (x,), shape, window=window, mode=mode)
