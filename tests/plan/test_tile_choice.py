import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.backends.hgemm import loads
from engine.backends.hgemm.forward_tiles import FORWARD_TILES
from engine.backends.hgemm.launches import hgemm_recipe, tile_order
from engine.backends.hgemm.mma_tiles import MMA_TILES, MmaTile
from engine.backends.hgemm.spread_tiles import SPREAD_TILES
from engine.backends.hgemm.tile_choice import GpuLimits, shortlist
from engine.backends.hgemm.wgmma_tiles import WGMMA_TILES, WgmmaTile
from engine.cuda.launch import TensorMap
from engine.tools.bench.training_steps import training_step
from tests.helpers import gemm_step

H100, L40S = GpuLimits(90, 132, 227 << 10), GpuLimits(89, 142, 99 << 10)
SPREAD = {"m": 384, "n": 2048, "k": 24576}
SIZES = st.one_of(st.integers(1, 70), st.integers(1, 3000).map(lambda size: 8 * size), st.integers(1, 60_000))


def listed(chip=H100, **row):
    step = gemm_step("hgemm", **row)
    return shortlist(step, step.gemm, chip)


def test_names_tell_tiles_apart():
    names = [tile.name for tile in (*MMA_TILES, *WGMMA_TILES, *FORWARD_TILES, *SPREAD_TILES)]
    assert len(set(names)) == len(names)


def test_the_first_choice_fills_the_waves():
    step = gemm_step("hgemm", m=4096, n=768, k=3072)
    first = shortlist(step, step.gemm, H100)[0]
    assert 4096 * 768 / (first.a * first.b) in (128, 256)
    assert shortlist(step, step.gemm, GpuLimits(80, 132, 163 << 10))[0].count(step.gemm) == 128


def test_few_rows_swap_and_few_tiles_split():
    assert all(tile.swapped for tile in listed(m=8, n=8192, k=8192)[:5])
    assert listed(m=8, n=512, k=8192)[0].splits > 1
    assert all(tile.splits == 1 for tile in listed(m=8192, n=8192, k=8192))


@pytest.mark.parametrize("row", [{"m": 16}, {"batch": 2}, {"trans_w": True}, {"n": 1535}, {"k": 1535}])
def test_forward_tiles_compete_only_in_a_lone_aligned_gemm_of_many_rows(row):
    def forward(**row):
        return {replace(tile, order="bands") for tile in listed(**row) if tile not in MMA_TILES} & set(FORWARD_TILES)

    cube = {"m": 1536, "n": 1536, "k": 1536}
    assert WgmmaTile(192, 96, "trio", (2, 1)) in forward(**cube) and not forward(**cube | row)


def test_one_wave_races_both_orders_and_many_waves_keep_their_bands():
    one, many = listed(m=1536, n=1536, k=1536), listed(m=8192, n=8192, k=8192)
    assert {tile.order for tile in one if replace(tile, order=one[0].order) == one[0]} == {"rows", "columns"}
    assert {tile.order for tile in many} == {"bands"} and len(many) < len(one) <= 13


@pytest.mark.parametrize("layout", [{}, {"trans_x": True, "trans_w": True}], ids=["forward", "gradient"])
def test_a_long_k_under_a_small_output_is_spread_over_nearly_all_the_sms(layout):
    step = gemm_step("hgemm", **SPREAD, **layout)
    tiles = [tile for tile in shortlist(step, step.gemm, H100) if tile.spread]
    assert tiles and all(120 <= tile.blocks(step, step.gemm) <= 132 for tile in tiles)
    for recipe in (hgemm_recipe(step, step.gemm, tile) for tile in tiles):
        assert recipe.launches[0].cluster <= 2 and 384 * 2048 * 4 < recipe.scratch_bytes < 32 << 20
    assert not any(tile.spread for row in ({"k": 2048}, {"m": 4096}) for tile in listed(**SPREAD | row, **layout))


def test_a_spread_tile_comes_first_only_where_it_is_clearly_best():
    assert listed(**SPREAD)[0].spread
    tiles = listed(m=256, n=6144, k=16384)
    assert not tiles[0].spread and any(tile.spread for tile in tiles)


@pytest.mark.parametrize("epilogue", ["bias_grad", "accumulate", "accumulate_fp32"])
def test_three_warpgroups_take_no_training_epilogue(epilogue):
    def teams(epilogue):
        step = training_step("gemm", "bf16", 768, 768, 8192, epilogue, trans_x=True, trans_w=True)
        return {tile.team for tile in shortlist(step, step.gemm, H100) if tile.spread}

    assert teams("") == {"pair", "trio"} and teams(epilogue) == {"pair"}


def test_a_spread_tile_cannot_stand_in_for_more_rows_than_one_wave_holds():
    tile, step = listed(**SPREAD)[0], gemm_step("hgemm", **SPREAD | {"m": 4096})
    assert not tile.can_run(step, step.gemm)


def test_an_edge_map_has_the_rows_that_whole_boxes_leave():
    step = gemm_step("hgemm", m=571, n=2112, k=512)
    *_, of_x, of_w, _ = hgemm_recipe(step, step.gemm, WgmmaTile(128, 96, "pair", (2, 1))).launches[0].arguments
    assert of_x.box == (571 - 4 * 128, 64) and of_x.operand and not of_w.operand  # 2,112 is 44 slices of 48


@pytest.mark.parametrize(("m", "is_streamed"), [(512, True), (8192, False)])
def test_weights_are_streamed_unless_a_later_wave_reads_them_again(m, is_streamed):
    step = gemm_step("hgemm", m=m, n=8192, k=512)
    assert loads.streams_weights(step, step.gemm, WgmmaTile(128, 256, "pair", (2, 1))) == is_streamed


def test_the_first_wave_shares_out_the_first_steps_of_its_weights():
    step = gemm_step("hgemm", m=2048, n=2048, k=2048)
    each, pieces, strips = loads.prefetch(step, step.gemm, WgmmaTile(128, 256, "pair", (2, 1)))
    assert (each, strips) == (1, 2048 // 256) and pieces == 3 * strips


def test_only_an_unaligned_operand_is_fed():
    assert not any(tile.fed for tile in listed(m=100_000, n=64, k=144))
    assert any(tile.fed and not tile.swapped for tile in listed(m=100_000, n=64, k=147) if tile not in MMA_TILES)


def test_mma_competes_on_hopper_only_where_wgmma_must_repack():
    assert not any(isinstance(tile, MmaTile) for tile in listed(m=512, n=513, k=512))
    assert {isinstance(tile, MmaTile) for tile in listed(m=512, n=512, k=513)} == {True, False}


@given(
    m=SIZES, n=SIZES, k=SIZES, batch=st.sampled_from([1, 3]), trans_x=st.booleans(), trans_w=st.booleans(),
    epilogue=st.sampled_from(["none", "bias+gelu+residual", "swiglu", "swiglu+residual"]),
    chip=st.sampled_from([H100, L40S]),
)  # fmt: skip
def test_any_gemm_has_tiles_that_the_gpu_and_tma_accept(chip, n, epilogue, **row):
    step = gemm_step("hgemm", n=n * (2 if "swiglu" in epilogue else 1), epilogue=epilogue, **row)
    tiles = shortlist(step, step.gemm, chip)
    assert len(tiles) >= 3 and (chip == H100 or all(isinstance(tile, MmaTile) for tile in tiles))
    for launch in (launch for tile in tiles for launch in hgemm_recipe(step, step.gemm, tile).launches):
        assert launch.shared_bytes <= chip.max_shared_bytes and launch.cluster <= 8
        assert launch.blocks % launch.cluster == 0
        for tensor in (each for each in launch.arguments if isinstance(each, TensorMap) and each.operand):
            assert tensor.layout.ld % 8 == tensor.layout.batch_stride % 8 == tensor.operand.offset % 16 == 0
            assert tensor.box[0] <= 256 and tensor.box[1] in (16, 32, 64)


@pytest.mark.parametrize(("rows", "cols", "band"), [(1, 1, 8), (7, 5, 1), (7, 5, 3), (6, 4, 3), (5, 9, 8)])
def test_the_tile_order_visits_each_tile_once(rows, cols, band):
    """The arithmetic of tile_order.cuh, on the launcher's constants."""
    count, _, whole_bands, *fields = tile_order(2, rows, cols, band)
    per_matrix, per_band, height, last_height = zip(fields[::2], fields[1::2], strict=True)

    def divide(number, divisor):
        quotient = number * divisor[1] >> 32
        quotient += number - quotient * divisor[0] >= divisor[0]
        return quotient, number - quotient * divisor[0]

    visited = []
    for number in range(count):
        batch, number = divide(number, per_matrix)
        index, number = divide(number, per_band)
        col, row = divide(number, height if index < whole_bands else last_height)
        visited.append((batch, index * height[0] + row, col))
    assert sorted(visited) == list(itertools.product(range(2), range(rows), range(cols)))
