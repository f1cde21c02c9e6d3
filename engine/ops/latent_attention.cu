// Computes one new token's latent attention on Hopper. All heads share one cache, whose rows are the keys, and the first
// 2 * TILE_B columns of those rows are the values too. So each row is loaded once, and serves both products.
//
// A block has 64 heads of one sequence, and one part of its cache. Their context is too large for one warpgroup's
// registers, so each of two keeps half its columns. The first also scores the keys, and passes the weights to both
// through shared memory. With several parts, `latent_join.cu` then joins their contexts.
#include "dependent_launch.cuh"
#include "leveled_softmax.cuh"
#include "wgmma/operand.cuh"
#include "wgmma/product.cuh"

constexpr int kSide = 64, kWarps = THREADS / 32, kStages = 2, kValues = 2 * TILE_B;
constexpr int kPanels = ceil_div(WIDTH, kSide);
using Scores = float[kSide / 8][4];
using Panel = Operand<kSide, false, false, 1>;
using Values = Operand<TILE_B, true, false, 1>;
constexpr int kTileBytes = kPanels * Panel::kBytes;  // the queries take one, and so does each stage of keys
constexpr int kWeightsAt = (1 + kStages) * kTileBytes, kFactorsAt = kWeightsAt + Panel::kBytes;
constexpr int kBarriersAt = kFactorsAt + kSide * sizeof(float), kCountsAt = kBarriersAt + (kStages + 1) * Barrier::kBytes;
static_assert(kCountsAt + kStages * sizeof(u32) == SHARED_BYTES, "the launcher must agree");
static_assert(kWarps == 8 && WIDTH % 16 == 0 && TILE_B % kSide == 0 && kValues <= WIDTH);
enum { kTaken = 1, kGiven };  // named barriers around the first warpgroup's writes to the weights and the factors

__device__ inline void add_scores(Scores& sums, u64 queries, u64 keys, int add) {
#define ADD_SCORES(type)                                                                                          \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type \
               " {%3, %4, %5, %6, %7, %8, %9, %10" COLUMNS(64, NUMBERS) "}, %0, %1, add, 1, 1, 0, 0; }"             \
               : "+l"(queries), "+l"(keys), "+r"(add), FOUR(0), FOUR(1) COLUMNS(64, OPERANDS))
  if constexpr (same_type<T, bfloat16>) ADD_SCORES("bf16");
  else ADD_SCORES("f16");
}

__device__ inline void score(Scores& scores, u32 queries, u32 keys) {
  const u64 q = Panel::descriptor(queries), k = Panel::descriptor(keys);
  begin_products();
#pragma unroll
  for (int depth = 0; depth < WIDTH; depth += 16) {
    const u32 offset = Panel::offset(depth / kSide * kSide, depth % kSide);  // a panel lies where 64 more rows would
    add_scores(scores, q + offset, k + offset, depth > 0);
  }
  commit_products();
  wait_for_products<0>();
  settle(scores);
}

// Stores the weights of the lane's two heads, under the swizzle that wgmma reads.
__device__ inline void give_weights(const Scores& weights, u32 panel, int row) {
#pragma unroll
  for (int e = 0; e < kSide / 4; ++e) {
    const u32 address = panel + (row + e % 2 * 8) * 128 + (e / 2 ^ row % 8) * 16 + threadIdx.x % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(pack_word<T>(&weights[e / 2][e % 2 * 2])) : "memory");
  }
  fence_for_async_reads();
}

// With one part, `y` gets the context. With more, `contexts` gets each part's own, and `log_sums` the base-2 logarithm
// of its sum of exponentials. Both are ordered by [sequence, head, part].
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gemmscope_latent_attention(const __grid_constant__ TensorMap map_q, const __grid_constant__ TensorMap map_k, T* y,
                               float* contexts, float* log_sums, int heads, int keys, int parts, float scale) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const u32 start = __cvta_generic_to_shared(shared);
  const int warp = warp_index(), group = warp / 4, row = warp % 4 * 16 + threadIdx.x % 32 / 4;
  // Neighbouring blocks have other heads and the same keys, which the later one then finds in L2.
  const int head_blocks = ceil_div(heads, kSide), first_head = blockIdx.x % head_blocks * kSide;
  const int part = blockIdx.x / head_blocks % parts, sequence = blockIdx.x / head_blocks / parts;
  const int all_tiles = ceil_div(keys, kSide), first_tile = i64(part) * all_tiles / parts;
  const int tiles = i64(part + 1) * all_tiles / parts - first_tile;
  const auto landed = [&](int slot) { return Barrier{start + kBarriersAt + slot * Barrier::kBytes}; };
  const auto stage = [&](int slot) { return start + (1 + slot) * kTileBytes; };
  const auto load = [&](const TensorMap& map, u32 target, int line, Barrier barrier) {
    barrier.arrive_expecting(kTileBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      map.load(target + panel * Panel::kBytes, Box{panel * kSide, line, sequence}, barrier);
  };
  const auto load_keys = [&](int tile) {
    load(map_k, stage(tile % kStages), (first_tile + tile) * kSide, landed(tile % kStages));
  };
  u32* finished = reinterpret_cast<u32*>(shared + kCountsAt);
  float* factors = reinterpret_cast<float*>(shared + kFactorsAt);

  if (threadIdx.x <= kStages) landed(threadIdx.x).init(1);
  if (threadIdx.x < kStages) finished[threadIdx.x] = 0;
  if (threadIdx.x == 32) map_q.prefetch_self(), map_k.prefetch_self();
  fence_for_async_reads();
  __syncthreads();
  wait_for_earlier_kernels();
  if (warp == 0 && elected()) {
    load_keys(0);
    load(map_q, start, first_head, landed(kStages));
    if (tiles > 1) load_keys(1);
  }
  let_next_kernel_start();
  landed(kStages).wait(0);

  BlockSums context = {};
  Softmax softmax;
  // The first warpgroup passes on any weights, and a factor for each head by which both multiply its context.
  const auto pass_on = [&](const float (&own)[2], const Scores* weights) {
    if (group == 0) {
      named_sync(kTaken, THREADS);
      if (threadIdx.x % 4 < 2) factors[row + threadIdx.x % 4 * 8] = threadIdx.x % 4 ? own[1] : own[0];
      if (weights) give_weights(*weights, start + kWeightsAt, row);
    } else {
      named_arrive(kTaken, THREADS);
    }
    named_sync(kGiven, THREADS);
    const float first = factors[row], second = factors[row + 8];
    if (__any_sync(~0u, first != 1.0f || second != 1.0f)) fade_query(context, 0, first), fade_query(context, 1, second);
  };

#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const int slot = tile % kStages;
    landed(slot).wait(tile / kStages % 2);
    Scores scores;
    float fades[2] = {1.0f, 1.0f};
    if (group == 0) {
      score(scores, start, stage(slot));
      if (const int last = keys - 1 - (first_tile + tile) * kSide; last < kSide - 1) mask(scores, last, 0);
      softmax.take(scores, scale, [&](int half, float fade) { fades[half] = fade; });
    }
    pass_on(fades, &scores);

    const u64 weights = Panel::descriptor(start + kWeightsAt);
    const u64 values = Values::descriptor(stage(slot) + group * Values::kBytes);
    settle(context);
    begin_products();
#pragma unroll
    for (int key = 0; key < kSide; key += 16)
      wgmma(context, weights + Panel::offset(0, key), values + Values::offset(0, key), true);
    commit_products();
    wait_for_products<0>();
    settle(context);
    if (tile + kStages < tiles && elected() && atomicInc(finished + slot, kWarps - 1) == kWarps - 1)
      load_keys(tile + kStages);
    __syncwarp();
  }

  const float totals[2] = {softmax.total(0), softmax.total(1)};
  pass_on({fast_reciprocal(totals[0]), fast_reciprocal(totals[1])}, nullptr);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = first_head + row + 8 * half;
    if (head >= heads) continue;
    const i64 line = (i64(sequence) * heads + head) * parts + part;
    const i64 first = line * kValues + group * TILE_B + threadIdx.x % 4 * 2;
    if (parts > 1 && group == 0 && threadIdx.x % 4 == 0) log_sums[line] = softmax.levels[half] + __log2f(totals[half]);
#pragma unroll
    for (int j = 0; j < TILE_B / 8; ++j) {
      const float* pair = &context[j][2 * half];
      if (parts > 1) *reinterpret_cast<float2*>(contexts + first + 8 * j) = {pair[0], pair[1]};
      else *reinterpret_cast<u32*>(y + first + 8 * j) = pack_word<T>(pair);
    }
  }
}
