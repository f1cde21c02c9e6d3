"""This builds a lone GEMM with a training epilogue, which a list of GEMMs has no fields for."""

import math
from dataclasses import replace
from typing import Any

from engine.base.arrays import Layout
from engine.base.dtypes import DTYPES, FP32
from engine.graph.op import Op
from engine.graph.tensor import Tensor
from engine.ops.accumulate import Accumulate
from engine.ops.activation import Activation, relu_mask
from engine.ops.activation_grad import ActivationGrad
from engine.ops.bias import Bias
from engine.ops.builder import SMALL_PARAMETER_STD
from engine.ops.column_sum import ColumnSum
from engine.ops.functions import GATES
from engine.ops.gemm import Gemm
from engine.ops.residual import Residual
from engine.plan.steps import Step


def training_step(
    name: str, dtype: str, m: int, n: int, k: int, epilogue: str, *,
    batch: int = 1, trans_x: bool = False, trans_w: bool = False,
) -> Step:  # fmt: skip
    """Return hgemm's step for a GEMM and the ops that `epilogue` joins with `+`.

    Those are `bias`, `residual`, `FUNCTION_aux`, `relu_mask`, `FUNCTION_grad`, `mask_grad`, `bias_grad`, `accumulate`
    and `accumulate_fp32`. Under `trans_x` the GEMM is a weight's gradient, so its W is a saved activation, and
    `bias_grad` alone sums its X.
    """
    x_shape, w_shape = (k, m) if trans_x else (m, k), (k, n) if trans_w else (n, k)
    x = Tensor("x", (batch * x_shape[0], x_shape[1]), DTYPES[dtype])
    w = Tensor("w", (batch, *w_shape), x.dtype, not trans_x, std=1 / math.sqrt(k), role="saved" if trans_x else None)
    layouts: dict[str, Any] = {
        side: Layout(cols, rows * cols if batch > 1 else 0)
        for side, (rows, cols) in {"x": x_shape, "w": w_shape, "y": (m, n)}.items()
    }
    gemm = Gemm(
        name=name, layer="", inputs=(x, w), output=Tensor(name, (batch * m, n), x.dtype),
        m=m, n=n, k=k, batch=batch, trans_x=trans_x, trans_w=trans_w, **layouts,
    )  # fmt: skip
    ops: list[Op] = [gemm]
    kept = []
    for word in filter(None, epilogue.split("+")):
        if word == "bias_grad" and len(ops) == 1:
            ops.append(_op(f"{name}.{word}", word, x))
            continue
        if word == "bias_grad" or word.endswith("_aux"):
            kept.append(len(ops) - 1)
        ops.append(_op(f"{name}.{word}", word, ops[-1].output))
    return Step(tuple(ops), "hgemm", kept=tuple(kept))


def _op(name: str, word: str, x: Tensor) -> Op:
    (rows, cols), (function, _, role) = x.shape, word.rpartition("_")
    halves, other = 2 if function in GATES else 1, replace(x, name=f"{name}.input")

    def made(kind: type[Op], *others: Tensor, like: Tensor = x, **fields: Any) -> Op:
        output = Tensor(name, like.shape, like.dtype)
        return kind(name=name, layer="", inputs=(x, *others), output=output, **fields)

    if word == "bias":
        return made(Bias, replace(other, shape=(cols,), is_weight=True, std=SMALL_PARAMETER_STD))
    if word == "residual":
        return made(Residual, other)
    if word == "bias_grad":
        return made(ColumnSum, like=replace(x, shape=(cols,)))
    if word in ("accumulate", "accumulate_fp32"):
        total = replace(other, dtype=FP32 if role == "fp32" else x.dtype, role="gradient")
        return made(Accumulate, total, like=total)
    if word == "relu_mask":
        return made(Activation, function="relu", side_outputs=(relu_mask(name, x.shape),))
    if word == "mask_grad":
        return made(ActivationGrad, relu_mask(name, x.shape), function="relu")
    if role == "aux":
        return made(Activation, like=replace(x, shape=(rows, cols // halves)), function=function, saves_input=True)
    if role == "grad":
        saved = replace(other, shape=(rows, halves * cols), role="saved")
        return made(ActivationGrad, saved, like=saved, function=function)
    raise ValueError(f"{word} is no part of a training epilogue")
