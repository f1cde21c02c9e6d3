"""Every backend's GEMMs against float64 products written out here, without the engine's reference arithmetic."""

import csv
import itertools

import numpy as np
import pytest

from engine.backends.registry import BACKENDS
from engine.base.progress import silent
from engine.passes.precision import decompose
from tests.gpu.oracle import FUNCTIONS, TOLERANCE, operands, product
from tests.helpers import HARD_SHAPES, distance, gemm_list, gemm_step

pytestmark = pytest.mark.gpu

TRANSPOSITIONS = list(itertools.product([False, True], repeat=2))
LIBRARIES = ["cublas", "cublaslt", "hgemm"]
BACKEND_DTYPES = [(name, dtype) for name in LIBRARIES for dtype in BACKENDS[name].dtypes if dtype in TOLERANCE]
HARD = list(csv.DictReader(HARD_SHAPES.read_text().splitlines()))


@pytest.mark.parametrize("backend", LIBRARIES)
@pytest.mark.parametrize("case", HARD, ids=lambda case: case["name"])
def test_hard_shapes(executor, supported, measurer, backend, case):
    import cupy as cp

    dtype = case["dtype"] if (backend, case["dtype"]) in BACKEND_DTYPES else "fp16"
    supported(dtype, backend)
    step = gemm_step(backend, dtype, **{field: case[field] for field in ("m", "n", "k", "batch")})
    if 2 * step.outputs[0].nbytes > measurer.context.free_bytes():
        pytest.skip("too large for this GPU")
    x, w = (executor.upload(tensor, seed=1) for tensor in step.inputs)
    (y,) = executor.run(step, [x, w])

    y, chunk = y.reshape(step.gemm.batch, step.gemm.m, step.gemm.n), max(1, 2**24 // (step.gemm.m * step.gemm.n))
    for part in (slice(start, start + chunk) for start in range(0, len(y), chunk)):
        expected = x[part].astype(cp.float64) @ w[part].astype(cp.float64).swapaxes(1, 2)
        assert (
            float(cp.linalg.norm(y[part].astype(cp.float64) - expected) / cp.linalg.norm(expected)) < TOLERANCE[dtype]
        )


@pytest.mark.parametrize(("backend", "dtype"), BACKEND_DTYPES)
@pytest.mark.parametrize(("trans_x", "trans_w"), TRANSPOSITIONS)
@pytest.mark.parametrize(("m", "n", "k", "batch"), [(200, 136, 328, 1), (75, 131, 93, 3)])
def test_transpositions_with_every_candidate(
    executor, supported, launch, backend, dtype, trans_x, trans_w, m, n, k, batch
):
    supported(dtype, backend)
    step = gemm_step(backend, dtype, m=m, n=n, k=k, batch=batch, trans_x=trans_x, trans_w=trans_w)
    arrays = operands(step)
    candidates = executor.candidates(step)
    assert candidates
    for kernel in candidates:
        assert distance(launch(step, kernel, arrays), product(step, arrays)) < TOLERANCE[dtype], kernel.name


@pytest.mark.parametrize("backend", ["cublaslt", "hgemm"])
@pytest.mark.parametrize("activation", [name for name in FUNCTIONS if name != "swiglu"])
@pytest.mark.parametrize(("dtype", "n"), [("fp16", 144), ("bf16", 77)])
def test_epilogues(executor, supported, launch, backend, activation, dtype, n):
    supported(dtype, backend)
    step = gemm_step(backend, dtype, m=150, n=n, k=96, bias=True, activation=activation, residual=True)
    arrays = operands(step)
    arrays[2] = (arrays[2].astype(np.float32) * 50).astype(arrays[2].dtype)  # a bias that matters
    fused = [op.label for op in step.ops]
    expected = FUNCTIONS[step.epilogue.activation or "none"](product(step, arrays) + arrays[2].astype(np.float64))
    if "residual" in fused:
        expected += arrays[3].astype(np.float64)
    assert ("residual" in fused) == (backend == "hgemm" or activation == "none")
    assert distance(launch(step, executor.kernel(step), arrays), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("backend", "asked", "computed"),
    [("hgemm", "gelu", "gelu"), ("hgemm", "gelu_tanh", "gelu_tanh"), ("cublaslt", "gelu", "gelu_tanh")],
)
def test_which_gelu_runs(executor, supported, launch, backend, asked, computed):
    """Around -3 the two forms differ by a tenth of their value, which no rounding hides."""
    supported("fp16", backend)
    step = gemm_step(backend, m=64, n=64, k=64, bias=True, activation=asked)
    x, w, _ = operands(step)
    arrays = [x / np.float16(16), w, np.full(64, -3, np.float16)]
    actual = launch(step, executor.kernel(step), arrays)
    distances = {name: distance(actual, FUNCTIONS[name](product(step, arrays) - 3)) for name in ("gelu", "gelu_tanh")}
    assert distances.pop(computed) < 0.01 and distances.popitem()[1] > 0.05


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_a_batch_of_pointers_is_checked_and_timed(measurer, dtype):
    rows = [{"m": 40, "n": 72, "k": 64, "batch": 7, "pointer_array": True, "trans_w": flag} for flag in (False, True)]
    plan = measurer.plan(decompose(gemm_list(*rows, dtype=dtype)), "cublaslt", "full")
    timing = measurer.time(plan, silent)
    assert [measurer.executor.kernel(step).name for step in plan.steps] == ["GemmBatchedEx"] * 2
    assert all(timing.steps[step].time_us > 0 and not timing.steps[step].failure for step in plan.steps)
