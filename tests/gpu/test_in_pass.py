"""Times within the pass, sustained times and energy, on a GPU."""

import os
import subprocess
import sys

import pytest

import engine
from engine.base.errors import MachineError
from engine.result.schema import Result
from engine.traces.capture.nsys import find_nsys
from tests.helpers import ROOT, gemm_list, small

pytestmark = pytest.mark.gpu

RUN = "import engine; run = lambda: engine.profile('mlp', device='cuda', backend='cublas', error=False)\n"
UNDER_PYTORCHS_PROFILER = """
import torch
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    run().save('result.json')
assert any('gemmscope' in event.name for event in profile.events())
"""
THEN_PYTORCHS_PROFILER = """
run()
from engine.backends.torch.activity import activities
assert activities(lambda mark: mark()) == [[]]
"""


def in_a_new_process(script, folder, *wrapper):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    quick = "import engine.cuda.power as p, engine.gpu.sustained as s; p.LEAST_WINDOW_S = s._COLD_START_S = 0\n"
    command = [*wrapper, sys.executable, "-c", RUN + quick + script]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=120)
    (variant,) = Result.load(folder / "result.json").variants
    return variant


def assert_says_why(variant, reason):
    assert variant.time_us > 0 and variant.in_pass_us is None
    assert any("only alone" in note and reason in note for note in variant.notes), variant.notes


def test_every_step_and_layer_has_its_time_in_the_pass(tmp_path):
    variant = in_a_new_process("run().save('result.json')", tmp_path)
    assert all(each.in_pass_us > 0 for each in (*variant.steps, *variant.layers)), variant.notes


def test_without_cupti_the_run_goes_on(tmp_path):
    hide = """
import cuda.pathfinder as finder
def load(name, real=finder.load_nvidia_dynamic_lib):
    if name == 'cupti':
        raise finder.DynamicLibNotFoundError(name)
    return real(name)
finder.load_nvidia_dynamic_lib = load
"""
    assert_says_why(in_a_new_process(hide + "run().save('result.json')", tmp_path), "CUPTI was not found")


def test_under_pytorchs_profiler_the_run_goes_on_and_leaves_it_its_records(tmp_path):
    assert_says_why(in_a_new_process(UNDER_PYTORCHS_PROFILER, tmp_path), "another profiler")


def test_a_process_exits_cleanly_after_cublas_and_then_pytorchs_profiler():
    """glibc overwrites what is freed here, so that a call into the freed profiler hangs or aborts.

    The driver must start before the libraries load, as it does for a user, so nothing else is imported first.
    """
    overwriting = {"GLIBC_TUNABLES": "glibc.malloc.perturb=221:glibc.malloc.tcache_count=0"}
    command = [sys.executable, "-c", RUN + THEN_PYTORCHS_PROFILER]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | overwriting, timeout=120).returncode == 0


def test_under_nsight_systems_the_run_goes_on(tmp_path):
    try:
        nsys = [str(find_nsys()), "profile", "-t", "cuda", "--sample=none", "--cpuctxsw=none"]
    except MachineError as error:
        pytest.skip(str(error))
    assert_says_why(in_a_new_process("run().save('result.json')", tmp_path, *nsys), "another profiler")


@pytest.mark.parametrize(("function", "value", "count"), [("D8", 0xAB, 1027), ("D16", 0x12AB, 9), ("D32", 1 << 20, 3)])
def test_a_kernel_does_what_a_memset_did_and_in_its_place(executor, function, value, count):
    import cupy as cp
    from cuda.bindings import driver

    from engine.cuda.graphs import FILL, with_memsets_as_kernels
    from engine.gpu.timer import CapturedGraph

    context = executor.context
    array = cp.zeros(count + 5, f"uint{function[1:]}")
    array += 1

    def enqueue():
        cp.add(array, 1, out=array)
        getattr(driver, f"cuMemset{function}Async")(array.data.ptr, value, count, context.stream.ptr)
        cp.add(array, 1, out=array)

    graph = CapturedGraph(context, enqueue)
    with with_memsets_as_kernels(graph.handle, context.loader.module(FILL), context.stream.ptr) as replay:
        replay()
        assert array.tolist() == [value + 1] * count + [3] * 5


@pytest.mark.alone
def test_the_fastest_pass_has_an_energy_within_the_power_limit():
    result = engine.profile("mlp", device="cuda", backend="cublas,cublaslt", error=False)
    slower, faster = sorted(result.variants, key=lambda variant: -variant.time_us)
    assert slower.energy_j is None and slower.sustained_time_us > 0
    assert 0.6 < faster.energy_j / faster.sustained_time_us * 1e6 / result.environment["power_limit_w"] < 1.05


@pytest.mark.alone
def test_a_list_slows_down_under_load_only_if_it_is_bound_by_arithmetic():
    def slowdown(*rows):
        (variant,) = engine.profile(gemm_list(*rows), device="cuda", backend="cublas", error=False).variants
        assert variant.in_pass_us is None and variant.energy_j is None
        return variant.sustained_time_us / variant.time_us

    assert 1.03 < slowdown({"m": 8192, "n": 8192, "k": 4096, "count": 2}, {"m": 512, "n": 512, "k": 512}) < 1.4
    assert slowdown({"m": 16, "n": 4096, "k": 4096, "count": 3}) == pytest.approx(1, abs=0.04)


def test_a_list_that_does_not_fit_at_once_is_loaded_in_groups(monkeypatch):
    from engine.gpu.sustained import ContinuousLoad

    groups, time = [], ContinuousLoad.time
    monkeypatch.setattr(ContinuousLoad, "time", lambda self, parts: groups.append(len(parts)) or time(self, parts))
    monkeypatch.setattr("engine.cuda.context.GpuContext.free_bytes", lambda self: 3 << 30)
    rows = [{"m": 8, "n": 4096, "k": 4096 + 64 * more, "bias": not more} for more in range(3)]
    (variant,) = engine.profile(gemm_list(*rows), device="cuda", backend="cublas", error=False).variants
    assert len(groups) > 1 and sum(groups) == 4 and variant.sustained_time_us > 0


def test_a_micro_batchs_steps_count_for_each_of_them():
    workload = small("decoder", mode="train", dtype="bf16", micro_batches=3)
    (variant,) = engine.profile(workload, device="cuda", backend="cublas", error=False).variants
    assert {step.count for step in variant.steps} == {1, 3}
    assert variant.in_pass_us == pytest.approx(sum(step.in_pass_us * step.count for step in variant.steps))
