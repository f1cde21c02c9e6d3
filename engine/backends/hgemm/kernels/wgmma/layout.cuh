// This explains the macros of a Hopper kernel, and derives constants from them.
//
// wgmma takes 64 rows of its A and any multiple of 8 of its B. A is X and B is W, unless SWAPPED, which lets a few
// rows of X be a narrow B. A block computes TILE_A by TILE_B, and takes TILE_K of the depth from each of STAGES.
// Its CONSUMERS warpgroups share each tile's rows, or under PINGPONG take whole tiles in turn.
// A cluster is CLUSTER_A by CLUSTER_B neighbouring tiles, times SPLITS shares of the depth unless they are SPREAD.
// LINE_B is the width of a line of B in shared memory, as in operand.cuh.
// With CODE_BITS, W is quantised as slabs.cuh says, and only ROWS_B of a tile's rows of X are loaded.
// With GROUPS, the GEMM is grouped as groups.cuh says.
// STREAMS_W and STREAMS_Y say that W is read, or Y written, with no reader to follow soon.
// TRIMS is explained in pipeline.cuh, PIECE_B and PIECE_WARPS in staging.cuh, and LAG in hgemm_wgmma.cu.
#pragma once
#include "epilogue.cuh"
#include "tile_order.cuh"
#include "wgmma/product.cuh"

constexpr int kTeam = PINGPONG ? 1 : CONSUMERS;  // the warpgroups that work on one tile
constexpr int kBlocks = TILE_A / kTeam / 64;
constexpr int kConsumerWarps = 4 * CONSUMERS;
using Sums = BlockSums[kBlocks];
static_assert(kBlocks * kTeam * 64 == TILE_A && TILE_K % 64 == 0 && (!PINGPONG || (CONSUMERS == 2 && SPLITS == 1)));
static_assert(!LAG || (kTeam == 2 && LAG < STAGES));

// Under a gate, W's tile is half gate rows and half the matching up rows, so both of a pair meet in one lane.
// A gate's gradient has no such halves in its product.
constexpr bool kJoinsHalves = kGated && !GRAD, kGatedA = kJoinsHalves && SWAPPED, kGatedB = kJoinsHalves && !SWAPPED;
constexpr int kOutA = TILE_A >> kGatedA, kOutB = TILE_B >> kGatedB;
static_assert(!kGatedA || ((kTeam == 1 || CODE_BITS) && kBlocks == 2));

// USES_PDL promises that no earlier kernel of the pass writes W, so a tile that streams W can load it before it waits.
constexpr bool kPreloads = USES_PDL && STREAMS_W && SWAPPED;

// These are the named barriers. A plural has one for each warpgroup.
constexpr int kTurnBarriers = 1, kXSumBarriers = 3, kLagBarrier = 5, kPieceBarriers = 6, kIdleRingBarrier = 9;

constexpr int kNeighbours = CLUSTER_A * CLUSTER_B, kClusterSize = kNeighbours * (SPREAD ? 1 : SPLITS);

// A rank is a block's place among its neighbours and their splits.
struct Rank {
  int a, b, split;

  __device__ Rank() : a(blockIdx.x % CLUSTER_A), b(blockIdx.x / CLUSTER_A % CLUSTER_B),
                      split(blockIdx.x / kNeighbours % SPLITS) {}
  __device__ static int of(int a, int b, int split) { return ((SPREAD ? 0 : split) * CLUSTER_B + b) * CLUSTER_A + a; }
};

// A problem has the output's extents along A and B, the depth, and the order in which clusters take their tiles.
struct Problem {
  int rows_a, rows_b, k;
  TileOrder order;
};

// A corner is a tile's first row of A and of B. In a grouped GEMM the batch is the group, whose rows stop at `end`.
struct Corner {
  int batch, a, b, end;

  __device__ int matrix_of_rows() const { return GROUPS ? 0 : batch; }
};
