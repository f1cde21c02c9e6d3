"""A batch of GEMMs has one stride, so heads that lie [sequence, position, head] are copied on both sides of it.

Fused attention reads and writes them where they lie, and these copies then vanish into it.
"""

from dataclasses import dataclass

from engine.ops.elementwise import Elementwise, Node


@dataclass(frozen=True, kw_only=True)
class SplitHeads(Elementwise):
    """The input is a view of [sequence, head, position, width]."""

    nodes: tuple[Node, ...] = ()

    @property
    def label(self) -> str:
        return "split_heads"


@dataclass(frozen=True, kw_only=True)
class JoinHeads(Elementwise):
    """The input is all of attention's [sequence, head, position, width], viewed with its axes in this `order`."""

    nodes: tuple[Node, ...] = ()
    order: tuple[int, ...]

    @property
    def label(self) -> str:
        return "merge_heads"
