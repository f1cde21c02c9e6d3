"""These are the vendor's ways to compute a GEMM with a training epilogue, as kernels to race."""

from collections.abc import Sequence
from functools import partial

from engine.cuda.context import GpuContext
from engine.cuda.launch import Kernel, Pointers
from engine.gpu.executor import GpuExecutor
from engine.plan.steps import Stage, Step
from engine.tools.bench.unfused_forms import unfused_forms


def training_sequences(context: GpuContext, executor: GpuExecutor, step: Step, backend: str) -> list[Kernel]:
    """Return each of the library's candidates in each form. Every sequence takes the operands of `step`."""
    kernels = []
    for form in unfused_forms(step, backend, context.capability):
        fused, *others = ("+".join(op.label for op in each.ops) for each in form)
        rest = [executor.kernel(each) for each in form[1:]]
        for gemm in executor.candidates(form[0]):
            name = ", then ".join([f"{backend} {fused} ({gemm.name})", *others])
            kernels.append(Kernel(name, partial(_launch_in_turn, context, step, form, (gemm, *rest))))
    return kernels


def _launch_in_turn(
    context: GpuContext, whole: Step, form: Stage, kernels: Sequence[Kernel], pointers: Pointers
) -> None:
    """Only the GEMM's result can be no operand of the whole. It lies where the next kernel writes, if that may be."""
    places = dict(zip((tensor.name for tensor in (*whole.inputs, *whole.outputs)), pointers, strict=True))
    for between in form[0].outputs:
        if between.name not in places and form[1].in_place:
            places[between.name] = places[form[1].outputs[0].name]
        elif between.name not in places:
            places[between.name] = context.scratch.get("ungated", between.nbytes).ptr
    for step, kernel in zip(form, kernels, strict=True):
        kernel.launch([places[tensor.name] for tensor in (*step.inputs, *step.outputs)])
