// Under SPREAD the splits of k are in separate clusters, and their fp32 sums meet in scratch memory. That takes longer
// than within a cluster, but large clusters leave SMs unused, and their inboxes leave large tiles too few stages.
//
// The sums add in a fixed order. A tile's blocks wait for each other, and are next to each other in the grid. That
// relies on CUDA starting blocks in order, so that all but the last tile to start have their blocks running.
#pragma once
#include "wgmma/ring.cuh"
#include "wgmma/signal.cuh"
#include "wgmma/split_k.cuh"

// Each consumer warp has one. As in split_k.cuh, the warps' rows are divided among the splits.
class SpreadSums {
  static constexpr int kOutboxBytes = kWarpSumsBytes + 128;  // a signal follows the sums
  static_assert(kAllInboxesBytes <= Ring::kBytes);

  unsigned char* scratch;
  u32 ring;
  int warp, split;

  __device__ unsigned char* outbox(int of_split) const {
    return scratch + ((blockIdx.x + (of_split - split) * kNeighbours) * kConsumerWarps + warp) * kOutboxBytes;
  }
  __device__ static Signal signal(unsigned char* outbox) { return {reinterpret_cast<u64*>(outbox + kWarpSumsBytes)}; }

  __device__ void send(const Sums& sums) const {
    unsigned char* const box = outbox(split);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
#pragma unroll
      for (int j = 0; j < TILE_B / 8; ++j)
        asm volatile("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(box + inbox_offset(0, i, j)),
                     "f"(sums[i][j][0]), "f"(sums[i][j][1]), "f"(sums[i][j][2]), "f"(sums[i][j][3]) : "memory");
    signal(box).raise();
  }

  // Registers could hold only a part of the others' sums at a time, so they all land in the ring, which is now idle.
  __device__ void fetch(u32 inbox) const {
#pragma unroll 1
    for (int sender = 0; sender < SPLITS - 1; ++sender) {
      unsigned char* const box = outbox((split + 1 + sender) % SPLITS);
      signal(box).wait();
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
#pragma unroll
        for (int j = 0; j < TILE_B / 8; ++j)
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                       ::"r"(inbox + inbox_offset(sender, i, j)), "l"(box + inbox_offset(0, i, j)) : "memory");
    }
    __syncwarp();
    if (const int lane = threadIdx.x % 32; lane < SPLITS && lane != split) signal(outbox(lane)).lower();
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 public:
  static constexpr int kBytes = 0;

  __device__ SpreadSums(unsigned char* scratch, u32 ring, int warp, Rank rank)
      : scratch(scratch), ring(ring), warp(warp), split(rank.split) {}

  __device__ bool owns_rows() const { return warp % SPLITS == split; }

  // The owner ends with the whole sums. The others only send, and may end at once.
  __device__ void gather(Sums& sums) const {
    if (!owns_rows()) {
      named_arrive(kIdleRingBarrier, 32 * kConsumerWarps);
      return send(sums);
    }
    named_sync(kIdleRingBarrier, 32 * kConsumerWarps);
    const u32 inbox = ring + warp / SPLITS * kInboxBytes;
    fetch(inbox);
    add_inbox(sums, inbox);
  }
};
