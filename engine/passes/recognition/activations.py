"""This finds the activation that calls apply to a tensor, whether it is one call or spelled out in any order.

Each value on the way is expanded into a polynomial in the tensor and in one tanh, erf or sigmoid of it.
"""

import math
from collections import defaultdict
from itertools import product
from typing import Any, NamedTuple

from engine.graph.tensor import Tensor
from engine.ops.aten.call import TorchCall
from engine.ops.aten.pointwise import Pointwise
from engine.passes.recognition.dataflow import Dataflow, number
from engine.passes.recognition.views import is_same

Polynomial = dict[tuple[int, int], float]
"""Each coefficient has the powers of the tensor and of the function as its key."""

_X: Polynomial = {(1, 0): 1.0}
_HALVED: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_SLOPE = math.sqrt(2 / math.pi)
_FORMS: dict[str, tuple[str, Polynomial, Polynomial]] = {
    "gelu_tanh": ("tanh", {(1, 0): _SLOPE, (3, 0): 0.044715 * _SLOPE}, _HALVED),
    "gelu": ("erf", {(1, 0): math.sqrt(0.5)}, _HALVED),
    "silu": ("sigmoid", _X, {(1, 1): 1.0}),
}
"""Each activation has its function, that function's argument, and the polynomial of the whole."""
_SAME_CONSTANT = 2.0**-24  # they are then equal in fp32, in which the kernels compute
_MOST_CALLS, _MOST_TERMS = 16, 4


class Applied(NamedTuple):
    function: str
    last: TorchCall


def activation_of(flow: Dataflow, x: Tensor) -> Applied | None:
    """Return an activation that is computed from this view, in the program's dtype."""
    views, values = {x.name: x}, {x.name: _X}
    inner: tuple[str, Polynomial] | None = None
    waiting, names = flow.readers(x), dict[str, str]()
    while waiting and len(values) < _MOST_CALLS:
        call = waiting.pop(0)
        if not isinstance(call, Pointwise) or call.result.name in values or not flow.is_plain(call):
            continue
        if not call.inputs or not all(t.name in views and is_same(t, views[t.name]) for t in call.inputs):
            continue
        if call.operator == "_to_copy" and not flow.is_exact_cast(call):
            continue
        argument, name = values[call.inputs[0].name], None
        if call.operator == "_to_copy" and call.inputs[0].name in names:
            value, name = argument, names[call.inputs[0].name]
        elif call.operator in ("relu", "silu", "gelu") and argument == _X:
            value, name = {(0, 0): math.nan}, "gelu_tanh" if call["approximate"] == "tanh" else call.operator
        elif call.operator in ("tanh", "erf", "sigmoid") and not inner:
            inner, value = (call.operator, argument), {(0, 1): 1.0}
            name = "tanh" if inner == ("tanh", _X) else None
        elif (expanded := _expanded(call, values)) and len(expanded) <= _MOST_TERMS:
            value, name = expanded, _named(inner, expanded)
        else:
            continue
        if name and call.result.dtype == flow.dtype:
            return Applied(name, call)
        views[call.result.name], values[call.result.name] = call.result, value
        names |= {call.result.name: name} if name else {}
        waiting += flow.readers(call.result)
    return None


def _expanded(call: TorchCall, values: dict[str, Polynomial]) -> Polynomial | None:
    def polynomial(argument: Any) -> Polynomial:
        if isinstance(argument, Tensor):
            return values[argument.name]
        return {(0, 0): math.nan if (scalar := number(argument)) is None else scalar}

    first = polynomial(call["self"])
    match call.operator:
        case "_to_copy":
            return first
        case "mul":
            return _product(first, polynomial(call["other"]))
        case "div" if call["rounding_mode"] is None and (divisor := number(call["other"])):
            return _product(first, {(0, 0): 1 / divisor})
        case "add" if call["alpha"] in (1, None):
            second = polynomial(call["other"])
            return {powers: first.get(powers, 0) + second.get(powers, 0) for powers in first | second}
        case "pow" if number(call["exponent"]) in (2, 3):
            square = _product(first, first)
            return square if call["exponent"] == 2 else _product(square, first)
    return None


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    found: defaultdict[tuple[int, int], float] = defaultdict(float)
    for (own, own_factor), (other, other_factor) in product(first.items(), second.items()):
        found[own[0] + other[0], own[1] + other[1]] += own_factor * other_factor
    return dict(found)


def _named(inner: tuple[str, Polynomial] | None, value: Polynomial) -> str | None:
    for name, (function, argument, whole) in _FORMS.items():
        if inner and inner[0] == function and _is_close(inner[1], argument) and _is_close(value, whole):
            return name
    return None


def _is_close(found: Polynomial, wanted: Polynomial) -> bool:
    is_alike = found.keys() == wanted.keys()
    return is_alike and all(math.isclose(found[key], wanted[key], rel_tol=_SAME_CONSTANT) for key in wanted)
