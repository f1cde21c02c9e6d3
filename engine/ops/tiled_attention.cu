// Computes attention over a whole sequence on Hopper, for heads of 64. Each warpgroup has 64 queries of one head.
//
// At this width the exponentials take as long as the products. A warpgroup does them in turn, in so few registers that
// three blocks fit an SM, and one's softmax then hides behind another's products. There is no producer: the warp
// that is last to finish with a stage of keys and values starts its next load.
#include "dependent_launch.cuh"
#include "leveled_softmax.cuh"
#include "wgmma/operand.cuh"
#include "wgmma/product.cuh"

constexpr int kSide = 64, kWarps = THREADS / 32, kGroups = kWarps / 4;
constexpr int kKeys = TILE_B;  // scored at a time
using Scores = BlockSums;
using Context = float[kSide / 8][4];
using Rows = Operand<kSide, false, false, 1>;
using Columns = Operand<kSide, true, false, 1>;
constexpr int kStagesAt = kGroups * Rows::kBytes, kStageBytes = 2 * Rows::kBytes;
constexpr int kBarriersAt = kStagesAt + STAGES * kStageBytes, kCountsAt = kBarriersAt + (STAGES + 1) * Barrier::kBytes;
static_assert(kCountsAt + STAGES * sizeof(u32) == SHARED_BYTES, "the launcher must agree");

// A map has a matrix for each head of each sequence. Or it has one for each sequence, with HEADS heads STEP columns
// apart, where the tokens' rows are in the order [sequence, position].
template <int STEP>
__device__ inline Box box_of(int head, int position) {
  return STEP ? Box{head % HEADS * STEP, position, head / HEADS} : Box{0, position, head};
}

// Adds to the context the product of 16 keys' weights, which are in registers, and their values.
__device__ inline void add_values(Context& sums, u32 (&weights)[4], u64 values) {
#define ADD_VALUES(type)                                                                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9," \
               "%10" COLUMNS(48, NUMBERS) ", %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"         \
               : FOUR(0), FOUR(1), FOUR(2), FOUR(3), FOUR(4), FOUR(5), FOUR(6), FOUR(7)                               \
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(values))
  if constexpr (same_type<T, bfloat16>) ADD_VALUES("bf16");
  else ADD_VALUES("f16");
}

// Stores the context through the warp's own 16 rows of Q in shared memory, under the same swizzle.
__device__ inline void store(const Context& context, const Softmax& softmax, u32 rows, const TensorMap& map,
                             Box box) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float share = fast_reciprocal(softmax.total(half));
#pragma unroll
    for (int j = 0; j < kSide / 8; ++j) {
      const float pair[2] = {context[j][2 * half] * share, context[j][2 * half + 1] * share};
      const u32 address = rows + (lane / 4 + 8 * half) * 128 + (j ^ lane / 4) * 16 + lane % 4 * 4;
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(pack_word<T>(pair)) : "memory");
    }
  }
  fence_for_async_reads();
  __syncwarp();
  if (elected()) map.store<false>(rows, box), wait_for_stores<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemmscope_tiled_attention(const __grid_constant__ TensorMap map_q, const __grid_constant__ TensorMap map_k,
                              const __grid_constant__ TensorMap map_v, const __grid_constant__ TensorMap map_y,
                              int blocks_per_head, int keys, float scale) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const u32 start = __cvta_generic_to_shared(shared);
  const int warp = warp_index(), head = blockIdx.x / blocks_per_head;
  const int first_query = (blocks_per_head - 1 - blockIdx.x % blocks_per_head) * kGroups * kSide;  // longest first
  const int tiles = ceil_div(CAUSAL ? min(keys, first_query + kGroups * kSide) : keys, kSide);
  const auto landed = [&](int slot) { return Barrier{start + kBarriersAt + slot * Barrier::kBytes}; };
  const auto stage = [&](int slot) { return start + kStagesAt + slot * kStageBytes; };
  const auto load = [&](int tile, int slot) {
    landed(slot).arrive_expecting(kStageBytes);
    map_k.load(stage(slot), box_of<K_STEP>(head, tile * kSide), landed(slot));
    map_v.load(stage(slot) + Rows::kBytes, box_of<V_STEP>(head, tile * kSide), landed(slot));
  };
  u32* finished = reinterpret_cast<u32*>(shared + kCountsAt);

  if (threadIdx.x <= STAGES) landed(threadIdx.x).init(1);
  if (threadIdx.x < STAGES) finished[threadIdx.x] = 0;
  if (threadIdx.x == 32) map_q.prefetch_self(), map_k.prefetch_self(), map_v.prefetch_self(), map_y.prefetch_self();
  fence_for_async_reads();
  __syncthreads();
  wait_for_earlier_kernels();
  if (warp == 0 && elected()) {
    landed(STAGES).arrive_expecting(kStagesAt);
    map_q.load(start, box_of<Q_STEP>(head, first_query), landed(STAGES));
    for (int tile = 0; tile < min(tiles, STAGES); ++tile) load(tile, tile);
  }
  let_next_kernel_start();
  landed(STAGES).wait(0);

  const int own_query = first_query + warp * 16;
  Context context = {};
  Softmax softmax;
#pragma unroll 1
  for (int tile = 0, slot = 0, parity = 0; tile < tiles; ++tile) {
    landed(slot).wait(parity);
#pragma unroll
    for (int part = 0; part < kSide; part += kKeys) {
      const int first_key = tile * kSide + part;
      if (first_key > (CAUSAL ? own_query | (kSide - 1) : keys - 1)) break;  // the same for all of a warpgroup
      const u64 q = Rows::descriptor(start + warp / 4 * Rows::kBytes), k = Rows::descriptor(stage(slot));
      Scores scores;
      begin_products();
#pragma unroll
      for (int depth = 0; depth < kSide; depth += 16)
        wgmma(scores, q + Rows::offset(0, depth), k + Rows::offset(part, depth), depth > 0);
      commit_products();
      wait_for_products<0>();
      settle(scores);

      const int last = (CAUSAL ? own_query : keys - 1) - first_key;
      if (last < kKeys - 1) mask(scores, CAUSAL ? last + threadIdx.x % 32 / 4 : last, CAUSAL ? 8 : 0);
      softmax.take(scores, scale, [&](int half, float fade) { fade_query(context, half, fade); });
      u32 weights[kKeys / 16][4];
#pragma unroll
      for (int e = 0; e < kKeys / 4; ++e) weights[e / 4][e % 4] = pack_word<T>(&scores[e / 2][e % 2 * 2]);

      const u64 v = Columns::descriptor(stage(slot) + Rows::kBytes);
      settle(context);
      begin_products();
#pragma unroll
      for (int key = 0; key < kKeys; key += 16)
        add_values(context, weights[key / 16], v + Columns::offset(0, part + key));
      commit_products();
      wait_for_products<0>();
      settle(context);
    }
    if (tile + STAGES < tiles && elected() && atomicInc(finished + slot, kWarps - 1) == kWarps - 1)
      load(tile + STAGES, slot);
    if (++slot == STAGES) slot = 0, parity ^= 1;
  }
  store(context, softmax, start + warp * 16 * 128, map_y, box_of<Y_STEP>(head, own_query));
}
