// Split-K inside a cluster: partial sums meet through the blocks' shared memory, in fp32 and in a fixed order.
// So it needs no workspace, no atomics and no second kernel.
#pragma once
#include "wgmma/pipeline.cuh"

static_assert(SPLITS == 1 || TILE_A * TILE_B * sizeof(float) <= Ring::kBytes, "the partial sums reuse the stages");

// The warps' rows are dealt out among the blocks, so that each has part of the epilogue to do.
__device__ inline bool owns_rows(int warp, Rank rank) { return warp % SPLITS == rank.split; }

// By every consumer thread, after its block's only tile. A warp that owns its rows ends with their whole sums.
__device__ inline void gather_splits(Sums& sums, u32 stages, int warp, Rank rank) {
  const auto place = [&](int i, int j) { return stages + ((i * TILE_B / 8 + j) * 128 * CONSUMERS + threadIdx.x) * 16; };
  named_sync(1, 128 * CONSUMERS);  // no product still reads the stages
  if (!owns_rows(warp, rank)) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
#pragma unroll
      for (int j = 0; j < TILE_B / 8; ++j)
        asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(place(i, j)), "f"(sums[i][j][0]),
                     "f"(sums[i][j][1]), "f"(sums[i][j][2]), "f"(sums[i][j][3]) : "memory");
  }
  cluster_arrive<true>();
  cluster_wait();
  if (!owns_rows(warp, rank)) return;
#pragma unroll
  for (int other = 1; other < SPLITS; ++other) {
    const u32 shift = in_block(stages, Rank::of(rank.a, rank.b, (rank.split + other) % SPLITS)) - stages;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
#pragma unroll
      for (int j = 0; j < TILE_B / 8; ++j) {
        float part[4];
        asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(part[0]), "=f"(part[1]), "=f"(part[2]), "=f"(part[3]) : "r"(place(i, j) + shift));
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[i][j][e] += part[e];
      }
  }
}
