"""An op's `grad` adds its part of the backward pass through this protocol."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from engine.base.dtypes import DType
from engine.graph.tensor import Shape, Tensor

if TYPE_CHECKING:
    from engine.graph.op import Op


class Rotation(NamedTuple):
    """RoPE has turned so many pairs of a placement's columns, from `first` on, by the position along an axis."""

    first: int
    pairs: int
    position_axis: int


@dataclass(frozen=True)
class Placement:
    """A placement matches a view of one tensor, the source, with a view of another. The last axis is dense in both.

    The source is summed along any axis that has no stride in the other.
    """

    shape: Shape
    strides: Shape
    offset: int
    source_strides: Shape
    source_offset: int = 0
    rotation: Rotation | None = None


class Gradients(Protocol):
    def wants(self, tensor: Tensor) -> bool:
        """Tell whether the tensor is a trained weight, or depends on one."""

    def saved(self, tensor: Tensor) -> Tensor:
        """Return a tensor of the forward pass, or its equal if that is computed again."""

    def producer(self, tensor: Tensor) -> "Op": ...

    def reader(self, tensor: Tensor) -> "Op":
        """Return the first op of the forward pass that reads the tensor."""

    def tensor(self, suffix: str, shape: Shape, dtype: DType | None = None) -> Tensor:
        """Return a new tensor, which is named after the op that is being differentiated."""

    def add(self, op: type["Op"], suffix: str, inputs: tuple[Tensor, ...], shape: Shape, **fields: Any) -> Tensor: ...

    def repeat(self, op: "Op", name: str = "") -> Tensor:
        """Add an op of the forward pass again, under this name or else one made from its own."""

    def give(self, tensor: Tensor, gradient: Tensor) -> None:
        """Add a term to the tensor's gradient, if that is wanted."""

    def give_part(self, tensor: Tensor, source: Tensor, placement: Placement, angles: Tensor | None = None) -> None:
        """Add a term to a part of the tensor's gradient, if that is wanted."""

    def update(self, weight: Tensor, add_to: Callable[[Tensor | None], Tensor]) -> None:
        """Let a function add to a weight's gradient where it lies. It gets None if there is none yet."""
