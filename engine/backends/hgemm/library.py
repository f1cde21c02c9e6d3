"""hgemm on a GPU races a short list of tiles for each GEMM, and keeps the winner on disk."""

from engine.backends.backend import Library
from engine.backends.hgemm.launches import hgemm_recipe
from engine.backends.hgemm.tile_cache import TileCache
from engine.backends.hgemm.tile_choice import GpuLimits, Tile, shortlist
from engine.cuda.context import GpuContext
from engine.cuda.launch import Kernel, Recipe
from engine.graph.fusion_group import FusionGroup
from engine.ops.gemm import gemm_of


class Hgemm(Library):
    def __init__(self, context: GpuContext) -> None:
        self._loader = context.loader
        self._limits = GpuLimits(context.capability, context.sms, context.max_shared_bytes)
        self._winners = TileCache(f"{context.name}, {context.sms} SMs")

    def candidates(self, group: FusionGroup) -> list[Kernel]:
        return self._loader.kernels(self.recipes(group))

    def recipes(self, group: FusionGroup) -> dict[str, Recipe]:
        """Return the short list, or only its winner once that is known."""
        gemm, tiles = gemm_of(group), self.shortlist(group)
        winner = self._winners.winner(group, gemm, tiles)
        return {tile.name: hgemm_recipe(group, gemm, tile) for tile in ([winner] if winner else tiles)}

    def likeliest(self, group: FusionGroup) -> Tile:
        """Return an earlier race's winner, or else the tile that the cost function puts first."""
        tiles = self.shortlist(group)
        return self._winners.winner(group, gemm_of(group), tiles) or tiles[0]

    def shortlist(self, group: FusionGroup) -> list[Tile]:
        return shortlist(group, gemm_of(group), self._limits)

    def remember(self, group: FusionGroup, winner: str) -> None:
        self._winners.remember(group, gemm_of(group), self.shortlist(group), winner)
