"""Seeded random graphs that no model builder makes: with fan-out, several outputs, views and ops in any order."""

import math
from random import Random

from engine.base.arrays import Layout
from engine.base.dtypes import DTYPES
from engine.graph.transfer import Transfer
from engine.ops.activation import Activation
from engine.ops.builder import Builder
from engine.ops.collective import SumOfParts
from engine.ops.copy import Copy
from engine.ops.gemm import Gemm
from engine.ops.multiply import Multiply
from engine.ops.softmax import Softmax

SIZES = (8, 16, 16, 32, 6)

STRATEGIES = (("hgemm", "full"), ("cublaslt", "full"), ("cublas", "none"), ("cublas", "full"))
GPU_SAMPLE = [(seed, *STRATEGIES[seed % 4]) for seed in range(16)]
GPU_TOLERANCE = 1e-2


class RandomGraph:
    """Every tensor is a matrix. An op mostly takes the latest one, so that there are runs to fuse."""

    def __init__(self, seed, dtype):
        self.random, self.build = Random(seed), Builder(DTYPES[dtype])
        rows = self.random.choice(SIZES)
        self.tensors = [self.build.input(f"x{index}", (rows, self.random.choice(SIZES)), 1.0) for index in range(2)]

    def operand(self):
        tensor = self.tensors[-1] if self.random.random() < 0.75 else self.random.choice(self.tensors)
        return self.view(tensor) if self.random.random() < 0.2 else tensor

    def view(self, tensor):
        rows, cols = tensor.shape
        return self.random.choice(
            [
                tensor.as_strided((cols, rows), (1, cols), 0),
                tensor.as_strided((rows, cols - cols // 2), (cols, 1), cols // 2),
                tensor.as_strided((rows - rows // 2, cols), (cols, 1), rows // 2 * cols),
                tensor.as_strided((rows, math.ceil(cols / 2)), (cols, 2), 0),
                tensor.as_strided((rows, cols), (0, 1), 0),
                tensor.reshape(cols, rows),
            ]
        )

    def like(self, name, shape):
        """An earlier tensor or a view of one where there is any of the shape, which may be the other operand."""
        alike = [each for tensor in self.tensors for each in (tensor, self.view(tensor)) if each.shape == shape]
        return (
            self.random.choice(alike) if alike and self.random.random() < 0.85 else self.build.input(name, shape, 1.0)
        )

    def linear(self, name, x):
        n, k = self.random.choice(SIZES), x.shape[1]
        return self.build.linear(name, x, n, k**-0.5, bias=self.random.random() < 0.5)

    def product(self, name, x):
        (m, k), n = x.shape, self.random.choice(SIZES)
        w = self.like(f"{name}.w", (n, k))
        return self.build.add(Gemm, name, (x, w), m=m, n=n, k=k, alpha=k**-0.5, x=Layout(k), w=Layout(k), y=Layout(n))

    def bias(self, name, x):
        return self.build.bias(name, x)

    def activation(self, name, x):
        return self.build.activation(name, x, self.random.choice(["relu", "gelu", "gelu_tanh", "silu", "tanh"]))

    def gate(self, name, x):
        if x.shape[1] % 2:
            return self.activation(name, x)
        if self.random.random() < 0.4:
            return self.build.activation(name, x, "swiglu")
        activated = self.build.add(Activation, f"{name}.act", (x,), function="geglu", part="activate")
        self.tensors.append(activated)
        return self.build.add(Activation, name, (activated, x), function="geglu", part="multiply")

    def residual(self, name, x):
        return self.build.residual(name, *self.random.sample([x, self.like(f"{name}.skip", x.shape)], 2))

    def multiply(self, name, x):
        return self.build.add(Multiply, name, (x, self.like(f"{name}.factor", x.shape)))

    def all_reduce(self, name, x):
        return self.build.add(
            SumOfParts, name, (x,), transfer=Transfer("all_reduce", x.nbytes, 2), among="tensor", is_in_place=True
        )

    def norm(self, name, x):
        return self.build.norm(name, x, self.random.choice(["layer", "rms"]), 0.1)

    def copy(self, name, x):
        return self.build.add(Copy, name, (x,))

    def attention(self, name, q):
        """One head, whose scores and weights are sometimes outputs too."""
        (m, width), keys = q.shape, q.shape[0]
        k, v = (self.like(f"{name}.{part}", (keys, width)) for part in "kv")
        scores = self.build.add(
            Gemm, f"{name}.scores", (q, k), (1, m, keys),
            m=m, n=keys, k=width, alpha=1 / width, x=Layout(width), w=Layout(width), y=Layout(keys),
        )  # fmt: skip
        weights = self.build.add(Softmax, f"{name}.softmax", (scores,), causal=self.random.random() < 0.5)
        self.extra_outputs += [each for each in (scores, weights) if self.random.random() < 0.15]
        return self.build.add(
            Gemm, name, (weights, v), m=m, n=width, k=keys, trans_w=True,
            x=Layout(keys), w=Layout(width), y=Layout(width),
        )  # fmt: skip

    def graph(self):
        self.extra_outputs = []
        makers = [self.linear, self.linear, self.linear, self.activation, self.activation, self.residual, self.residual]
        makers += [self.product, self.bias, self.gate, self.norm, self.norm, self.copy, self.attention]
        makers += [self.multiply, self.all_reduce]
        for index in range(self.random.randint(3, 14)):
            self.build.layer = f"layer{index // 4}"
            self.tensors.append(self.random.choice(makers)(f"op{index}", self.operand()))
        inner = [tensor for tensor in self.tensors[2:-1] if self.random.random() < 0.2]
        outputs = [self.view(each) if self.random.random() < 0.2 else each for each in (*inner, self.tensors[-1])]
        return self.build.graph(0, outputs=(*self.extra_outputs, *outputs))


def random_graph(seed, dtype="fp16"):
    return RandomGraph(seed, dtype).graph()
