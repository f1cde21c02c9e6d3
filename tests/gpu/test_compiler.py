"""Every kernel builds to a cubin for each target that it serves. These tests need NVRTC and no GPU."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import engine
from engine.dtypes import DTYPES
from engine.gpu import compiler
from engine.gpu.launches import copy_launch, hgemm_launch, memory_launch
from engine.graph.window import Window
from engine.plan.tiles import HGEMM_TILES, shortlist
from tests.helpers import gemm_step, norm_step, plan_of, pointwise_step, softmax_step, window_step

# The most that one block may use, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


def build(launches, capability):
    """The assembler's reports, once each cubin is seen to be for the target and to fit it."""
    with ThreadPoolExecutor() as pool:
        built = list(pool.map(lambda launch: compiler.compile_kernel(launch.source, capability), launches))
    for launch, compiled in zip(launches, built, strict=True):
        static = sum(map(int, re.findall(r"(\d+) bytes smem", compiled.log)))
        assert compiled.cubin.startswith(b"\x7fELF") and "warning" not in compiled.log
        assert f"'gemmscope_{launch.source.name}' for '{compiler.target(capability)}'" in compiled.log
        assert static + launch.shared_bytes <= SHARED_BYTES[capability]
    return [compiled.log for compiled in built]


def memory_launches(dtype):
    stem, three = Window((7, 7), (2, 2), (3, 3)), Window((3, 3), padding=(1, 1))
    steps = [
        pointwise_step(dtype, 8, 768, ["bias", "gelu", "residual"]),
        pointwise_step(dtype, 8, 77, ["bias", "residual", "gelu_tanh"]),
        softmax_step(dtype, 1, 512, causal=False),
        softmax_step(dtype, 1, 4099, causal=True),
        norm_step(dtype, 8, 4096),
        norm_step(dtype, 8, 77),
        window_step(dtype, (1, 224, 2240, 3), stem),
        window_step(dtype, (1, 56, 56, 64), three),
        window_step(dtype, (1, 8, 8, 1001), three, groups=7),
        window_step(dtype, (1, 56, 56, 64), three, pool="max"),
        window_step(dtype, (1, 7, 7, 5), Window((7, 7)), pool="avg"),
    ]
    return [memory_launch(step) for step in steps]


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_memory_kernels(capability):
    dtypes = [name for name in ("fp32", "fp16", "bf16") if DTYPES[name].min_capability <= capability]
    launches = [copy_launch(1), *(launch for dtype in dtypes for launch in memory_launches(dtype))]
    assert {launch.source.file for launch in launches} | {"hgemm.cu"} == {f.name for f in compiler.SOURCES.glob("*.cu")}
    assert all(" 0 bytes spill stores" in log for log in build(launches, capability))


@pytest.mark.parametrize("capability", [capability for capability in SHARED_BYTES if capability >= 80])
def test_hgemm(capability):
    tiles = [tile for tile in HGEMM_TILES if tile.shared_bytes <= SHARED_BYTES[capability]]
    plain = gemm_step("hgemm", m=4096, n=768, k=768, bias=True, residual=True)
    launches = [hgemm_launch(plain, plain.gemm, tile) for tile in tiles]
    activations = itertools.cycle(["relu", "gelu", "gelu_tanh", "silu"])
    for tile, (trans_x, trans_w, k) in zip(
        itertools.cycle(tiles), itertools.product([False, True], [False, True], [64, 67])
    ):
        step = gemm_step("hgemm", "bf16", m=k, n=k, k=k, trans_x=trans_x, trans_w=trans_w, activation=next(activations))
        launches.append(hgemm_launch(step, step.gemm, tile))
    logs = build(launches, capability)
    if capability == 90:
        assert all(" 0 bytes spill stores" in log for log in logs[: len(tiles)])


@pytest.mark.parametrize("capability", [capability for capability in SHARED_BYTES if capability >= 80])
def test_every_bundled_gemm_has_tiles_that_fit(capability):
    for name in ("bert", "gpt2", "mlp", "resnet50", "gemm"):
        for gemm in {step.gemm for step in plan_of(engine.load(name)).steps if step.gemm}:
            tiles = shortlist(gemm, sms=100, max_shared_bytes=SHARED_BYTES[capability])
            assert len(tiles) == 3 and all(tile.shared_bytes <= SHARED_BYTES[capability] for tile in tiles)


def test_the_cache_is_used_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = copy_launch(1).source
    cubin = compiler.cached_cubin(source, 90)
    (entry,) = tmp_path.rglob("*.bin")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert compiler.cached_cubin(source, 90) == cubin != compiler.cached_cubin(source, 80)
    monkeypatch.setattr(compiler, "compile_kernel", lambda *_: pytest.fail("compiled again"))
    assert compiler.cached_cubin(source, 90) == cubin
