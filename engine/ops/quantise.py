"""The op that converts a GEMM's input to a scaled dtype."""

from collections.abc import Iterator, Sequence
from ctypes import c_int
from dataclasses import dataclass

from engine.base.arrays import Array, ArrayLibrary
from engine.base.dtypes import DType
from engine.cuda.launch import Define, Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.op import OutputBlock
from engine.graph.work import Work, streaming_work
from engine.ops.epilogue import bias_length, epilogue_of, epilogue_operands
from engine.ops.rows import RowOp, row_launch


@dataclass(frozen=True, kw_only=True)
class Quantise(RowOp):
    """The output has all of the input, or the rows from `offset` on that the GEMM reads. In float64 it is a copy."""

    kind = "quantise"
    anchor_rank = 1
    supports_pdl = True
    can_store_input = True
    offset: int = 0
    shares_input: bool = False
    """Other ops read the input too. This only keeps such an op apart from a sole reader among a model's equal steps."""

    @property
    def dtype(self) -> DType:
        return self.inputs[0].dtype

    @property
    def is_whole(self) -> bool:
        return self.output.size == self.inputs[0].size

    def elements_read(self) -> tuple[int, ...]:
        return (self.output.size,)

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        if self.is_whole:
            return arrays[0]
        return arrays[0].reshape(-1)[self.offset :][: self.output.size].reshape(self.output.shape)

    def output_blocks(
        self, lib: ArrayLibrary, group: FusionGroup, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[OutputBlock]:
        if self.is_whole:
            return super().output_blocks(lib, group, inputs, outputs)
        return iter([OutputBlock(outputs[0], self.reference(lib, *inputs).astype("float64"), is_quantised=True)])

    def work(self, group: FusionGroup) -> Work:
        return streaming_work(group, "quantise", self.output.shape[-1], **epilogue_of(group.ops).work_fields)

    def launch(self, group: FusionGroup) -> Launch:
        epilogue, (quantised, defines) = epilogue_of(group.ops), quantised_output(group)
        kept = group.operand(self.inputs[0]) if defines["KEEPS_INPUT"] else None
        operands = (Operand(0, self.offset * group.dtype.itemsize), *epilogue_operands(group), kept, *quantised)
        experts = bias_length(group) // (epilogue.halves * self.output.shape[-1])
        return row_launch("quantise", group, operands, (c_int(experts),), **defines, **epilogue.defines)


def quantised_output(group: FusionGroup) -> tuple[tuple[Operand | None, Operand | None], dict[str, Define]]:
    """Return the codes and the scales that the group writes, if any, and the macros of `quantise.cuh`."""
    if not (tensor := group.quantised):
        return (None, None), {}
    defines: dict[str, Define] = {"SCALES": tensor.dtype.scales or "", "KEEPS_INPUT": len(group.ops) - 2 in group.kept}
    return (group.operand(tensor), group.scales_operand(tensor)), defines
