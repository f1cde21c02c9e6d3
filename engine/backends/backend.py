"""The protocol of a backend: what it can run, which needs no GPU, and the library that launches its kernels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

from engine.base.dtypes import DType
from engine.cuda.launch import Kernel, Recipe
from engine.graph.fusion_group import FusionGroup
from engine.graph.op import Op
from engine.ops.activation import Activation
from engine.ops.activation_grad import ActivationGrad
from engine.ops.dequantise import fused_dequantise
from engine.ops.epilogue import EpilogueOp
from engine.ops.training_epilogue import ABILITIES, TrainingEpilogue

if TYPE_CHECKING:
    from engine.cuda.context import GpuContext


class Library(ABC):
    """A library is a backend that is open on one GPU."""

    @abstractmethod
    def candidates(self, group: FusionGroup) -> list[Kernel]:
        """Return the kernels to race, the likeliest first, or none if the library refuses the group."""

    def why_none(self, group: FusionGroup) -> str:
        """Say why the group has no candidates."""
        return "the backend has no kernel for this shape with it"

    def recipes(self, group: FusionGroup) -> dict[str, Recipe]:
        """Return the candidates that are compiled from `.cu` files, by name, so that many can be compiled at once."""
        return {}

    def remember(self, group: FusionGroup, winner: str) -> None:  # noqa: B027 - most libraries keep nothing
        """Learn which candidate won its race and was right."""

    def close(self) -> None:  # noqa: B027
        """Release the library's handles."""


@dataclass(frozen=True)
class Backend:
    name: str
    title: str
    dtypes: tuple[str, ...]
    min_capability: int
    default_fusion: str = "epilogues"
    kinds: tuple[str, ...] = ("gemm",)
    """The backend runs fusion groups of these kinds. Only one that runs GEMMs can be chosen with `--backend`."""
    epilogue_orders: tuple[tuple[str, ...], ...] = ()
    """Its GEMM can apply `bias`, `activation` and `residual` in any of these orders, with any of them left out."""
    activations: Mapping[str, str] = field(default_factory=dict)
    """Each activation that it fuses maps to the function that it really computes."""
    training_epilogues: tuple[str, ...] = ()
    """Its GEMM has these of the `ABILITIES`."""
    has_accumulations: bool = False
    """It can sum in other ways than in fp32."""
    quantises_output: bool = False
    reads_quantised: bool = False
    """Its GEMM can read weights in some `WeightFormat`, without a step that expands them."""
    is_ours: bool = False
    """A wrong kernel of ours is a fault to report, where a vendor's is passed over."""
    is_tuned: bool = True
    """A result lists the candidates that were raced."""

    def open(self, context: "GpuContext") -> Library:
        """Open the library on a GPU. Only this may import CUDA's packages."""
        raise NotImplementedError(f"the backend {self.name} has no library to open")

    @cached_property
    def exact(self) -> Self:
        """Return the backend without the activations for which it computes another."""
        return replace(self, activations={name: real for name, real in self.activations.items() if name == real})

    @property
    def no_epilogues(self) -> str | None:
        return None if self.epilogue_orders else f"{self.title} has no epilogues"

    def lacks(self, dtype: DType, capability: int) -> str | None:
        """Say why it cannot compute in the dtype on a GPU of this compute capability, if it cannot."""
        if capability < self.min_capability:
            return f"{self.name} needs sm_{self.min_capability} or later, and this GPU is sm_{capability}"
        if dtype.name not in self.dtypes:
            return f"{self.name} runs {listed(self.dtypes)}, not {dtype.name}"
        if capability < dtype.min_capability:
            needs = f"{dtype.name} needs sm_{dtype.min_capability} or later, and this GPU is sm_{capability}"
            return f"{needs}; try fp16"
        return None

    def refusal(self, group: FusionGroup, capability: int) -> str | None:
        """Say why it cannot run the fused group, as far as that is known without a GPU."""
        ops = [op for op in group.ops if isinstance(op, EpilogueOp)]
        abilities = TrainingEpilogue.of(group).abilities
        if fused_dequantise(group) and not self.reads_quantised:
            return f"{self.title} reads only 16-bit weights beside 16-bit activations"
        if (ops or abilities) and self.no_epilogues:
            return self.no_epilogues
        if lacked := [each for each in abilities if each not in self.training_epilogues]:
            return f"{self.title} cannot {ABILITIES[lacked[0]]}"
        for op in group.ops:
            if isinstance(op, Activation | ActivationGrad) and op.function not in self.activations:
                return f"{self.title} has no {op.function} epilogue"
        stages = list(dict.fromkeys(op.stage for op in ops))
        if ops and not any([stage for stage in order if stage in stages] == stages for order in self.epilogue_orders):
            if len(stages) == 1 or not any(stages[-1] in order for order in self.epilogue_orders):
                return f"{self.title} has no {stages[-1]} epilogue"
            return f"{self.title} applies the {stages[-1]} before the {stages[-2]}, and this one comes after"
        return f"{self.title} cannot quantise its output" if group.quantised and not self.quantises_output else None

    def preloads(self, group: FusionGroup, capability: int) -> bool:
        """Tell whether it gains by loading the group's weights before earlier kernels have ended."""
        return False

    def takes_norm(self, group: FusionGroup, capability: int) -> bool:
        """Tell whether one kernel can run the group, which is a GEMM, any bias, a residual and a norm."""
        return False

    def passes_on(self, group: FusionGroup) -> str | None:
        """Say why it leaves the group's GEMM to cuBLASLt, if it does."""
        return None

    def copied_bytes(self, group: FusionGroup, capability: int) -> dict[int, int]:
        """Map the place of each input that it first copies into scratch memory to the size of that copy."""
        return {}

    def substituted(self, ops: tuple[Op, ...]) -> tuple[tuple[Op, ...], tuple[str, ...]]:
        """Return the ops as the backend really computes them, and a note for each that differs."""
        for place, op in enumerate(ops):
            if not isinstance(op, Activation | ActivationGrad):
                continue
            if (real := self.activations.get(op.function, op.function)) != op.function:
                asked = "gelu (erf)" if op.function == "gelu" else op.function
                note = f"{real} stands in for {asked}, which {self.title} lacks; the error includes that."
                return (*ops[:place], replace(op, function=real), *ops[place + 1 :]), (note,)
        return ops, ()


def listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)
