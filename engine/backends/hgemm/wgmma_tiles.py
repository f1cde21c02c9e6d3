"""These are our Hopper HGEMM's tiles, and what each asks of an SM. `kernels/wgmma/layout.cuh` explains the terms.

A new tile needs only a row. The cost functions then rank it, and the tests compile it and fail if it spills. There is
no stream-K, because with this many tiles it won on only 2 of 105 drawn shapes, and by at most 2.2%. Where the tiles
are far too few, `spread_tiles.py` takes its place.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

from engine.backends.hgemm.output_stage import MAX_EXTENT, is_ordinary, output_stage
from engine.backends.hgemm.shared_memory import Buffers, divide_shared_memory
from engine.backends.hgemm.weights import weight_slabs
from engine.base.weight_layout import SLAB_DEPTH, SLAB_ROWS
from engine.graph.fusion_group import FusionGroup
from engine.ops.epilogue import epilogue_of
from engine.ops.gemm import Gemm, gemm_of, has_aligned_output
from engine.ops.grouped_gemm import GroupedGemm

_Value = TypeVar("_Value")

LARGE_CLUSTER_SMS = 0.91  # an estimated share of SMs that clusters of over two can occupy, as each stays in one GPC
_L2_SHARE_BYTES = 12 << 20  # what one operand can count on keeping in an H100's L2 while the rest streams through
_MOST_SMS = 132  # of any Hopper GPU
_WAVE_ROWS = 2048  # the side of the square that a wave of the largest tiles covers


@dataclass(frozen=True)
class WgmmaTile:
    a: int
    b: int
    team: Literal["solo", "pair", "trio", "pingpong"]
    """A block has one consumer warpgroup, two or three that share each tile, or two that take tiles in turn."""
    cluster: tuple[int, int] = (1, 1)
    """This many blocks along A and along B share their loads by multicast."""
    swapped: bool = False
    """W is wgmma's A, whose rows come 64 at a time, so that m can be cut in finer steps."""
    splits: int = 1
    """This many blocks each take a share of k."""
    k: int = 64
    blocks_per_sm: int = 1
    """This many blocks fit an SM. With two, the next kernel can start beside a small GEMM."""
    order: Literal["bands", "rows", "columns"] = "bands"
    """Bands keep the most in L2. Within a wave or two it matters more which operand neighbouring blocks share: A in
    rows, and B in columns."""
    fed: bool = False
    """A producer warpgroup loads A through its registers, so rows that are not aligned need no repacking."""
    warp_mma: bool = False
    """The consumers multiply quantised weights with `mma.sync`."""
    spread: bool = False
    """The splits are in separate clusters, and their sums meet in scratch memory."""

    @property
    def name(self) -> str:
        """Return a name with m, n, k, the team and the options, as in `wgmma_16x64x256_solo_swapped_split2`."""
        m, n = (self.b, self.a) if self.swapped else (self.a, self.b)
        options = {
            "swapped": self.swapped,
            "cluster{}x{}".format(*self.cluster[:: -1 if self.swapped else 1]): self.cluster != (1, 1),
            f"split{self.splits}": self.splits > 1,
            f"{self.blocks_per_sm}blocks": self.blocks_per_sm > 1,
            self.order: self.order != "bands",
            "fed": self.fed,
            "mma": self.warp_mma,
            "spread": self.spread,
        }
        return "_".join(["wgmma", f"{m}x{n}x{self.k}", self.team, *filter(options.get, options)])

    @property
    def consumers(self) -> int:
        return {"solo": 1, "trio": 3}.get(self.team, 2)

    @property
    def rows_per_consumer(self) -> int:
        return self.a if self.team == "pingpong" else self.a // self.consumers

    @property
    def sums_per_lane(self) -> int:
        return self.rows_per_consumer * self.b // 128

    @property
    def threads(self) -> int:
        """The producer is one warp, or a warpgroup where it feeds A or the sums need the registers it gives up."""
        needs_registers = self.sums_per_lane >= {2: 96, 3: 72}.get(self.consumers, math.inf)
        return 128 * self.consumers + (128 if self.fed or needs_registers else 32)

    @property
    def cluster_size(self) -> int:
        """Return the blocks of a cluster's tiles in all their splits, even where those are spread."""
        return math.prod(self.cluster) * self.splits

    @property
    def launched_cluster(self) -> int:
        return math.prod(self.cluster) if self.spread else self.cluster_size

    @property
    def inbox_bytes(self) -> int:
        """Return the shared memory in which a block receives the other splits' sums."""
        return math.ceil(4 * self.consumers / self.splits) * (self.splits - 1) * self.rows_per_consumer * self.b

    def oriented(self, of_x: _Value, of_w: _Value) -> tuple[_Value, _Value]:
        """Reorder a value of X and one of W as those of wgmma's A and B."""
        return (of_w, of_x) if self.swapped else (of_x, of_w)

    def halves(self, group: FusionGroup) -> tuple[int, int]:
        """Return the parts in a tile of A and of B. Under a gate W's has two, the gate's rows and the up rows."""
        return self.oriented(1, epilogue_of(group.ops).halves)

    def clusters(self, group: FusionGroup, gemm: Gemm) -> tuple[int, int]:
        """Return how many clusters cover one matrix, along A and along B."""
        rows_a, rows_b = self.oriented(gemm.padded_rows(self.oriented(self.a, self.b)[0]), gemm.n)
        return math.ceil(rows_a / (self.a * self.cluster[0])), math.ceil(rows_b / (self.b * self.cluster[1]))

    def blocks(self, group: FusionGroup, gemm: Gemm) -> int:
        return gemm.batch * math.prod(self.clusters(group, gemm)) * self.cluster_size

    def waves(self, blocks: int, sms: int) -> int:
        return math.ceil(blocks / (sms if self.launched_cluster <= 2 else LARGE_CLUSTER_SMS * sms))

    def leaves_room(self, blocks: int, sms: int) -> bool:
        """Tell whether the next kernel's blocks can start beside these."""
        return not self.fed and blocks <= sms * self.blocks_per_sm / 2

    def band(self, gemm: Gemm) -> int:
        """Return the height of a band of tiles, in clusters along A.

        If L2 can keep all of B, A is read once, in order. Otherwise B is read once for each band, so bands are as tall
        as L2 can keep, and no flatter than a square wave.
        """
        rows_in_l2 = _L2_SHARE_BYTES // (2 * gemm.k)
        if self.order == "columns":
            return math.ceil(self.oriented(gemm.m, gemm.n)[0] / (self.a * self.cluster[0]))
        if self.order == "rows" or self.oriented(gemm.m, gemm.n)[1] <= rows_in_l2:
            return 1
        return math.ceil(max(rows_in_l2, _WAVE_ROWS) / (self.a * self.cluster[0]))

    def piece_warps(self, group: FusionGroup) -> int:
        """Return how many warps fill each piece of the output. A small tile gains less than their barriers cost."""
        is_shared = self.swapped and self.splits == 1 and is_ordinary(group) and has_aligned_output(group)
        return 4 if is_shared and self.b > 64 else 1

    def has_ragged_b(self, gemm: Gemm) -> bool:
        """Tell whether B is transposed, and its rows are no multiple of the usual panel's 64."""
        return bool(self.oriented(gemm.trans_x, gemm.trans_w)[1] and self.b % 64)

    def line_b(self, gemm: Gemm) -> int:
        """Return the elements in a line of B. Narrow panels load less, but several of 16 are slower than wide ones."""
        return min(self.b, 32) if self.has_ragged_b(gemm) and (self.b == 16 or self.b % 32 == 0) else 64

    def loaded_b(self, gemm: Gemm) -> int:
        """Return the rows of B in a stage. A transposed B comes in whole panels, even if the tile ends sooner."""
        return self.b + -self.b % self.line_b(gemm) if self.has_ragged_b(gemm) else self.rows_b(gemm)

    def rows_b(self, gemm: Gemm) -> int:
        """Return the rows of B that are multiplied. `mma.sync` takes as few as eight."""
        return 8 if self.warp_mma and gemm.most_rows <= 8 else self.b

    def stage_bytes(self, group: FusionGroup) -> int:
        slabs = weight_slabs(group)
        of_a = self.a * self.k // (SLAB_ROWS * SLAB_DEPTH) * slabs.slab_bytes if slabs else self.a * self.k * 2
        return of_a + self.loaded_b(gemm_of(group)) * self.k * 2

    def buffers(self, group: FusionGroup) -> Buffers:
        return divide_shared_memory(self, group)

    def can_run(self, group: FusionGroup, gemm: Gemm) -> bool:
        """Tell whether the kernel's assertions hold, it does not spill, and every split has some of k."""
        if max(gemm.m, gemm.n, gemm.k) > MAX_EXTENT:
            return False
        beside_residual = 160 if not has_aligned_output(group) else 176 if self.b % 16 else 192
        if epilogue_of(group.ops).residual and self.sums_per_lane > beside_residual:
            return False
        transposed, halves = self.oriented(gemm.trans_x, gemm.trans_w), self.halves(group)
        finest = 8 if is_ordinary(group) and has_aligned_output(group) else 16  # only there may pieces overlap
        for rows, is_transposed, parts in zip((self.a, self.b), transposed, halves, strict=True):
            multiple = (64 if parts > 1 else 16) if is_transposed else finest
            if rows < 16 * parts or rows % (parts * multiple):
                return False
        if not self._has_epilogue(group):
            return False
        if self.fed and (transposed[0] or halves[0] > 1):
            return False
        if not self._has_weights(group, gemm):
            return False
        if halves[0] > 1 and (
            self.rows_per_consumer != 128 or (self.team in ("pair", "trio") and not weight_slabs(group))
        ):
            return False
        if epilogue_of(group.ops).halves > 1 and gemm.trans_w and gemm.n % 16:  # TMA could not start at the up half
            return False
        if self.spread and not self._can_spread(group, gemm):
            return False
        return self.buffers(group).stages >= 3 and math.ceil(gemm.k / self.k) >= self.splits

    def _can_spread(self, group: FusionGroup, gemm: Gemm) -> bool:
        """The other splits' sums land in the stages. Each block needs scratch memory, which limits their number."""
        epilogue = epilogue_of(group.ops)
        if epilogue.residual and epilogue.activation:  # it would spill
            return False
        has_room = self.inbox_bytes <= self.buffers(group).stages * self.stage_bytes(group)
        return has_room and self.blocks(group, gemm) <= _MOST_SMS

    def _has_weights(self, group: FusionGroup, gemm: Gemm) -> bool:
        """Quantised weights must be wgmma's A. No cluster shares those, or the matrix of one of several groups."""
        shares_weights = self.oriented(*self.cluster)[0] > 1
        if weight_slabs(group):
            return self.swapped and not (shares_weights or self.fed or self.k % SLAB_DEPTH)
        return not (self.warp_mma or (isinstance(gemm, GroupedGemm) and (shares_weights or self.fed)))

    def _has_epilogue(self, group: FusionGroup) -> bool:
        """A mask and column sums need Y's rows to be A's, and X's sums need whole panels. The training epilogues are
        written for one or two warpgroups.

        The more that an epilogue holds, the fewer sums fit.
        """
        output = output_stage(group)
        if not output.is_training:
            return True
        if self.team == "trio" or (output.sums_x and self.oriented(self.a, self.b)[0] % 64):
            return False
        if self.swapped and (output.has_mask or output.sums_columns):
            return False
        if output.sums_columns and self.b > 4 * math.gcd(64, self.b):  # each piece has its totals in registers
            return False
        holds_most = output.has_mask or output.sums_columns or (output.fetched and output.parts > 1)
        return not self.fed and self.sums_per_lane <= (128 if holds_most else 160 if output.fetched else 192)


# A cluster of two along A shares W, or under `swapped` X. Larger clusters leave some SMs unused, which pays only when
# there are few tiles and L2 is the limit.
ALONG_A, ALONG_B, _ALONE = (2, 1), (1, 2), (1, 1)

WGMMA_TILES = (
    # For a long k, the largest tiles move the least for each FLOP. Steps of 16 along m or n let some fill the waves.
    *(WgmmaTile(256, b, "pair", ALONG_B, swapped) for b in range(96, 193, 16) for swapped in (False, True)),
    *(WgmmaTile(128, b, "pair", ALONG_A) for b in range(80, 257, 16)),
    *(WgmmaTile(128, b, "pair", ALONG_A, swapped=True) for b in range(48, 241, 16)),
    # With a shorter k, the epilogue must overlap the main loop.
    *(WgmmaTile(128, b, "pingpong", cluster) for b in (64, 128) for cluster in (ALONG_A, ALONG_B, _ALONE)),
    *(WgmmaTile(128, 192, "pingpong", cluster) for cluster in (ALONG_A, ALONG_B)),
    WgmmaTile(128, 160, "pingpong", ALONG_A),
    WgmmaTile(64, 256, "pingpong", ALONG_A),
    WgmmaTile(64, 64, "pingpong"),
    WgmmaTile(128, 96, "pingpong", ALONG_A, swapped=True),
    # These suit less than one wave of large tiles.
    *(WgmmaTile(128, b, "pair", (4, 1), swapped) for b in (96, 112, 128) for swapped in (False, True)),
    *(WgmmaTile(64, b, "solo", (4, 2), swapped=True) for b in (80, 96, 112)),
    *(WgmmaTile(64, b, "solo", ALONG_A, swapped=True) for b in (48, 96)),
    # Small GEMMs leave room on the SM for the next kernel to start.
    *(WgmmaTile(64, b, "solo", blocks_per_sm=2) for b in (32, 64)),
    WgmmaTile(128, 64, "solo", ALONG_B, blocks_per_sm=2),
    *(WgmmaTile(128, 64, "pair", splits=splits) for splits in (2, 4)),
    # With few rows memory is the limit, and it is fastest in long runs of k on every SM.
    WgmmaTile(64, 16, "solo", swapped=True, k=128, blocks_per_sm=2),
    *(WgmmaTile(64, b, "solo", swapped=True, splits=splits, k=256) for b in (16, 32) for splits in (1, 2)),
    *(WgmmaTile(64, b, "solo", swapped=True, splits=3, k=128) for b in (16, 32)),
    *(WgmmaTile(64, b, "solo", swapped=True, splits=8, blocks_per_sm=2) for b in (16, 32)),
    *(WgmmaTile(64, 64, "solo", swapped=True, splits=splits, k=128) for splits in (1, 2, 3)),
    *(WgmmaTile(128, b, "solo", swapped=True, splits=splits, k=128) for b in (16, 32) for splits in (1, 2, 3)),
    *(WgmmaTile(128, 64, "solo", swapped=True, splits=splits) for splits in (1, 2, 3)),
    # These suit a large unaligned operand against a small one.
    *(WgmmaTile(128, b, "solo", blocks_per_sm=2, fed=True) for b in (32, 64)),
    *(WgmmaTile(128, 16, "solo", swapped=True, splits=splits, blocks_per_sm=2, fed=True) for splits in (1, 2, 4, 8)),
    WgmmaTile(64, 16, "solo", swapped=True, splits=8, blocks_per_sm=2, fed=True),
)

SHARING_SPLIT_TILES = (
    *(WgmmaTile(128, b, "pair", cluster, splits=2) for b, cluster in ((96, (2, 2)), (160, (4, 1)))),
    *(WgmmaTile(128, 128, "pair", (4, 1), swapped, splits=2) for swapped in (False, True)),
    WgmmaTile(128, 64, "pair", ALONG_B, splits=3),
    *(WgmmaTile(64, b, "solo", ALONG_A, splits=splits) for b, splits in ((128, 2), (128, 3), (192, 4))),
)
"""These compete for a small weight's gradient. Splitting k fills the SMs, and L2 is then the limit unless the blocks
also share their loads."""

BACKWARD_TILES = (
    # A weight's gradient has a long k, and often too few large tiles for the SMs.
    *(WgmmaTile(128, b, "pair", splits=2) for b in (96, 128, 192)),
    *(WgmmaTile(128, 128, "pair", splits=splits) for splits in (3, 4)),
    # The gradients of weights that are multiples of 768 fill one wave with these.
    *(WgmmaTile(192, 96, "solo", ALONG_A, swapped) for swapped in (False, True)),
    # One side of an adapter's GEMM is its rank, so memory is the limit, and every SM must read a share of the other.
    *(WgmmaTile(64, b, "solo", splits=splits, k=128) for b in (16, 32, 64) for splits in (1, 2)),
    *(WgmmaTile(64, b, "solo", splits=splits, blocks_per_sm=2) for b in (16, 64) for splits in (4, 8)),
    *(WgmmaTile(64, b, "solo", swapped=True, splits=4, blocks_per_sm=2) for b in (16, 64)),
    WgmmaTile(64, 64, "solo", swapped=True, splits=8, blocks_per_sm=2),
)
"""These compete only for the shapes of a backward pass and of an adapter."""

_adapter = partial(WgmmaTile, team="solo", blocks_per_sm=2)

RANK_TILES = (
    *(_adapter(128, b, swapped=swapped, splits=s) for b in (16, 32) for swapped in (False, True) for s in (2, 4, 8)),
    *(_adapter(64, b, k=128) for b in (16, 32)),
    *(_adapter(64, b, splits=2) for b in (16, 32)),
    # Every block reads the narrow operand, and its short lines cost as much as long ones, so blocks share it.
    *(_adapter(64, b, cluster=(4, 1)) for b in (16, 32)),
    *(_adapter(64, b, cluster=(4, 1), splits=2, k=128) for b in (16, 32)),
)
"""These compete where one side of the output is an adapter's rank of up to 32."""

SHALLOW_TILES = (WgmmaTile(128, 256, "pair", ALONG_A), WgmmaTile(256, 128, "pair", ALONG_B))
"""These two of `WGMMA_TILES` load the fewest lines, which is what counts where k is an adapter's rank."""
