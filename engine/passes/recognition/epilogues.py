"""The calls after a GEMM become its bias, activation, gate and residual, and a sum before a norm its residual."""

from dataclasses import replace
from typing import NamedTuple

from engine.graph.op import Op
from engine.graph.tensor import Tensor
from engine.ops.activation import Activation
from engine.ops.aten.call import TorchCall
from engine.ops.aten.pointwise import Pointwise
from engine.ops.bias import Bias
from engine.ops.epilogue import EpilogueOp, epilogue_of
from engine.ops.functions import GATES
from engine.ops.gemm import Gemm
from engine.ops.norm import Norm
from engine.ops.residual import Residual
from engine.passes.recognition.activations import activation_of
from engine.passes.recognition.dataflow import Dataflow, either_order, is_plain_sum, stored
from engine.passes.recognition.products import as_vector
from engine.passes.recognition.views import as_stored, columns, is_in_order, is_same, reshaped

_GATED = {function: name for name, function in GATES.items()}


class Gate(NamedTuple):
    function: str
    gate: Tensor
    up: Tensor
    activation: TorchCall
    product: TorchCall


def leading_ops(flow: Dataflow, op: Op) -> list[Op]:
    """Return the op with the GEMM and the epilogue that lead up to it, as far as nothing else reads those."""
    producer = flow.producer(op.inputs[0]) if isinstance(op, EpilogueOp) else None
    if isinstance(op, Activation) and op.part == "multiply" and producer:
        source = flow.producer(op.inputs[1])
        return [*(leading_ops(flow, source) if source else ()), producer, op]
    if isinstance(producer, Gemm | EpilogueOp) and flow.sole_reader(producer.output):
        return [*leading_ops(flow, producer), op]
    return [op]


def with_bias(flow: Dataflow, gemm: Gemm) -> list[Op]:
    reader = flow.sole_reader(gemm.output)
    return [gemm, reader] if isinstance(reader, Bias) else [gemm]


def views_read(flow: Dataflow, tensor: Tensor) -> list[Tensor]:
    calls = (op for op in flow.readers(tensor) if isinstance(op, Pointwise))
    return list(dict.fromkeys(each for op in calls for each in op.inputs if each.name == tensor.name))


def gate_of(flow: Dataflow, projection: Tensor) -> Gate | None:
    """Find a product of an activation of some view of the projection with another tensor."""
    for view in views_read(flow, projection):
        if not (applied := activation_of(flow, view)) or applied.function not in _GATED:
            continue
        call = flow.sole_reader(applied.last.result)
        if isinstance(call, Pointwise) and call.operator == "mul" and flow.is_plain(call):
            for activated, up in either_order(call):
                is_pair = len(call.inputs) == 2 and is_same(activated, applied.last.result)
                if is_pair and up.shape == view.shape and up.dtype == call.result.dtype == flow.dtype:
                    return Gate(_GATED[applied.function], view, up, applied.last, call)
    return None


def recognise_gates(flow: Dataflow) -> None:
    """Take each gate whose two inputs are the halves of one GEMM's columns, with the gate first."""
    for gemm in flow.each(Gemm):
        both, half = with_bias(flow, gemm)[-1].output, gemm.n // 2
        if gemm.n % 2 or not (found := gate_of(flow, both)):
            continue
        function, gate, up, activation, call = found
        halves = (columns(both, 0, half), columns(both, half, gemm.n))
        if all(map(is_in_order, (as_stored(gate, call.result), as_stored(up, call.result)), halves)):
            output, opened = stored(call.result, both.shape[0], half), flow.tensor(activation.name, halves[0].shape)
            first = Activation(
                name=activation.name, layer=call.layer, inputs=(both,), output=opened, function=function,
                part="activate",
            )  # fmt: skip
            second = replace(first, name=call.name, inputs=(opened, both), output=output, part="multiply")
            flow.replace([call, activation], [first, second])


def recognise_epilogues(flow: Dataflow) -> None:
    for gemm in flow.each(Gemm):
        ops = _with_epilogue_so_far(flow, gemm)
        while found := next_in_epilogue(flow, ops):
            call, op = found
            flow.replace([call], [op])
            flow.name_after_module(op)
            ops.append(flow.producer(op.output) or op)
    for norm in flow.each(Norm):
        x, total = norm.inputs[0], flow.writer(norm.inputs[0], "add")
        if not total or x.is_strided or any(_is_chained(flow, each) for each in total.inputs):
            continue
        if _is_sum_of_two(flow, total):
            flow.replace([total], [_residual(total, reshaped(total.inputs[0], *x.shape), total.inputs[1])])


def _with_epilogue_so_far(flow: Dataflow, gemm: Gemm) -> list[Op]:
    """Earlier passes may have given a GEMM its bias, and either a gate or what `addmm` adds."""
    ops = with_bias(flow, gemm)
    x, readers = ops[-1].output, flow.readers(ops[-1].output)
    is_gate = readers and all(isinstance(op, Activation) and op.is_gate for op in readers)
    is_sum = len(readers) == 1 and isinstance(readers[0], Residual) and readers[0].inputs[0].name == x.name
    return [*ops, *sorted(readers, key=flow.position)] if is_gate or is_sum else ops


def next_in_epilogue(flow: Dataflow, ops: list[Op]) -> tuple[TorchCall, EpilogueOp] | None:
    """Return a call that a GEMM's kernel could compute after these ops, and the op that it becomes."""
    x, found = ops[-1].output, list[tuple[TorchCall, EpilogueOp]]()
    for view in views_read(flow, x):
        applied = activation_of(flow, view)
        if applied and not as_stored(view, applied.last.result).is_strided:
            function, last = applied
            output = replace(stored(last.result, *x.shape), is_rectified=function == "relu")
            found.append(
                (last, Activation(name=last.name, layer=last.layer, inputs=(x,), output=output, function=function))
            )
    call = flow.sole_reader(x)
    if isinstance(call, Pointwise) and is_plain_sum(call) and flow.is_plain(call) and len(call.inputs) == 2:
        own, other = call.inputs if call.inputs[0].name == x.name else call.inputs[::-1]
        vector = as_vector(as_stored(other, call.result), x.shape[-1])
        is_whole = not as_stored(own, call.result).is_strided and other.dtype == call.result.dtype == flow.dtype
        if is_whole and vector and vector.is_weight:
            output = stored(call.result, *x.shape)
            found.append((call, Bias(name=call.name, layer=call.layer, inputs=(x, vector), output=output)))
        if _is_sum_of_two(flow, call) and other.name != x.name:
            found.append((call, _residual(call, x, other)))
    return next((each for each in found if each[1].can_extend(epilogue_of(ops))), None)


def _is_sum_of_two(flow: Dataflow, call: TorchCall) -> bool:
    """Tell whether the call adds two whole tensors that lie as its result does."""
    if not is_plain_sum(call) or len(call.inputs) != 2 or call.result.dtype != flow.dtype:
        return False
    return all(each.dtype == flow.dtype and not as_stored(each, call.result).is_strided for each in call.inputs)


def _is_chained(flow: Dataflow, tensor: Tensor) -> bool:
    return isinstance(flow.producer(tensor), Pointwise) and flow.sole_reader(tensor) is not None


def _residual(call: TorchCall, x: Tensor, other: Tensor) -> Residual:
    inputs = (x, reshaped(other, *x.shape))
    return Residual(name=call.name, layer=call.layer, inputs=inputs, output=stored(call.result, *x.shape))
