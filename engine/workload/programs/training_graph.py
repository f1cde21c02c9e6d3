"""This adds to a program's graph what only a training step has. It needs no PyTorch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

from engine.graph.graph import OPTIMIZER_LAYER, Graph, Training
from engine.graph.op import Op
from engine.graph.tensor import Tensor
from engine.graph.work import BACKWARD, FORWARD
from engine.ops.aten.call import TorchCall
from engine.ops.aten.moves import TorchEmbedding
from engine.workload.programs.memory import live_bytes
from engine.workload.programs.schema import Call, Program

AnyOp = TypeVar("AnyOp", bound=Op)

_WITH_STATISTICS = (
    *("native_batch_norm.default", "native_layer_norm.default"),
    *("rms_norm.train", "scaled_dot_product_attention.train"),
)


def scope_of(call: Call) -> str:
    """Return what the call's step is named after. The forward pass keeps the names that it has alone."""
    if call.phase != "backward":
        return call.module
    return f"{call.module}.{'recompute' if call.recomputed else 'backward'}".lstrip(".")


def training_of(call: Call) -> int:
    return FORWARD if call.phase == "forward" or call.recomputed else BACKWARD


def roles_of(program: Program) -> dict[int, Literal["gradient", "optimizer"]]:
    """Return the storages of the gradients, with their copies in fp32, and those of the optimizer's states."""
    if not program.recorded_step:
        return {}
    places = [place for _, place in program.recorded_step.gradients]
    places += [place for call in program.calls if call.phase == "optimizer" for place in call.outputs]
    held = {each.storage: each.role for each in program.held}
    storages = (program.tensors[place].storage for place in places)
    roles: dict[int, Literal["gradient", "optimizer"]] = {
        storage: "gradient" for storage in storages if held.get(storage, "gradient") == "gradient"
    }
    return roles | {storage: "optimizer" for storage, role in held.items() if role == "optimizer"}


def fp32_storages(program: Program) -> set[int]:
    """Return the storages that are in fp32 whatever the model's dtype: saved statistics, and the counts of steps."""
    if not program.trains:
        return set()
    places = [place for call in program.calls if call.op in _WITH_STATISTICS for place in call.outputs[1:3]]
    steps = (each.storage for each in program.held if each.role == "optimizer" and each.name.endswith(".step"))
    return {*steps, *(program.tensors[place].storage for place in places)}


def as_training_step(graph: Graph, program: Program, held: Sequence[Tensor], gradients: Mapping[str, Tensor]) -> Graph:
    assert graph.recording
    ops = tuple(with_saved_inputs([op for op in graph.ops if isinstance(op, TorchCall)]))
    passes, live = program.micro_batches, tuple(live_bytes(ops, held))
    flops = sum(op.flops for op, call in zip(ops, program.calls, strict=True) if not call.recomputed)
    tokens = _tokens(ops, {each.name for each in program.held if each.role == "input"})
    return replace(
        graph,
        ops=ops,
        counts={op.layer: passes for op in ops if op.layer != OPTIMIZER_LAYER} if passes > 1 else {},
        deployment=replace(graph.deployment, tokens=tokens and passes * tokens),
        recording=replace(graph.recording, live=live, peak_bytes=max(map(sum, live))),
        training=Training(
            program.batch, passes, passes * flops, sum(each.size for each in gradients.values()), gradients
        ),
    )


def with_saved_inputs(ops: Sequence[AnyOp]) -> Iterator[AnyOp]:
    """Give the role `saved` to each activation of the forward pass where the backward pass reads it."""
    forward = {tensor.name for op in ops if op.phase == "forward" for tensor in (*op.inputs, *op.outputs)}

    def marked(tensor: Tensor) -> Tensor:
        return replace(tensor, role="saved") if tensor.name in forward and not tensor.is_cold else tensor

    return (replace(op, inputs=tuple(map(marked, op.inputs))) if op.phase == "backward" else op for op in ops)


def _tokens(ops: Sequence[TorchCall], inputs: set[str]) -> int | None:
    """Count what the first embedding of an input looks up. A model may replace some of the tokens first."""
    for op in ops:
        if isinstance(op, TorchEmbedding) and (indices := op["indices"]).name in inputs:
            return int(indices.size)
        if any(each.name in inputs and each.dtype.is_index for each in op.inputs):
            inputs = inputs | {each.name for each in op.outputs}
    return None
