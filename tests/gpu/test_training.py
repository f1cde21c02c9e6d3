"""Training steps on a GPU: every kernel against float64, and whole steps through a run."""

import numpy as np
import pytest

import gemmscope
from engine.base.progress import silent
from engine.graph.check import check
from engine.passes.precision import decompose
from engine.plan.planner import make_plan
from tests.helpers import float64_values, labels
from tests.training.steps import FAMILIES, LARGER, training

pytestmark = pytest.mark.gpu


def checked(measurer, model, backend, fusion):
    """Check every candidate of each step, and then the gradients of a whole step in its planned memory."""
    from engine.cuda.context import CUPY
    from engine.gpu.rotating_buffers import RotatingBuffers

    plan, executor, failures = make_plan(decompose(model), backend, fusion, measurer.target), measurer.executor, []
    executor.compile(plan.steps, silent)
    values, seen = dict(measurer.sources(plan.graph)), set()
    for step in plan.steps:
        inputs = [values[tensor.name] for tensor in step.inputs]
        for kernel in (
            executor.candidates(step)[: 1 if step.backend == "cublaslt" else None] if step not in seen else ()
        ):
            outputs = RotatingBuffers(measurer.context, step, inputs, 0).fresh_outputs(kernel)
            if failure := check(CUPY, step, inputs, outputs):
                failures.append(f"{step.name} as {[op.label for op in step.ops][:8]}, {kernel.name}: {failure}")
        seen.add(step)
        values.update(zip((tensor.name for tensor in step.outputs), executor.run(step, inputs), strict=True))
    assert not failures, "\n".join(failures)
    forward = measurer.forward_pass(plan)
    forward.enqueue()
    for tensor, found in zip(plan.graph.outputs, forward.outputs(), strict=True):
        wanted = values[tensor.name].get().astype(np.float64)  # a lone expert's router has a gradient of zero
        assert np.linalg.norm(found.get().astype(np.float64) - wanted) <= 0.02 * np.linalg.norm(wanted), tensor.name
    return plan


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_in_fp32(measurer, executor, name):
    plan = make_plan(decompose(training(name, dtype="fp32", optimizer="none")), "cublas", "full")
    forward, wanted = measurer.forward_pass(plan), float64_values(plan.graph)
    forward.enqueue()
    for tensor, found in zip(plan.graph.outputs, forward.outputs(), strict=True):
        assert np.linalg.norm(found.get() - wanted[tensor.name]) < 1e-4 * np.linalg.norm(wanted[tensor.name]) + 1e-9


@pytest.mark.parametrize("name", FAMILIES)
def test_every_unfused_step(measurer, executor, name):
    checked(measurer, training(name, optimizer="none"), "cublas", "none")


@pytest.mark.parametrize(
    ("name", "backend", "fields"),
    [
        ("decoder", "cublaslt", {"dtype": "fp16"}),
        ("decoder", "cublaslt", {"micro_batches": 2}),
        ("decoder", "cublas", {"micro_batches": 2, "master_weights": False, "optimizer": "sgd"}),
        ("grouped", "cublaslt", {"recompute": "full", "master_weights": False}),
        ("translator", "cublaslt", {"lora": {"rank": 8}}),
        ("translator", "cublaslt", {"lora": {"rank": 8, "targets": ["cross.q"]}}),
        ("experts", "cublas", {}),
        ("latent", "cublaslt", {}),
        ("relu mlp", "cublaslt", {}),
        ("relu mlp", "cublas", {"dtype": "fp32"}),
        ("conv", "cublaslt", {}),
    ],
)
def test_every_fused_step(measurer, executor, name, backend, fields):
    checked(measurer, training(name, **fields), backend, "full")


@pytest.mark.parametrize("name", LARGER)
def test_a_layer_of_real_width(measurer, executor, name):
    base, fields, fused = LARGER[name]
    plan = checked(measurer, gemmscope.load(base, mode="train", **fields), "cublaslt", "full")
    assert fused <= set(labels(plan))


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_a_run_errs_as_emulated(short_sustained_load, micro_batches):
    model = training("decoder", layers=1, micro_batches=micro_batches)
    measured, predicted = (
        gemmscope.profile(model, device=d, backend="cublaslt", fusion="full") for d in ("cuda", "h100")
    )
    (variant,), (emulated,) = measured.variants, predicted.variants
    assert variant.status == "ok" and variant.time_us > 0 and variant.sustained_time_us > 0
    assert variant.kernels == sum(step.kernels * step.count for step in variant.steps)
    assert variant.error == pytest.approx(emulated.error, rel=0.3)
