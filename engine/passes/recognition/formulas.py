"""Each pointwise operator that a chain can hold has its formula here, in the functions of the generated kernel."""

from collections.abc import Callable
from typing import Any

from engine.graph.tensor import Tensor
from engine.ops.aten.call import TorchCall
from engine.ops.elementwise import ELEMENT_TYPES
from engine.passes.recognition.dataflow import number

Formula = Any
"""A formula is a tensor, a scalar argument, or a tuple of a function's name and the formulas of its operands."""

STEEP = ("sin", "cos", "lt", "le", "gt", "ge", "eq", "ne")
"""A rounding of these operators' inputs can change their results by far more, so they read what PyTorch stored."""

_UNCHANGED = ("relu", "silu", "sigmoid", "tanh", "erf", "exp", "log", "log1p", "sqrt", "rsqrt", "sin", "cos")


def _scaled(x: Formula, factor: Any) -> Formula:
    return x if factor in (1, None) else ("multiply", x, factor)


def _clamped(x: Formula, least: Formula, greatest: Formula) -> Formula:
    x = x if least is None else ("maximum", x, least)
    return x if greatest is None else ("minimum", x, greatest)


def _hard_sigmoid(x: Formula) -> Formula:
    return "multiply", _clamped(("add", x, 3), 0, 6), 1 / 6


def _divided(call: TorchCall) -> Formula:
    if call["rounding_mode"]:
        return None
    divisor = number(call["other"])
    return ("multiply", call["self"], 1 / divisor) if divisor else ("divide", call["self"], call["other"])


def _power(call: TorchCall) -> Formula:
    x, exponent = call["self"], call["exponent"]
    cheaper: dict[float | None, Formula] = {
        2: ("multiply", x, x),
        3: ("multiply", ("multiply", x, x), x),
        0.5: ("sqrt", x),
        -0.5: ("rsqrt", x),
        -1: ("divide", 1, x),
    }
    return cheaper.get(number(exponent), ("power", x, exponent))


def _softplus(x: Formula, beta: Any, threshold: Any) -> Formula:
    scaled = _scaled(x, beta)
    return "where", ("less", threshold, scaled), x, ("divide", ("log1p", ("exp", scaled)), beta)


_OF_FLOATS: dict[str, Callable[[TorchCall], Formula]] = {
    **dict.fromkeys(_UNCHANGED, lambda call: (call.operator, call["self"])),
    **dict.fromkeys(("clone", "_to_copy"), lambda call: call["self"]),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), lambda c: _clamped(c["self"], c["min"], c["max"])),
    **dict.fromkeys(("minimum", "maximum"), lambda call: (call.operator, call["self"], call["other"])),
    "copy": lambda call: call["src"],
    "add": lambda call: ("add", call["self"], _scaled(call["other"], call["alpha"])),
    "sub": lambda call: ("subtract", call["self"], _scaled(call["other"], call["alpha"])),
    "rsub": lambda call: ("subtract", call["other"], _scaled(call["self"], call["alpha"])),
    "mul": lambda call: ("multiply", call["self"], call["other"]),
    "div": _divided,
    "pow": _power,
    "addcmul": lambda c: ("add", c["self"], _scaled(("multiply", c["tensor1"], c["tensor2"]), c["value"])),
    "neg": lambda call: ("negative", call["self"]),
    "abs": lambda call: ("absolute", call["self"]),
    "reciprocal": lambda call: ("divide", 1, call["self"]),
    "gelu": lambda call: ("gelu_tanh" if call["approximate"] == "tanh" else "gelu", call["self"]),
    "hardtanh": lambda call: _clamped(call["self"], call["min_val"], call["max_val"]),
    "hardsigmoid": lambda call: _hard_sigmoid(call["self"]),
    "hardswish": lambda call: ("multiply", call["self"], _hard_sigmoid(call["self"])),
    "leaky_relu": lambda c: ("where", ("less", 0, c["self"]), c["self"], _scaled(c["self"], c["negative_slope"])),
    "softplus": lambda call: _softplus(call["self"], call["beta"], call["threshold"]),
    "mish": lambda call: ("multiply", call["self"], ("tanh", _softplus(call["self"], 1, 20))),
    "where": lambda call: ("where", call["condition"], call["self"], call["other"]),
    "masked_fill": lambda call: ("where", call["mask"], call["value"], call["self"]),
}
_OF_TRUTHS: dict[str, Callable[[TorchCall], Formula]] = {
    "lt": lambda call: ("less", call["self"], call["other"]),
    "gt": lambda call: ("less", call["other"], call["self"]),
    "le": lambda call: ("less_equal", call["self"], call["other"]),
    "ge": lambda call: ("less_equal", call["other"], call["self"]),
    "eq": lambda call: ("equal", call["self"], call["other"]),
    "ne": lambda call: ("not_equal", call["self"], call["other"]),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda call: ("equal", call["self"], 0)),
}


def formula_of(call: TorchCall) -> Formula:
    """Return what the call computes, or None unless it is arithmetic on floats or a test that floats make exactly."""
    if any(each.dtype.stored_as not in ELEMENT_TYPES for each in (*call.inputs, call.result)):
        return None
    if not call.result.dtype.is_index:
        table = _OF_FLOATS
    elif call.result.dtype.stored_as == "bool" and _is_exact_test(call):
        table = _OF_TRUTHS
    else:
        return None
    formula = table[call.operator](call) if call.operator in table else None
    return formula if _is_whole(formula) else None


def _is_exact_test(call: TorchCall) -> bool:
    """PyTorch rounds a scalar to the tensor's dtype before it compares them, and small integers survive that."""
    dtypes, scalar = {each.dtype for each in call.inputs}, number(call["other"])
    is_exact = scalar is None or (abs(scalar) <= 256 and scalar == round(scalar))
    return is_exact and len(dtypes) == 1 and all(not each.is_index or each.stored_as == "bool" for each in dtypes)


def _is_whole(formula: Formula) -> bool:
    if isinstance(formula, tuple):
        return bool(formula) and isinstance(formula[0], str) and all(map(_is_whole, formula[1:]))
    return isinstance(formula, Tensor) or number(formula) is not None
