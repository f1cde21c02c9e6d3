"""The op of one call of an ATen operator, which only PyTorch can run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from engine.base.arrays import Array, ArrayLibrary
from engine.base.dtypes import DType
from engine.graph.fusion_group import FusionGroup
from engine.graph.op import Op
from engine.graph.tensor import Tensor
from engine.graph.work import Work, group_work

_RANDOM = ("rand", "normal", "uniform", "bernoulli", "multinomial", "exponential", "poisson", "native_dropout")


class Input(NamedTuple):
    """An argument that is a tensor has its place among the op's inputs."""

    place: int


@dataclass(frozen=True, kw_only=True)
class TorchCall(Op):
    """A call's inputs are its tensor arguments, and its outputs the whole storages that its `results` lie in.

    A subclass knows the kernels of the operators in its `names`. This class stands for any other, and prices it by its
    bytes.
    """

    kind = "torch"
    backend: ClassVar[str] = "torch"
    reads_strided = True
    is_checked = is_checked_whole = False
    names: ClassVar[tuple[str, ...]] = ()
    family: ClassVar[str] = "other"
    """A step of this op has this kind."""
    updates_several: ClassVar[bool] = False
    """The call updates weights or states where they lie, and no later call reads what they were."""

    target: str
    """The operator and its overload, as in `addmm.default`."""
    arguments: tuple[tuple[str, Any], ...]
    results: tuple[Tensor, ...]
    updates: tuple[int | None, ...]
    """Each result that lies in an input's storage has the place of that input here."""
    training: int = 0
    """This is as in `Work`."""
    module: str = field(default="", compare=False)
    frees: tuple[str, ...] = field(default=(), compare=False)
    """PyTorch releases these tensors between this call and the next."""
    views: int = field(default=0, compare=False)
    modules: int = field(default=0, compare=False)
    """The host makes so many views, and calls so many modules, between the call before and this one."""

    def __getitem__(self, name: str) -> Any:
        """Return an argument, with tensors in the place of `Input`s, or None if it was not given."""
        return self._resolved(dict(self.arguments).get(name))

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, Input):
            return self.inputs[value.place]
        return tuple(map(self._resolved, value)) if isinstance(value, tuple) else value

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple({each.name: each.base for each in self.results}.values())

    @property
    def result(self) -> Tensor:
        return self.results[0]

    @property
    def label(self) -> str:
        return self.target.partition(".")[0]

    @property
    def operator(self) -> str:
        return operator_of(self.target)

    @property
    def is_random(self) -> bool:
        return self.operator.startswith(_RANDOM) or bool(self["dropout_p"])

    @property
    def dtype(self) -> DType:
        """Return the dtype of the first floating-point operand, or else that of the result."""
        return next((each.dtype for each in self.inputs if not each.dtype.is_index), self.result.dtype)

    @property
    def overwritten(self) -> int | None:
        return self.updates[0]

    @property
    def overwrites(self) -> Mapping[int, int]:
        if not self.updates_several:
            return super().overwrites
        sources = dict(zip((each.name for each in self.results), self.updates, strict=True)).values()
        return {place: source for place, source in enumerate(sources) if source is not None}

    @property
    def workspace_bytes(self) -> int:
        """Return what PyTorch allocates for the call beside its results, and frees before it returns."""
        return 0

    def elements_read(self) -> tuple[int, ...]:
        """A view that is given twice is read once."""
        firsts = {(each.name, each): place for place, each in reversed(list(enumerate(self.inputs)))}
        return tuple(
            distinct_elements(each) if firsts[each.name, each] == place else 0 for place, each in enumerate(self.inputs)
        )

    @property
    def elements_written(self) -> int:
        return sum(each.nbytes for each in self.results) // self.output.dtype.itemsize

    def references(self, lib: ArrayLibrary, values: Mapping[str, Array]) -> Sequence[Array]:
        from engine.ops.aten.invoke import on_arrays

        return on_arrays(self, lib, values)

    def group_kind(self, group: FusionGroup) -> str:
        return self.family

    def work(self, group: FusionGroup) -> Work:
        return self.described(group, "other", 1, max(each.size for each in self.results))

    def described(self, group: FusionGroup, kernel: str, m: int, n: int, /, **fields: Any) -> Work:
        fields |= {"in_place": int(self.overwritten is not None), "eager": 1, "training": self.training}
        return group_work(group, f"torch_{kernel}", max(1, m), max(1, n), **fields)


def operator_of(target: str) -> str:
    """Return the operator's name, without its overload or the underscore of its in-place form."""
    name = target.partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def distinct_elements(tensor: Tensor) -> int:
    """Count a view's elements, with those that it broadcasts or overlaps counted once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride)
    return min(math.prod(sizes), tensor.base.size)


def memory_order(tensor: Tensor) -> list[int]:
    """Return the axes that are longer than one, from the outermost in memory to the innermost."""
    strides = tensor.strides
    return sorted((axis for axis, size in enumerate(tensor.shape) if size > 1), key=lambda axis: -strides[axis])


def is_channels_last(tensor: Tensor) -> bool:
    """Tell whether the second axis of an image is the innermost in memory, although others follow it."""
    order = memory_order(tensor)
    return len(tensor.shape) > 3 and order[-1:] == [1] and max(order) > 1


def alignment(*tensors: Tensor) -> int:
    """Return the bytes, up to 16, that the start of every run of the tensors' adjacent elements is a multiple of."""
    found = 16
    for tensor in tensors:
        steps = (stride for size, stride in zip(tensor.shape, tensor.strides, strict=True) if size > 1 and stride > 1)
        found = math.gcd(found, tensor.dtype.itemsize * math.gcd(tensor.offset, *steps))
    return found
