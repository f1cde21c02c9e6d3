"""The activation functions and their slopes, for reference arithmetic."""

import math

from engine.base.arrays import Array, ArrayLibrary

GATES = {
    "swiglu": "silu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_tanh",
    "reglu": "relu",
    "swiglu_clamped": "silu_clamped",
}
"""Each gated activation applies the function beside it to its gate."""

CLAMP, _CLAMPED_SLOPE = 7.0, 1.702  # gpt-oss's
_LARGEST_EXPONENT = 88.0  # whose exp fits float32
_GELU_SCALE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715


def gelu_argument(x: Array) -> Array:
    """Return what the tanh form takes the tanh of."""
    return _GELU_SCALE * (x + _GELU_CUBE * x * x * x)


def activated(lib: ArrayLibrary, function: str, x: Array) -> Array:
    match function:
        case "relu":
            return lib.xp.maximum(x, 0.0)
        case "tanh":
            return lib.xp.tanh(x)
        case "gelu":
            return 0.5 * x * (1.0 + lib.erf(x * math.sqrt(0.5)))
        case "gelu_tanh":  # as a sigmoid, since 1 + tanh cancels
            return x / (1.0 + lib.xp.exp(lib.xp.minimum(-2 * gelu_argument(x), _LARGEST_EXPONENT)))
        case "silu":
            return x / (1.0 + lib.xp.exp(-x))
        case "silu_clamped":
            x = lib.xp.minimum(x, CLAMP)
            return x / (1.0 + lib.xp.exp(-_CLAMPED_SLOPE * x))
    raise ValueError(f"no activation is called {function}")


def slope(lib: ArrayLibrary, function: str, x: Array) -> Array:
    def of_x_times_sigmoid(argument: Array, argument_slope: Array) -> Array:
        sigmoid = 1.0 / (1.0 + lib.xp.exp(lib.xp.minimum(-argument, _LARGEST_EXPONENT)))
        return sigmoid * (1.0 + x * argument_slope * (1.0 - sigmoid))

    match function:
        case "relu":
            return (x > 0).astype(x.dtype)
        case "tanh":
            return 1.0 - lib.xp.tanh(x) ** 2
        case "gelu":
            return 0.5 * (1.0 + lib.erf(x * math.sqrt(0.5))) + x * lib.xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        case "gelu_tanh":
            return of_x_times_sigmoid(2 * gelu_argument(x), 2 * _GELU_SCALE * (1.0 + 3 * _GELU_CUBE * x * x))
        case "silu":
            return of_x_times_sigmoid(x, 1.0)
        case "silu_clamped":
            return of_x_times_sigmoid(_CLAMPED_SLOPE * x, _CLAMPED_SLOPE) * (x <= CLAMP)
    raise ValueError(f"no activation is called {function}")
