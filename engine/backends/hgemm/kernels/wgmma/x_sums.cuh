// Under SUMS_X, a weight's gradient also sums its transposed X along k, which gives the bias's gradient. The consumers
// read each stage from shared memory while the tensor cores multiply it.
//
// Up to kMostTurns tiles that have the same rows of X take the stages in turn. Every warp leaves a row of partial sums,
// and a second kernel adds those up.
#pragma once
#include "wgmma/barriers.cuh"
#include "wgmma/layout.cuh"

class XSums {
  static constexpr int kMostTurns = 4, kWarps = 4 * kTeam, kLines = 64 / kWarps;
  static constexpr int kTileX = SWAPPED ? TILE_B : TILE_A, kTileW = SWAPPED ? TILE_A : TILE_B, kPanels = kTileX / 64;
  static_assert(!SUMS_X || ((SWAPPED ? TRANS_B : TRANS_A) && kTileX % 64 == 0 && 64 % kWarps == 0));

  float sums[SUMS_X ? kPanels : 1][2] = {};  // a lane has two neighbouring rows of each panel
  int warp, first_row, turn, turns, next_step;

 public:
  __device__ XSums(const Problem& problem, Corner tile, int warp)
      : warp(warp), first_row(SWAPPED ? tile.b : tile.a), turn((SWAPPED ? tile.a : tile.b) / kTileW),
        turns(min(kMostTurns, ceil_div(SWAPPED ? problem.rows_a : problem.rows_b, kTileW))),
        next_step(turn < turns ? turn : -1) {}

  // The consumer has just started the products of this step.
  template <class Consumer>
  __device__ void add(const Consumer& consumer, int step) {
    if (step != next_step) return;
    next_step += turns;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int part = 0; part < TILE_K / 64; ++part) {
      const u32 start = consumer.busy_x(part) + warp % kWarps * kLines * 128 + lane % 4 * 4;
#pragma unroll
      for (int line = 0; line < kLines; ++line)
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          const u32 address = start + (panel * 64 + line) * 128 + (lane / 4 ^ line % 8) * 16;
          u32 word;
          asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
          float pair[2];
          unpack_word<T>(word, pair);
          sums[panel][0] += pair[0], sums[panel][1] += pair[1];
        }
    }
    named_sync(kXSumBarriers + warp / 4, 128);  // one warp frees the stage for all four
  }

  __device__ void store(float* partials, const Problem& problem, Rank rank) const {
    if (turn >= turns) return;
    const int rows = SWAPPED ? problem.rows_b : problem.rows_a;
    partials += i64((turn * SPLITS + rank.split) * kWarps + warp % kWarps) * rows;
#pragma unroll
    for (int e = 0; e < 2 * kPanels; ++e) {
      const int row = first_row + e / 2 * 64 + threadIdx.x % 32 * 2 + e % 2;
      if (row < rows) partials[row] = sums[e / 2][e % 2];
    }
  }
};
