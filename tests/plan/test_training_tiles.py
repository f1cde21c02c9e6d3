"""What hgemm refuses of a training step, and the tiles that it lists for the rest."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.backends.hgemm import BACKEND
from engine.backends.hgemm.launches import hgemm_recipe
from engine.backends.hgemm.tile_choice import shortlist
from engine.backends.hgemm.wgmma_tiles import (
    BACKWARD_TILES,
    RANK_TILES,
    SHALLOW_TILES,
    SHARING_SPLIT_TILES,
    WGMMA_TILES,
    WgmmaTile,
)
from engine.cuda.launch import SCRATCH, TensorMap
from engine.ops.training_epilogue import ABILITIES, TrainingEpilogue
from engine.tools.bench.training_steps import training_step
from engine.tools.bench.unfused_forms import unfused_forms
from tests.helpers import plan_of
from tests.plan.test_tile_choice import H100, SIZES, listed
from tests.training.steps import training

EPILOGUES = [
    "bias+gelu_aux", "swiglu_aux+residual", "bias+residual+relu_mask", "relu_grad", "gelu_grad+bias_grad",
    "mask_grad", "swiglu_grad", "accumulate", "accumulate_fp32",
]  # fmt: skip


def step_of(epilogue, m=256, n=256, k=256, **fields):
    return training_step("gemm", "bf16", m, n, k, epilogue, **fields)


def test_hopper_has_every_ability_and_no_other_gpu_has_any():
    steps = list(map(step_of, EPILOGUES))
    assert {ability for step in steps for ability in TrainingEpilogue.of(step).abilities} == set(ABILITIES)
    assert {BACKEND.refusal(step, 90) for step in steps} == {None}
    assert all("sm_90 only" in BACKEND.refusal(step, capability) for step in steps for capability in (80, 120))


@pytest.mark.parametrize(
    ("epilogue", "fields", "reason"),
    [
        ("gelu_aux", {"n": 100}, "multiples of 8"),
        ("swiglu_aux", {"n": 24}, "multiples of 8"),
        ("accumulate", {"n": 100}, "multiples of 8"),
        ("swiglu_grad+bias_grad", {}, "not after a gate's gradient"),
        ("gelu_grad+bias_grad", {"batch": 2}, "lone GEMM"),
        ("gelu_grad", {"m": 2**31 - 8}, "no dimension over"),
    ],
)
def test_refusals_give_the_reason(epilogue, fields, reason):
    assert reason in BACKEND.refusal(step_of(epilogue, **fields), 90)


@given(m=SIZES, n=SIZES, k=SIZES, trans_x=st.booleans(), trans_w=st.booleans(), epilogue=st.sampled_from(EPILOGUES))
def test_what_is_not_refused_has_tiles_that_the_gpu_and_tma_accept(n, epilogue, **fields):
    step = step_of(epilogue, n=n if epilogue == "accumulate_fp32" else 16 * n, **fields)
    tiles = shortlist(step, step.gemm, H100)
    assert BACKEND.refusal(step, 90) is None and len(tiles) >= 3
    assert all(isinstance(tile, WgmmaTile) for tile in tiles)
    for launch in (launch for tile in tiles for launch in hgemm_recipe(step, step.gemm, tile).launches):
        assert launch.shared_bytes <= H100.max_shared_bytes and launch.cluster <= 8
        for tensor in (each for each in launch.arguments if isinstance(each, TensorMap) and each.operand):
            assert tensor.layout.ld % 8 == tensor.layout.batch_stride % 8 == tensor.operand.offset % 16 == 0


def test_column_sums_and_a_repacked_operand_have_their_own_scratch():
    step = step_of("gelu_grad+bias_grad", m=300, n=64, k=77, trans_w=True)
    repack, _, adding = hgemm_recipe(step, step.gemm, WgmmaTile(128, 64, "pingpong")).launches
    partial_sums, _, _, rows, cols = adding.arguments
    assert partial_sums == (SCRATCH, 0) and (rows.value, cols.value) == (12, 64)
    assert repack.arguments[1].place == SCRATCH and repack.arguments[1].offset >= 4 * 12 * 64


@pytest.mark.parametrize(
    ("family", "abilities"),
    [
        ("decoder", {"aux", "activation_grad", "bias_grad", "accumulate"}),
        ("grouped", {"aux", "gate_grad", "accumulate"}),
        ("relu mlp", {"mask", "mask_grad"}),
    ],
)
def test_a_training_step_is_fused_and_every_gemm_has_a_launch(family, abilities):
    plan = plan_of(training(family, micro_batches=2), "hgemm", "full")
    steps = [step for step in plan.steps if step.backend == "hgemm"]
    assert abilities <= {each for step in steps for each in TrainingEpilogue.of(step).abilities}
    for step in steps:
        assert hgemm_recipe(step, step.gemm, shortlist(step, step.gemm, H100)[0]).launches
        for form in unfused_forms(step, "cublaslt", 90):
            written = {tensor.name for each in form for tensor in each.outputs}
            assert {tensor.name for tensor in step.outputs} <= written


def test_backward_tiles_have_names_of_their_own():
    names = [tile.name for tile in (*WGMMA_TILES, *BACKWARD_TILES, *RANK_TILES, *SHARING_SPLIT_TILES)]
    assert len(set(names)) == len(names) and set(SHALLOW_TILES) < set(WGMMA_TILES)


def test_a_weights_gradient_fills_one_wave():
    first = listed(m=3072, n=768, k=8192, trans_x=True, trans_w=True)[0]
    assert {first.a, first.b} == {128, 144}  # 6 x 22 tiles, on 132 SMs
    assert (192, 96) in {(tile.a, tile.b) for tile in listed(m=3072, n=768, k=8192, trans_x=True, trans_w=True)}
    assert WgmmaTile(128, 128, "pair", splits=2) in listed(m=1024, n=1024, k=8192, trans_x=True, trans_w=True)


def test_only_a_small_weights_gradient_lists_tiles_that_split_k_and_share_loads():
    def sharing(**row):
        return [tile for tile in listed(k=8192, **row) if tile in SHARING_SPLIT_TILES]

    assert WgmmaTile(128, 96, "pair", (2, 2), splits=2) in sharing(m=960, n=576, trans_x=True, trans_w=True)
    assert not sharing(m=3072, n=1024, trans_x=True, trans_w=True) and not sharing(m=960, n=576)


@pytest.mark.parametrize(("m", "n"), [(16, 1024), (1024, 16)])
def test_an_adapters_gradient_is_split_over_most_sms(m, n):
    assert 8 in {tile.splits for tile in listed(m=m, n=n, k=8192, trans_x=True, trans_w=True)}


@pytest.mark.parametrize("row", [{"m": 1024, "n": 1024}, {"m": 100_352, "n": 64}, {"m": 512, "n": 64, "batch": 96}])
def test_a_forward_gemm_lists_no_backward_tile(row):
    assert not set(listed(k=8192, **row)) & {*BACKWARD_TILES, *RANK_TILES}


@pytest.mark.parametrize(("m", "n", "width"), [(2048, 8, 16), (16, 2048, 16), (2048, 32, 32)])
def test_an_adapters_gradient_loads_no_more_than_a_narrow_panel_of_its_rank(m, n, width):
    step = step_of("", m=m, n=n, k=8192, trans_x=True, trans_w=True)
    tiles = [tile for tile in shortlist(step, step.gemm, H100) if tile in RANK_TILES]
    assert tiles and {(tile.loaded_b(step.gemm), tile.swapped) for tile in tiles} == {(width, m < n)}


def test_a_rank_as_k_lists_the_largest_tiles():
    assert set(SHALLOW_TILES) <= set(listed(m=8192, n=1024, k=8))


@pytest.mark.parametrize(
    ("epilogue", "backend", "forms"),
    [
        ("bias+gelu_tanh_aux", "cublaslt", [[1, 2], [2, 1], [3]]),
        ("bias+gelu_aux", "cublaslt", [[1, 2], [2, 1]]),
        ("gelu_tanh_grad+bias_grad", "cublaslt", [[1, 1, 1], [2, 1], [3]]),
        ("swiglu_grad", "cublaslt", [[1, 1]]),
        ("accumulate_fp32", "cublas", [[1, 1]]),
    ],
)
def test_the_vendor_runs_with_each_part_of_the_epilogue_that_it_has(epilogue, backend, forms):
    found = unfused_forms(step_of(epilogue), backend, 90)
    assert [[len(step.ops) for step in form] for form in found] == forms
