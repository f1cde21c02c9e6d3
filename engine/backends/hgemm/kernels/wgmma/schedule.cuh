// The schedule is persistent: the grid may be smaller than the output, and each cluster then takes tile after tile.
#pragma once
#include "wgmma/barriers.cuh"
#include "wgmma/groups.cuh"

__device__ inline u32 first_tile() { return blockIdx.x / (kNeighbours * SPLITS); }
__device__ inline u32 tile_step() { return gridDim.x / (kNeighbours * SPLITS); }

// A cluster at the output's edge may have tiles beyond it. They still load their slices for the others.
__device__ inline Corner corner_at(TilePlace place, Rank rank) {
  return {place.batch, (place.row * CLUSTER_A + rank.a) * kOutA, (place.col * CLUSTER_B + rank.b) * kOutB};
}
__device__ inline Corner corner_of(u32 tile, const Problem& problem, Rank rank) {
  return corner_at(problem.order.place(tile), rank);
}

struct Schedule {
  const Problem& problem;
  GroupTiles groups;
  Rank rank;

  __device__ u32 count() const { return GROUPS ? groups.count() : problem.order.count; }
  __device__ Corner corner(u32 tile) const { return GROUPS ? groups.corner(tile, rank) : corner_of(tile, problem, rank); }
};

// Call this after the barriers' initialisation, and before anything can arrive on one.
__device__ inline void start_together() {
  publish_barriers();
  __syncthreads();
  if constexpr (kClusterSize > 1) cluster_sync();
}

// Large tiles need more than an equal share of the registers. A whole producer warpgroup is launched to give its own.
constexpr bool kMovesRegisters = CONSUMERS > 1 && THREADS == 128 * CONSUMERS + 128;
constexpr int kProducerRegisters = CONSUMERS == 2 ? 24 : 32, kConsumerRegisters = CONSUMERS == 2 ? 240 : 160;
static_assert(!kMovesRegisters || BLOCKS_PER_SM == 1);

__device__ inline void give_registers() {
  if constexpr (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
}
__device__ inline void take_registers() {
  if constexpr (kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
}
