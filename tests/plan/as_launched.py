"""A plan in float64 as the GPU is asked to run it, and not as the graph's ops that its steps list.

A kernel knows only its step's `epilogue`, or its `Attention`, and operands by their place. Only a step's `outputs`
reach memory, and they lie where the arena puts them.
"""

import numpy as np
from scipy.special import erf, expit

from engine.base.arrays import NUMPY
from engine.graph.op import evaluate
from engine.numerics.programs.stand_ins import stand_in
from engine.ops.attention import Attention
from engine.ops.epilogue import EpilogueOp, epilogue_operands, epilogue_tensors
from engine.ops.norm import Norm
from engine.ops.quantise import Quantise
from engine.plan.memory import lay_out

FUNCTIONS = {
    None: lambda x: x,
    "relu": lambda x: x * (x > 0),
    "tanh": np.tanh,
    "gelu": lambda x: x * (1 + erf(x / np.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x * expit(x),
}
GATED = {
    "swiglu": lambda gate, up: FUNCTIONS["silu"](gate) * up,
    "geglu": lambda gate, up: FUNCTIONS["gelu"](gate) * up,
    "geglu_tanh": lambda gate, up: FUNCTIONS["gelu_tanh"](gate) * up,
    "reglu": lambda gate, up: FUNCTIONS["relu"](gate) * up,
    "swiglu_clamped": lambda gate, up: gate.clip(None, 7) * expit(1.702 * gate.clip(None, 7)) * (up.clip(-7, 7) + 1),
}


def _with_epilogue(step, y, operands):
    epilogue, (bias, residual) = step.epilogue, epilogue_operands(step)
    name, place = epilogue.activation, epilogue.residual
    if step.backend == "cublas":
        return y
    if step.backend == "cublaslt":  # which adds C before its epilogue, and has two functions
        name, place = {None: None, "relu": "relu", "gelu": "gelu_tanh", "gelu_tanh": "gelu_tanh"}[name], "before"
    if isinstance(step.ops[-1], Norm):  # whose kernel only adds
        name = None
    added = operands[residual.place].reshape(step.ops[-1].output.shape) if residual else 0
    y = (
        y
        + (operands[bias.place].reshape(epilogue_tensors(step)[0].shape) if bias else 0)
        + (added if place == "before" else 0)
    )
    y = GATED[name](*np.split(y, 2, axis=-1)) if name in GATED else FUNCTIONS[name](y)
    return y + (added if place == "after" else 0)


def _attention(step, operands):
    asked = Attention.of(step.ops)
    asked = asked.with_groups_as_queries() or asked
    (q, k, v), extras = ([operands[place] for place in places] for places in (asked.places, asked.extras))
    q, k, v = asked.q.view(NUMPY, q), asked.k.view(NUMPY, k), asked.v.view(NUMPY, v)
    k, v = (np.repeat(each, asked.group, axis=1) for each in (k, v))
    scores = asked.scale * q @ k.swapaxes(2, 3)
    assert not asked.softmax.softcap
    output = np.full(step.outputs[0].shape, np.nan)
    asked.output.view(NUMPY, output)[...] = asked.softmax.reference(NUMPY, scores, *extras) @ v
    return output


def _launched(step, operands):
    """Its outputs."""
    if step.kind == "attention" and step.backend != "torch":
        return [_attention(step, operands)]
    values = dict(zip((tensor.name for tensor in step.inputs), operands, strict=True))
    if (output := stand_in(step.anchor, NUMPY, values)) is not None:
        return [output]
    pointwise = [op for op in step.ops if isinstance(op, EpilogueOp)]
    is_half_a_gate = sum(getattr(op, "part", "whole") != "whole" for op in pointwise) == 1
    assert len(step.ops) == 1 or not is_half_a_gate
    if pointwise and not is_half_a_gate:
        y = step.gemm.reference(NUMPY, *operands[:2]) if step.gemm else step.ops[0].inputs[0].select(NUMPY, operands[0])
        values[pointwise[-1].output.name] = _with_epilogue(step, y, operands)
        evaluate(NUMPY, [op for op in step.ops if isinstance(op, Norm | Quantise)], values)
    else:
        evaluate(NUMPY, step.ops, values)
    return [values[tensor.name] for tensor in step.outputs]


def run(plan, sources):
    """Return a copy of each tensor as it reached memory, by name. An output is as it lies there at the end."""
    arena, stored = lay_out(plan), {}
    memory = np.full(arena.nbytes, np.nan)  # a float64 for each byte, which is room for any dtype
    tensors = {name: array.copy() for name, array in sources.items()}
    integers = {}  # which share memory only with others of their dtype
    for step in plan.listed_steps:
        results = [array.copy() for array in _launched(step, [tensors[tensor.name] for tensor in step.inputs])]
        for output, result in zip(step.outputs, results, strict=True):
            if output.name in arena.updated:
                tensors[output.name] = tensors[arena.updated[output.name]]
            else:
                held = (
                    integers.setdefault(result.dtype, np.zeros(arena.nbytes, result.dtype))
                    if output.dtype.is_index
                    else memory
                )
                tensors[output.name] = held[arena.offsets[output.name] :][: output.size].reshape(output.shape)
            stored[output.name] = result
            if not (step.collective and step.collective.is_in_place):  # whose input must already lie there
                tensors[output.name][...] = result
    for name, array in sources.items():
        is_trained = plan.graph.training and name in arena.updated.values()
        assert plan.graph.sources[name].cache or is_trained or np.array_equal(tensors[name], array), (
            f"{name} was overwritten"
        )
    return stored | {tensor.name: tensors[tensor.name] for tensor in plan.graph.outputs}
