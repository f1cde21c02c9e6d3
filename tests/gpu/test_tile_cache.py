"""These need NVRTC, whose version is part of the key, and no GPU."""

from engine.backends.hgemm.tile_cache import TileCache
from engine.backends.hgemm.wgmma_tiles import WGMMA_TILES
from engine.tools.bench.training_steps import training_step
from tests.helpers import gemm_step

TILES = WGMMA_TILES[:3]
ROW = {"m": 64, "n": 64, "k": 64}


def winner(gpu="H100", dtype="fp16", tiles=TILES, **changed):
    step = gemm_step("hgemm", dtype, **ROW | changed)
    return TileCache(gpu).winner(step, step.gemm, tiles)


def remember():
    step = gemm_step("hgemm", **ROW)
    TileCache("H100").remember(step, step.gemm, TILES, TILES[1].name)


def test_a_winner_holds_only_for_the_same_gpu_gemm_and_source(monkeypatch):
    assert winner() is None
    remember()
    assert winner() == winner(name="another name") == TILES[1]
    others = [winner("H200"), winner(dtype="bf16"), winner(m=65), winner(bias=True), winner(tiles=TILES[:2])]
    assert others == [None] * 5
    monkeypatch.setattr("engine.backends.hgemm.tile_cache.sources_digest", lambda _: "edited")
    assert winner() is None


def test_each_training_epilogue_has_its_own_winner():
    epilogues = ["", "relu_aux", "relu_mask", "relu_grad", "mask_grad", "gelu_grad", "gelu_grad+bias_grad"]
    steps = [training_step("gemm", "fp16", 64, 64, 64, each) for each in (*epilogues, "accumulate", "accumulate_fp32")]
    cache = TileCache("H100")
    for step in (gemm_step("hgemm", **ROW, activation="relu"), *steps):
        assert cache.winner(step, step.gemm, TILES) is None
        cache.remember(step, step.gemm, TILES, TILES[1].name)
        assert cache.winner(step, step.gemm, TILES) == TILES[1]


def test_a_damaged_entry_is_raced_again(tmp_path):
    remember()
    (entry,) = (tmp_path / "tiles").iterdir()
    for content in (b"", entry.read_bytes()[:-1], b"\xff\x00"):
        entry.write_bytes(content)
        assert winner() is None


def test_a_folder_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "tiles").write_text("a file is in the way")
    remember()
    assert winner() is None
