"""The pointwise calls that are left become generated kernels, each with all the calls that only it needs."""

from collections.abc import Sequence

from engine.base.dtypes import BOOL
from engine.graph.tensor import Tensor
from engine.ops.aten.call import TorchCall
from engine.ops.aten.pointwise import Pointwise, coalesced
from engine.ops.elementwise import Elementwise, Node
from engine.passes.recognition.dataflow import Dataflow, number, stored
from engine.passes.recognition.formulas import STEEP, Formula, formula_of
from engine.passes.recognition.views import broadcast, is_same, through, viewed

_MOST_INPUTS, _MOST_CALLS = 8, 32
_ROUND_TO_INTEGERS = ("floor", "ceil", "round", "trunc", "floor_divide")
_FILLS = {"zeros": 0, "ones": 1, "scalar_tensor": "s", "full": "fill_value"}
_FILLS |= {name: _FILLS[own] for own in ("zeros", "ones", "full") for name in (f"{own}_like", f"new_{own}")}


def recognise_chains(flow: Dataflow) -> None:
    truncated: set[str] = set()
    for call in flow.each(Pointwise, backwards=True):
        if _truncates(call) or call.result.name in truncated:
            truncated.update(each.name for each in call.inputs)
        elif not call.result.dtype.is_index and formula_of(call) is not None:
            _Chain(flow, call).replace()


def _truncates(call: TorchCall) -> bool:
    """The last bit of a float can decide which integer it becomes, so the calls that lead there stay PyTorch's."""
    is_integer = call.result.dtype.is_index and call.result.dtype != BOOL
    return is_integer or call.operator in _ROUND_TO_INTEGERS or bool(call["rounding_mode"])


class _Chain:
    """A chain grows from its last call. Each call's operands are kept as views with the shape of that one's result."""

    def __init__(self, flow: Dataflow, last: TorchCall) -> None:
        self._flow, self._last = flow, last
        self._calls = {last.result.name: last}
        self._views = {last.name: [broadcast(each, last.result.shape) for each in last.inputs]}
        self._inputs: list[Tensor] = []
        self._nodes: list[Node] = []
        self._values: dict[str, int] = {}
        while len(self._calls) < _MOST_CALLS and any(map(self._take_in, self._leaves())):
            pass

    def _leaves(self) -> list[Tensor]:
        """Return the views that the chain reads from memory."""
        found: list[Tensor] = []
        for call in self._calls.values():
            for view in self._views[call.name][call.operator == "copy" :]:
                is_stored = view.name not in self._calls and self._constant(view) is None
                if is_stored and not any(is_same(view, each) for each in found):
                    found.append(view)
        return found

    def _constant(self, view: Tensor) -> float | None:
        if not (fill := self._flow.writer(view, *_FILLS)) or fill.result.dtype.is_index:
            return None
        value = _FILLS[fill.operator]
        return number(fill[value] if isinstance(value, str) else value)

    def _take_in(self, view: Tensor) -> bool:
        flow, call = self._flow, self._flow.producer(view)
        if not (isinstance(call, Pointwise) and flow.is_plain(call) and formula_of(call) is not None):
            return False
        readers, leaves = flow.readers(view), self._leaves()
        if flow.is_output(view) or any(op.name not in self._views for op in readers):
            return False
        if any(isinstance(op, TorchCall) and op.operator in STEEP for op in readers) or self._is_rounding(call):
            return False
        if sum(each.name == view.name for each in leaves) > 1 or len(leaves) + len(call.inputs) > _MOST_INPUTS + 1:
            return False
        views = [through(view, call.result, broadcast(each, call.result.shape)) for each in call.inputs]
        if None in views:
            return False
        self._calls[view.name], self._views[call.name] = call, list(filter(None, views))
        return True

    def _is_rounding(self, call: TorchCall) -> bool:
        """A cast to a narrower dtype than the chain's result has is there for its rounding."""
        source, target = call.inputs[-1].dtype, call.result.dtype
        is_lossy = call.family == "copy" and source != target and target.bits < 32 and not source.is_index
        return is_lossy and target != self._last.result.dtype

    def replace(self) -> None:
        last, self._inputs = self._last, self._leaves()
        if not self._inputs:
            return
        sizes, (_, *strides) = coalesced(last.result, self._inputs)
        if len(self._calls) == 1 and any(each[-1] > 1 for each in strides):  # ours transposes no faster than PyTorch's
            return
        if self._value(last) != len(self._inputs) + len(self._nodes) - 1:
            return
        inputs = tuple(viewed(view, sizes, own, view.offset) for view, own in zip(self._inputs, strides, strict=True))
        row = _row(last.result)
        op = Elementwise(
            name=last.name, layer=last.layer, inputs=inputs, output=stored(last.result, last.result.size // row, row),
            nodes=tuple(self._nodes),
        )  # fmt: skip
        self._flow.replace([last], [op])
        self._flow.name_after_module(op)

    def _value(self, call: TorchCall) -> int:
        if call.name not in self._values:
            self._values[call.name] = self._node(formula_of(call), call.inputs, self._views[call.name])
        return self._values[call.name]

    def _node(self, formula: Formula, operands: Sequence[Tensor], views: Sequence[Tensor]) -> int:
        if isinstance(formula, tuple):
            node = Node(formula[0], tuple(self._node(each, operands, views) for each in formula[1:]))
        elif not isinstance(formula, Tensor):
            node = Node("", value=float(formula))
        elif formula.name in self._calls:
            return self._value(self._calls[formula.name])
        elif (constant := self._constant(formula)) is not None:
            node = Node("", value=constant)
        else:
            view = next(view for view, operand in zip(views, operands, strict=True) if operand is formula)
            return next(place for place, each in enumerate(self._inputs) if is_same(each, view))
        self._nodes.append(node)
        return len(self._inputs) + len(self._nodes) - 1


def _row(result: Tensor) -> int:
    """Return the length of the axis that is innermost in memory."""
    return next((size for size, stride in zip(result.shape, result.strides, strict=True) if size > 1 == stride), 1)
