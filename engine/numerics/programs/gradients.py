"""A recorded training step's gradients are compared with float64's only whole, since its backward pass is not cut."""

from collections.abc import Sequence

from engine.graph.graph import Graph
from engine.graph.work import BACKWARD
from engine.numerics.lockstep import Executor, PartitionErrors, VariantPass
from engine.numerics.programs.lockstep import ProgramLockstep
from engine.numerics.sampling import Budget, weight_count
from engine.numerics.threads import Tasks
from engine.numerics.training import ROUNDS_TO_ZERO, TrainingLockstep
from engine.ops.aten.call import TorchCall
from engine.ops.aten.matmul import Matmul
from engine.plan.steps import Plan
from engine.workload.programs.schema import Program

_COPIES = 8  # of each weight and saved activation: the reference's, the variants', and those of the gradients
_NONE = "The training step has no error pass"


def two_passes(program: Program) -> Program:
    return program.model_copy(update={"calls": tuple(call for call in program.calls if call.phase != "optimizer")})


def why_no_gradients(graph: Graph, budget: Budget) -> str | None:
    """Return the reason that the eager graph of a step cannot be followed to its last gradient, if there is one."""
    calls = [op for op in graph.ops if isinstance(op, TorchCall) and op.phase != "optimizer"]
    if drawn := next((op for op in calls if op.is_random), None):
        return f"{_NONE}, since {drawn.name} draws random numbers; record it without dropout for its gradients' errors."
    tensors = {tensor.name: tensor.base for op in calls for tensor in op.inputs}
    saved = {tensor.name for op in calls for tensor in op.inputs if tensor.role == "saved"}
    held = weight_count(graph) + sum(tensors[name].size for name in saved)
    largest = max(op.output.size for op in calls if op.output.role != "gradient")
    is_affordable = sum(op.flops for op in calls) <= budget.max_flops / 2 and _COPIES * held <= budget.max_drawn
    if is_affordable and largest <= budget.max_activation:
        return None
    return f"{_NONE}, since it exceeds the budget; record a smaller batch or fewer layers for its gradients' errors."


class ProgramTrainingLockstep(ProgramLockstep, TrainingLockstep):
    def __init__(self, plain: Graph, plans: Sequence[Plan], executor: Executor, has_steps: bool, returned: int) -> None:
        super().__init__(plain, plans, executor, has_steps, returned)
        assert plain.eager
        self._least = ROUNDS_TO_ZERO  # a program has no loss scale
        products = (op for op in plain.eager.ops if isinstance(op, Matmul) and op.training == BACKWARD)
        self._of_outputs = {op.factors[0].name: op.layer for op in products if op.factors[1].is_weight}
        """The gradient of each linear layer's output is here with its layer, until it has been counted."""

    def _advance(self, index: int, variants: list[VariantPass], run: Tasks) -> list[PartitionErrors]:
        errors = super()._advance(index, variants, run)
        for name in (tensor.name for op in self.partitions[index] for tensor in op.inputs):
            if name in self._of_outputs:
                self._count_underflows(self._of_outputs.pop(name), self._reference[name])
        return errors
