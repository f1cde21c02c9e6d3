"""A variant says so if it expands quantised weights or its cache, since that is slower than not quantising."""

from collections.abc import Iterator

from engine.base.weight_formats import BLOCK_INPUTS
from engine.ops.dequantise import Dequantise
from engine.ops.expand_cache import ExpandCache
from engine.ops.grouped_gemm import GroupedGemm
from engine.plan.steps import Plan

_EXPLAINED = {form.name for form in BLOCK_INPUTS}
"""The graph's own notes say why these are expanded."""


def expansion_notes(plan: Plan) -> Iterator[str]:
    apart = [step.ops[0] for step in plan.steps if step.kind == Dequantise.kind]
    weights = [op for op in apart if isinstance(op, Dequantise)]
    if names := sorted({op.form.name.removesuffix("_weights") for op in weights} - _EXPLAINED):
        yield (
            f"A step expands {' and '.join(names)} weights to 16 bits before their GEMM, which is slower than 16-bit "
            "weights. Only hgemm on Hopper avoids it, for plain int4, int8 and mxfp4, as under best/full."
        )
    expanded = {op.output.name for op in weights}
    if any(isinstance(op, GroupedGemm) and op.inputs[1].name in expanded for op in plan.graph.ops):
        yield (
            "Under uneven routing every expert's weights are expanded, even those of an expert that gets no token. "
            "For a few tokens, experts.routing=balanced is nearer to what a server reads."
        )
    if any(isinstance(op, ExpandCache) for op in apart):
        yield (
            "A step expands the FP8 cache to 16 bits, which is slower than a 16-bit cache. Only our decoding kernel "
            "on Hopper avoids it, under best/full, and that does not run latent attention."
        )
