"""This finds the tensors that are on their way into a weight's gradient, and so do not grow with the batch."""

from collections.abc import Sequence

from engine.graph.fusion_group import FusionGroup
from engine.graph.op import Op

_SIZE_KEEPING_KINDS = ("pointwise", "copy")


def gradient_terms(ops: Sequence[Op]) -> set[str]:
    """Return the names of the tensors that are only added, scaled or copied to become a weight's gradient."""
    terms: set[str] = set()
    for op in reversed(ops):
        is_term = op.output.role == "gradient" or op.output.name in terms
        if is_term and op.phase == "backward" and FusionGroup((op,)).kind in _SIZE_KEEPING_KINDS:
            terms.update(tensor.name for tensor in op.inputs if tensor.size == op.output.size)
    return terms
