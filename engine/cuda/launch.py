"""These classes describe a kernel's launch as data, and need no CUDA."""

from collections.abc import Callable, Sequence
from ctypes import Array, c_float, c_int, c_longlong, c_uint
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from engine.base.arrays import Layout

Define = int | bool | str

Grid = Literal["whole", "resident", "even waves"]
"""The grid says how many of its blocks a launch starts. A kernel that loops over its tiles needs only as many as the
GPU holds at once, or the fewest that finish in as many waves, which each cover a more regular patch of the output."""

Pointers = Sequence[int]
"""These are the addresses of a fusion group's inputs, of its outputs, and of the scales of any that are quantised."""

SCRATCH = -1
"""A recipe's scratch memory follows the other pointers."""


@dataclass(frozen=True)
class KernelSource:
    """A source is a `.cu` file with values for its macros. Its entry point is `gemmscope_` and the file's name."""

    folder: Path
    """The file's path and its includes are relative to this folder. It can also include those in `cuda/include`."""
    path: str
    defines: tuple[tuple[str, Define], ...]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def file(self) -> Path:
        return self.folder / f"{self.path}.cu"


class Operand(NamedTuple):
    """A pointer argument is a place among the `Pointers`, and an offset in bytes from there."""

    place: int
    offset: int = 0


def address(pointers: Pointers, operand: Operand | None) -> int:
    return 0 if operand is None else pointers[operand.place] + operand.offset


class Addresses(NamedTuple):
    """This argument is a struct of pointers."""

    operands: tuple[Operand | None, ...]


class TensorMap(NamedTuple):
    """A tensor map describes a batch of 16-bit matrices to TMA. The kernel does not use one that has no operand."""

    operand: Operand | None
    shape: tuple[int, int, int]
    layout: Layout
    box: tuple[int, int]
    """One copy moves this many lines of this many elements. The swizzle is as wide as a line."""


Argument: TypeAlias = (
    "Operand | Addresses | TensorMap | c_int | c_longlong | c_float | Array[c_uint] | Array[c_longlong] | None"
)


@dataclass(frozen=True, eq=False)
class Launch:
    source: KernelSource
    blocks: int
    threads: int
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    cluster: int = 1
    grid: Grid = "whole"
    uses_pdl: bool = False
    """Under programmatic dependent launch the kernel itself waits for earlier ones. See `dependent_launch.cuh`."""

    def with_defines(self, **changed: Define) -> Self:
        return replace(self, source=replace(self.source, defines=tuple((dict(self.source.defines) | changed).items())))


@dataclass(frozen=True)
class Recipe:
    """A recipe has the launches that together run a fusion group."""

    launches: tuple[Launch, ...]
    scratch_bytes: int = 0


@dataclass(frozen=True)
class Kernel:
    """A kernel is one way to run a fusion group. It enqueues on CuPy's current stream, and can be captured once it has
    run."""

    name: str
    launch: Callable[[Pointers], None]
    launch_anywhere: Callable[[Pointers], Sequence[Any]] | None = None
    """A library that allocates its own outputs must copy them in `launch`. This returns them where it left them."""
    prepare: Callable[[Pointers], object] = lambda pointers: None
    """A capture must call this beforehand, for any addresses that the kernel has not yet run on."""

    def launch_to_time(self, pointers: Pointers) -> None:
        """Launch only what a forward pass would, for a caller that does not read the outputs."""
        (self.launch_anywhere or self.launch)(pointers)


class LaunchRefusedError(RuntimeError):
    """A library has proposed a kernel, and then declines to launch it. Another candidate may still run."""
