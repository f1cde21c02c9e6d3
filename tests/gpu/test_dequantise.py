"""The GPU rounds weights as NumPy does, and the kernel expands them to exactly those values."""

import numpy as np
import pytest

import gemmscope
from engine.base.dtypes import BF16, FP16
from engine.graph.data import draw
from engine.numerics.rounding import stored_as
from tests.helpers import small
from tests.quantised.formats import FORMATS, dequantising_step

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("shape", "dtype"), [((3, 130, 200), BF16), ((1, 8), FP16), ((1030, 1024), FP16)], ids=str)
def test_every_format(executor, name, shape, dtype):
    step = dequantising_step(FORMATS[name], shape, dtype)
    values = draw(dequantising_step(dtype, shape, dtype).inputs[0], seed=0).astype(np.float32)
    weight = executor.store(executor.lib.xp.asarray(values), FORMATS[name])
    held = executor.widened(weight).get()
    assert np.mean(np.isclose(held, stored_as(values, FORMATS[name]), rtol=1e-5, atol=0)) > 0.999
    (found,) = executor.run(step, [weight])
    assert np.array_equal(found.get().astype(np.float32), held.astype(dtype.storage).astype(np.float32))


@pytest.mark.parametrize(("model", "dtype"), [("grouped", "int4"), ("experts", "mxfp4"), ("latent", "fp8_block")])
def test_a_run_errs_as_emulated(short_sustained_load, model, dtype):
    measured, predicted = (
        gemmscope.profile(small(model, dtype=dtype), device=device, backend="cublaslt", fusion="full").variants[0]
        for device in ("cuda", "h100")
    )
    assert measured.status == "ok" and measured.memory.weights_bytes == predicted.memory.weights_bytes
    assert measured.error == pytest.approx(predicted.error, rel=0.1)
