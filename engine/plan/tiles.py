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
    efficiency: float
    """Its main loop's speed relative to the best tile's: smaller tiles load more for each FLOP."""

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{TILE_K}_{self.warps_m * self.warps_n}warps_{self.stages}stages"

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def slab_bytes(self) -> int:
        """What the epilogue needs: 16 padded rows of fp32 for each warp."""
        return self.warps_m * self.warps_n * 16 * (self.n // self.warps_n + 8) * 4

    def count(self, gemm: Gemm) -> int:
        return gemm.batch * math.ceil(gemm.m / self.m) * math.ceil(gemm.n / self.n)

    def shared_bytes(self, k: int | None = None) -> int:
        """A short k loop fills fewer stages, which leaves room for more blocks on an SM."""
        stages = self.stages if k is None else min(self.stages, math.ceil(k / TILE_K))
        return max(stages * (self.m + self.n) * TILE_K * 2, self.slab_bytes)


HGEMM_TILES = (
    Tile(128, 256, 2, 4, 3, 1.0),
    Tile(128, 192, 2, 4, 4, 0.95),
    Tile(128, 128, 2, 2, 3, 1.0),
    Tile(128, 64, 2, 2, 3, 0.8),
    Tile(64, 128, 2, 2, 3, 0.8),
    Tile(64, 64, 2, 2, 4, 0.6),
)


def shortlist(gemm: Gemm, sms: int, max_shared_bytes: int) -> list[Tile]:
    """The tiles worth timing, the likeliest first. The busiest SM sets the time, so tail waves count in full."""

    def cost(tile: Tile) -> float:
        return math.ceil(tile.count(gemm) / sms) * tile.m * tile.n / tile.efficiency

    return sorted((tile for tile in HGEMM_TILES if tile.shared_bytes() <= max_shared_bytes), key=cost)[:SHORTLIST]
