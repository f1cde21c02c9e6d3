"""A bias, an activation and a residual make up an epilogue. They run in a GEMM, or together in one kernel."""

import math
from collections.abc import Sequence
from ctypes import c_int, c_longlong
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from engine.cuda.launch import Define, Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.op import Op
from engine.graph.tensor import Tensor
from engine.graph.work import Work, streaming_work
from engine.ops import KERNELS
from engine.ops.rows import RowOp

GatePart = Literal["whole", "activate", "multiply"]

_THREADS = 256


@dataclass(frozen=True)
class Epilogue:
    """A kernel applies the bias first, and then the activation with the residual on one side of it."""

    bias: bool = False
    activation: str | None = None
    residual: Literal["before", "after"] | None = None
    halves: int = 1
    """This many columns go into one of the output. It is two under a gate."""
    gate_part: GatePart = "whole"

    @property
    def defines(self) -> dict[str, Define]:
        """Return the macros of `epilogue.cuh`."""
        return {"BIAS": self.bias, "ACTIVATION": self.activation or "none", "RESIDUAL": self.residual or "none"}

    @property
    def work_fields(self) -> dict[str, Any]:
        return {"bias": int(self.bias), "residual": int(bool(self.residual)), "function": self.activation or ""}


class EpilogueOp(RowOp):
    kind = "pointwise"
    supports_pdl = True
    stage: ClassVar[Literal["bias", "activation", "residual"]]

    def can_extend(self, epilogue: Epilogue) -> bool:
        """Tell whether a kernel can apply this op after the epilogue."""
        raise NotImplementedError

    def extend(self, epilogue: Epilogue) -> Epilogue:
        raise NotImplementedError

    @property
    def label(self) -> str:
        return self.stage

    def can_run_in_place(self, group: FusionGroup) -> bool:
        return epilogue_of(group.ops).halves == 1

    def work(self, group: FusionGroup) -> Work:
        epilogue = epilogue_of(group.ops)
        kernel = "gate" if epilogue.halves > 1 else "pointwise"
        return streaming_work(group, kernel, self.output.shape[-1], **epilogue.work_fields)

    def launch(self, group: FusionGroup) -> Launch:
        epilogue = epilogue_of(group.ops)
        return _gate_launch(group, epilogue) if epilogue.halves > 1 else _pointwise_launch(group, epilogue)


def epilogue_of(ops: Sequence[Op]) -> Epilogue:
    epilogue = _NO_EPILOGUE
    for op in ops:
        if isinstance(op, EpilogueOp):
            epilogue = op.extend(epilogue)
    return epilogue


_NO_EPILOGUE = Epilogue()


def epilogue_tensors(group: FusionGroup) -> tuple[Tensor | None, Tensor | None]:
    """Return the bias and the residual. Either input of a sum may be the one that comes from memory."""
    computed, found = {op.output.name for op in group.ops}, {}
    for op in group.ops:
        if isinstance(op, EpilogueOp):
            found[op.stage] = op.inputs[0] if op.inputs[-1].name in computed else op.inputs[-1]
    return found.get("bias"), found.get("residual")


def epilogue_operands(group: FusionGroup) -> tuple[Operand | None, Operand | None]:
    bias, residual = epilogue_tensors(group)
    return group.operand(bias), group.operand(residual)


def bias_length(group: FusionGroup) -> int:
    """Return the length of the bias, or without one that of a row of the first input."""
    bias, _ = epilogue_tensors(group)
    return bias.size if bias else group.ops[0].inputs[0].shape[-1]


def _written(group: FusionGroup) -> tuple[Operand | None, Operand | None]:
    """Return the result, and what is stored beside it for a backward pass."""
    result = group.ops[-1].output
    return group.operand(result), group.operand(next((each for each in group.outputs if each is not result), None))


def _pointwise_launch(group: FusionGroup, epilogue: Epilogue) -> Launch:
    size, cols, vector, per_thread = group.outputs[0].size, bias_length(group), group.dtype.per_vector, 2
    arguments = (Operand(0), *epilogue_operands(group), *_written(group), c_longlong(size), c_int(cols))
    return group.launch(
        KERNELS, "pointwise", math.ceil(size / (_THREADS * per_thread * vector)), _THREADS, arguments,
        PER_THREAD=per_thread, RAGGED=epilogue.bias and cols % vector != 0, **epilogue.defines,
        KEEPS_INPUT=bool(group.kept), MASKS=group.outputs[-1].dtype.is_index,
    )  # fmt: skip


def _gate_launch(group: FusionGroup, epilogue: Epilogue) -> Launch:
    size, cols, part = group.ops[-1].output.size, group.ops[-1].output.shape[-1], epilogue.gate_part
    x, activated = (Operand(1), Operand(0)) if part == "multiply" else (Operand(0), None)
    sizes = (c_longlong(size), c_int(cols), c_int(bias_length(group) // (2 * cols)))
    run = group.run_length(cols)
    return group.launch(
        KERNELS, "gate", math.ceil(size / (_THREADS * run)), _THREADS,
        (x, activated, *epilogue_operands(group), *_written(group), *sizes),
        RUN=run, ACTIVATES=part != "multiply", MULTIPLIES=part != "activate", KEEPS_INPUT=bool(group.kept),
        **epilogue.defines,
    )  # fmt: skip
