"""The tile shapes of our HGEMM, and the cost function that short-lists them for a GEMM."""

import math
from dataclasses import dataclass

from engine.graph.ops import Gemm

TILE_K = 64  # 128-byte rows, the width of the shared-memory swizzle
SHORTLIST = 3


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    warps_m: int
    warps_n: int
    stages: int
    blocks_per_sm: int
    """How many must fit an SM's registers together."""
    efficiency: float
    """Its main loop's speed relative to the best tile's: smaller tiles load more for each FLOP."""

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{TILE_K}_{self.warps_m * self.warps_n}warps_{self.stages}stages"

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.m + self.n) * TILE_K * 2

    def count(self, gemm: Gemm) -> int:
        return gemm.batch * math.ceil(gemm.m / self.m) * math.ceil(gemm.n / self.n)


# The efficiencies are an H100's on 4096 cubed, with the partly empty last wave taken out.
HGEMM_TILES = (
    Tile(256, 128, warps_m=4, warps_n=2, stages=3, blocks_per_sm=1, efficiency=1.0),
    Tile(128, 192, warps_m=2, warps_n=4, stages=4, blocks_per_sm=1, efficiency=0.87),
    Tile(128, 128, warps_m=2, warps_n=2, stages=3, blocks_per_sm=2, efficiency=0.92),
    Tile(64, 192, warps_m=1, warps_n=4, stages=3, blocks_per_sm=2, efficiency=0.84),
    Tile(64, 128, warps_m=2, warps_n=2, stages=3, blocks_per_sm=3, efficiency=0.78),
    Tile(128, 64, warps_m=2, warps_n=2, stages=3, blocks_per_sm=3, efficiency=0.75),
    Tile(64, 64, warps_m=2, warps_n=2, stages=4, blocks_per_sm=3, efficiency=0.63),
)


def shortlist(gemm: Gemm, sms: int, max_shared_bytes: int) -> list[Tile]:
    """The tiles worth timing, the likeliest first. The busiest SM sets the time, so tail waves count in full."""

    def cost(tile: Tile) -> float:
        return math.ceil(tile.count(gemm) / sms) * tile.m * tile.n / tile.efficiency

    return sorted((tile for tile in HGEMM_TILES if tile.shared_bytes <= max_shared_bytes), key=cost)[:SHORTLIST]
