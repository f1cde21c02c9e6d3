"""What a range's name and arguments tell: which op it is, and the shape of its GEMM."""

import json
import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from engine.capture.ranges import listed, parse_range
from engine.graph.gemm_op import Layout
from engine.names import printable
from engine.workload.values import parse_dtype

_FIRST_OPERAND = {
    "mm": 0, "bmm": 0, "_int_mm": 0, "_scaled_mm": 0, "_scaled_mm_v2": 0,
    "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1, "_addmm_activation": 1,
}  # fmt: skip
GEMM_OPS = {f"aten::{name}": place for name, place in _FIRST_OPERAND.items()}
"""Each with the place of x among its arguments. Before x comes what it adds to the product."""
_ADD_OPS = ("aten::add", "aten::add_")
_ACTIVATIONS = ("relu", "clamp_min", "threshold", "gelu", "silu", "sigmoid", "tanh", "mish", "elu", "softplus")
SIZED_OPS = {*GEMM_OPS, *_ADD_OPS, *(f"aten::{name}{ending}" for name in _ACTIVATIONS for ending in ("", "_"))}
"""Those whose arguments are read."""

_DTYPES = {
    "float": "fp32", "double": "fp64", "c10::Half": "fp16", "c10::BFloat16": "bf16", "signed char": "int8",
    "c10::Float8_e4m3fn": "fp8", "c10::Float8_e4m3fnuz": "fp8", "c10::Float8_e5m2": "fp8_e5m2",
    "c10::Float4_e2m1fn_x2": "fp4",
}  # fmt: skip
_BETA, _USES_GELU = 3, 5  # places among the arguments
_SCALED_BIAS = {"aten::_scaled_mm": 4, "aten::_scaled_mm_v2": 8}
_EMITTED = re.compile(r", (?:seq|op_id|sizes|stashed seq) = ")
_OP_NAME = re.compile(r"\w+::\w+|autograd::engine::.*|torch::autograd::.*|\w+Backward\d*")
_COMPILED_GRAPH = "## Call CompiledFxGraph"
_LARGEST = 2**40
_MOST_AXES = 64  # as in PyTorch


class Shape(NamedTuple):
    """A layout is None where the trace has no strides, or PyTorch copies the operand before it multiplies."""

    m: int
    n: int
    k: int
    batch: int = 1
    trans_x: bool | None = None
    trans_w: bool | None = None
    x: Layout | None = None
    w: Layout | None = None


class Described(NamedTuple):
    """The rest of what a range that describes its step says."""

    kind: str
    backend: str | None
    covers: tuple[str, ...]
    flops: int | None
    useful_flops: int | None
    bytes: int | None


class Label(NamedTuple):
    name: str
    is_op: bool = False
    shape: Shape | None = None
    dtype: str | None = None
    ops: tuple[str, ...] = ()
    elements: int | None = None
    """Of an addition's or an activation's result."""
    step: Described | None = None
    variant: tuple[str, str, str] | None = None
    """The backend, fusion and dtype of a range around one of our passes."""


def op_label(name: str, dims: Any = None, strides: Any = None, types: Any = None, scalars: Any = None) -> Label:
    """The lists have an entry for each of the op's arguments, and a trace may lack any of them."""
    name, sizes = printable(name), [_sizes(entry) for entry in _entries(dims)]
    if name in _ADD_OPS and len(sizes) > 1 and sizes[0] and sizes[1]:
        small, large = sorted(sizes[:2], key=math.prod)
        return Label(name, True, ops=_added(small, large) if large[1:] else ("add",), elements=math.prod(large))
    if name not in GEMM_OPS:
        return Label(name, True, elements=math.prod(sizes[0]) if sizes and sizes[0] else None)
    first = GEMM_OPS[name]
    shape = _shape(sizes[first : first + 2], [_sizes(entry) for entry in _entries(strides)[first : first + 2]])
    dtypes = [_DTYPES.get(str(entry), printable(str(entry))) for entry in _entries(types)[first : first + 2]]
    dtype = "fp8" if "fp8" in dtypes else dtypes[0] if dtypes else None
    if dtype == "fp4" and shape:  # two to an element
        shape = shape._replace(k=2 * shape.k, x=None, w=None)
    if dtype == "fp8" and len(sizes) > 2 and math.prod(sizes[2]) > 1:
        dtype = "fp8_row" if shape and math.prod(sizes[2]) == shape.m else "fp8_block"
    return Label(name, True, shape, dtype, ("gemm", *_epilogue(name, sizes, _entries(scalars), shape)))


def _entries(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _sizes(entry: Any) -> list[int]:
    """Of a tensor, or of the first in a list of them."""
    if isinstance(entry, list) and entry and isinstance(entry[0], list):
        entry = entry[0]
    is_sizes = isinstance(entry, list) and all(type(x) is int and 0 <= x < _LARGEST for x in entry)
    return entry if is_sizes and len(entry) <= _MOST_AXES and math.prod(entry) < _LARGEST**3 else []


def _added(term: Sequence[int], result: Sequence[int]) -> tuple[str, ...]:
    if math.prod(term) == term[-1] == result[-1] and (len(term) == 1 or math.prod(result) > term[-1]):
        return ("bias",)
    return ("residual",) if math.prod(term) == math.prod(result) else ("broadcast",)


def _epilogue(name: str, sizes: list[list[int]], scalars: list[Any], shape: Shape | None) -> tuple[str, ...]:
    if name in _SCALED_BIAS:
        return ("bias",) * any(sizes[_SCALED_BIAS[name] :][:1])
    if not GEMM_OPS[name] or not shape or not sizes[0] or scalars[_BETA : _BETA + 1] in (["0"], ["0."]):
        return ()
    added = "bias" if _added(sizes[0], (shape.batch, shape.m, shape.n)) == ("bias",) else "residual"
    if name != "aten::_addmm_activation" or len(scalars) <= _USES_GELU:
        return (added,)
    return added, "gelu_tanh" if scalars[_USES_GELU] == "True" else "relu"


def _shape(operands: list[list[int]], strides: list[list[int]]) -> Shape | None:
    if len(operands) < 2 or len(operands[0]) not in (2, 3) or len(operands[0]) != len(operands[1]):
        return None
    (*batch, m, k), (*_, inner, n) = operands
    if inner != k or 0 in (m, n, k, *batch):
        return None
    x_strides, w_strides = strides if len(strides) == 2 else ([], [])
    (by_columns_x, x), (by_columns_w, w) = _stored(operands[0], x_strides), _stored(operands[1], w_strides)
    return Shape(m, n, k, math.prod(batch), by_columns_x, None if w is None else not by_columns_w, x, w)


def _stored(sizes: list[int], strides: list[int]) -> tuple[bool | None, Layout | None]:
    """Whether a matrix lies column by column, and how. A stride along a size of one means nothing."""
    if len(strides) != len(sizes):
        return None, None
    (rows, columns), (down, across) = sizes[-2:], strides[-2:]
    batch_stride = strides[0] if len(sizes) == 3 and sizes[0] > 1 else 0
    if across == 1 and (down >= columns or rows == 1) and not (columns == 1 == down and rows > 1):
        return False, Layout(down if rows > 1 else columns, batch_stride)
    if down == 1 and (across >= rows or columns == 1):
        return True, Layout(across if columns > 1 else rows, batch_stride)
    return None, None


def text_label(text: str) -> Label:
    """Of an NVTX range. PyTorch's `emit_nvtx` follows an op's name with numbers that differ from call to call."""
    emitted = _EMITTED.search(text)
    if emitted is None:
        return named_label(text)
    name = text[: emitted.start()]
    if name in SIZED_OPS:
        return _emitted_label(name, text.partition("sizes = ")[2].partition(", input_op_ids")[0])
    return _emitted_label(name, "")


@lru_cache(maxsize=1 << 14)
def _emitted_label(name: str, sizes: str) -> Label:
    if not _OP_NAME.fullmatch(name):
        return named_label(name)
    try:
        return op_label(name, json.loads(sizes or "[]"))
    except (ValueError, RecursionError):
        return op_label(name)


@lru_cache(maxsize=1 << 14)
def named_label(text: str) -> Label:
    """Of a range that a program named itself."""
    if text.startswith(_COMPILED_GRAPH):  # a hash follows, and it would hide the program's own range
        return Label("CompiledFxGraph", True)
    text = printable(text)
    name, fields = parse_range(text)
    if {"backend", "fusion", "dtype"} <= fields.keys():
        return Label(name, variant=(fields["backend"], fields["fusion"], fields["dtype"]))
    numbers = {key: int(value) for key, value in fields.items() if value.isdecimal() and len(value) < 20}
    m, n, k, batch = (numbers.get(key, int(key == "batch")) for key in ("m", "n", "k", "batch"))
    trans_x, trans_w = (bool(numbers[key]) if key in numbers else None for key in ("trans_x", "trans_w"))
    shape = Shape(m, n, k, batch, trans_x, trans_w) if all(0 < size < _LARGEST for size in (m, n, k, batch)) else None
    if not shape and not {"kind", "ops"} <= fields.keys():
        return Label(name if fields == {"is": "layer"} else text)
    figures = (numbers.get(key) for key in ("flops", "useful_flops", "bytes"))
    covers, ops = (
        tuple(map(printable, listed(text))) for text in (fields.get("covers", ""), fields.get("ops", "gemm"))
    )
    step = Described(fields.get("kind", "gemm"), fields.get("backend"), covers, *figures)
    return Label(name, False, shape, _dtype(fields.get("dtype")), ops, step=step)


def _dtype(written: str | None) -> str | None:
    try:
        return written and parse_dtype(written)
    except ValueError:
        return written
