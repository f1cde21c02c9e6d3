"""This pass gives some of a graph's linear layers a low-rank adapter."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from engine.base.arrays import Layout
from engine.base.errors import InputError, suggest
from engine.base.training_fields import Lora
from engine.base.values import shown
from engine.graph.op import Op
from engine.graph.tensor import Tensor
from engine.ops.bias import Bias
from engine.ops.builder import SMALL_PARAMETER_STD
from engine.ops.gemm import Gemm, linear_gemms
from engine.ops.residual import Residual
from engine.passes.recompute import is_in_block


def with_adapters(ops: Sequence[Op], lora: Lora, model_name: str) -> tuple[list[Op], list[Tensor]]:
    """Return the ops, and the adapters' weights. An adapter's GEMMs come first, so that its sum can be an epilogue."""
    targets = _targets(linear_gemms(ops), lora, model_name)
    result: list[Op] = []
    weights: list[Tensor] = []
    sums: dict[str, Tensor] = {}
    waiting: Gemm | None = None
    for op, following in zip(ops, (*ops[1:], None), strict=True):
        if any(tensor.name in sums for tensor in op.inputs):
            op = replace(op, inputs=tuple(sums.get(tensor.name, tensor) for tensor in op.inputs))
        if isinstance(op, Gemm) and op.name in targets:
            result += (adapter := list(_adapter(op, lora.rank)))
            weights += (each.inputs[1] for each in adapter)
            waiting = adapter[-1]
        result.append(op)
        if waiting and not isinstance(following, Bias):
            total = sums[op.output.name] = replace(op.output, name=waiting.name.replace("lora_b", "lora_sum"))
            result.append(Residual(name=total.name, layer=op.layer, inputs=(op.output, waiting.output), output=total))
            waiting = None
    return result, weights


def _targets(gemms: Sequence[Gemm], lora: Lora, model_name: str) -> set[str]:
    """All of a layer's experts go by one name."""
    names = {op.name: op.experts or op.name for op in gemms}
    found = set() if lora.targets else {op.name for op in gemms if is_in_block(op)}
    for pattern in lora.targets or ():
        matches = {name for name, known in names.items() if Lora.matches(pattern, known)}
        if not matches:
            endings = dict.fromkeys(name.partition(".")[2] for name in names.values())
            raise InputError(
                f"{model_name}: lora.targets has {shown(pattern)}, which names no linear layer's GEMM; "
                f"{suggest(pattern, endings, most=8)}"
            )
        found |= matches
    if not found:
        raise InputError(f"{model_name}: lora has no linear layer in the blocks to adapt; name some in lora.targets")
    return found


def _adapter(gemm: Gemm, rank: int) -> Iterator[Gemm]:
    """A real adapter starts with B at zero, which would hide any kernel that gets it wrong."""
    batch, dtype, (down, up) = gemm.batch, gemm.output.dtype, (f"{gemm.name}.lora_{part}" for part in "ab")

    def matrices(rows: int, cols: int) -> Layout:
        return Layout(cols, rows * cols if batch > 1 else 0)

    a = Tensor(f"{down}.weight", (batch * rank, gemm.k), dtype, is_weight=True, std=gemm.k**-0.5)
    b = Tensor(f"{up}.weight", (batch * gemm.n, rank), dtype, is_weight=True, std=SMALL_PARAMETER_STD)
    narrow, layout = Tensor(down, (batch * gemm.m, rank), dtype), matrices(gemm.m, rank)
    plain = replace(gemm, experts=None)
    yield replace(
        plain, name=down, inputs=(gemm.inputs[0], a), output=narrow, n=rank, w=matrices(rank, gemm.k), y=layout
    )
    wide = replace(gemm.output, name=up)
    yield replace(plain, name=up, inputs=(narrow, b), output=wide, k=rank, x=layout, w=matrices(gemm.n, rank))
