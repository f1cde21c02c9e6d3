"""Calibrating a real GPU."""

import json
import subprocess
import sys
from itertools import count

import pytest

from engine.base.errors import MachineError
from engine.base.progress import silent
from engine.result.measurements import Measurements
from engine.simulate.catalogue import load_profile
from engine.tools.calibration import calibrate_gpu
from tests.helpers import ROOT, gemm_step

pytestmark = pytest.mark.gpu


@pytest.mark.alone
def test_a_short_calibration_gives_a_profile(tmp_path, measurer):
    """In a process of its own, which its second stream leaves slower."""
    command = "from engine.cli import main; main()"
    options = ("calibrate", "--seconds", "35", "--out", tmp_path / "context.json")
    done = subprocess.run([sys.executable, "-c", command, *options], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "cuBLAS GEMMs" in done.stdout and "Measuring" in done.stderr
    profile, run = (
        load_profile(str(tmp_path / "context.json")),
        Measurements.load(tmp_path / "context.measurements.json"),
    )
    assert {step.work.backend for step in run.steps} >= {"cublas", "cublaslt", "own"}
    assert profile.host, run.notes
    assert {"torch_strided", "torch_convolution"} <= profile.fits.keys() and profile.host.call_us["gemm"] > 2
    assert profile.accuracy[0].mean < 0.12 and 0.5 < profile.sustained_share <= 1
    assert profile.environment["cublas"] == measurer.environment()["cublas"] is not None
    with measurer.context.active():
        assert 0.75 < measurer.ceilings.bandwidth_gbs / profile.specs.bandwidth_gbs < 1


@pytest.mark.alone
def test_calibration_times_a_step_as_a_run_does(measurer):
    from engine.gpu.rotating_buffers import ROTATE_L2S, RotatingBuffers
    from engine.gpu.step_timer import time_step
    from engine.tools.calibration.calibrator import Calibrator

    context, executor = measurer.context, measurer.executor
    shapes = ((16, 4096, 4096), (128, 768, 768), (4096, 3072, 768), (1001, 515, 333))
    steps = [gemm_step("cublas", m=m, n=n, k=k) for m, n, k in shapes]
    with context.active():
        calibrator = Calibrator(context, executor, measurer.ceilings, seed=0)
        for step in steps:
            inputs, kernels = [executor.upload(tensor, 0) for tensor in step.inputs], executor.candidates(step)
            _, timing = time_step(RotatingBuffers(context, step, inputs, ROTATE_L2S * context.l2_bytes), kernels)
            sample = calibrator.time_step("", step, kernels)
            assert (sample.time_us, sample.kernels) == (pytest.approx(timing.time_us, rel=0.05), timing.kernels)


def test_devices_finds_the_gpu_and_its_libraries(cli, measurer):
    found = json.loads(cli("devices", "--format", "json")[1])
    assert found["gpus"][0] == {"device": "cuda:0", "gpu": measurer.context.name, "unusable_reason": None}
    assert all(found["libraries"][name]["version"] for name in ("driver", "cublas", "nvrtc", "cupy"))


@pytest.mark.alone
def test_a_failing_case_and_ctrl_c_keep_what_was_measured(measurer, monkeypatch):
    from engine.tools.calibration.calibrator import Calibrator

    real, calls = Calibrator.time_step, count()

    def time_step(*arguments):
        if (call := next(calls)) in (1, 2, 6):
            raise KeyboardInterrupt if call == 6 else RuntimeError("no such kernel")
        return real(*arguments)

    monkeypatch.setattr(Calibrator, "time_step", time_step)
    run = calibrate_gpu(measurer, 60, 0, silent)
    assert len(run.steps) == 4 and run.sustained_share is None
    assert run.notes == ["A case was left out: no such kernel. (2 times)", "Measuring ended early: KeyboardInterrupt."]


def test_too_little_free_memory_is_refused(measurer, monkeypatch):
    monkeypatch.setattr("engine.cuda.context.GpuContext.free_bytes", lambda self: 800 << 20)
    with pytest.raises(MachineError, match="calibrating needs"):
        calibrate_gpu(measurer, 60, 0, silent)
