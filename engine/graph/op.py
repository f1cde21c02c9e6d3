"""An op has a shape, a float64 reference, a gradient, its work for the simulator, and a launch. See `engine.ops`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from engine.base.arrays import Array, ArrayLibrary
from engine.base.dtypes import FULL_SUMS, DType
from engine.base.errors import MachineError
from engine.cuda.launch import Launch, Recipe
from engine.graph.tensor import Shape, Tensor

if TYPE_CHECKING:
    from engine.graph.fusion_group import FusionGroup
    from engine.graph.gradients import Gradients
    from engine.graph.work import Work

Phase = Literal["forward", "backward", "optimizer"]


class OutputBlock(NamedTuple):
    """A part of what a kernel stored stands beside its float64 reference."""

    stored: Array
    reference: Array
    sum_size: float = 0.0
    """The sums behind the block typically have this size."""
    is_quantised: bool = False
    dtype: DType | None = None
    """The block is computed and stored in this dtype, although the group's others are narrower."""


@dataclass(frozen=True, kw_only=True)
class Op:
    """Each default here is safe for any op. A part that has no safe default refuses the op by name."""

    kind: ClassVar[str]
    anchor_rank: ClassVar[int] = 0
    """The op of the highest rank in a fusion group is its anchor, whose kernel computes the others too."""
    supports_pdl: ClassVar[bool] = False
    """The op's kernel waits for earlier kernels itself, so it suits programmatic dependent launch."""
    is_prologue: ClassVar[bool] = False
    """The op prepares an operand of the next, which gives a group that has both its name and kind."""
    reads_strided: ClassVar[bool] = False
    is_checked: ClassVar[bool] = True
    """An op is not checked against its reference only if the library that runs it is also what defines it."""
    is_checked_whole: ClassVar[bool] = True
    """`output_blocks` holds all of the op's operands in float64 at once."""
    is_launched: ClassVar[bool] = True
    """An op that passes tensors between ranks is a step too, but no pass launches it."""
    backend: ClassVar[str | None] = None
    """Only this backend can run the op, whichever one a variant has."""

    name: str = field(compare=False)
    layer: str = field(compare=False)
    phase: Phase = field(default="forward", compare=False)
    fused_name: str = field(default="", compare=False)
    """A group of several ops that starts with this one has this name, where the op's own would mislead."""
    inputs: tuple[Tensor, ...]
    output: Tensor
    side_outputs: tuple[Tensor, ...] = ()
    """These are stored even where the output only feeds the next op of a fused kernel."""

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        """Return the output's shape for these inputs and these values of the op's own fields."""
        raise cls._lacks("shape")

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        """Compute the op in the precision of its first input."""
        raise self._lacks("reference")

    def references(self, lib: ArrayLibrary, values: Mapping[str, Array]) -> Sequence[Array]:
        """Compute all of the op's `outputs`, given the values of its inputs' bases by name."""
        return self.all_references(lib, *(tensor.select(lib, values[tensor.name]) for tensor in self.inputs))

    def all_references(self, lib: ArrayLibrary, *arrays: Array) -> Sequence[Array]:
        """Compute the output and then the side outputs."""
        return [self.reference(lib, *arrays)]

    def grad(self, back: "Gradients", gradient: Tensor) -> None:
        """Add the ops that turn the gradient of the output into those of the inputs."""
        raise self._lacks("grad")

    def saving(self) -> Self:
        """Return the op in the form that leaves what its `grad` reads."""
        return self

    def recomputed(self, back: "Gradients") -> Tensor | None:
        """Add the ops that compute the output again, if it is never saved for the backward pass."""
        return None

    def work(self, group: "FusionGroup") -> "Work":
        """Describe the group, whose anchor this op is, to the simulator."""
        raise self._lacks("work")

    def launch(self, group: "FusionGroup") -> Launch:
        """Return the launch that runs the group, whose anchor this op is, where no backend does."""
        raise self._lacks("launch")

    def recipe(self, group: "FusionGroup") -> Recipe:
        """Return all of the group's launches. Most ops need only one."""
        return Recipe((self.launch(group),))

    @classmethod
    def _lacks(cls, part: str) -> MachineError:
        return MachineError(f"the op {cls.__name__} has no {part}")

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """Return all that the op writes, with `output` first."""
        return self.output, *self.side_outputs

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        inputs, sides = (tuple(map(change, each)) for each in (self.inputs, self.side_outputs))
        return replace(self, inputs=inputs, output=change(self.output), side_outputs=sides)

    @property
    def label(self) -> str:
        """Return the op's name among a stored step's `ops`."""
        return self.kind

    @property
    def dtype(self) -> DType:
        """Return the dtype that the op computes in."""
        return self.output.dtype

    @property
    def flops(self) -> int:
        """Return the FLOPs of the op's matrix products."""
        return 0

    @property
    def depth(self) -> int:
        """Return the number of products that are summed into one element of the output."""
        return 0

    @property
    def accumulation(self) -> str:
        return FULL_SUMS

    def elements_read(self) -> tuple[int, ...]:
        """Return the least that the op must read of each input."""
        return tuple(tensor.size for tensor in self.inputs)

    @property
    def elements_written(self) -> int:
        return self.output.size

    def written(self, output: Array) -> Array:
        """Return the part of the output that the op writes."""
        return output

    @property
    def overwritten(self) -> int | None:
        """Return the place of an input that the op always updates where it lies."""
        return None

    @property
    def overwrites(self) -> Mapping[int, int]:
        """Map the place of each output that always lies where an input does to the place of that input."""
        return {} if self.overwritten is None else {0: self.overwritten}

    def bytes_read_twice(self, group: "FusionGroup") -> int:
        """Return what several ops of the group, whose anchor this op is, read where its kernel reads it once."""
        return 0

    def with_views_absorbed(self) -> Self:
        """Return an op that reads the bases of strided inputs in place, as far as it can. The others get copied."""
        return self

    @property
    def can_store_input(self) -> bool:
        """Tell whether, once fused with its producer, the op's kernel can still store what that produced."""
        return False

    def can_use_pdl(self) -> bool:
        return self.supports_pdl

    def can_run_in_place(self, group: "FusionGroup") -> bool:
        """Tell whether the anchor's kernel may be given its first input as its output."""
        return False

    def group_kind(self, group: "FusionGroup") -> str:
        return group.lead.kind

    def useful_flops(self, group: "FusionGroup") -> int:
        return group.flops

    def output_blocks(
        self, lib: ArrayLibrary, group: "FusionGroup", inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[OutputBlock]:
        """Yield every part of the outputs of the group, whose anchor this op is, beside its reference."""
        values = {
            tensor.name: array if tensor.dtype.is_index else array.astype("float64")
            for tensor, array in zip(group.inputs, inputs, strict=True)
        }
        evaluate(lib, group.ops, values)
        for tensor, array in zip(group.outputs, outputs, strict=True):
            yield OutputBlock(array, values[tensor.name], is_quantised=bool(tensor.dtype.scales))


def evaluate(lib: ArrayLibrary, ops: Sequence[Op], values: dict[str, Array]) -> None:
    """Add each op's outputs to `values`, which holds the ops' other inputs by name."""
    for op in ops:
        values.update(zip((tensor.name for tensor in op.outputs), op.references(lib, values), strict=True))
