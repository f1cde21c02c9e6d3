"""This pass gives a graph's linear layers the dtypes and the accumulation that a workload asks for."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import translate

from engine.base.dtypes import ACCUMULATIONS, DTYPES, FULL_SUMS, DType
from engine.base.errors import InputError, suggest
from engine.base.training_fields import TrainableFields
from engine.base.values import shown
from engine.graph.graph import Graph, Precision
from engine.graph.op import Op
from engine.graph.tensor import Tensor
from engine.ops.gemm import Gemm, linear_gemms
from engine.ops.quantise import Quantise
from engine.workload.models import plain_graph
from engine.workload.schema import GemmList, Workload, has_lm_head
from engine.workload.transformer import LM_HEAD

_FP8_K, _FP8_N = 16, 8  # 16 bytes of an operand, and of the output
_HEAD_STAYS = "serving stacks leave the LM head in 16 bits; name it in step_dtypes to quantise it"


def decompose(workload: Workload) -> Graph:
    return with_precision(plain_graph(workload), workload)


def with_precision(plain: Graph, workload: Workload, full: Graph | None = None) -> Graph:
    """A sample of a `full` graph keeps that one's refusals, which its own smaller shapes might escape.

    A program's calls become our ops first, and a described model's forward pass becomes any training step.
    """
    if plain.recording:
        from engine.passes.recognition import recognised  # no other workload need wait for its many modules

        plain = recognised(plain)
    elif isinstance(workload, TrainableFields) and workload.trains:
        from engine.passes.training import training_step

        plain = training_step(plain, workload)
    rows = workload.gemms if isinstance(workload, GemmList) else ()
    asked = {row.dtype or workload.dtype for row in rows} or {workload.dtype}
    if not (workload.step_dtypes or workload.accumulate != FULL_SUMS or any(DTYPES[name].scales for name in asked)):
        return plain
    gemms, named = linear_gemms([*plain.ops, *plain.deployment.idle_ops]), {}
    if rows:
        wanted = {op.name: DTYPES[row.dtype or workload.dtype] for op, row in zip(gemms, rows, strict=True)}
    else:
        named = _named_dtypes(gemms, workload)
        wanted = {op.name: named.get(op.experts or op.name, DTYPES[workload.dtype]) for op in gemms}
        asked |= {dtype.name for dtype in wanted.values()}
    refusals = {op.name: reason for op in gemms if (reason := fp8_refusal(op, wanted[op.name]))}
    readers = Counter(tensor.name for op in plain.ops for tensor in op.inputs if tensor.is_weight)
    for op in gemms:
        if wanted[op.name].scales and (op.inputs[1].view or readers[op.inputs[1].name] > 1):
            refusals.setdefault(op.name, "its weight is a view, or another op reads it too")
    if DTYPES[workload.dtype].scales:
        others = (op for op in plain.ops if isinstance(op, Gemm) and op.inputs[1].is_weight and op.name not in wanted)
        refusals |= {op.name: "it is a part of attention" for op in others}
        if has_lm_head(workload) and LM_HEAD not in named:
            refusals.setdefault(LM_HEAD, _HEAD_STAYS)
    refusals |= full.precision.refusals if full and full.precision else {}
    dtypes = {op.name: op.dtype if op.name in refusals else wanted[op.name] for op in gemms}
    precision = Precision(plain, asked.pop() if len(asked) == 1 else "mixed", workload.accumulate, refusals)
    ops = _marked_shared(list(_retyped(plain.ops, dtypes, workload.accumulate)))
    idle_ops = list(_retyped(plain.deployment.idle_ops, dtypes, workload.accumulate))
    deployment = replace(plain.deployment, idle_ops=idle_ops)
    # cuDNN's convolutions would be in another precision than the GEMMs that they are compared with.
    return replace(plain, ops=tuple(ops), deployment=deployment, convolutions=(), precision=precision)


def fp8_refusal(gemm: Gemm, dtype: DType) -> str | None:
    """Say why cuBLASLt cannot run the GEMM in this dtype, if that is FP8."""
    if not dtype.scales:
        return None
    if gemm.k % _FP8_K:
        return f"FP8 needs k ({gemm.k}) to be a multiple of {_FP8_K}"
    if gemm.n % _FP8_N:
        return f"FP8 needs n ({gemm.n}) to be a multiple of {_FP8_N}"
    if gemm.backend:
        return "FP8 takes no array of pointers"
    if gemm.trans_x or gemm.trans_w:
        return "FP8 takes no transposed operand"
    if dtype.scales == "row" and (gemm.batch > 1 or gemm.experts):
        return "cuBLASLt has no row scales for a batch of GEMMs"
    return None


def _named_dtypes(gemms: Sequence[Gemm], model: Workload) -> dict[str, DType]:
    """Return the dtype of each GEMM that `step_dtypes` names. All of a layer's experts go by one name.

    A packed GEMM also goes by the name of each of its parts.
    """
    known = dict.fromkeys(op.experts or op.name for op in gemms)
    packed_into = {part: op.name for op in gemms for part in op.packs}
    known |= dict.fromkeys(packed_into)
    named: dict[str, DType] = {}
    for pattern, dtype in model.step_dtypes or ():
        names = [pattern] if pattern in known else list(filter(re.compile(translate(pattern)).match, known))
        if not names:
            raise InputError(
                f"{model.name}: step_dtypes has {shown(pattern)}, which names no linear layer's GEMM; "
                f"{suggest(pattern, known, most=6)}"
            )
        named |= dict.fromkeys((packed_into.get(name, name) for name in names), DTYPES[dtype])
    return named


def _retyped(ops: Iterable[Op], dtypes: Mapping[str, DType], accumulate: str) -> Iterator[Op]:
    """An input is quantised just before the first GEMM that needs it so."""
    quantised: dict[tuple[str, Quantise], Quantise] = {}
    for op in ops:
        if not isinstance(op, Gemm) or op.name not in dtypes:
            yield op
            continue
        (x, w), layout, dtype = op.inputs, op.x, dtypes[op.name]
        if dtype.scales:
            own = _quantise(op, dtype)
            if (shared := quantised.setdefault((x.name, own), own)) is own:
                yield own
            x, layout = shared.output, layout._replace(offset=layout.offset - own.offset)
        sums = accumulate if dtype in ACCUMULATIONS[accumulate] else FULL_SUMS
        yield replace(op, inputs=(x, replace(w, dtype=dtype)), x=layout, accumulate=sums)


def _quantise(gemm: Gemm, dtype: DType) -> Quantise:
    x, name = gemm.inputs[0], f"{gemm.name}.quantise"
    is_part = gemm.batch == 1 and gemm.x.ld == gemm.k and gemm.m * gemm.k < x.size
    shape = (gemm.m, gemm.k) if is_part else x.shape
    output = Tensor(name, shape, dtype, mean=x.mean, std=x.std, is_rectified=x.is_rectified)
    return Quantise(name=name, layer=gemm.layer, inputs=(x,), output=output, offset=gemm.x.offset if is_part else 0)


def _marked_shared(ops: Sequence[Op]) -> Iterator[Op]:
    readers = Counter(tensor.name for op in ops for tensor in op.inputs)
    for op in ops:
        yield replace(op, shares_input=True) if isinstance(op, Quantise) and readers[op.inputs[0].name] > 1 else op
