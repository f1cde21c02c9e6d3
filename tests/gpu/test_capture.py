"""`gemmscope trace capture` under the real Nsight Systems."""

from pathlib import Path

import pytest

import engine
from engine.base.errors import MachineError
from engine.traces.capture.nsys import find_nsys

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def nsys():
    try:
        find_nsys()
    except MachineError as error:
        pytest.skip(str(error))


@pytest.mark.alone
def test_berts_capture_has_the_engines_kernels_and_gemm_time(cli):
    run = engine.profile("bert", device="cuda", error=False)
    status, _, err = cli("trace", "capture", "bert", "--out", "100%p.json")
    assert status == 0, err
    captured = engine.Result.load("100%p.json")
    assert captured.workload == run.workload
    assert [variant.id for variant in captured.variants] == [variant.id for variant in run.variants]
    for traced, measured in zip(captured.variants, run.variants, strict=True):
        assert [(s.name, s.gemm, s.kernels, s.count) for s in traced.steps] == [
            (s.name, s.gemm, s.kernels, 1) for s in measured.steps
        ]
        traced_us, measured_us = (sum(s.time_us for s in each.steps if s.gemm) for each in (traced, measured))
        assert traced_us == pytest.approx(measured_us, rel=0.1), traced.id

    assert cli("trace", "import", "100%p.nsys-rep", "--out", "again.json")[0] == 0
    assert engine.Result.load("again.json").variants == captured.variants


def test_a_list_is_captured_pass_by_pass_without_the_variants_that_cannot_run(cli):
    Path("list.csv").write_text("name,m,n,k,dtype,count\na,64,256,128,fp32,5\nb,128,512,256,fp8,1\n")
    options = ("--backend", "cublaslt,hgemm", "--passes", 3, "--out", "a.json")
    status, _, err = cli("trace", "capture", "list.csv", *options)
    assert status == 0, err
    result = engine.Result.load("a.json")
    (variant,) = result.variants
    assert [(s.name, s.dtype, s.count) for s in variant.steps if s.gemm] == [("a", "fp32", 3), ("b", "fp8", 3)]
    assert (variant.passes, [skipped.backend for skipped in result.skipped]) == (3, ["hgemm"])
    assert "whatever its count" in err
