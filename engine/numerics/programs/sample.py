"""A program's sample makes the same calls on a smaller batch, fewer tokens and a smaller vocabulary."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from engine.base.dtypes import TENSOR_DTYPES
from engine.graph.graph import Graph
from engine.numerics.programs.shortening import shortened
from engine.numerics.sampling import MIN_TOKENS, Budget, aligned
from engine.workload.programs.schema import Program, StridedTensor

_LEAST_BATCH = 2  # an axis of one would broadcast, and hide a tensor that had kept its length


class Sample(NamedTuple):
    program: Program
    sizes: dict[str, int]
    """The dimensions that were cut have their new lengths here."""
    uncut: list[str]
    """These dimensions are too long for the budget, but the program's calls do not let them be cut."""


def sample_program(program: Program, graphs: Sequence[Graph], budget: Budget) -> Sample:
    """`graphs` are the program's at full size. Their FLOPs and activations are taken to shrink as the input does."""
    sample, shape = Sample(program, {}, []), next((each.shape for each in _inputs(program)), ())
    vocabulary, vocab = _vocabulary(program, budget)
    if vocabulary:
        sample = _with_cut(sample, "vocab", vocabulary, vocab)
    logits = {view.shape[axis] for view, axis in vocabulary.items()} if "vocab" in sample.sizes else set()
    ops = [op for graph in graphs for op in graph.ops]
    largest = max(op.output.size for op in ops if not logits.intersection(op.output.shape))
    excess = max(graphs[0].flops / budget.flops, largest / budget.largest_activation)
    if not shape:
        return sample
    has_tokens = len(shape) == 3 or (len(shape) == 2 and TENSOR_DTYPES[_inputs(program)[0].dtype].is_index)
    rows_each = shape[1] if has_tokens else MIN_TOKENS if len(shape) > 2 else 1
    batch = _halved(shape[0], excess, max(_LEAST_BATCH, math.ceil(MIN_TOKENS / rows_each)))
    if batch < shape[0]:
        sample = _with_cut(sample, "batch", _input_axes(sample.program, 0), batch)
    batch = sample.sizes.get("batch", shape[0])
    if has_tokens and (tokens := _halved(shape[1], excess * batch / shape[0], -(-MIN_TOKENS // batch))) < shape[1]:
        sample = _with_cut(sample, "seq_len", _input_axes(sample.program, 1), max(_LEAST_BATCH, tokens))
    return sample


def _halved(length: int, excess: float, least: int) -> int:
    shorter = length
    while shorter > least and excess * shorter > length:
        shorter = max(least, shorter // 2)
    return shorter


def _with_cut(sample: Sample, name: str, axes: dict[StridedTensor, int], length: int) -> Sample:
    """The tables that follow from positions are cut if they can be, since the passes recognise only whole ones."""
    attempts = (True, False) if name == "seq_len" else (False,)
    if shorter := next(filter(None, (shortened(sample.program, axes, length, each) for each in attempts)), None):
        return sample._replace(program=shorter, sizes=sample.sizes | {name: length})
    return sample._replace(uncut=[*sample.uncut, name])


def _inputs(program: Program) -> list[StridedTensor]:
    """Return the first view of each input, which is the one that the module was given."""
    views = {view.storage: view for view in reversed(program.tensors)}
    found = (views.get(each.storage) for each in program.held if each.role == "input")
    return [view for view in found if view and view.shape]


def _input_axes(program: Program, axis: int) -> dict[StridedTensor, int]:
    """Return this axis of every input in which it is as long as in the first."""
    first, *_ = inputs = _inputs(program)
    return {view: axis for view in inputs if view.shape[axis : axis + 1] == (first.shape[axis],)}


def _vocabulary(program: Program, budget: Budget) -> tuple[dict[StridedTensor, int], int]:
    """Return the axis of each parameter that runs over too large a vocabulary, and the length that suits the budget."""
    embeddings = (call for call in program.calls if call.op.startswith("embedding."))
    lookups = ([program.tensors[place] for place in call.tensors_read()] for call in embeddings)
    given = {view.storage for view in _inputs(program)}  # the tokens, which can be drawn from what is left
    tables = [views[0] for views in lookups if views[-1].storage in given]
    table = max(tables, key=lambda view: math.prod(view.shape), default=None)
    if table is None or math.prod(table.shape) <= budget.head_weights:
        return {}, 0
    rows, parameters = table.shape[0], {each.storage for each in program.held if each.role == "parameter"}
    views = {view.storage: view for view in program.tensors if view.storage in parameters and rows in view.shape}
    length = aligned(int(budget.head_weights) // math.prod(table.shape[1:]))
    return {view: view.shape.index(rows) for view in views.values()} if length < rows else {}, length
