"""PyTorch as a library, for the calls that stay its own among our ops."""

from typing import TYPE_CHECKING

from engine.backends.backend import Library
from engine.base.errors import MachineError
from engine.cuda.launch import Kernel
from engine.graph.fusion_group import FusionGroup

if TYPE_CHECKING:
    from engine.cuda.context import GpuContext


class Torch(Library):
    def __init__(self, context: "GpuContext") -> None:
        self._context = context

    def candidates(self, group: FusionGroup) -> list[Kernel]:
        raise MachineError(f"{group.name} stays PyTorch's, and is measured only under torch/eager; predict the others")
