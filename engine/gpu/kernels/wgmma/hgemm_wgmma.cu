// Y = epilogue(alpha X W^T) on Hopper: fp16 or bf16 operands, fp32 sums, batched. layout.cuh explains the macros.
//
// One producer thread keeps TMA loading tile after tile, so the next tile's first stages land during this one's
// epilogue. Consumer warpgroups multiply and store. Under PINGPONG one's epilogue hides behind the other's products.
#include "dependent_launch.cuh"
#include "wgmma/output.cuh"
#include "wgmma/schedule.cuh"
#include "wgmma/split_k.cuh"

constexpr int kSlotsAt = Ring::kBytes, kBarriersAt = kSlotsAt + kConsumerWarps * WarpOutput::kBytes;
constexpr int kResidualBarriersAt = kBarriersAt + Ring::kBarrierBytes;
static_assert(kResidualBarriersAt + kConsumerWarps * Barrier::kBytes == SHARED_BYTES, "the launcher must agree");

#ifdef STAMPS
#define STAMP(i) if (threadIdx.x == 0) { u64 t; asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t) :: "memory"); ((u64*)target.bias)[blockIdx.x * 8 + i] = t; }
#else
#define STAMP(i)
#endif
__device__ inline void produce(Producer producer, const Problem& problem, Rank rank) {
  const Depth depth(problem.k, rank.split);
  Corner corner = corner_of(first_tile(), problem, rank);
  for (int step = 0; step < min(depth.steps, PREFETCHED); ++step) producer.prefetch_weights(corner, depth.first + step);
  wait_for_earlier_kernels();
#ifdef EARLY
  let_next_kernel_start();
#endif
  for (u32 tile = first_tile(); tile < problem.order.count; corner = corner_of(tile += tile_step(), problem, rank)) {
#pragma unroll 1
    for (int step = 0; step < depth.steps; ++step) producer.load(corner, depth.first + step);
  }
  let_next_kernel_start();  // so that its prefetch keeps memory busy while this kernel ends
  producer.drain();
}

__device__ inline void consume(Ring ring, WarpOutput output, const Target& target, const Problem& problem, Rank rank,
                               u32 stages, int warp) {
  const Depth depth(problem.k, rank.split);
  const int group = warp / 4, first_row = PINGPONG ? 0 : group * kBlocks * 64;
  const u32 step_to_own = PINGPONG ? 2 * tile_step() : tile_step();
  const bool stores = owns_rows(warp, rank);
  Consumer consumer(ring, first_row, rank);
  if (PINGPONG && group == 1) consumer.skip(depth.steps);
  STAMP(0)
  wait_for_earlier_kernels();
  STAMP(1)

  for (u32 tile = first_tile() + PINGPONG * group * tile_step(); tile < problem.order.count; tile += step_to_own) {
    Corner corner = corner_of(tile, problem, rank);
    corner.a += first_row + warp % 4 * 16;
    const TileBias bias(target, corner);

    // A barrier's parity only tells one lap of the ring from the next, so a warpgroup must not wait out of turn.
    if (PINGPONG && tile != first_tile()) named_sync(1 + group, 256);
    Sums sums;
#pragma unroll 1
    for (int step = 0; step < depth.steps; ++step) {
      consumer.multiply(sums, step == 0);
#ifdef STAMPS
      if (step == 0 && tile == first_tile()) STAMP(2)
#endif
      // By now the last tile's stores have left the slots, and there is still time to hide the latency.
      if (stores && step == min(2, depth.steps - 1)) output.fetch_residual(corner);
    }
    if (PINGPONG && tile + tile_step() < problem.order.count) named_arrive(2 - group, 256);
    consumer.finish(sums);
    STAMP(3)
    if constexpr (PINGPONG) consumer.skip(depth.steps);

    if constexpr (SPLITS > 1) gather_splits(sums, stages, warp, rank);
    if (stores) output.store(sums, bias, corner);
  }

  // A block's shared memory must outlast its stores, and the other splits' reading of it.
  if constexpr (SPLITS > 1) cluster_arrive<false>();
  STAMP(4)
  wait_for_stores<0>();
  STAMP(5)
  if constexpr (SPLITS > 1) cluster_wait();
}

// Only the maps are __grid_constant__. With `problem` so too, NVRTC 13.0 read all of `matrix` out of it.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemmscope_hgemm_wgmma(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b,
                          const __grid_constant__ TensorMap map_y, const __grid_constant__ TensorMap map_residual,
                          T* y, const T* residual, const T* bias, Problem problem, int ld_y,
                          i64 stride_y, i64 stride_bias, float alpha) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const u32 start = __cvta_generic_to_shared(shared);
  const Ring ring(start, start + kBarriersAt);
  const Rank rank;
  const int warp = warp_index();
  const Barrier residual_landed{start + kResidualBarriersAt + warp * Barrier::kBytes};

  if (warp == 0) ring.init();
  if (kResidual != Residual::none && warp < kConsumerWarps && elected()) residual_landed.init(1);
  if (warp == kConsumerWarps && elected()) {
    map_a.prefetch_self();
    map_b.prefetch_self();
    if constexpr (ALIGNED_Y) map_y.prefetch_self();
  }
  start_together();

  if (warp >= kConsumerWarps) {
    give_registers();
    if (warp == kConsumerWarps && elected()) produce(Producer(ring, map_a, map_b, problem, rank), problem, rank);
  } else {
    take_registers();
    const int rows_a = problem.rows_a, rows_b = problem.rows_b;
    const Strided matrix{SWAPPED ? rows_b : rows_a, SWAPPED ? rows_a : rows_b, ld_y, stride_y};
    const Target target{y, residual, bias, stride_bias, matrix, alpha};
    const WarpOutput output(map_y, map_residual, target, start + kSlotsAt + warp * WarpOutput::kBytes, residual_landed);
    consume(ring, output, target, problem, rank, start, warp);
  }
}
