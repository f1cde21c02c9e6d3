// Computes a batched Y = epilogue(alpha X W^T) on Hopper, with fp16 or bf16 operands and fp32 accumulators. layout.cuh
// explains the macros.
//
// One producer thread keeps TMA loading tile after tile, so the next tile's first stages land during this one's
// epilogue. Consumer warpgroups multiply and store. Under PINGPONG one's epilogue hides behind the other's products.
// With a LAG, the second of two that share a tile holds back that many last steps, so that the first can finish early
// and store meanwhile.
#include "dependent_launch.cuh"
#include "wgmma/feeder.cuh"
#include "wgmma/prefetch.cuh"
#include "wgmma/schedule.cuh"
#include "wgmma/x_sums.cuh"
#if CODE_BITS
#include "quantised/consumer.cuh"
#include "quantised/producer.cuh"
#else
#include "wgmma/pipeline.cuh"
#endif
#if SPREAD
#include "wgmma/spread_k.cuh"
using Split = SpreadSums;
#else
#include "wgmma/split_k.cuh"
using Split = SplitSums;
#endif

// OUTPUT is one of these. The kernel's last parameters depend on it.
#define FORWARD 1
#define TRAINING 2
#define FP32_SUM 3
#define NORM 4
#if OUTPUT == TRAINING
#include "wgmma/training_output.cuh"
using Output = TrainingOutput;
#elif OUTPUT == FP32_SUM
#include "wgmma/fp32_output.cuh"
using Output = Fp32Output;
#elif OUTPUT == NORM
#include "wgmma/norm_output.cuh"
using Output = NormOutput;
#else
#include "wgmma/output.cuh"
using Output = WarpOutput;
#endif

constexpr int kSlotsAt = Ring::kBytes, kInboxesAt = kSlotsAt + kConsumerWarps * Output::kBytes;
constexpr int kRingBarriersAt = kInboxesAt + Split::kBytes, kWarpBarriersAt = kRingBarriersAt + Ring::kBarrierBytes;
constexpr int kWarpBarriers = Output::kBarriers + 1;  // the last is for split-K
constexpr int kGroupsAt = kWarpBarriersAt + kWarpBarriers * kConsumerWarps * Barrier::kBytes;
static_assert(kGroupsAt + GroupTiles::kBytes == SHARED_BYTES, "the launcher must agree");

// A tile's first `zeroed` steps are not trimmed. They leave zeros in the ring, which take less power to multiply.
struct Edges {
  const TensorMap *a, *b;
  int zeroed;
};

template <class Loader>
__device__ inline void produce(Loader& loader, const Schedule& schedule, Edges edges) {
  const Depth depth(schedule.problem.k, schedule.rank.split);
  Corner corner = schedule.corner(first_tile());
  wait_for_earlier_kernels();
  for (u32 tile = first_tile(); tile < schedule.count(); corner = schedule.corner(tile += tile_step())) {
    int step = 0;
    if constexpr (TRIMS) {
      loader.stop_trimming();
#pragma unroll 1
      for (; step < edges.zeroed; ++step) loader.load(corner, depth.first + step);
      loader.trim(*edges.a, *edges.b, corner);
    }
#pragma unroll 1
    for (; step < depth.steps; ++step) loader.load(corner, depth.first + step);
  }
  let_next_kernel_start();
}

__device__ inline void consume(Ring ring, Split split, Output output, const Target& target,
                               const Schedule& schedule, int warp, float* x_partials) {
  const Problem& problem = schedule.problem;
  const Rank rank = schedule.rank;
  const Depth depth(problem.k, rank.split);
  const int group = warp / 4, first_row = PINGPONG ? 0 : group * kBlocks * 64;
  const u32 step_to_own = PINGPONG ? 2 * tile_step() : tile_step();
  Consumer consumer(ring, first_row, rank);
  const bool lags = LAG && depth.steps >= STAGES;  // with fewer steps the first could get a whole tile ahead
  if (PINGPONG && group == 1) consumer.skip(depth.steps);
  wait_for_earlier_kernels();

  for (u32 tile = first_tile() + PINGPONG * group * tile_step(); tile < schedule.count(); tile += step_to_own) {
    Corner corner = schedule.corner(tile);
    XSums x_sums(problem, corner, warp);
    corner.a += (first_row >> kGatedA) + warp % 4 * 16;
    const TileBias bias(target, corner);

    // A barrier's parity only tells one lap of the ring from the next, so a warpgroup must not wait out of turn.
    if (PINGPONG && tile != first_tile()) named_sync(kTurnBarriers + group, 256);
    Sums sums;
    consumer.start(sums);
#pragma unroll 1
    for (int step = 0; step < depth.steps; ++step) {
      if (lags && group == 1 && step == depth.steps - LAG) named_sync(kLagBarrier, 256);
      consumer.multiply(sums, step == 0);
      if constexpr (SUMS_X) x_sums.add(consumer, step);
      if (split.owns_rows() && step == Output::fetch_step(depth.steps)) output.fetch(corner);
#if OUTPUT == FORWARD
      if (split.owns_rows() && step == Output::hold_step(depth.steps)) output.hold(corner);
#endif
    }
    if (lags && group == 0) named_arrive(kLagBarrier, 256);
    if (PINGPONG && tile + tile_step() < schedule.count()) named_arrive(kTurnBarriers + 1 - group, 256);
    consumer.finish(sums);
    if constexpr (PINGPONG) consumer.skip(depth.steps);

    if constexpr (SUMS_X) x_sums.store(x_partials, problem, rank);
    if constexpr (SPLITS > 1) split.gather(sums);
    if (split.owns_rows()) output.store(sums, bias, corner);
  }
  wait_for_stores<0>();  // shared memory must outlast them
}

// Only the maps are __grid_constant__. When `problem` was too, NVRTC 13.0 read all of `matrix` out of it.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemmscope_hgemm_wgmma(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b,
                          const __grid_constant__ TensorMap map_y, const __grid_constant__ TensorMap map_residual,
                          T* y, const T* residual, const T* bias, Problem problem, int ld_y, i64 stride_y,
                          i64 stride_bias, float alpha, Prefetch prefetch, const T* a, int ld_a, i64 stride_a,
                          const int* first_rows, int groups
#if OUTPUT == TRAINING
                          , const __grid_constant__ TensorMap map_second, const __grid_constant__ TensorMap map_third,
                          unsigned char* mask, float* partial_sums
#elif SUMS_X
                          , float* x_partials
#elif TRIMS
                          , const __grid_constant__ TensorMap edge_a, const __grid_constant__ TensorMap edge_b,
                          int zeroed
#endif
#if OUTPUT == NORM
                          , const __grid_constant__ TensorMap map_sum, const T* gain, const T* shift, uint4* mailboxes,
                          float eps
#elif SPREAD
                          , unsigned char* outboxes
#endif
    ) {
#if TRIMS
  const Edges edges{&edge_a, &edge_b, zeroed};
#else
  const Edges edges{};
#endif
#if !SUMS_X
  float* const x_partials = nullptr;
#endif
  extern __shared__ __align__(1024) unsigned char shared[];
  const u32 start = __cvta_generic_to_shared(shared);
  const Ring ring(start, start + kRingBarriersAt);
  const Rank rank;
  const Schedule schedule{problem, GroupTiles(start + kGroupsAt), rank};
  const int warp = warp_index();
  const Barrier fetch_landed{start + kWarpBarriersAt + kWarpBarriers * warp * Barrier::kBytes};
  const Barrier splits_landed{fetch_landed.address + Output::kBarriers * Barrier::kBytes};

  if (warp == 0) ring.init();
  if (warp < kConsumerWarps && elected()) {
    if constexpr (kResidual != Residual::none || GRAD) {
#pragma unroll
      for (int i = 0; i < Output::kBarriers; ++i) Barrier{fetch_landed.address + i * Barrier::kBytes}.init(1);
    }
    if constexpr (SPLITS > 1) splits_landed.init(1);
  }
  if (warp == kConsumerWarps && elected()) {
    if constexpr (!FED && !CODE_BITS) map_a.prefetch_self();
    map_b.prefetch_self();
    if constexpr (ALIGNED_Y && OUTPUT != FP32_SUM) map_y.prefetch_self();
    if constexpr ((OUTPUT == FORWARD || OUTPUT == NORM) && ALIGNED_Y && kResidual != Residual::none) map_residual.prefetch_self();
    if (TRIMS && problem.rows_a % (TILE_A / CLUSTER_B)) edges.a->prefetch_self();
    if (TRIMS && problem.rows_b % (TILE_B / CLUSTER_A)) edges.b->prefetch_self();
#if PREFETCHES_FIRST
    prefetch.start(Producer(ring, map_a, map_b, problem, rank), problem, rank);
#endif
  }
  if (GROUPS && warp == 1) {
    wait_for_earlier_kernels();
    schedule.groups.count_from(first_rows, groups, problem.order.cols);
  }
  start_together();

  if (warp >= kConsumerWarps) {
    give_registers();
    if constexpr (FED) {
      Feeder feeder(ring, {a, ld_a, stride_a}, map_b, problem);
      produce(feeder, schedule, edges);
    } else if (warp == kConsumerWarps && elected()) {
#if CODE_BITS
      Producer producer(ring, {reinterpret_cast<const unsigned char*>(a), ld_a, int(stride_a)}, map_b, problem, rank);
      if constexpr (!GROUPS) producer.preload(corner_of(first_tile(), problem, rank), Depth(problem.k, rank.split));
#else
      Producer producer(ring, map_a, map_b, problem, rank);
      if constexpr (kPreloads) producer.preload(corner_of(first_tile(), problem, rank), Depth(problem.k, rank.split));
      // A grouped GEMM learns only from the previous kernel which weights it needs.
      if constexpr (!GROUPS && !PREFETCHES_FIRST) prefetch.start(producer, problem, rank);
#endif
      produce(producer, schedule, edges);
      producer.drain();
    }
  } else {
    take_registers();
    const int rows_a = problem.rows_a, rows_b = problem.rows_b;
    const Strided matrix{SWAPPED ? rows_b : rows_a, SWAPPED ? rows_a : rows_b, ld_y, stride_y};
    const Target target{y, residual, bias, stride_bias, matrix, alpha};
#if OUTPUT == TRAINING
    const TrainingMaps maps{{&map_y, &map_second, &map_third}, {&map_residual, &map_third}};
    const Output output(maps, target, mask, partial_sums, start + kSlotsAt + warp * Output::kBytes, fetch_landed);
#elif OUTPUT == FP32_SUM
    const Output output(target);
#elif OUTPUT == NORM
    const WarpOutput pieces(map_y, map_residual, target, start + kSlotsAt + warp * Output::kBytes, fetch_landed, warp);
    const Output output(pieces, map_sum, {gain, shift, mailboxes, eps});
#else
    const int leader = warp / PIECE_WARPS * PIECE_WARPS;
    const Barrier landed{start + kWarpBarriersAt + kWarpBarriers * leader * Barrier::kBytes};
    const Output output(map_y, map_residual, target, start + kSlotsAt + leader * Output::kBytes, landed, warp);
#endif
#if SPREAD
    const Split split(outboxes, start, warp, rank);
#else
    const Split split(start + kInboxesAt, splits_landed, warp, rank);
#endif
    consume(ring, split, output, target, schedule, warp, x_partials);
  }
}
