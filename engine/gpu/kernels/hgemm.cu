// Y = epilogue(alpha X W^T) on the tensor cores of sm_80 and later: fp16 or bf16 operands, fp32 sums, batched.
//
// A block computes TILE_M by TILE_N of Y with WARPS_M by WARPS_N warps. Two pipelines hide memory: cp.async keeps
// STAGES - 1 tiles of k on their way to shared memory, and ldmatrix keeps one step of 16 ahead in registers.
// TRANS_X and TRANS_W give the operands' orientation, and ALIGNED_X, _W and _Y whether rows are whole vectors.
#include "operand_tile.cuh"
#include "warp_output.cuh"

constexpr int kWarpM = TILE_M / WARPS_M, kWarpN = TILE_N / WARPS_N;
constexpr int kSteps = TILE_K / 16;
constexpr int kBandTiles = 8;
static_assert(THREADS == 32 * WARPS_M * WARPS_N && kWarpM % 16 == 0 && kWarpN % 16 == 0);

using XTile = OperandTile<TILE_M, TRANS_X, ALIGNED_X>;
using WTile = OperandTile<TILE_N, TRANS_W, ALIGNED_W>;
using Output = WarpOutput<kWarpM, kWarpN, ALIGNED_Y>;

constexpr int kStageBytes = XTile::kBytes + WTile::kBytes;
static_assert(STAGES >= 3 && STAGES * kStageBytes == SHARED_BYTES, "the launcher and the kernel must agree");
static_assert(WARPS_M * WARPS_N * Output::kSlabFloats * sizeof(float) <= SHARED_BYTES, "the slabs reuse the stages");

struct Fragments {
  u32 x[kWarpM / 16][4], w[kWarpN / 16][4];

  __device__ void load(u32 stage, int step, int warp_row, int warp_col) {
#pragma unroll
    for (int i = 0; i < kWarpM / 16; ++i) XTile::load_block<true>(x[i], stage, warp_row + 16 * i, 16 * step);
#pragma unroll
    for (int j = 0; j < kWarpN / 16; ++j)
      WTile::load_block<false>(w[j], stage + XTile::kBytes, warp_col + 16 * j, 16 * step);
  }

  // Serpentine, so that consecutive products always share an operand.
  __device__ void multiply(float (&sums)[kWarpM / 16][kWarpN / 8][4]) const {
#pragma unroll
    for (int j = 0; j < kWarpN / 8; ++j)
#pragma unroll
      for (int walked = 0; walked < kWarpM / 16; ++walked) {
        const int i = j % 2 ? kWarpM / 16 - 1 - walked : walked;
        mma(sums[i][j], x[i], w[j / 2][j % 2 * 2], w[j / 2][j % 2 * 2 + 1]);
      }
  }
};

// Blocks walk each matrix in bands of kBandTiles tile rows, so those running together share operands in L2.
// The batch is part of blockIdx.x, as the grid's other dimensions stop at 65,535.
struct Corner {
  int batch, row, col;

  __device__ Corner(int m, int n) {
    const u32 tiles_m = (m - 1) / TILE_M + 1, tiles_n = (n - 1) / TILE_N + 1;
    const u32 tile = blockIdx.x % (tiles_m * tiles_n);
    const u32 band_top = tile / (kBandTiles * tiles_n) * kBandTiles, in_band = tile % (kBandTiles * tiles_n);
    const u32 band_height = min(kBandTiles, tiles_m - band_top);
    batch = blockIdx.x / (tiles_m * tiles_n);
    row = (band_top + in_band % band_height) * TILE_M;
    col = in_band / band_height * TILE_N;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemmscope_hgemm(const T* __restrict__ x, const T* __restrict__ w, const T* __restrict__ bias,
                    const T* __restrict__ residual, T* __restrict__ y, int m, int n, int k, int ld_x, int ld_w,
                    int ld_y, i64 stride_x, i64 stride_w, i64 stride_y, i64 stride_bias, float alpha) {
  extern __shared__ __align__(128) float shared[];
  const u32 first_stage = __cvta_generic_to_shared(shared);
  const auto next = [&](u32 stage) {
    return stage == first_stage + (STAGES - 1) * kStageBytes ? first_stage : stage + kStageBytes;
  };

  const Corner corner(m, n);
  const int warp = threadIdx.x / 32;
  const int warp_row = warp / WARPS_N * kWarpM, warp_col = warp % WARPS_N * kWarpN;
  const int k_tiles = (k - 1) / TILE_K + 1;

  XTile x_tile(x + corner.batch * stride_x, ld_x, corner.row, m, k);
  WTile w_tile(w + corner.batch * stride_w, ld_w, corner.col, n, k);
  u32 filling = first_stage, reading = first_stage;
  const auto fetch = [&](int tile, int part, int parts) {
    x_tile.fetch(filling, part, parts, tile < k_tiles);
    w_tile.fetch(filling + XTile::kBytes, part, parts, tile < k_tiles);
    if (part < parts - 1) return;
    commit_copies();  // even an empty group, so that every wait counts the same
    x_tile.advance();
    w_tile.advance();
    filling = next(filling);
  };

#pragma unroll(ALIGNED_X && ALIGNED_W ? STAGES - 1 : 1)
  for (int tile = 0; tile < STAGES - 1; ++tile) fetch(tile, 0, 1);

  // A turn loads one tile's fragments, and multiplies one step behind. Its first product is thus the previous tile's
  // last, which keeps the tensor cores busy just after the barrier. With the barrier inside a turn instead, the
  // assembler hoists those products above it, and every warp then waits on ldmatrix at once.
  float sums[kWarpM / 16][kWarpN / 8][4] = {};
  Fragments fragments[2];
  const auto turn = [&](int tile, bool is_first) {
    // Past this barrier the tile has landed, and no warp still reads the one before, so that can be refilled.
    wait_for_copies<STAGES - 2>();
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      fragments[step % 2].load(reading, step, warp_row, warp_col);
      fetch(tile + STAGES - 1, step, kSteps);
      if (step > 0 || !is_first) fragments[(step + 1) % 2].multiply(sums);
    }
    reading = next(reading);
  };
  turn(0, true);
#pragma unroll 1
  for (int tile = 1; tile < k_tiles; ++tile) turn(tile, false);
  fragments[(kSteps - 1) % 2].multiply(sums);

  __syncthreads();  // before the slabs overwrite the stages
  const int row = corner.row + warp_row, col = corner.col + warp_col;
  const i64 offset = corner.batch * stride_y + i64(row) * ld_y + col;
  Output::store(sums, shared + warp * Output::kSlabFloats, alpha, bias + corner.batch * stride_bias + col,
                residual + offset, y + offset, ld_y, m - row, n - col);
}
