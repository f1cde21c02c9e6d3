"""The op of an optimizer's step on one weight. One kernel updates many weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_float, c_longlong
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, cast

from engine.base.arrays import BLOCK_ELEMENTS, Array, ArrayLibrary, blocks
from engine.base.dtypes import FP32
from engine.cuda.launch import Addresses, Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.op import Op, OutputBlock
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, group_work
from engine.ops import KERNELS

MAX_FUSED_UPDATES = 560  # their addresses and sizes fill the 32 KiB that a kernel's arguments may have

BETAS, EPS, WEIGHT_DECAY = (0.9, 0.999), 1e-8, 0.01  # PyTorch's defaults
_THREADS, _RUNS_PER_THREAD = 256, 2
_ROLES = ("gradient", "weight", "master", "mean", "variance")


@dataclass(frozen=True, kw_only=True)
class Update(Op):
    """`roles` names the inputs. The outputs are the weight, its states, and the gradient if that is cleared.

    Each lies where its input does.
    """

    kind = "optimizer"
    is_checked_whole = False
    optimizer: Literal["adamw", "sgd"]
    has_master: bool
    clears_gradient: bool
    learning_rate: float
    loss_scale: float = 1.0
    step: int = 1

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[1].shape

    @property
    def label(self) -> str:
        return self.optimizer

    @property
    def roles(self) -> tuple[str, ...]:
        lacking = (() if self.has_master else ("master",)) + (() if self.optimizer == "adamw" else _ROLES[3:])
        return tuple(role for role in _ROLES if role not in lacking)

    @property
    def overwritten(self) -> int:
        return 1

    @property
    def overwrites(self) -> Mapping[int, int]:
        return dict(enumerate([*range(1, len(self.inputs)), *([0] if self.clears_gradient else [])]))

    def elements_read(self) -> tuple[int, ...]:
        return tuple(0 if role == "weight" and self.has_master else self.output.size for role in self.roles)

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return self.all_references(lib, *arrays)[0]

    def all_references(self, lib: ArrayLibrary, *arrays: Array) -> Sequence[Array]:
        given = dict(zip(self.roles, arrays, strict=True))
        change = gradient = given["gradient"] / self.loss_scale
        weight = given["master" if self.has_master else "weight"].astype(gradient.dtype)
        if self.optimizer == "adamw":
            given["mean"] = BETAS[0] * given["mean"] + (1 - BETAS[0]) * gradient
            given["variance"] = BETAS[1] * given["variance"] + (1 - BETAS[1]) * gradient * gradient
            mean, variance = (given[role] / (1 - beta**self.step) for role, beta in zip(_ROLES[3:], BETAS, strict=True))
            change = mean / (lib.xp.sqrt(variance) + EPS) + WEIGHT_DECAY * weight
        given["weight"] = given["master"] = weight - self.learning_rate * change
        given["gradient"] = lib.xp.zeros_like(gradient)
        return [given[self.roles[place]] for place in self.overwrites.values()]

    def output_blocks(
        self, lib: ArrayLibrary, group: FusionGroup, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[OutputBlock]:
        arrays = dict(zip((t.name for t in (*group.inputs, *group.outputs)), (*inputs, *outputs), strict=True))
        for op in group.ops:
            for part in blocks(op.output.size, BLOCK_ELEMENTS // 2):
                given = (arrays[tensor.name].ravel()[part].astype("float64") for tensor in op.inputs)
                for tensor, wanted in zip(op.outputs, op.all_references(lib, *given), strict=True):
                    dtype = FP32 if tensor.dtype.bits == 32 else None
                    yield OutputBlock(arrays[tensor.name].ravel()[part], wanted, dtype=dtype)

    def work(self, group: FusionGroup) -> Work:
        size, function = sum(op.output.size for op in group.ops), "sqrt" if self.optimizer == "adamw" else ""
        return group_work(group, "update", len(group.ops), size // len(group.ops), function=function)

    def launch(self, group: FusionGroup) -> Launch:
        ops, run = cast("tuple[Update, ...]", group.ops), group.dtype.per_vector
        places = {tensor.name: place for place, tensor in enumerate(group.inputs)}
        places |= {group.inputs[source].name: len(places) + place for place, source in group.overwrites.items()}
        by_role = [dict(zip(op.roles, op.inputs, strict=True)) for op in ops]
        operands = [Operand(places[each[role].name]) if role in each else None for each in by_role for role in _ROLES]
        ends = list(accumulate(math.ceil(op.output.size / (_THREADS * _RUNS_PER_THREAD * run)) for op in ops))
        sizes = (c_longlong * (2 * len(ops)))(*(op.output.size for op in ops), *ends)
        constants = (self.learning_rate, 1 / self.loss_scale, *(1 / (1 - beta**self.step) for beta in BETAS))
        types = {role: by_role[0].get(role, self.output).dtype.stored_as for role in ("gradient", "mean")}
        return group.launch(
            KERNELS, "update", ends[-1], _THREADS, (Addresses(tuple(operands)), sizes, *map(c_float, constants)),
            RUN=run, RUNS_PER_THREAD=_RUNS_PER_THREAD, TENSORS=len(ops), GRADIENT=types["gradient"],
            STATE=types["mean"], ADAMW=self.optimizer == "adamw", MASTER=self.has_master,
            CLEARS=self.clears_gradient, BETA1=repr(BETAS[0]), BETA2=repr(BETAS[1]), EPS=repr(EPS),
            WEIGHT_DECAY=repr(WEIGHT_DECAY),
        )  # fmt: skip
