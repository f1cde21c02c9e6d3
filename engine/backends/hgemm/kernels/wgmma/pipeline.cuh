// The pipeline is a ring of stages between a producer, which starts TMA loads, and the consumers, which multiply.
// A stage's `full` barrier counts the bytes that land in it. Its `empty` barrier counts the warpgroups that are done
// with it in all the neighbouring blocks, since a multicast overwrites it in theirs too.
#pragma once
#include "wgmma/layout.cuh"
#include "wgmma/operand.cuh"

using OperandA = Operand<TILE_A, TRANS_A, kGatedA, CLUSTER_B>;
using OperandB = Operand<TILE_B, TRANS_B, kGatedB, CLUSTER_A, LINE_B>;

// A depth is the range of stages along k that is this block's share of each tile.
struct Depth {
  int first, steps;

  __device__ Depth(int k, int split) {
    const int all = (k - 1) / TILE_K + 1;
    first = all * split / SPLITS;
    steps = all * (split + 1) / SPLITS - first;
  }
};

// Each thread keeps its own position in the ring.
class Ring {
 protected:
  static constexpr int kPairBytes = OperandA::kBytes + OperandB::kBytes;  // 64 of k
  static constexpr int kStageBytes = TILE_K / 64 * kPairBytes;

  u32 stages, barriers, slot = 0, parity = 0;

  __device__ Barrier full(u32 index) const { return {barriers + index * Barrier::kBytes}; }
  __device__ Barrier empty(u32 index) const { return full(STAGES + index); }
  __device__ u32 stage() const { return stages + slot * kStageBytes; }

  __device__ void advance() {
    if (++slot == STAGES) slot = 0, parity ^= 1;
  }

 public:
  static constexpr int kBytes = STAGES * kStageBytes, kBarrierBytes = 2 * STAGES * Barrier::kBytes;
  static_assert(STAGES >= 2 && STAGES <= 32);

  // `stages` is aligned to 1,024 bytes, the swizzle's period.
  __device__ Ring(u32 stages, u32 barriers) : stages(stages), barriers(barriers) {}

  // One whole warp must call this.
  __device__ void init() const {
    if (const int lane = threadIdx.x % 32; lane < STAGES) {
      full(lane).init(FED ? 5 : 1);  // the thread that starts the loads, and any feeding warps
      empty(lane).init(kTeam * kNeighbours);
    }
  }
};

// The producer is one thread.
class Producer : Ring {
  OperandA a;
  OperandB b;

 public:
  __device__ Producer(Ring ring, const TensorMap& map_a, const TensorMap& map_b, const Problem& problem, Rank rank)
      : Ring(ring),
        a(map_a, rank.b, Rank::of(rank.a, 0, rank.split), CLUSTER_A, problem.rows_a),
        b(map_b, rank.a, Rank::of(0, rank.b, rank.split), 1, problem.rows_b) {}

  __device__ void load(Corner corner, int step) {
    empty(slot).wait(parity ^ 1);
    full(slot).arrive_expecting(kStageBytes);
#pragma unroll
    for (int i = 0; i < TILE_K / 64; ++i) {
      const u32 pair = stage() + i * kPairBytes;
      a.load<STREAMS_A>(pair, corner.batch, corner.a, step * TILE_K + i * 64, full(slot));
      b.load(pair + OperandA::kBytes, corner.batch, corner.b, step * TILE_K + i * 64, full(slot));
    }
    advance();
  }

  // A block must not end while its neighbours' signals are still on their way to it.
  __device__ void drain() {
    if constexpr (kNeighbours > 1) {
#pragma unroll 1
      for (int i = 0; i < STAGES; ++i, advance()) empty(slot).wait(parity ^ 1);
    }
  }

  __device__ void prefetch_weights(Corner corner, int step) const {
#pragma unroll
    for (int i = 0; i < TILE_K / 64; ++i) {
      if constexpr (SWAPPED) a.prefetch(corner.batch, corner.a, step * TILE_K + i * 64);
      else b.prefetch(corner.batch, corner.b, step * TILE_K + i * 64);
    }
  }
};

// A consumer is one warpgroup, whose rows of the tile begin at `first_row`.
class Consumer : Ring {
  int first_row;
  u32 neighbour, busy_slot = 0;  // left undefined, it lets the compiler take it for `slot`
  bool signals;

  __device__ void release(u32 index) const {
    if (!signals) return;
    if constexpr (kNeighbours > 1) empty(index).arrive_in(neighbour);
    else empty(index).arrive();
  }

 public:
  __device__ Consumer(Ring ring, int first_row, Rank rank) : Ring(ring), first_row(first_row) {
    const int order = threadIdx.x % 32 * 4 + threadIdx.x / 32 % 4;  // spreads the signals over the four warps
    signals = order < kNeighbours;
    neighbour = Rank::of(0, 0, rank.split) + order;
  }

  // Starts one stage's products, and frees the stage before once its own are done. The tensor cores never drain.
  __device__ void multiply(Sums& sums, bool is_first) {
    const u64 a = OperandA::descriptor(stage() + first_row * 128), b = OperandB::descriptor(stage() + OperandA::kBytes);
    full(slot).wait(parity);
    begin_products();
#pragma unroll
    for (int k = 0; k < TILE_K; k += 16)
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const u32 pair = k / 64 * kPairBytes / 16;
        wgmma(sums[i], a + pair + OperandA::offset(64 * i, k % 64), b + pair + OperandB::offset(0, k % 64),
              k > 0 || !is_first);
      }
    commit_products();
    wait_for_products<1>();
    if (!is_first) release(busy_slot);
    busy_slot = slot;
    advance();
  }

  // Returns where X lies for each 64 of k in the stage that is being multiplied.
  __device__ u32 busy_x(int part) const {
    return stages + busy_slot * kStageBytes + part * kPairBytes + (SWAPPED ? OperandA::kBytes : 0);
  }

  __device__ void finish(Sums& sums) const {
    wait_for_products<0>();
    release(busy_slot);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) settle(sums[i]);
  }

  // Passes over the stages of a tile that the other warpgroup takes.
  __device__ void skip(int steps) {
    parity ^= (slot + steps) / STAGES % 2;
    slot = (slot + steps) % STAGES;
  }
};
