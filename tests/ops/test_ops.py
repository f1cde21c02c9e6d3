"""What every op must have, what a missing part leads to, and the dtypes and views that ops work on."""

import numpy as np
import pytest
import torch

from engine import MachineError
from engine.backends.registry import BUILT_IN
from engine.base.arrays import NUMPY
from engine.base.dtypes import FP16, INT32, INT64
from engine.base.progress import silent
from engine.base.weight_formats import FP8_BLOCK, INT4
from engine.graph.check import check
from engine.graph.data import draw, draw_block
from engine.graph.op import Op
from engine.graph.tensor import Tensor
from engine.ops.builder import Builder
from engine.ops.copy import Copy
from engine.plan.planner import make_plan
from engine.runner.assemble import assemble
from engine.runner.predictor import Predictor
from engine.simulate.catalogue import shipped
from engine.simulate.work import Table, work_of
from tests.helpers import float64_values, labels
from tests.ops.examples import EXAMPLES, example_plan, op_classes, quick_plans


class Unfinished(Op):
    kind = "pointwise"


def predicted(plan):
    return assemble(plan, Predictor(shipped("h100")).time(plan, silent), None)


def test_an_op_that_lacks_a_part_is_refused_by_name_and_never_fused():
    build = Builder(FP16)
    y = build.linear("linear", build.input("x", (8, 16), 1.0), 16, 0.25, bias=False)
    with pytest.raises(MachineError, match=r"Unfinished.*shape"):
        build.add(Unfinished, "new", (y,))
    build.add(Unfinished, "new", (y,), y.shape)
    plan = make_plan(build.graph(seed=0), "hgemm", "full")
    step = plan.steps[-1]
    assert labels(plan) == ["gemm", "pointwise"] and not step.in_place and not step.uses_pdl
    parts = {
        "reference": lambda: float64_values(plan.graph),
        "work": lambda: predicted(plan),
        "launch": lambda: step.anchor.launch(step),
    }
    for part, use in parts.items():
        with pytest.raises(MachineError, match=f"Unfinished.*{part}"):
            use()


def test_the_quick_gpu_tests_have_every_op_and_every_backend():
    steps = [step for plan in quick_plans().values() for step in plan.listed_steps]
    assert {type(op) for step in steps for op in step.ops if op.backend != "torch"} == op_classes()
    assert {step.backend for step in steps} == {None, *BUILT_IN}
    assert {step.ops[1].output.shape[1] > 1 for step in steps if step.kind == "attention" and not step.backend} == {
        0,
        1,
    }


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_predicted_and_a_wrong_element_of_it_is_found(name):
    plan = example_plan(name)
    assert predicted(plan).time_us > 0
    step, values = plan.steps[-1], float64_values(plan.graph)
    inputs, output = [values[tensor.name] for tensor in step.inputs], values[step.outputs[0].name].copy()
    assert check(NUMPY, step, inputs, [output]) is None
    output.flat[5] += 1
    assert check(NUMPY, step, inputs, [output])


@pytest.mark.parametrize("dtype", [INT32, INT64])
def test_integer_rows_are_priced_by_their_own_bytes(dtype):
    build = Builder(FP16)
    build.add(Copy, "y", (build.indices("x", (4096, 8192), 100, dtype),))
    plan = make_plan(build.graph(seed=0), "best", "full")
    (step,) = predicted(plan).steps
    assert Table.of([work_of(plan.steps[0])]).itemsize == [np.dtype(dtype.name).itemsize]
    assert step.bytes == 2 * 4096 * 8192 * np.dtype(dtype.name).itemsize and step.time_us > step.bytes / 3.35e6 * 0.8


def test_indices_cover_their_range_and_do_not_depend_on_the_block():
    tensor = Builder(FP16).indices("x", (5000,), 37)
    values = draw(tensor, seed=1)
    assert values.dtype == np.int32 and set(values) == set(range(37))
    assert (draw_block(tensor, 1, slice(100, 200)) == values[100:200]).all()


def test_a_view_selects_what_pytorchs_does_and_stays_inside_its_base():
    base, values = Tensor("x", (4, 6), FP16), np.arange(24.0).reshape(4, 6)
    for view in (((3, 2), (1, 12), 2), ((5, 6), (0, 1), 18), ((24,), (1,), 0)):
        assert (base.as_strided(*view).select(NUMPY, values) == torch.tensor(values).as_strided(*view).numpy()).all()
    assert not base.reshape(2, 12).is_strided and base.as_strided((6, 4), (1, 6), 0).is_strided
    with pytest.raises(ValueError, match="outside x"):
        base.as_strided((4, 6), (6, 1), 1)


def test_a_step_has_its_ops_phase():
    build = Builder(FP16)
    y = build.linear("first", build.input("x", (8, 16), 1.0), 16, 0.25, bias=False)
    build.phase = "backward"
    build.activation("act", y, "relu")
    steps = predicted(make_plan(build.graph(seed=0), "cublas", "none")).steps
    assert [step.phase for step in steps] == ["forward", "backward"]


def test_a_new_formats_size_follows_from_its_row():
    assert INT4.nbytes((4096, 4096)) == 4096 * 4096 // 2 + 4096 * 32 * 2
    assert FP8_BLOCK.nbytes((8, 200, 256)) == 8 * 200 * 256 + 8 * 2 * 2 * 4
