"""Every kernel builds to a cubin for each target that it serves. These tests need NVRTC and no GPU."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

from engine.backends.cudnn.sinks import sinks_launch
from engine.backends.hgemm.few_rows import few_rows_recipes
from engine.backends.hgemm.forward_tiles import FORWARD_TILES
from engine.backends.hgemm.ladder import RUNGS
from engine.backends.hgemm.launches import KERNELS as HGEMM_KERNELS
from engine.backends.hgemm.launches import hgemm_recipe, mma_launch
from engine.backends.hgemm.mma_tiles import MMA_TILES
from engine.backends.hgemm.spread_tiles import MOST_SPLITS, SPREAD_TILES
from engine.backends.hgemm.wgmma_tiles import BACKWARD_TILES, RANK_TILES, SHARING_SPLIT_TILES, WGMMA_TILES
from engine.base.dtypes import DTYPES, FP16
from engine.base.weight_formats import FP8_BLOCK
from engine.cuda import compiler
from engine.cuda.graphs import FILL
from engine.gpu.copy import copy_launch, l2_launch
from engine.ops import KERNELS
from engine.ops.attention import Attention
from engine.ops.window import Window
from engine.passes.precision import decompose
from engine.plan.planner import Target, make_plan
from engine.tools.bench.training_steps import training_step
from tests.backends.model_steps import FEW_ROWS, preloading_step
from tests.helpers import (
    case,
    gemm_step,
    latent_step,
    norm_step,
    plan_of,
    pointwise_step,
    quantising_step,
    small,
    softmax_step,
    window_step,
)
from tests.ops.examples import EXAMPLES, example_plan
from tests.passes.kernel_cases import KERNEL_CASES, case_graph, case_plans
from tests.quantised.formats import FORMATS, dequantising_step
from tests.quantised.kernel_steps import CASES, kernel_step, tiles_for
from tests.training.steps import training

# The most that one block may use, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


def build(launches, capability):
    """The assembler's reports, once each cubin is seen to be for the target and to fit it."""
    with ThreadPoolExecutor() as pool:
        built = list(pool.map(lambda launch: compiler.compile_kernel(launch.source, capability), launches))
    for launch, compiled in zip(launches, built, strict=True):
        static = sum(map(int, re.findall(r"(\d+) bytes smem", compiled.log)))
        assert compiled.cubin.startswith(b"\x7fELF") and "warning" not in compiled.log
        assert "Performance Loss" not in compiled.log  # serialised wgmma, or an ignored setmaxnreg
        assert f"'gemmscope_{launch.source.name}' for '{compiler.target(capability)}'" in compiled.log
        assert static + launch.shared_bytes <= SHARED_BYTES[capability]
    return [compiled.log for compiled in built]


def memory_launch(step):
    return step.anchor.launch(step)


def memory_launches(dtype, capability):
    stem, three = Window((7, 7), (2, 2), (3, 3)), Window((3, 3), padding=(1, 1))
    steps = [
        pointwise_step(dtype, 8, 768, ["bias", "gelu", "residual"]),
        pointwise_step(dtype, 8, 77, ["bias", "residual", "gelu_tanh"]),
        pointwise_step(dtype, 8, 768, ["bias", "swiglu", "residual"]),
        pointwise_step(dtype, 8, 78, ["swiglu"]),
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
    is_tried = capability == 90 and dtype == "bf16"
    for name in ("experts", "latent_decode", "parallel", "translator", "sandwich") if is_tried else ():
        plan = make_plan(decompose(small(name, dtype=dtype)), "cublas", "full", Target(capability))
        steps += [step for step in plan.steps if step.backend is None]
    steps += [step for step in plan_of(small("vision", dtype=dtype)).steps if step.ops[0].label == "add_positions"]
    steps += [step for step in plan_of(small("latent", dtype=dtype)).steps if step.kind == "routing"]
    experts = {"count": 40, "top_k": 3, "routing": 1 if capability >= 80 else "balanced"}
    served = small("grouped_decode", layers=1, dtype=dtype, kv_dtype="fp8", experts=experts)
    steps += [s for s in plan_of(served).steps if s.kind in ("routing", "dequantise") or s.name.endswith("attn.k")]
    steps += [step for name in EXAMPLES for step in example_plan(name, dtype).steps]
    return list({launch.source: launch for launch in map(memory_launch, steps)}.values())


@pytest.mark.parametrize("capability", [case(each, slow=each not in (75, 90)) for each in SHARED_BYTES])
def test_memory_kernels(capability):
    dtypes = [name for name in ("fp32", "fp16", "bf16") if DTYPES[name].min_capability <= capability]
    launches = [copy_launch(1), *(launch for dtype in dtypes for launch in memory_launches(dtype, capability))]
    elsewhere = {KERNELS / f"{name}.cu" for name in ("quantise", "dequantise", "decode_attention", "tiled_attention")}
    elsewhere |= {KERNELS / f"{name}.cu" for name in ("choose", "sort_choices", "move_rows") if capability < 80}
    elsewhere |= {KERNELS / f"latent_{name}.cu" for name in ("attention", "join")}
    elsewhere |= {launch.source.file for launch in training_launches("bf16", 90)}
    assert {launch.source.file for launch in launches[1:]} | elsewhere == set(KERNELS.glob("*.cu"))
    launches += [l2_launch(132, 50 << 20), replace(launches[0], source=FILL)]
    assert all(" 0 bytes spill stores" in log for log in build(launches, capability))


TRAINING_WAYS = {
    "experts": {"micro_batches": 2},
    "conv": {},
    "grouped": {},
    "relu mlp": {},
    "ragged": {},
    "decoder": {"tied_head": False},
}


def training_launches(dtype, capability):
    graphs = (decompose(training(name, dtype=dtype, **fields)) for name, fields in TRAINING_WAYS.items())
    plans = (make_plan(graph, "cublas", "full", Target(capability)) for graph in graphs)
    steps = (step for plan in plans for step in plan.steps if not step.backend and step.ops[0].label != "avg_pool")
    return list({each.source: each for step in steps for each in step.anchor.recipe(step).launches}.values())


@pytest.mark.parametrize(
    ("capability", "dtype"), [(90, "bf16"), case(75, "fp16", slow=True), case(120, "fp32", slow=True)]
)
def test_the_kernels_of_training(capability, dtype):
    launches = training_launches(dtype, capability)
    assert all(" 0 bytes spill stores" in log for log in build(launches, capability))


def test_the_kernels_of_latent_attention():
    steps = (latent_step("bf16", 8, 128, 4096), latent_step("fp16", 1, 16, 4096, 256, 32))
    launches = [launch for step in steps for launch in step.anchor.recipe(step).launches]
    assert [launch.source.name for launch in launches] == ["latent_attention", "latent_join"] * 2
    assert all(" 0 bytes stack frame" in log for log in build(launches, 90))


def test_the_kernels_of_recorded_programs():
    steps = (step for name in KERNEL_CASES for plan in case_plans(case_graph(name))[1:] for step in plan.steps)
    launches = {each.source: each for each in (memory_launch(step) for step in steps if not step.backend)}
    assert {source.name for source in launches} == {"elementwise", "heads", "tiled_attention"}
    assert all(" 0 bytes spill stores" in log for log in build(list(launches.values()), 90))


@pytest.mark.parametrize("capability", [89, 90, 120])
def test_quantising_kernels(capability):
    steps = [
        quantising_step("fp8", 8, 768, []),
        quantising_step("fp8_row", 8, 2 * 14336, ["bias", "swiglu"]),
        quantising_step("fp8_row", 8, 4096, ["residual", "layer"], "fp16", keeps_input=True),
    ]
    assert all(" 0 bytes spill stores" in log for log in build(list(map(memory_launch, steps)), capability))


@pytest.mark.parametrize("capability", [case(75, slow=True), 90])
def test_dequantising_kernels(capability):
    steps = [dequantising_step(form, (8, 4096, 4096), FP16) for form in FORMATS.values()]
    assert all(" 0 bytes stack frame" in log for log in build(list(map(memory_launch, steps)), capability))


@pytest.mark.parametrize("are_all", [False, case(True, slow=True)])
@pytest.mark.parametrize("name", CASES)
def test_tiles_for_quantised_weights_and_groups_spill_a_few_words_at_most(name, are_all):
    step = kernel_step(name)
    tiles = tiles_for(step)[: None if are_all else 1]
    logs = build([hgemm_recipe(step, step.gemm, tile).launches[-1] for tile in tiles], 90)
    assert max(int(re.search(r"(\d+) bytes stack frame", log)[1]) for log in logs) <= 32
    assert all("Used 168 registers" in log for tile, log in zip(tiles, logs, strict=True) if tile.threads == 384)


def test_the_kernels_of_other_gpus_groups_of_block_scales_and_of_sinks():
    step = kernel_step("many in some")
    build([mma_launch(step, step.gemm, MMA_TILES[-1])], 80)
    graph = decompose(small("grouped", hidden=256, ffn=4224, sinks=True, dtype="fp8_block"), frozenset([FP8_BLOCK]))
    steps = dict.fromkeys(make_plan(graph, "cublaslt", "full").steps)
    launches = [memory_launch(step) for step in steps if step.quantised]
    launches += [sinks_launch(step, Attention.of(step.ops)) for step in steps if step.kind == "attention"]
    assert {launch.source.name for launch in launches} == {"norm", "quantise", "apply_sinks"}
    assert all(" 0 bytes stack frame" in log for log in build(launches, 90))


@pytest.mark.parametrize("capability", [case(each, slow=each != 80) for each in SHARED_BYTES if each >= 80])
def test_mma_tiles(capability):
    tiles = [tile for tile in MMA_TILES if tile.shared_bytes <= SHARED_BYTES[capability]]
    plain = gemm_step("hgemm", m=4096, n=768, k=768, bias=True, residual=True)
    launches = [mma_launch(plain, plain.gemm, tile) for tile in tiles]
    activations = itertools.cycle(["relu", "gelu", "gelu_tanh", "silu"])
    for tile, (trans_x, trans_w, k) in zip(
        itertools.cycle(tiles), itertools.product([False, True], [False, True], [64, 67])
    ):
        step = gemm_step("hgemm", "bf16", m=k, n=k, k=k, trans_x=trans_x, trans_w=trans_w, activation=next(activations))
        launches.append(mma_launch(step, step.gemm, tile))
    logs = build(launches, capability)
    assert all(" 0 bytes spill stores" in log for log in logs[: len(tiles)])


WGMMA_USES = {
    "plain": ("fp16", {}),
    "whole epilogue": ("bf16", {"epilogue": "bias+gelu+residual"}),
    "residual": ("bf16", {"epilogue": "bias+residual"}),
    "gated": ("bf16", {"epilogue": "bias+swiglu"}),
    "unaligned output": ("fp16", {"n": 4097}),
    "unaligned whole epilogue": ("fp16", {"n": 4097, "epilogue": "bias+gelu+residual"}),
}


# `make test` builds every tile in the plain use, and a different quarter of them in each other use.
@pytest.mark.parametrize(
    ("use", "quarter"),
    [
        case(use, quarter, slow=use != "plain" and quarter != place % 4)
        for place, use in enumerate(WGMMA_USES)
        for quarter in range(4)
    ],
)
def test_wgmma_tiles_never_spill(use, quarter):
    dtype, fields = WGMMA_USES[use]
    step = gemm_step("hgemm", dtype, **{"m": 4096, "n": 4096, "k": 4096} | fields)
    tiles = [tile for tile in WGMMA_TILES if tile.can_run(step, step.gemm)]
    assert len(tiles) == len(WGMMA_TILES) if use == "plain" else len(tiles) > 20
    assert_no_spills(step, tiles[quarter::4])


FORWARD_USES = ["", "bias+residual", "bias+gelu", "bias+swiglu", "bias+gelu+residual", "bias+swiglu+residual"]


# `make test` builds each tile in one of the first four uses, if it can run that.
@pytest.mark.parametrize(
    ("epilogue", "quarter"),
    [case(use, quarter, slow=quarter != place) for place, use in enumerate(FORWARD_USES) for quarter in range(4)],
)
def test_forward_tiles_never_spill(epilogue, quarter):
    step = gemm_step("hgemm", "bf16", m=4096, n=4096, k=4096, epilogue=epilogue)
    tiles = [tile for tile in FORWARD_TILES if tile.can_run(step, step.gemm)]
    assert len(tiles) > 40 if epilogue else len(tiles) == len(FORWARD_TILES)
    assert_no_spills(step, tiles[quarter::4])


@pytest.mark.parametrize("splits", [case(splits, slow=splits > 2) for splits in range(2, MOST_SPLITS + 1)])
def test_spread_tiles_never_spill(splits):
    gradient = partial(training_step, "gemm", "bf16", 384, 512, 4096, trans_x=True, trans_w=True)
    steps = [gemm_step("hgemm", "bf16", m=300, n=512, k=4096, epilogue=use) for use in FORWARD_USES[:4]]
    for step in (*steps, *map(gradient, ("", "accumulate", "accumulate_fp32", "bias_grad"))):
        tiles = [replace(tile, splits=splits) for tile in SPREAD_TILES if tile.splits <= splits]
        able = [tile for tile in tiles if tile.can_run(step, step.gemm) and not tile.has_ragged_b(step.gemm)]
        assert len(able) >= 5
        assert_no_spills(step, able)


TRAINING_USES = [
    "bias+gelu_aux", "bias+swiglu_aux", "bias+swiglu_aux+residual", "bias+residual+relu_mask", "gelu_grad",
    "gelu_grad+bias_grad", "mask_grad+bias_grad", "geglu_grad", "accumulate", "accumulate_fp32", "bias_grad", "",
]  # fmt: skip


# `make test` builds the two tiles with the most sums in each use, and some `BACKWARD_TILES` in the plain one.
@pytest.mark.parametrize("are_all", [False, case(True, slow=True)])
@pytest.mark.parametrize("epilogue", TRAINING_USES)
def test_training_epilogues_never_spill(epilogue, are_all):
    is_backward = not ("_aux" in epilogue or "_mask" in epilogue)
    step = training_step(
        "gemm", "fp16", 4096, 4096, 4096, epilogue, trans_x=epilogue == "bias_grad", trans_w=is_backward
    )
    sharing = SHARING_SPLIT_TILES if epilogue in ("", "accumulate", "accumulate_fp32", "bias_grad") else ()
    tiles = [tile for tile in (*BACKWARD_TILES, *RANK_TILES, *sharing, *WGMMA_TILES) if tile.can_run(step, step.gemm)]
    assert len(tiles) > 20
    largest = sorted(tiles, key=lambda tile: tile.sums_per_lane)[-2:]
    assert_no_spills(step, tiles if are_all else largest if epilogue else tiles[: len(BACKWARD_TILES) : 3])


def assert_no_spills(step, tiles):
    logs = build([hgemm_recipe(step, step.gemm, tile).launches[0] for tile in tiles], 90)
    assert [tile.name for tile, log in zip(tiles, logs, strict=True) if " 0 bytes stack frame" not in log] == []
    for tile, log in zip(tiles, logs, strict=True):
        if given := {384: 168, 512: 128}.get(tile.threads):  # with fewer, setmaxnreg would wait for ever
            assert f"Used {given} registers" in log, tile.name


@pytest.mark.parametrize("capability", [80, 90, case(120, slow=True)])
def test_the_ladder_the_repacking_and_attention(capability):
    steps = [gemm_step("hgemm", dtype, m=512, n=512, k=512) for dtype in ("fp16", "bf16")]
    rungs = [rung for rung in RUNGS if capability == 90 or not rung.needs_hopper]
    launches = [rung.launch(step, step.gemm) for rung, step in zip(rungs, itertools.cycle(steps))]
    if capability == 90:
        ragged = gemm_step("hgemm", m=512, n=512, k=511, trans_w=True)
        launches += hgemm_recipe(ragged, ragged.gemm, WGMMA_TILES[1]).launches
        models = [small("grouped_decode", batch=16, heads=h, kv_heads=4, head_dim=d) for h, d in ((64, 128), (4, 64))]
        models.append(small("decoder", mode="decode", seq_len=999, head_dim=128, kv_dtype="fp8", sinks=True))
        models += [small(name, head_dim=64) for name in ("encoder", "decoder")]
        fused = [
            step
            for model in models
            for step in plan_of(model, "best", "full").distinct_steps
            if step.kind == "attention"
        ]
        attention = [memory_launch(step) for step in fused if step.backend is None]
        assert all(" 0 bytes stack frame" in log for log in build(attention, 90))
        launches += few_rows_recipes(preloading_step(**FEW_ROWS[0]), sms=132).popitem()[1].launches
        latent = latent_step("bf16", 8, 128, 4096)
        launches += [*attention[:: len(attention) - 1], latent.anchor.recipe(latent).launches[0]]
        expected = {*HGEMM_KERNELS.rglob("*.cu"), *KERNELS.glob("*_attention.cu")}
        assert {launch.source.file for launch in launches} == expected
    build(launches, capability)


def test_the_cache_is_used_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = copy_launch(1).source
    cubin = compiler.cached_cubin(source, 90)
    (entry,) = tmp_path.rglob("*.bin")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert compiler.cached_cubin(source, 90) == cubin != compiler.cached_cubin(source, 80)
    monkeypatch.setattr(compiler, "compile_kernel", lambda *_: pytest.fail("compiled again"))
    assert compiler.cached_cubin(source, 90) == cubin
