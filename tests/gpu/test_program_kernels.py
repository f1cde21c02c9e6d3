"""The kernels that only a recorded program launches, against float64 and against PyTorch's own calls."""

import pytest
import torch

from engine.base.arrays import NUMPY
from tests.gpu.test_quick import checked_outputs
from tests.helpers import distance
from tests.passes.kernel_cases import KERNEL_CASES, case_graph, case_plans
from tests.passes.programs import float64_values

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", KERNEL_CASES)
def test_each_step_is_right_and_the_outputs_are_pytorchs(measurer, executor, name):
    if measurer.capability != 90:
        pytest.skip("these plans are for Hopper")
    graph = case_graph(name, torch.float16)
    wanted = float64_values(graph.eager)
    for plan in {plan.steps: plan for plan in case_plans(graph)}.values():
        for tensor, output in zip(graph.eager.outputs, checked_outputs(measurer, plan), strict=True):
            assert distance(output, tensor.select(NUMPY, wanted[tensor.name])) < 4e-3, (plan.id, tensor.name)
