"""A GEMM of a training step can do more than an epilogue of the forward pass. This names what a fused group does."""

from dataclasses import dataclass
from typing import Any, Self

from engine.graph.fusion_group import FusionGroup
from engine.graph.tensor import Tensor
from engine.ops.accumulate import Accumulate
from engine.ops.activation import Activation
from engine.ops.activation_grad import ActivationGrad
from engine.ops.column_sum import ColumnSum

ABILITIES = {
    "aux": "store an activation's input too",
    "mask": "write a ReLU's bit mask",
    "activation_grad": "apply an activation's gradient",
    "mask_grad": "apply a ReLU's bit mask",
    "relu_grad": "take a ReLU's gradient from its output, as it must where the width is no multiple of 128",
    "gate_grad": "apply a gate's gradient",
    "bias_grad": "sum a bias's gradient",
    "accumulate": "add to a gradient",
}
"""A backend lists those that it has. Each text continues "it cannot"."""


@dataclass(frozen=True)
class TrainingEpilogue:
    aux: Tensor | None = None
    """The kernel also writes this for the backward pass. It is the activation's input, or a ReLU's bit mask."""
    activation_grad: ActivationGrad | None = None
    bias_grad: ColumnSum | None = None
    """This sums the kernel's output after an activation's gradient, and otherwise the GEMM's X along k."""
    accumulate: Accumulate | None = None

    @classmethod
    def of(cls, group: FusionGroup) -> Self:
        aux = None
        if len(group.ops) == 1:
            return cls()
        for place, op in enumerate(group.ops):
            if isinstance(op, Activation) and (op.side_outputs or place - 1 in group.kept):
                aux = (*op.side_outputs, op.inputs[-1])[0]
        return cls(
            aux,
            next((op for op in group.ops if isinstance(op, ActivationGrad)), None),
            next((op for op in group.ops if isinstance(op, ColumnSum)), None),
            next((op for op in group.ops if isinstance(op, Accumulate)), None),
        )

    @property
    def work_fields(self) -> dict[str, Any]:
        """Return the fields of `Work` in which the group differs from one of the forward pass."""
        function = next(iter(self.abilities), None)
        fields: dict[str, Any] = {"function": function} if function else {}
        return fields | ({"bias": 1} if self.bias_grad else {}) | ({"residual": 1} if self.accumulate else {})

    @property
    def abilities(self) -> tuple[str, ...]:
        """Return what a backend needs for it."""
        found = ["mask" if self.aux.dtype.is_index else "aux"] if self.aux else []
        if grad := self.activation_grad:
            kinds = {"mask_grad": grad.has_mask, "gate_grad": grad.is_gate, "relu_grad": grad.function == "relu"}
            found.append(next((name for name, applies in kinds.items() if applies), "activation_grad"))
        return *found, *(name for name in ("bias_grad", "accumulate") if getattr(self, name))
