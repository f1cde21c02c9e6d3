// Where split-K stays inside a cluster, partial sums meet in the blocks' shared memory, in fp32, and add in a fixed
// order. So it needs no workspace, no atomics and no second kernel. A block with a share of k has only one tile.
#pragma once
#include "wgmma/barriers.cuh"
#include "wgmma/layout.cuh"

// An inbox has the sums of one warp from each of the other splits. A lane reads only its own.
constexpr int kWarpSumsBytes = 32 * sizeof(Sums), kInboxBytes = (SPLITS - 1) * kWarpSumsBytes;
constexpr int kAllInboxesBytes = ceil_div(kConsumerWarps, SPLITS) * kInboxBytes;

__device__ inline int inbox_offset(int sender, int i, int j) {
  return sender * kWarpSumsBytes + ((i * TILE_B / 8 + j) * 32 + threadIdx.x % 32) * 16;
}

__device__ inline void add_inbox(Sums& sums, u32 inbox) {
#pragma unroll(SPREAD ? 1 : SPLITS)  // large tiles have too few registers for more
  for (int sender = 0; sender < SPLITS - 1; ++sender)
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
#pragma unroll
      for (int j = 0; j < TILE_B / 8; ++j) {
        const float4 part = *static_cast<const float4*>(__cvta_shared_to_generic(inbox + inbox_offset(sender, i, j)));
        sums[i][j][0] += part.x, sums[i][j][1] += part.y, sums[i][j][2] += part.z, sums[i][j][3] += part.w;
      }
}

// Each consumer warp has one. The warps' rows are divided among the splits, so that each does part of the epilogue.
class SplitSums {
  u32 inbox, owner;
  Barrier landed;
  int place;  // among the other splits, counted from the owner

 public:
  static constexpr int kBytes = kAllInboxesBytes;

  __device__ SplitSums(u32 inboxes, Barrier landed, int warp, Rank rank)
      : inbox(inboxes + warp / SPLITS * kInboxBytes), owner(Rank::of(rank.a, rank.b, warp % SPLITS)), landed(landed),
        place((rank.split + SPLITS - warp % SPLITS) % SPLITS - 1) {}

  __device__ bool owns_rows() const { return SPLITS == 1 || place < 0; }

  // The owner ends with the whole sums. The others only send, and may end at once.
  __device__ void gather(Sums& sums) const {
    if (!owns_rows()) {
      const u32 shift = in_block(inbox, owner) - inbox, target = inbox + shift;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
#pragma unroll
        for (int j = 0; j < TILE_B / 8; ++j)
          asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                       ::"r"(target + inbox_offset(place, i, j)), "f"(sums[i][j][0]), "f"(sums[i][j][1]), "f"(sums[i][j][2]),
                       "f"(sums[i][j][3]), "r"(landed.address + shift) : "memory");
      return;
    }
    if (elected()) landed.arrive_expecting(kInboxBytes);
    __syncwarp();
    landed.wait_for_cluster(0);
    add_inbox(sums, inbox);
  }
};
