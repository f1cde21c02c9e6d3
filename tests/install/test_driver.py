"""Each way in which a driver can be unusable, through a libcuda.so.1 that is built here and found before any other."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from engine.cuda.probe import OLDEST_DRIVERS
from tests.helpers import ROOT

COMPILER = shutil.which("cc")
STARTED = "cuInit was called"
RUN = ("-m", "engine.run", "gemm", "--no-error", "--backend=cublas", "--format=json")
REASON = """
import sys, engine.cuda
try:
    getattr(engine.cuda, sys.argv[1])()
except engine.MachineError as error:
    print(error)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not COMPILER, reason="needs Linux and a C compiler")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("fake_driver.c")
    subprocess.run([COMPILER, "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    return folder


def install_cupy(site, *majors):
    """The wheels' records, a package that says when it is imported, and the NVTX module of either extra."""
    (site / "cupy").mkdir(parents=True)
    (site / "nvtx.py").touch()
    (site / "cupy" / "__init__.py").write_text("raise ImportError('CuPy was reached')")
    for major in majors:
        (site / f"cupy_cuda{major}x-14.2.0.dist-info").mkdir()


@pytest.fixture
def python(driver, tmp_path):
    """Runs with the fake driver, and with the folders `site` and `system` before the real packages."""

    def run(*arguments, **variables):
        path = os.pathsep.join(map(str, (tmp_path / "site", tmp_path / "system", ROOT)))
        environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        environment |= {"LD_LIBRARY_PATH": str(driver), "PYTHONPATH": path, "FAKE_VERSION": "13000"}
        environment |= {name: str(value) for name, value in variables.items()}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("majors", "variables", "said"),
    [
        (
            [13],
            {"FAKE_VERSION": 12080},
            "supports CUDA 12.8, and the installed extra cuda13 needs CUDA 13.0; update the driver to 580 or later, "
            "or install the extra cuda12 in a new environment\n",
        ),
        ([13], {"FAKE_VERSION": 11040}, "update the driver to 580 or later\n"),
        ([13], {"FAKE_VERSION": 12020}, "update the driver to 580 or later\n"),
        ([12], {"FAKE_VERSION": 11080}, "the installed extra cuda12 needs CUDA 12.3; update the driver to 545"),
        ([12], {"FAKE_VERSION": 12000}, "supports CUDA 12.0, and the installed extra cuda12 needs CUDA 12.3"),
        ([12], {"FAKE_VERSION": 12020}, "update the driver to 545 or later\n"),
        ([], {"FAKE_VERSION": 12020}, "supports CUDA 12.2, and measuring needs CUDA 12.3"),
        ([], {"FAKE_VERSION": 11080}, "supports CUDA 11.8, and measuring needs CUDA 12"),
        ([12, 13], {}, "both installed, and overwrite each other's files; install only the extra cuda13"),
        ([13], {"FAKE_VERSION_STATUS": 34}, "is the CUDA toolkit's stub, not a driver"),
        ([13], {"FAKE_INIT_STATUS": 100}, "sees no GPU; check that nvidia-smi lists one"),
        ([13], {"FAKE_INIT_STATUS": 100, "CUDA_VISIBLE_DEVICES": ""}, "sees no GPU; CUDA_VISIBLE_DEVICES is ''"),
        ([13], {"FAKE_INIT_STATUS": 803}, "the NVIDIA kernel module are of different versions"),
        ([13], {"FAKE_INIT_STATUS": 802}, "answers cuInit with CUDA_ERROR_SYSTEM_NOT_READY"),
        ([13], {"FAKE_INIT_STATUS": 12345}, "answers cuInit with error 12345"),
    ],
)
def test_an_unusable_driver_is_explained_before_cupy_is_imported(python, tmp_path, majors, variables, said):
    install_cupy(tmp_path / "site", *majors)
    assert said in python("-c", REASON, "require_cuda", **variables).stdout


@pytest.mark.parametrize(
    ("majors", "version", "extra"),
    [([13], 13000, 13), ([13], 14010, 13), ([12], 12030, 12), ([12], 13010, 12), ([], 13000, 13), ([], 12040, 12)],
)
def test_a_driver_that_is_new_enough_is_let_through_to_cupy(python, tmp_path, majors, version, extra):
    install_cupy(tmp_path / "site", *majors)
    reason = python("-c", REASON, "require_cuda", FAKE_VERSION=version).stdout
    assert reason.endswith(f"(CuPy was reached); install the extra cuda{extra}\n")


def test_a_cupy_that_is_hidden_by_another_does_not_count(python, tmp_path):
    install_cupy(tmp_path / "site", 12)
    install_cupy(tmp_path / "system", 13)
    assert "CuPy was reached" in python("-c", REASON, "require_cuda", FAKE_VERSION=12080).stdout


def test_a_parent_of_gpu_workers_does_not_start_the_driver(python, tmp_path):
    install_cupy(tmp_path / "site", 13)
    parent, worker = (python("-c", REASON, function) for function in ("require_driver", "require_cuda"))
    assert (parent.returncode, parent.stdout, parent.stderr) == (0, "", "") and STARTED in worker.stderr


def test_with_a_driver_too_old_the_run_is_predicted_and_says_why(python, tmp_path):
    install_cupy(tmp_path / "site", 13)
    automatic, measured = (python(*RUN, f"--device={device}", FAKE_VERSION=12040) for device in ("auto", "cuda"))
    (variant,) = json.loads(automatic.stdout)["variants"]
    reason = "the NVIDIA driver is too old: it supports CUDA 12.4"
    assert (automatic.returncode, variant["source"]) == (0, "predicted")
    assert f"Predicted for h100, not measured: {reason}" in automatic.stderr
    assert measured.returncode == 3 and f"cannot measure on cuda: {reason}" in measured.stderr


def test_every_driver_call_is_in_the_oldest_driver_that_is_accepted():
    """A new call goes into this table, under the version that the CUDA toolkit's cudaTypedefs.h gives it."""
    introduced = {
        (2, 0): "cuDeviceGet cuModuleGetFunction cuModuleLoadData cuModuleUnload",
        (2, 2): "cuFuncGetAttribute",
        (7, 0): "cuDevicePrimaryCtxRetain",
        (9, 0): "cuFuncSetAttribute",
        (10, 0): "cuGraphClone cuGraphDestroy cuGraphDestroyNode cuGraphExecDestroy cuGraphGetNodes cuGraphLaunch "
        "cuGraphMemsetNodeGetParams cuGraphNodeGetType",
        (10, 1): "cuThreadExchangeStreamCaptureMode",
        (11, 6): "cuLaunchKernelEx",
        (11, 7): "cuOccupancyMaxActiveClusters",
        (12, 0): "cuGraphAddKernelNode cuGraphInstantiate cuGraphKernelNodeGetParams cuTensorMapEncodeTiled",
        (12, 3): "cuFuncGetName cuKernelGetName cuStreamGetCaptureInfo",
    }
    oldest = min(driver.cuda for driver in OLDEST_DRIVERS.values())
    available = {name for version, names in introduced.items() if version <= oldest for name in names.split()}
    source = "".join(file.read_text() for file in (ROOT / "engine" / "cuda").glob("*.py"))
    called = set(re.findall(r"\bcuda\.(cu[A-Z]\w+)", source))
    assert "cuFuncGetName" in called and called <= available
